//! Runs producers, workers and an operator as processes, injects faults, and checks a ledger that is
//! kept outside the queue.
//!
//! A short run is an ordinary test, and `./dev chaos` starts the long one. The seed fixes the faults, their
//! order and their victims; the operating system's scheduler decides which calls they interrupt.

#![cfg(target_os = "linux")]

#[path = "../support/mod.rs"]
mod support;

mod check;
mod faults;
mod ledger;
mod operator;
mod participant;
mod plan;
mod process;
mod producer;
mod run;
mod usage;
mod worker;

use check::Violation;
use plan::Plan;

/// The participants are copies of this test program, so each is sent to the test that started it.
fn violations(test: &str, plan: Plan) -> Vec<Violation> {
    process::run_if_participant();
    run::run(plan, &["--exact", test, "--include-ignored", "--nocapture"]).unwrap().into_keys().collect()
}

/// Reads the size of a run that was started by hand from the `CHAOS_*` variables.
fn plan_from_variables(tasks: u64, faults: u64) -> Plan {
    let number = |name: &str, default: u64| match std::env::var(name) {
        Ok(text) => text.trim().parse::<u32>().unwrap_or_else(|_| panic!("{name} must be a whole number")).into(),
        Err(_) => default,
    };
    let (seed, tasks, faults) = (number("CHAOS_SEED", 1), number("CHAOS_TASKS", tasks), number("CHAOS_FAULTS", faults));
    Plan { seed, tasks, faults, ..Plan::SHORT }
}

#[test]
fn a_short_run_breaks_no_promise() {
    assert_eq!(violations("a_short_run_breaks_no_promise", Plan::SHORT), []);
}

#[test]
#[ignore = "it takes minutes; run ./dev chaos"]
fn a_long_run_breaks_no_promise() {
    assert_eq!(violations("a_long_run_breaks_no_promise", plan_from_variables(1_000_000, 500)), []);
}

#[test]
fn planted_bugs_are_caught() {
    let found = violations("planted_bugs_are_caught", Plan { tasks: 2000, faults: 0, plant_bugs: true, ..Plan::SHORT });
    for planted in [Violation::Lost, Violation::RanAfterAck, Violation::EffectNotOnce, Violation::OutOfOrder] {
        assert!(found.contains(&planted), "{planted:?} is not among {found:?}");
    }
}
