//! Runs producers, workers and an operator as processes, injects faults, and checks a ledger that is
//! kept outside the queue.
//!
//! A short run is an ordinary test, and `./dev chaos` starts the long one. `./dev cluster` runs the same workload
//! through the failovers of a Patroni cluster. The seed fixes the faults, their
//! order and their victims; the operating system's scheduler decides which calls they interrupt.

#![cfg(target_os = "linux")]

#[path = "../support/mod.rs"]
mod support;

mod check;
mod database;
mod failover;
mod faults;
mod features;
mod flows;
mod ledger;
mod operator;
mod participant;
mod patroni;
mod plan;
mod process;
mod producer;
mod rules;
mod run;
mod sql_consumer;
mod usage;
mod worker;

use check::Violation;
use plan::{Plan, Topology};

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
#[ignore = "it takes minutes, and needs Patroni and etcd; run ./dev cluster"]
fn failovers_of_a_synchronous_cluster_break_no_promise() {
    let plan = Plan { topology: Topology::Synchronous, ..plan_from_variables(100_000, 20) };
    assert_eq!(violations("failovers_of_a_synchronous_cluster_break_no_promise", plan), []);
}

/// The report shows what was lost. Whatever that is, the queues must drain and every call must return in time.
#[test]
#[ignore = "it takes minutes, and needs Patroni and etcd; run ./dev cluster --async"]
fn failovers_of_an_asynchronous_cluster_leave_nothing_stuck() {
    let plan = Plan { topology: Topology::Asynchronous, ..plan_from_variables(100_000, 20) };
    let found = violations("failovers_of_an_asynchronous_cluster_leave_nothing_stuck", plan);
    assert!(!found.contains(&Violation::Stuck) && !found.contains(&Violation::Overran), "{found:?}");
}

#[test]
fn planted_bugs_are_caught() {
    let found = violations("planted_bugs_are_caught", Plan { tasks: 2000, faults: 0, plant_bugs: true, ..Plan::SHORT });
    use Violation::*;
    let in_handlers = [Lost, RanAfterAck, EffectNotOnce, OutOfOrder];
    let in_options = [OverConcurrency, OverTenantConcurrency, OverRate, FollowerRanEarly, RanAfterExpiry];
    for planted in in_handlers.into_iter().chain(in_options) {
        assert!(found.contains(&planted), "{planted:?} is not among {found:?}");
    }
}
