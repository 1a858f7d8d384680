//! What the worker does on a signal.

use std::sync::Arc;

use anyhow::{Context, Result};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::control::Control;
use super::printer::Printer;
use crate::time;

/// Starts a thread on which the first SIGINT or SIGTERM drains the worker, and the second halts it.
pub fn obey(control: Arc<Control>, printer: Printer) -> Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM]).context("cannot handle signals")?;
    let obey = move || {
        for (earlier, _) in signals.forever().enumerate() {
            if earlier == 0 {
                control.drain();
                let grace = time::brief(control.grace);
                printer.say(format_args!("stopping: running jobs have {grace}; signal again to stop at once"));
            } else {
                control.halt();
            }
        }
    };
    std::thread::Builder::new().name("signals".into()).spawn(obey).context("cannot handle signals")?;
    Ok(())
}
