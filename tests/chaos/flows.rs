//! Tasks that have durable steps.
//!
//! Each step has a number of its own, and is noted as acked once it is stored. So the ledger's checks of tasks also say
//! that no step is lost, no finished one runs again, and a transactional one has one effect. A flow's wait never times out,
//! so a lost wake-up leaves it stuck.

use pgwake::{Failure, Outcome, Stop, Task};

use crate::ledger::{Entry, Fact, nanos, now};
use crate::plan::{CHILD, Number, ROUND, STEP, TRANSACTIONAL_STEP};
use crate::process::Process;
use crate::support::{NEVER, ms};
use crate::worker::with_client;

const FLOWS_PER_ROUND: u64 = 5;

/// The numbers of a flow's first step, its transactional step, its child and its last step.
fn numbers(flow: u64) -> [Number; 4] {
    [
        Number::new(STEP, 2 * flow),
        Number::new(TRANSACTIONAL_STEP, flow),
        Number::new(CHILD, flow),
        Number::new(STEP, 2 * flow + 1),
    ]
}

pub fn enqueue(process: &Process) {
    let end = process.config.began + nanos(process.config.plan.span());
    for round in (0..).take_while(|&round| round < 2 || now() < end) {
        enqueue_round(process, round);
        std::thread::sleep(ms(250));
    }
}

/// Starts some flows, and resolves their promises before, while and after they suspend.
fn enqueue_round(process: &Process, round: u64) {
    let flows = round * ROUND..round * ROUND + FLOWS_PER_ROUND;
    if process.call(|| process.flows.enqueue_many(flows.clone().map(|flow| Number(flow).task()))).is_ok() {
        process.ledger.note_all(flows.clone().flat_map(numbers).map(|number| Entry::new(Fact::Promised, number, 0)));
    }
    for flow in flows {
        while process.call(|| process.broker.resolve(&flow.to_string(), flow.to_be_bytes())).is_err() {}
        std::thread::sleep(ms(5));
    }
}

pub fn handle(process: &Process, task: &Task) -> Result<(), Failure> {
    let flow = Number::parse(task.payload())?.0;
    let [first, transactional, child, last] = numbers(flow);
    let note_run = |number| {
        // The time is read first, so that a lease which is valid afterwards was valid then.
        let at = now();
        let fact = if task.stop_requested() == Some(Stop::LeaseLost) { Fact::RanLate } else { Fact::Ran };
        process.ledger.note_all([Entry { fact, number, detail: task.id().get() as u64, at }]);
        Ok::<_, Failure>(Vec::new())
    };
    let note_stored = |number| process.ledger.note(Fact::Acked, number, 0);

    task.step_bytes("first", |_| note_run(first))?;
    note_stored(first);
    let value = task.step_wait_bytes("wait", flow.to_string(), NEVER)?;
    with_client(process, |client| {
        task.step_transaction_bytes(client, "transact", |transaction| {
            transaction.batch_execute(&format!("INSERT INTO effects VALUES ({})", transactional.0))?;
            note_run(transactional)
        })?;
        Ok(())
    })?;
    note_stored(transactional);
    task.step_sleep("sleep", ms(30))?;
    let outcome = task.step_join("join", task.step_spawn("spawn", process.plain.envelope(child.task()))?)?;
    let is_right = value == Some(flow.to_be_bytes().into()) && outcome == Outcome::Done(child.0.to_be_bytes().into());
    process.ledger.note(Fact::Awaited, child, is_right.into());
    task.step_bytes("last", |_| note_run(last))?;
    note_stored(last);
    Ok(())
}
