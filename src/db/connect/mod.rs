//! Opens connections as libpq does: from a connection string, the environment and the user's files.

mod conninfo;
mod dial;
mod keywords;
mod os_user;
mod passfile;
mod service;
mod stuck;
mod target;
#[cfg(feature = "tls")]
mod tls;
mod tls_options;
mod warnings;

pub(crate) use dial::{Connector, Dialer};
#[cfg(all(unix, feature = "local"))]
pub(crate) use keywords::PRIVATE_SOCKET_PREFIX;
pub(crate) use stuck::StuckThreads;
pub(crate) use target::Target;
