//! Connections, on threads of their own, so that callers can always keep a deadline.

mod batcher;
mod connection;
mod conninfo;
mod dial;
mod passfile;
mod pool;
mod retry;
mod stuck;
mod target;
#[cfg(feature = "tls")]
mod tls;

pub(crate) use batcher::{Batcher, Statement};
pub(crate) use connection::{Connection, Param, column, query, quote_identifier};
pub(crate) use dial::{Connector, Dialer};
pub(crate) use pool::{Pool, Urgency};
pub(crate) use retry::{Deadline, Retry, STALL};
pub(crate) use stuck::StuckThreads;
pub(crate) use target::Target;
