//! What a check of the server and the schema finds.

use std::time::Duration;

use crate::error::{Error, Result};

/// What [`Broker::health`](crate::Broker::health) found.
#[derive(Clone, Debug)]
pub struct Health {
    pub(crate) server_version: String,
    pub(crate) encrypted: bool,
    pub(crate) local: bool,
    pub(crate) round_trip: Duration,
    pub(crate) schema: Result<()>,
    pub(crate) renamed_from: Option<String>,
}

impl Health {
    /// The server's version, as it reports it.
    pub fn server_version(&self) -> &str {
        &self.server_version
    }

    /// Whether the connection uses TLS.
    ///
    /// With a [connector](crate::BrokerBuilder::connector), this is what the server says of its end.
    pub fn is_encrypted(&self) -> bool {
        self.encrypted
    }

    /// Whether the connection is a Unix socket or goes to a loopback address.
    pub fn is_local(&self) -> bool {
        self.local
    }

    /// The time that one trivial statement took.
    pub fn round_trip(&self) -> Duration {
        self.round_trip
    }

    /// Why this library cannot use the schema, with the cure; `None` if it can.
    pub fn schema_problem(&self) -> Option<&Error> {
        self.schema.as_ref().err()
    }

    /// The schema's former name, if it has been renamed. Its functions then still look for their tables there, and fail.
    pub fn schema_renamed_from(&self) -> Option<&str> {
        self.renamed_from.as_deref()
    }
}
