//! Sends statements to one schema. Each folder above this one adds its own statements to [`Store`].

mod schema;

pub(crate) use schema::{FORMAT, Schema};

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::db::{Connection, Deadline, Pool, Retry, Urgency};
use crate::error::{Error, Result};
use crate::parts::Parts;
use crate::task::EnqueueHook;
use crate::time::after;

pub(crate) struct Store {
    pub schema: Schema,
    pub pool: Arc<Pool>,
    /// What the statements of other folders keep between calls, such as their batchers.
    pub parts: Parts,
    pub enqueue_hooks: Vec<EnqueueHook>,
    pub timeout: Duration,
    grace: Duration,
    closed: AtomicBool,
    writes: AtomicU64,
}

impl Store {
    pub fn new(
        schema: Schema,
        pool: Arc<Pool>,
        enqueue_hooks: Vec<EnqueueHook>,
        timeout: Duration,
        grace: Duration,
    ) -> Self {
        Self {
            schema,
            pool,
            parts: Parts::default(),
            enqueue_hooks,
            timeout,
            grace,
            closed: false.into(),
            writes: 0.into(),
        }
    }

    /// The deadline of a call that takes no timeout.
    pub fn default_deadline(&self) -> Deadline<'static> {
        self.deadline_at(after(Instant::now(), self.timeout))
    }

    pub fn deadline_at(&self, deadline: Instant) -> Deadline<'static> {
        Deadline { deadline, grace: self.grace, interrupt: None }
    }

    /// Refuses new work from now on. Held tasks can still settle and renew.
    pub fn close(&self) {
        self.closed.store(true, Relaxed);
        self.pool.wind_down();
    }

    pub fn check_open(&self) -> Result<()> {
        if self.closed.load(Relaxed) { Err(Error::closed()) } else { Ok(()) }
    }

    pub fn check_schema(&self, limit: Deadline<'_>) -> Result<()> {
        self.call(limit, Retry::Harmless, Schema::check)
    }

    /// Opens a connection, unless one is open.
    pub fn reach(&self, limit: Deadline<'_>) -> Result<()> {
        self.call(limit, Retry::Harmless, |_, _| Ok(()))
    }

    /// Counts this broker's writes. A cached read is out of date once the count has changed.
    pub fn writes(&self) -> u64 {
        self.writes.load(Relaxed)
    }

    /// Counts a write, and passes its result through.
    pub fn wrote<T>(&self, result: T) -> T {
        self.writes.fetch_add(1, Relaxed);
        result
    }

    /// Runs `body` on a pooled connection, unless the broker is closed.
    pub fn call<T: Send + 'static>(
        &self,
        deadline: Deadline<'_>,
        retry: Retry,
        body: impl Fn(&Schema, &mut Connection) -> Result<T> + Send + Sync + 'static,
    ) -> Result<T> {
        self.call_with_doubt(deadline, retry, move |schema, connection, _| body(schema, connection))
    }

    /// Like [`call`](Self::call), but also tells `body` whether an earlier try may have committed.
    pub fn call_with_doubt<T: Send + 'static>(
        &self,
        deadline: Deadline<'_>,
        retry: Retry,
        body: impl Fn(&Schema, &mut Connection, bool) -> Result<T> + Send + Sync + 'static,
    ) -> Result<T> {
        self.check_open()?;
        let schema = self.schema.clone();
        self.pool.run(deadline, retry, Urgency::Normal, move |connection, in_doubt| body(&schema, connection, in_doubt))
    }
}

/// Collects one optional field of the items into an array. It is NULL if no item has the field, which keeps
/// statements small.
pub(crate) fn sparse<'a, I: 'a, T>(items: &[&'a I], option: impl Fn(&'a I) -> Option<T>) -> Option<Vec<Option<T>>> {
    items.iter().any(|item| option(item).is_some()).then(|| items.iter().map(|item| option(item)).collect())
}

/// Splits the results of a shared statement into one reply for each request.
pub(crate) fn split_replies<I, T>(requests: &[&Vec<I>], results: impl IntoIterator<Item = T>) -> Vec<Vec<T>> {
    let mut results = results.into_iter();
    requests.iter().map(|request| results.by_ref().take(request.len()).collect()).collect()
}
