//! Connections, on threads of their own, so that callers can always keep a deadline.

mod connection;
mod conninfo;
mod dial;
mod lane;
mod passfile;
mod patience;
mod pool;
mod stuck;
mod target;
#[cfg(feature = "tls")]
mod tls;

pub(crate) use connection::{Connection, Param, column, query, quote_identifier};
pub(crate) use dial::{Connector, Dialer};
pub(crate) use lane::{Lane, Statement};
pub(crate) use patience::{Limit, Repeat, STALL};
pub(crate) use pool::{Pool, Urgency};
pub(crate) use stuck::{StuckThreads, spawn};
pub(crate) use target::Target;
