//! The connection pool. Each connection has its own thread, because the driver cannot be interrupted and
//! callers must be able to give up at their deadlines.

mod batcher;
mod connection;
mod conninfo;
mod dial;
mod keywords;
mod os_user;
mod params;
mod passfile;
mod pool;
mod prepared;
mod reply;
mod retry;
mod run;
mod service;
mod stuck;
mod target;
#[cfg(feature = "tls")]
mod tls;
mod tls_options;
mod warnings;

pub(crate) use batcher::{Batcher, Statement};
pub(crate) use connection::{Connection, Param, column, query, quote_identifier};
pub(crate) use dial::{Connector, Dialer};
pub(crate) use params::Params;
pub(crate) use pool::{Pool, Urgency};
pub(crate) use retry::{Deadline, Retry, STALL};
pub(crate) use stuck::StuckThreads;
pub(crate) use target::Target;
