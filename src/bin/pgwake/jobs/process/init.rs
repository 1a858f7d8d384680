//! A minimal init, for a worker that is the first process of a container.
//!
//! Process 1 inherits every orphan, and must reap it. A worker cannot wait for unknown children without also taking
//! its jobs' exit statuses, so process 1 only reaps and forwards signals, and the worker runs as its child.

use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, wait};
use signal_hook::consts::{SIGCHLD, SIGCONT};
use signal_hook::iterator::Signals;

/// In process 1, runs this command line again as a child, and exits as that does. In any other it does nothing.
pub fn run_if_first_process() -> Result<()> {
    if !getpid().is_init() {
        return Ok(());
    }
    let forwarded = super::signals::handled().into_iter().chain([SIGCONT]);
    let mut signals = Signals::new(forwarded.chain([SIGCHLD])).context("cannot handle signals")?;
    // Started through /proc/self/exe, the worker would appear in `ps` as "exe".
    let (program, mut arguments) = (std::env::current_exe(), std::env::args_os());
    let worker = program
        .and_then(|program| Command::new(program).arg0(arguments.next().unwrap_or_default()).args(arguments).spawn());
    let worker = Pid::from_child(&worker.context("cannot start the worker under process 1")?);
    for signal in signals.forever() {
        if let Some(signal) = Signal::from_named_raw(signal).filter(|&signal| signal != Signal::CHILD) {
            _ = kill_process(worker, signal);
        }
        while let Ok(Some((child, status))) = wait(WaitOptions::NOHANG) {
            if child == worker {
                std::process::exit(status.exit_status().or(status.terminating_signal().map(|n| 128 + n)).unwrap_or(1));
            }
        }
    }
    Ok(())
}
