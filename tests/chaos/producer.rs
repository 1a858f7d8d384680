//! Enqueues its share of the tasks, one batch after another.

use std::time::Duration;

use anyhow::Result;

use crate::ledger::{self, Entry, Fact, nanos, now};
use crate::plan::{BATCH, Number, PRODUCERS};
use crate::process::Process;

pub fn produce(process: &Process) -> Result<()> {
    let Process { config, ledger, plain, keyed, .. } = process;
    // It carries on from where this participant's last process was killed.
    let (mut serial, mut confirmed) = (0, 0);
    for entry in ledger::read(&config.directory, config.participant)? {
        match entry.fact {
            Fact::Offered => serial = entry.number.serial() + BATCH,
            Fact::Confirmed => confirmed += 1,
            _ => {}
        }
    }

    let share = config.plan.tasks.div_ceil(PRODUCERS);
    while confirmed < share {
        let due = config.began + nanos(config.plan.span().mul_f64(confirmed as f64 / share as f64));
        std::thread::sleep(Duration::from_nanos(due.saturating_sub(now())));

        let numbers =
            Vec::from_iter((serial..serial + BATCH).map(|serial| Number::new(config.participant as u64, serial)));
        serial += BATCH;
        ledger.note(Fact::Offered, numbers[0], 0);
        let messages = Vec::from_iter(numbers.iter().filter_map(|n| Some((n.key()?.to_string(), n.task()))));
        let sent = process.call(|| match messages.is_empty() {
            true => plain.enqueue_many(numbers.iter().map(|number| number.task())),
            false => keyed.enqueue_many(messages),
        });
        match sent {
            Ok(sent) => {
                let ids = sent.iter().map(|sent| sent.id().get() as u64);
                ledger.note_all(numbers.iter().zip(ids).map(|(&number, id)| Entry::new(Fact::Confirmed, number, id)));
                confirmed += BATCH;
            }
            Err(error) if error.is_transient() => {
                ledger.note_all(numbers.iter().map(|&number| Entry::new(Fact::Refused, number, 0)));
            }
            Err(_) => {}
        }
    }
    Ok(())
}
