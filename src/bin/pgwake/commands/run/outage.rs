//! Waiting for the database.

use std::time::Duration;

use anyhow::Result;

use crate::exit;
use crate::jobs::control::Phase;
use crate::jobs::runner::Runner;

const RETRY_PAUSE: Duration = Duration::from_millis(200);

/// Repeats `call` until the database answers. Returns `None` if it has not when the runner reaches `last_phase`.
pub fn outlast<T>(runner: &Runner, last_phase: Phase, mut call: impl FnMut() -> Result<T>) -> Result<Option<T>> {
    let mut is_reported = false;
    loop {
        match call() {
            // A run that is stopping may have stopped its private server, which is no outage to report.
            Err(error) if is_outage(&error) && runner.control.phase() >= last_phase => return Ok(None),
            Err(error) if is_outage(&error) => {
                if !std::mem::replace(&mut is_reported, true) {
                    runner.printer.say(format_args!("the run is waiting for the database: {}", exit::describe(&error)));
                }
                std::thread::sleep(RETRY_PAUSE);
            }
            result => return result.map(Some),
        }
    }
}

pub fn is_outage(error: &anyhow::Error) -> bool {
    error.downcast_ref::<pgwake::Error>().is_some_and(pgwake::Error::is_transient)
}
