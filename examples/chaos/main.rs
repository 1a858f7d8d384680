//! Runs producers, workers and an operator as processes, injects faults, and checks a ledger that is
//! kept outside the queue.
//!
//! ```sh
//! cargo run --release --example chaos -- --seed 1 --tasks 1000000 --faults 500
//! ```
//!
//! The seed fixes the faults, their order and their victims; the scheduler decides what they hit.
//! `--plant-bugs` makes the workers misbehave, to show that the checker notices. It starts its own
//! PostgreSQL server, and needs Linux.

#[path = "../../tests/support/mod.rs"]
mod support;

mod check;
mod faults;
mod fleet;
mod ledger;
mod operator;
mod plan;
mod process;
mod producer;
mod run;
mod usage;
mod worker;

use anyhow::{Context, Result, bail, ensure};

use plan::Plan;

const USAGE: &str = "usage: chaos [--seed N] [--tasks N] [--faults N] [--plant-bugs]";

fn main() -> Result<()> {
    process::play_role_if_given();
    let violations = run::run(parse(std::env::args().skip(1))?, &[])?;
    ensure!(violations.is_empty(), "promises were broken");
    Ok(())
}

fn parse(mut arguments: impl Iterator<Item = String>) -> Result<Plan> {
    let mut plan = Plan::SHORT;
    while let Some(flag) = arguments.next() {
        let field = match flag.as_str() {
            "--seed" => &mut plan.seed,
            "--tasks" => &mut plan.tasks,
            "--faults" => &mut plan.faults,
            "--plant-bugs" => {
                plan.plant_bugs = true;
                continue;
            }
            _ => bail!("{flag:?} is unknown\n{USAGE}"),
        };
        let number: Option<u32> = arguments.next().and_then(|value| value.parse().ok());
        *field = number.with_context(|| format!("{flag} needs a whole number up to {}\n{USAGE}", u32::MAX))?.into();
    }
    Ok(plan)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;
    use check::Violation;

    /// The processes are copies of this test program, so each is sent to the test that started it.
    fn violations(test: &str, plan: Plan) -> Vec<Violation> {
        process::play_role_if_given();
        run::run(plan, &["--exact", &format!("tests::{test}"), "--nocapture"]).unwrap().into_keys().collect()
    }

    #[test]
    fn a_short_run_breaks_no_promise() {
        assert_eq!(violations("a_short_run_breaks_no_promise", Plan::SHORT), []);
    }

    #[test]
    fn planted_bugs_are_caught() {
        let found = violations("planted_bugs_are_caught", Plan { tasks: 2000, faults: 0, plant_bugs: true, seed: 1 });
        for planted in [Violation::Lost, Violation::RanAfterAck, Violation::EffectNotOnce, Violation::OutOfOrder] {
            assert!(found.contains(&planted), "{planted:?} is not among {found:?}");
        }
    }
}
