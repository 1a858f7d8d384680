//! What the worker does on a signal.

use std::ffi::c_int;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP};
use signal_hook::iterator::Signals;

use super::groups::Groups;
use crate::jobs::control::Control;
use crate::jobs::streams::printer::Printer;
use crate::time;

/// A signal that repeats within this time is one request to stop: `timeout` signals both its command and the
/// command's process group.
const REPEAT_WINDOW: Duration = Duration::from_millis(100);

/// Starts the thread that handles signals.
pub fn obey(control: Arc<Control>, printer: Printer, groups: Arc<Groups>) -> Result<()> {
    let mut signals = Signals::new(handled()).context("cannot handle signals")?;
    let obey = move || {
        let (mut received, mut was_asked_to_stop) = (Vec::new(), false);
        loop {
            match received.pop() {
                None => received.extend(signals.wait()),
                Some(SIGTSTP) => groups.suspend(),
                Some(SIGHUP) => control.drain_within(Duration::ZERO),
                Some(signal @ (SIGINT | SIGTERM)) if !was_asked_to_stop => {
                    was_asked_to_stop = true;
                    control.drain();
                    std::thread::sleep(REPEAT_WINDOW);
                    received.extend(signals.pending().filter(|&other| other != signal));
                    let grace = time::brief(control.grace);
                    let message = format!("stopping: running jobs have {grace}; signal again to stop at once");
                    control.unless_ended(|| printer.say(message));
                }
                Some(_) => control.halt(),
            }
        }
    };
    std::thread::Builder::new().name("signals".into()).spawn(obey).context("cannot handle signals")?;
    Ok(())
}

/// The signals that the worker handles. A terminal's signal that the parent ignores stays ignored, as `nohup` needs.
pub fn handled() -> Vec<c_int> {
    // Without /proc there is no safe way to ask. SIGHUP is then left alone, and the watchdog ends the jobs.
    let is_handled = |&signal: &c_int| !is_ignored(signal).unwrap_or(signal == SIGHUP);
    [SIGHUP, SIGQUIT, SIGTSTP].into_iter().filter(is_handled).chain([SIGINT, SIGTERM]).collect()
}

/// Gives SIGCHLD a handler if the parent ignored it. While it is ignored, the kernel discards every child's exit status.
pub fn keep_exit_statuses() -> Result<()> {
    if is_ignored(SIGCHLD).unwrap_or(true) {
        signal_hook::flag::register(SIGCHLD, Arc::default()).context("cannot handle signals")?;
    }
    Ok(())
}

/// Returns `None` on a system without `/proc`.
fn is_ignored(signal: c_int) -> Option<bool> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let mask = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok())?;
    Some(mask >> (signal - 1) & 1 == 1)
}
