//! Deals with what earlier processes left of a run.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use pgwake::postgres::types::Type;
use pgwake::{Broker, Limits, State, Worker};
use rustix::io::Errno;
use rustix::process::{Pid, getpid, test_kill_process};

use crate::text;
use crate::work::runner::Runner;
use crate::work::sql::Sql;

/// How often an idle runner checks for dead processes. A check reads all unfinished tasks, so in a large run the
/// pause grows to `PAUSE_FACTOR` times the check's duration.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const PAUSE_FACTOR: u32 = 20;

/// Each lease of the queue, with its holder as `host:pid` and whether it is older than the server process.
const LEASES: &str = "
    SELECT id, token, worker, started_at < pg_postmaster_start_time() FROM {schema}.work
    WHERE queue = $1 AND NOT keyed AND token IS NOT NULL AND worker IS NOT NULL AND started_at IS NOT NULL";

/// A release refunds the attempt. The token makes it do nothing to a task that was claimed again meanwhile.
const RELEASE: &str = "
    SELECT {schema}.settle_one(id, token, 'release', 0, NULL, NULL, false) FROM unnest($1, $2) lease (id, token)";

/// The dedup keys of finished tasks are the record of what the run has done.
const FORGET: &str = "DELETE FROM {schema}.dedup WHERE queue = $1 AND finished";

pub struct Recovery {
    broker: Broker,
    sql: Sql,
    queue: String,
    is_private: bool,
    /// This machine's name as leases record it, where the system tells it.
    host: Option<String>,
}

impl Recovery {
    pub fn new(broker: &Broker, schema: &str, queue: &str, is_private: bool) -> Self {
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname").ok();
        let host = host.map(|name| name.trim().escape_default().collect());
        Self { broker: broker.clone(), sql: Sql::new(broker, schema), queue: queue.into(), is_private, host }
    }

    /// Before this process has claimed anything, a lease with its own process id is a dead predecessor's. That is
    /// usual in a container.
    pub fn release_leases_of_dead_processes(&mut self, is_starting: bool) -> Result<()> {
        let (mut ids, mut tokens) = (Vec::<i64>::new(), Vec::<i64>::new());
        for lease in self.sql.query(LEASES, &[(&self.queue, Type::TEXT)]).context("cannot list the run's leases")? {
            let is_dead = match self.local_process(lease.try_get(2)?) {
                Some(process) if process == getpid() => is_starting,
                // A private server outlives all its users, so after a reboot no process id needs to be trusted.
                _ if self.is_private && lease.try_get(3)? => true,
                process => process.is_some_and(has_exited),
            };
            if is_dead {
                ids.push(lease.try_get(0)?);
                tokens.push(lease.try_get(1)?);
            }
        }
        if !ids.is_empty() {
            let released = self.sql.query(RELEASE, &[(&ids, Type::INT8_ARRAY), (&tokens, Type::INT8_ARRAY)]);
            released.context("cannot release the leases of a dead process")?;
        }
        Ok(())
    }

    /// The process that `holder` names, if it is on this machine.
    fn local_process(&self, holder: &str) -> Option<Pid> {
        let (host, pid) = holder.rsplit_once(':')?;
        let is_here = self.host.as_ref().map_or(self.is_private, |here| here == host);
        Pid::from_raw(pid.parse().ok().filter(|&pid| is_here && pid > 0)?)
    }

    /// Starts a thread that takes over from other processes of this machine that die during the run.
    pub fn keep_releasing(mut self, runner: &Arc<Runner>, worker: &Worker, threads: usize) -> Result<()> {
        let (control, worker, mut pause) = (runner.control.clone(), worker.clone(), CHECK_INTERVAL);
        let release = move || {
            while !control.stops_within(pause) {
                let began = Instant::now();
                if worker.snapshot().busy() < threads {
                    // The worker reports an outage, and the next check tries again.
                    drop(self.release_leases_of_dead_processes(false));
                }
                pause = CHECK_INTERVAL.max(began.elapsed() * PAUSE_FACTOR);
            }
        };
        std::thread::Builder::new().name("recovery".into()).spawn(release).context("cannot start a thread")?;
        Ok(())
    }

    /// Deletes the run's tasks, its limits and its record of what is done.
    pub fn forget_run(&mut self) -> Result<()> {
        let queue = self.broker.queue(&self.queue)?;
        let running = queue.info()?.running();
        ensure!(running == 0, "another process is running {} of this run; stop it before --fresh", text::jobs(running));
        // The record goes first. Otherwise an interruption here would leave deleted failures recorded as done.
        self.sql.query(FORGET, &[(&self.queue, Type::TEXT)]).context("cannot forget the run")?;
        for state in [State::Scheduled, State::Ready, State::Dead, State::Cancelled] {
            queue.purge(state)?;
        }
        Ok(queue.set_limits(Limits::new())?)
    }
}

/// A killed process stays a zombie until its parent reaps it.
fn has_exited(process: Pid) -> bool {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", process.as_raw_nonzero())).unwrap_or_default();
    let is_zombie = stat.rsplit_once(") ").is_some_and(|(_, fields)| fields.starts_with('Z'));
    is_zombie || test_kill_process(process) == Err(Errno::SRCH)
}
