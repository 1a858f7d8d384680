//! The only position that knows the tables. Their SQL is in `sql/`; this side calls its functions.

mod claim;
mod control;
mod enqueue;
mod inspect;
mod migrate;
mod scan_cursor;
mod schema;
mod settle;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

pub(crate) use claim::{ClaimOptions, ClaimRequest, Claimed, Claimer, Demand, PoisonPolicy};
pub use inspect::Cursor;
pub(crate) use migrate::migration_sql;
pub(crate) use schema::Schema;
pub use settle::Receipt;
pub(crate) use settle::{Action, SettleResult, Settlement};

use crate::db::{Batcher, Connection, Deadline, Pool, Retry, Urgency};
use crate::error::{Error, Result};
use crate::time::after;

pub(crate) struct Store {
    pub schema: Schema,
    pub pool: Arc<Pool>,
    timeout: Duration,
    grace: Duration,
    closed: AtomicBool,
    writes: AtomicU64,
    enqueues: Arc<Batcher<enqueue::Enqueuer>>,
    settlements: Arc<Batcher<settle::Settler>>,
}

impl Store {
    pub fn new(schema: Schema, pool: Arc<Pool>, timeout: Duration, grace: Duration) -> Self {
        Self {
            enqueues: Batcher::new(enqueue::Enqueuer(schema.clone()), Urgency::Normal),
            settlements: Batcher::new(settle::Settler(schema.clone()), Urgency::Normal),
            schema,
            pool,
            timeout,
            grace,
            closed: false.into(),
            writes: 0.into(),
        }
    }

    /// The limit of a call that takes no timeout.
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

    /// Changes whenever this broker has written, which outdates what it read before.
    pub fn writes(&self) -> u64 {
        self.writes.load(Relaxed)
    }

    fn wrote<T>(&self, result: T) -> T {
        self.writes.fetch_add(1, Relaxed);
        result
    }

    /// Runs a statement that is not shared.
    fn call<T: Send + 'static>(
        &self,
        limit: Deadline<'_>,
        repeat: Retry,
        body: impl Fn(&Schema, &mut Connection) -> Result<T> + Send + Sync + 'static,
    ) -> Result<T> {
        self.check_open()?;
        let schema = self.schema.clone();
        self.pool.call(limit, repeat, Urgency::Normal, move |connection| body(&schema, connection))
    }
}

/// One option of many items as an array, or NULL if no item has it. That keeps statements small.
fn sparse<'a, I: 'a, T>(items: &[&'a I], option: impl Fn(&'a I) -> Option<T>) -> Option<Vec<Option<T>>> {
    items.iter().any(|item| option(item).is_some()).then(|| items.iter().map(|item| option(item)).collect())
}

/// Deals the results of a shared statement back to its requests.
fn split_replies<I, T>(requests: &[&Vec<I>], results: impl IntoIterator<Item = T>) -> Vec<Vec<T>> {
    let mut results = results.into_iter();
    requests.iter().map(|request| results.by_ref().take(request.len()).collect()).collect()
}
