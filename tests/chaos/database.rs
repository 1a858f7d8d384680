//! The server or cluster that a run uses.

use anyhow::Result;
use pgwake::postgres::{Client, NoTls};

use crate::patroni::Patroni;
use crate::plan::Topology;
use crate::support::proxy::Proxy;
use crate::support::server::Server;

pub enum Database {
    Single(Server),
    Cluster(Patroni),
}

impl Database {
    pub fn start(topology: Topology) -> Result<Self> {
        Ok(match topology {
            // A stalled proxy keeps the connections of a killed process open. A stopping server waits for a connection
            // that has not logged in, so one behind a stalled proxy would hold up a crash for the default of a minute.
            Topology::Single => Self::Single(Server::start(&["max_connections = 300", "authentication_timeout = 5"])),
            Topology::Synchronous => Self::Cluster(Patroni::start(true)?),
            Topology::Asynchronous => Self::Cluster(Patroni::start(false)?),
        })
    }

    pub fn url(&self) -> String {
        match self {
            Self::Single(server) => server.url(),
            Self::Cluster(cluster) => cluster.url(),
        }
    }

    pub fn client(&self) -> Result<Client> {
        Ok(Client::connect(&self.url(), NoTls)?)
    }

    /// Starts a proxy for one participant. A cluster's participants connect to its hosts directly.
    pub fn proxy(&self) -> Option<Proxy> {
        match self {
            Self::Single(server) => Some(Proxy::start(server.port())),
            Self::Cluster(_) => None,
        }
    }
}
