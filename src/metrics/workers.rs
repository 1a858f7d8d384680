//! The list of workers, from their heartbeats.

use std::time::SystemTime;

use crate::admin::TaskInfo;
use crate::broker::Broker;
use crate::error::Result;
use crate::wake::WakeMode;

/// A [`Worker`](crate::Worker) of any process, as of its last heartbeat.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WorkerInfo {
    pub(crate) name: String,
    pub(crate) host: String,
    pub(crate) pid: u32,
    pub(crate) version: String,
    pub(crate) label: Option<String>,
    pub(crate) queues: Vec<String>,
    pub(crate) threads: usize,
    pub(crate) busy_threads: usize,
    pub(crate) wake_mode: WakeMode,
    pub(crate) started_at: SystemTime,
    pub(crate) seen_at: SystemTime,
    pub(crate) is_alive: bool,
}

impl WorkerInfo {
    /// `host:pid`, as on the [tasks that it holds](crate::TaskInfo::worker). The workers of one process share it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its machine's name.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// The version of pgwake that it runs.
    pub fn version(&self) -> &str {
        &self.version
    }

    /// The label that it was given, such as the application's release.
    pub fn label(&self) -> Option<&str> {
        self.label.as_deref()
    }

    /// The names of its queues of both kinds, in order.
    pub fn queues(&self) -> &[String] {
        &self.queues
    }

    /// The handlers that it can run at once.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// The handlers that were running, or 0 if it is dead.
    pub fn busy_threads(&self) -> usize {
        self.busy_threads
    }

    /// Whether notifications reached it.
    pub fn wake_mode(&self) -> WakeMode {
        self.wake_mode
    }

    /// When it started.
    pub fn started_at(&self) -> SystemTime {
        self.started_at
    }

    /// When it last sent a heartbeat.
    pub fn seen_at(&self) -> SystemTime {
        self.seen_at
    }

    /// False after a minute of silence: it has crashed, or cannot reach the database.
    pub fn is_alive(&self) -> bool {
        self.is_alive
    }
}

impl Broker {
    /// Whether `task` is held by a process whose workers have all fallen silent. It runs again when its lease ends.
    pub fn is_holder_dead(&self, task: &TaskInfo) -> Result<bool> {
        let Some(holder) = task.worker() else { return Ok(false) };
        let workers = Vec::from_iter(self.workers()?.into_iter().filter(|worker| worker.name == holder));
        Ok(!workers.is_empty() && workers.iter().all(|worker| !worker.is_alive))
    }

    /// The workers of all processes, ordered by host and process.
    ///
    /// One that shuts down leaves the list when its last handler has ended. One that falls silent is marked as dead after a minute,
    /// and dropped after an hour. Threads that fetch on their own are not listed.
    pub fn workers(&self) -> Result<Vec<WorkerInfo>> {
        self.store().workers().map_err(|error| error.context("listing workers"))
    }
}
