//! The processes of a run, each behind a proxy of its own.

use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Result, bail};
use rustix::process::{Pid, Signal, kill_process};

use crate::ledger::{Ledger, now};
use crate::plan::Plan;
use crate::process::{Brief, Role, SEATS};
use crate::support::proxy::Proxy;

/// Dropping it kills its process.
pub struct Seat {
    pub proxy: Proxy,
    brief: Brief,
    command: Command,
    child: Child,
}

/// Starts a copy of this program, with `arguments`, for each seat.
pub fn start(plan: Plan, server_port: u16, directory: &Path, arguments: &[&str]) -> Result<Vec<Seat>> {
    let began = now();
    let start = |seat| {
        Ledger::open(directory, seat)?;
        let proxy = Proxy::start(server_port);
        let brief = Brief { plan, seat, began, proxy_port: proxy.port(), server_port, directory: directory.into() };
        let mut command = Command::new(std::env::current_exe()?);
        brief.hand_to(command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::null()));
        Ok(Seat { child: command.spawn()?, proxy, brief, command })
    };
    (0..SEATS.len()).map(start).collect()
}

impl Seat {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }

    /// Sends SIGKILL, and starts another process in its place.
    pub fn replace(&mut self) -> Result<()> {
        self.check_alive()?;
        self.child.kill()?;
        self.child.wait()?;
        self.child = self.command.spawn()?;
        Ok(())
    }

    pub fn check_alive(&mut self) -> Result<()> {
        match self.child.try_wait()? {
            Some(status) => bail!("the {:?} in seat {} ended by itself: {status}", self.role(), self.brief.seat),
            None => Ok(()),
        }
    }

    pub fn is_still_enqueueing(&self) -> bool {
        matches!(self.role(), Role::Producer | Role::Operator) && !self.brief.done_marker().exists()
    }

    fn role(&self) -> Role {
        SEATS[self.brief.seat].0
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        drop((self.child.kill(), self.child.wait()));
    }
}
