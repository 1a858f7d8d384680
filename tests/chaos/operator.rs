//! Job control: cancels, waits for results, pauses, and retries the dead.

use std::time::Duration;

use pgwake::{Outcome, TaskId};

use crate::ledger::{Fact, nanos, now};
use crate::plan::{Number, OPERATOR, TIMEOUT};
use crate::process::Process;
use crate::support::{NEVER, ms};

/// A resume that failed may still be on its way for this long, and end a later pause.
const RESUME_IN_FLIGHT: Duration = Duration::from_secs(10);

pub fn operate(process: &Process) {
    let Process { config, ledger, plain, .. } = process;
    let mut random = fastrand::Rng::with_seed(config.plan.seed);
    let mut trust_pauses_from = 0;
    for serial in (0..).take_while(|&serial| serial < 8 || now() < config.began + nanos(config.plan.span())) {
        let number = Number::new(OPERATOR, serial);
        match serial % 8 {
            0 => {
                let paused = process.call(|| plain.pause()).is_ok();
                let trusted = paused && now() >= trust_pauses_from;
                if enqueue(process, number, Duration::ZERO).is_some() && trusted {
                    std::thread::sleep(ms(30));
                    ledger.note(Fact::HeldUntilNow, number, 0);
                }
                while process.call(|| plain.resume()).is_err() {
                    trust_pauses_from = now() + nanos(RESUME_IN_FLIGHT);
                }
            }
            1 => drop(process.call(|| plain.retry_dead()).map(|count| ledger.note(Fact::Revived, number, count))),
            2 | 3 => drop(enqueue(process, number, Duration::ZERO).map(|id| await_outcome(process, number, id, false))),
            _ => cancel(process, number, ms(random.u64(..3) * 5)),
        }
        std::thread::sleep(ms(50));
    }
}

fn enqueue(process: &Process, number: Number, delay: Duration) -> Option<TaskId> {
    let task = number.task().keep(NEVER).priority(1).delay(delay);
    let id = process.call(|| process.plain.enqueue(task)).ok()?.id();
    process.ledger.note(Fact::Confirmed, number, id.get() as u64);
    Some(id)
}

/// The delay is so short that the cancellation races the claim and the ack.
fn cancel(process: &Process, number: Number, delay: Duration) {
    let Some(id) = enqueue(process, number, delay) else { return };
    std::thread::sleep(ms(5));
    match process.call(|| process.broker.cancel(id)) {
        Ok(cancelled) => {
            if cancelled {
                process.ledger.note(Fact::Cancelled, number, 0);
            }
            await_outcome(process, number, id, cancelled);
        }
        Err(_) => process.ledger.note(Fact::MaybeCancelled, number, 0),
    }
}

fn await_outcome(process: &Process, number: Number, id: TaskId, cancelled: bool) {
    let expected = if cancelled { Outcome::Cancelled } else { Outcome::Done(number.0.to_be_bytes().into()) };
    if let Ok(Some(outcome)) = process.call(|| process.broker.wait(id, TIMEOUT)) {
        process.ledger.note(Fact::Awaited, number, u64::from(outcome == expected));
    }
}
