//! The heartbeats of a broker's workers. They ride on the maintenance statement, so they cost no statement of
//! their own until a worker leaves.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use postgres::types::Type;

use crate::db::{Connection, Deadline, Params, Retry, Urgency};
use crate::host::process_name;
use crate::random::random_bits;
use crate::store::Store;
use crate::time::to_seconds;

/// How often a heartbeat that has not changed is stored again. The view `workers` allows a minute of silence.
const REPEAT_AFTER: Duration = Duration::from_secs(5);

/// The most heartbeats in one statement, which keeps it within the protocol's limit on parameters.
const MAX_AT_ONCE: usize = 1000;

/// How long after its start a worker may be polling only because its listener has not been verified yet.
const LISTENER_START: Duration = Duration::from_secs(3);

/// The longest that a worker waits to leave the list. If it gives up, it is marked as dead a minute later.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(1);

/// What a worker says about itself.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct WorkerStatus {
    pub label: Option<String>,
    pub plain_queues: Vec<String>,
    pub keyed_queues: Vec<String>,
    pub threads: usize,
    pub busy_threads: usize,
    pub is_listening: bool,
}

/// Reads a worker's status, which is `None` once the worker is gone.
type StatusSource = Box<dyn Fn() -> Option<WorkerStatus> + Send + Sync>;

#[derive(Default)]
pub(super) struct Heartbeats {
    /// Keyed by a number that each worker chooses for itself.
    workers: Mutex<HashMap<usize, Listed>>,
    /// Held while a statement is in flight, so that a heartbeat cannot bring back a worker that has left.
    sending: Mutex<()>,
    /// The count of similar workers in the reply to the last heartbeat.
    pub similar_workers: AtomicU32,
}

struct Listed {
    /// The row's id. Two brokers of one worker may share a schema, so the worker's own number would not do.
    id: i64,
    started_at: Instant,
    source: StatusSource,
    last_sent: Option<(WorkerStatus, Instant)>,
}

pub(super) struct Heartbeat {
    id: i64,
    uptime: Duration,
    status: WorkerStatus,
}

impl Heartbeats {
    /// The heartbeats that are due, and a guard to hold until they have been sent.
    pub fn take_due(&self) -> (Vec<Heartbeat>, MutexGuard<'_, ()>) {
        let (sending, now) = (self.sending.lock(), Instant::now());
        let take = |listed: &mut Listed| {
            let status = (listed.source)()?;
            if listed.last_sent.as_ref().is_some_and(|(last, at)| *last == status && now < *at + REPEAT_AFTER) {
                return None;
            }
            listed.last_sent = Some((status.clone(), now));
            Some(Heartbeat { id: listed.id, uptime: now.saturating_duration_since(listed.started_at), status })
        };
        (self.workers.lock().values_mut().filter_map(take).take(MAX_AT_ONCE).collect(), sending)
    }

    /// Whether a worker has only just started, and its wake mode is worth reporting again in a moment.
    pub fn is_settling(&self) -> bool {
        let is_polling = |listed: &Listed| listed.last_sent.as_ref().is_some_and(|(status, _)| !status.is_listening);
        self.workers.lock().values().any(|listed| is_polling(listed) && listed.started_at.elapsed() < LISTENER_START)
    }
}

/// An SQL expression that stores the heartbeats, and gives the least of their counts of similar workers.
pub(super) fn heartbeat_call<'a>(params: &mut Params<'a>, heartbeats: &'a [Heartbeat]) -> String {
    if heartbeats.is_empty() {
        return "NULL::integer".into();
    }
    let count = |count: usize| i32::try_from(count).unwrap_or(i32::MAX);
    let rows = Vec::from_iter(heartbeats.iter().map(|Heartbeat { id, uptime, status }| {
        let arguments = [
            params.add(id, Type::INT8),
            params.add(process_name(), Type::TEXT),
            params.add(env!("CARGO_PKG_VERSION"), Type::TEXT),
            params.add(&status.label, Type::TEXT),
            params.add(&status.plain_queues, Type::TEXT_ARRAY),
            params.add(&status.keyed_queues, Type::TEXT_ARRAY),
            params.add(count(status.threads), Type::INT4),
            params.add(count(status.busy_threads), Type::INT4),
            params.add(status.is_listening, Type::BOOL),
            params.add(to_seconds(*uptime), Type::FLOAT8),
        ];
        format!("pgwake.store_heartbeat({})", arguments.join(", "))
    }));
    format!("least({})", rows.join(", "))
}

impl Store {
    pub(super) fn heartbeats(&self) -> &Heartbeats {
        self.parts.get_or_init(Heartbeats::default)
    }

    /// How many workers have a free thread and the same queues as this broker's, as of the last heartbeat.
    pub fn similar_workers(&self) -> u32 {
        self.heartbeats().similar_workers.load(Relaxed)
    }

    /// Lists a worker from the next round of maintenance on.
    pub fn list_worker(&self, worker: usize, source: impl Fn() -> Option<WorkerStatus> + Send + Sync + 'static) {
        let id = (random_bits() >> 1).cast_signed();
        let listed = Listed { id, started_at: Instant::now(), source: Box::new(source), last_sent: None };
        self.heartbeats().workers.lock().entry(worker).or_insert(listed);
    }

    /// Takes a worker off the list, also after the broker was closed. It gives up at `latest`, or after a second.
    pub fn unlist_worker(&self, worker: usize, latest: Instant) {
        let end = latest.min(Instant::now() + LEAVE_TIMEOUT);
        let _sending = self.heartbeats().sending.try_lock_until(end);
        let Some(Listed { id, last_sent: Some(_), .. }) = self.heartbeats().workers.lock().remove(&worker) else {
            return;
        };
        let (schema, now) = (self.schema.clone(), Instant::now());
        let delete = move |connection: &mut Connection, _| {
            schema.query(connection, "SELECT pgwake.remove_heartbeat($1)", &[(&id, Type::INT8)]).map(drop)
        };
        let deadline = Deadline { deadline: now, grace: end.saturating_duration_since(now), interrupt: None };
        if let Err(error) = self.pool.run(deadline, Retry::Harmless, Urgency::Normal, delete) {
            log::debug!("the worker stays on the list of workers for now: {error}");
        }
    }
}
