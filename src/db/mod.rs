//! The connection pool. Each connection has its own thread, because the driver cannot be interrupted and
//! callers must be able to give up at their deadlines.

mod connect;
mod connection;
mod driver;
mod json;
mod params;
mod pool;
mod prepared;
mod retry;

#[cfg(all(unix, feature = "local"))]
pub(crate) use connect::PRIVATE_SOCKET_PREFIX;
pub(crate) use connect::{Connector, Dialer, StuckThreads, Target};
pub(crate) use connection::{Connection, column, quote_identifier};
pub(crate) use driver::Reply;
pub use driver::{Executor, Transactional};
pub(crate) use json::JsonObject;
pub(crate) use params::{Param, Params};
pub(crate) use pool::{Batcher, Pool, Statement, Urgency};
pub(crate) use retry::{Deadline, Retry, STALL};
