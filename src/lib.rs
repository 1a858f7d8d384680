//! A blocking task queue on PostgreSQL. A thread calls [`fetch_blocking`](Queue::fetch_blocking) and
//! sleeps until a notification brings work. When it cannot listen, it polls with backoff.
//!
//! ```no_run
//! use std::time::Duration;
//!
//! fn main() -> pgwake::Result<()> {
//!     let broker = pgwake::Broker::connect("postgres://localhost/app")?;
//!     broker.migrate()?;
//!     let emails = broker.queue("emails")?;
//!     emails.enqueue("ann@example.com")?;
//!     while let Some(task) = emails.fetch_blocking(Duration::from_secs(5))? {
//!         println!("mailing {}", String::from_utf8_lossy(task.payload()));
//!         task.ack()?;
//!     }
//!     Ok(())
//! }
//! ```
//!
//! # Who needs what
//!
//! Most services need only the first table.
//!
//! ## To enqueue and run tasks
//!
//! | To | Use |
//! |---|---|
//! | connect and migrate | [`Broker`], [`BrokerBuilder`] |
//! | enqueue | [`Queue`], [`NewTask`], which gives an [`Enqueued`] with its [`TaskId`] |
//! | run handlers, with renewal, retries and shutdown | [`Worker`], whose handler takes a [`Task`] and may return a [`Failure`] |
//! | pass each kind of job to its own handler | [`Router`], and `Job` with the `json` feature |
//! | react to an error | [`Error`], [`ErrorKind`] |
//!
//! ## For more kinds of work
//!
//! | To | Use |
//! |---|---|
//! | keep each key's messages in order | [`KeyedQueue`], [`Batch`], [`Message`] |
//! | commit your writes or the next tasks with the ack | [`Claim::ack_transaction`], [`PerThread`], [`Claim::follow_up`], [`Envelope`] |
//! | use your own connection, of Diesel or any other driver | [`Executor`], [`Transactional`], [`EnqueueStatement`] |
//! | handle many tasks in one call | [`BulkHandler`], [`BulkFailures`] |
//! | wait for a result | [`Broker::wait`], [`Outcome`] |
//! | survive crashes, sleep for days, wait for a webhook | [`Task::step_bytes`] and the other steps, [`Broker::resolve`], [`GroupOutcome`], [`StepInfo`] |
//! | run a task after others | [`NewGroup`], [`Group`], [`GroupInfo`] |
//! | debounce or move a task | [`OnDuplicate`], [`Reschedule`] |
//! | enqueue periodically | [`Schedule`], [`Periodic`], [`MissedTicks`], [`ScheduleInfo`] |
//! | limit a queue or its tenants | [`Limits`], [`TenantLimits`], [`Rate`] |
//!
//! ## To tune, watch and test a worker
//!
//! | To | Use |
//! |---|---|
//! | share threads between queues | [`PoolBuilder`], [`QueueOptions`], [`Pollers`], [`Backoff`] |
//! | feed logs, traces and metrics | [`Event`], [`Ending`], [`HandlerCall`], [`Snapshot`] |
//! | stop a long handler, and resume it | [`Stop`], [`Progress`] |
//! | test handlers | [`Task::detached`], [`DetachedBuilder`], [`Queue::drain_inline`], and `LocalServer` with the `local` feature |
//!
//! ## To operate queues
//!
//! | To | Use |
//! |---|---|
//! | count one queue, or all | [`Queue::info`], [`Broker::queues`], [`QueueInfo`]; for anything that refreshes itself, the estimates of [`Broker::overview`] |
//! | read only the backlog and the rates | [`Queue::describe`], [`Stats`] |
//! | find tasks | [`Broker::search`], [`Filter`], [`Page`], [`TaskInfo`], [`State`] |
//! | learn why a task waits or has failed | [`WaitReason`], [`HeldBack`], [`Attempt`], [`FailureReport`] |
//! | retry, cancel or purge many tasks | [`Broker::bulk`], [`BulkAction`], [`BulkOperation`] |
//! | monitor | [`Health`], [`WorkerInfo`], [`JobMetrics`], [`Series`], [`TenantLoad`], and `Dashboard` with the `web` feature |
//!
//! ## To write your own consumer
//!
//! | To | Use |
//! |---|---|
//! | fetch and settle by hand | [`Queue::fetch_blocking`], [`Claim`], [`Failed`] |
//! | ack in another driver's transaction | [`Claim::begin_external_ack`], [`Receipt`] |
//! | wait in a `select!`, or on a table of your own | [`Watch`], [`Signal`] |
//! | choose how many threads fetch | [`Scaler`], [`PollInfo`] |
//! | write code for both kinds of queue | [`Kind`], [`Plain`], [`Keyed`], [`Handler`] |
//!
//! # Promises
//!
//! - Delivery is at least once. An enqueue or ack that returned `Ok` is committed and flushed.
//! - A holder whose task was claimed again or cancelled can no longer settle it.
//! - Every call returns by its timeout plus a [grace](BrokerBuilder::grace), whatever the network does.
//!   Those that change any number of tasks, such as [`Queue::purge`], have that long for each step.
//!   Calls that end in `_in` run on your connection, so their time and their commit are yours.
//! - A notification is a hint. With every one lost, all work still gets done.
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `tls` | TLS on rustls, with libpq's `sslmode`, `sslrootcert`, `sslcert` and `sslkey` |
//! | `json` | typed payloads and jobs, through serde; it turns on `anyhow` |
//! | `anyhow` | a permanent cause stays permanent under `anyhow`'s context |
//! | `diesel` | the calls that end in `_in`, and `ack_transaction`, take Diesel's `PgConnection` |
//! | `cron` | schedules by cron expression and time zone |
//! | `local` | `LocalServer`, a private PostgreSQL for tests and tools, on Unix |
//! | `web` | `Dashboard`, the web dashboard with `/metrics` and `/healthz` |
//! | `cli` | the `pgwake` command |

#![deny(missing_docs, missing_debug_implementations)]
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod admin;
mod backoff;
mod bounds;
mod broker;
mod claim;
mod db;
mod enqueue;
mod error;
mod group;
mod holder;
mod host;
mod lease;
mod limits;
#[cfg(all(feature = "local", unix))]
mod local;
mod metrics;
#[cfg(feature = "web")]
#[doc(hidden)]
pub mod parse;
mod parts;
mod random;
#[cfg(feature = "web")]
#[doc(hidden)]
pub mod runs;
mod schedule;
mod schema;
mod settle;
mod steps;
mod store;
mod task;
mod testing;
mod thread;
mod time;
mod upkeep;
mod wake;
#[cfg(feature = "web")]
mod web;
mod worker;

pub use admin::{
    Attempt, BulkAction, BulkOperation, Correction, Cursor, FailureGroup, FailureReport, Filter, MAX_SEARCH_TASKS,
    Outcome, Page, QueueInfo, Reschedule, TaskInfo, WaitReason,
};
pub use backoff::Backoff;
pub use bounds::{MAX_ENQUEUE_BYTES, MAX_ENQUEUE_TASKS, MAX_NAME_BYTES, MAX_PAYLOAD_BYTES};
pub use broker::{Broker, BrokerBuilder, Keyed, KeyedQueue, Kind, Plain, Queue, Stats};
pub use claim::Watch;
pub use db::{Executor, Transactional};
pub use enqueue::EnqueueStatement;
pub use error::{Error, ErrorKind, Result, with_causes};
pub use group::{Group, GroupInfo, GroupState, NewGroup};
pub use lease::{Batch, Claim, PollInfo, Receipt, Stop, Task};
pub use limits::{HeldBack, HoldCause, Limits, Rate, TenantLimits, TenantLoad, TenantSettings};
#[cfg(all(feature = "local", unix))]
pub use local::LocalServer;
pub use metrics::{Histogram, JobMetrics, Series, SeriesPoint, TaskCounts, WorkerInfo};
pub use schedule::{MissedTicks, Periodic, Schedule, ScheduleInfo};
pub use schema::Health;
pub use steps::{GroupOutcome, MAX_STEP_BYTES, MAX_STEPS, StepInfo, StepKind};
pub use task::{
    Enqueued, Envelope, Failed, GroupId, MAX_HEADER_BYTES, MAX_HEADERS, Message, NewTask, OnDuplicate, Progress, State,
    TaskId,
};
pub use testing::{DetachedBuilder, InlineRun};
pub use wake::{Signal, WakeMode};
#[cfg(feature = "web")]
pub use web::{Dashboard, DashboardBuilder};
#[cfg(feature = "json")]
pub use worker::Job;
#[cfg(feature = "anyhow")]
pub use worker::Permanent;
pub use worker::{
    AnyHandler, BulkFailures, BulkHandler, Ending, Event, Failure, Handler, HandlerCall, Obstacle, PerThread, Pollers,
    PoolBuilder, QueueOptions, QueueSnapshot, Router, Scaler, Snapshot, Worker, WorkerBuilder,
};
pub use {crossbeam_channel, postgres};

/// The manual's listings, as doctests. Those of the tutorial are `examples/tutorial.rs`.
#[cfg(all(doctest, feature = "cron", feature = "json", feature = "local"))]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/guide.md")]
#[doc = include_str!("../docs/steps.md")]
#[doc = include_str!("../docs/groups.md")]
#[doc = include_str!("../docs/schedules.md")]
#[doc = include_str!("../docs/limits.md")]
#[doc = include_str!("../docs/connecting.md")]
struct Manual;
