//! Which database to use, and how long to wait for it.

use std::time::Duration;

use anyhow::Result;
use pgwake::{Broker, BrokerBuilder};

/// Someone is waiting for a one-shot command, so it soon stops retrying a server that is down.
const RETRIES: Duration = Duration::from_secs(2);

/// A statement that is under way, such as a migration, gets much longer.
const STATEMENT: Duration = Duration::from_secs(28);

#[derive(clap::Args)]
#[command(next_help_heading = "Global options")]
pub struct Database {
    /// A URL or key=value pairs, as psql takes; the PG* variables fill in the rest
    #[arg(long, global = true, value_name = "URL", env = "DATABASE_URL", hide_env_values = true)]
    database_url: Option<String>,
    /// A direct connection for notifications, when --database-url leads to a transaction pooler
    #[arg(long, global = true, value_name = "URL", env = "PGWAKE_LISTENER_URL", hide_env_values = true)]
    listener_url: Option<String>,
    /// The schema that holds the queues
    #[arg(long, global = true, value_name = "NAME", env = "PGWAKE_SCHEMA", default_value = "pgwake")]
    pub schema: String,
}

impl Database {
    /// With the library's own timeouts, which suit a process that outlives outages.
    pub fn builder(&self) -> BrokerBuilder {
        let builder = Broker::builder(self.database_url.as_deref().unwrap_or_default()).schema(&self.schema);
        match self.listener_url.as_deref() {
            None | Some("") => builder,
            Some(url) => builder.listener_url(url),
        }
    }

    pub fn one_shot(&self) -> BrokerBuilder {
        self.builder().timeout(RETRIES).grace(STATEMENT)
    }

    /// A broker for a one-shot command. Its first call connects.
    pub fn open(&self) -> Result<Broker> {
        Ok(self.one_shot().connect_lazy()?)
    }
}

/// Fails unless the server answers and the schema is usable.
pub fn check(broker: &Broker) -> Result<()> {
    broker.health()?.schema_problem().map_or(Ok(()), |problem| Err(problem.clone().into()))
}
