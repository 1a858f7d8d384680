//! The processes of a run, each behind a proxy of its own.

use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Result, bail};
use rustix::process::{Pid, Signal, kill_process};

use crate::database::Database;
use crate::ledger::{Ledger, now};
use crate::plan::Plan;
use crate::process::{Config, PARTICIPANTS, Role};
use crate::support::proxy::Proxy;

/// A child process and its proxy. Dropping it kills the process.
pub struct Participant {
    proxy: Option<Proxy>,
    config: Config,
    command: Command,
    child: Child,
}

/// Starts a copy of this program, with `arguments`, for each participant.
pub fn start(plan: Plan, database: &Database, directory: &Path, arguments: &[&str]) -> Result<Vec<Participant>> {
    let began = now();
    let start = |participant| {
        Ledger::open(directory, participant)?;
        let proxy = database.proxy();
        let url = proxy.as_ref().map_or_else(|| database.url(), Proxy::url);
        let config = Config { plan, participant, began, url, direct_url: database.url(), directory: directory.into() };
        let mut command = Command::new(std::env::current_exe()?);
        config.pass_to(command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::null()));
        Ok(Participant { child: command.spawn()?, proxy, config, command })
    };
    (0..PARTICIPANTS.len()).map(start).collect()
}

impl Participant {
    pub fn proxy(&self) -> &Proxy {
        self.proxy.as_ref().expect("only the participants of a single server have a proxy")
    }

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
            Some(status) => {
                bail!("the {:?} with number {} ended by itself: {status}", self.role(), self.config.participant)
            }
            None => Ok(()),
        }
    }

    pub fn is_still_enqueueing(&self) -> bool {
        matches!(self.role(), Role::Producer | Role::Features | Role::Operator) && !self.config.done_marker().exists()
    }

    fn role(&self) -> Role {
        PARTICIPANTS[self.config.participant].0
    }
}

impl Drop for Participant {
    fn drop(&mut self) {
        drop((self.child.kill(), self.child.wait()));
    }
}
