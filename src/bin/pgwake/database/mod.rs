//! Which database to use, and how long to wait for it.

pub mod known;
pub mod local;

use std::time::Duration;

use anyhow::Result;
use pgwake::{Broker, BrokerBuilder};

use crate::output;

/// Someone is waiting for a one-shot command, so it soon stops retrying a server that is down.
const RETRIES: Duration = Duration::from_secs(2);

/// A statement that is under way, such as a migration, gets much longer.
const STATEMENT: Duration = Duration::from_secs(28);

#[derive(clap::Args)]
#[command(next_help_heading = "Global options")]
pub struct Database {
    /// A URL or key=value pairs, as psql takes; the PG* variables fill in the rest
    #[arg(long, global = true, value_name = "URL", env = "DATABASE_URL", hide_env_values = true)]
    pub database_url: Option<String>,
    /// Use a private server that is kept in this directory, and start it if need be
    #[arg(long, global = true, value_name = "DIRECTORY", env = "PGWAKE_LOCAL")]
    pub local: Option<std::ffi::OsString>,
    /// A direct connection for notifications, when --database-url leads to a transaction pooler
    #[arg(long, global = true, value_name = "URL", env = "PGWAKE_LISTENER_URL", hide_env_values = true)]
    pub listener_url: Option<String>,
    /// The schema that holds the queues
    #[arg(long, global = true, value_name = "NAME", env = "PGWAKE_SCHEMA", default_value = "pgwake")]
    pub schema: String,
}

impl Database {
    /// For a long-running process. It keeps the library's own timeouts.
    pub fn builder(&self) -> BrokerBuilder {
        let builder = Broker::builder(self.database_url.as_deref().unwrap_or_default()).schema(&self.schema);
        match self.listener_url.as_deref() {
            None | Some("") => builder,
            Some(url) => builder.listener_url(url),
        }
    }

    /// For a command that someone is waiting for. Warnings about the connection's settings go to standard error.
    pub fn one_shot(&self) -> BrokerBuilder {
        if log::set_logger(&ConnectWarnings).is_ok() {
            log::set_max_level(log::LevelFilter::Warn);
        }
        self.builder().timeout(RETRIES).grace(STATEMENT)
    }

    /// A broker for a one-shot command. Its first call connects.
    pub fn open(&self) -> Result<Broker> {
        Ok(self.one_shot().connect_lazy()?)
    }
}

/// Prints the library's warnings about the connection's settings, such as a password file that is ignored, and
/// about what an upgrade waits for.
struct ConnectWarnings;

impl log::Log for ConnectWarnings {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        matches!(metadata.target(), "pgwake::connect" | "pgwake::migrate")
    }

    fn log(&self, record: &log::Record<'_>) {
        if self.enabled(record.metadata()) {
            output::say(format_args!("warning: {}", record.args()));
        }
    }

    fn flush(&self) {}
}

/// Fails unless the server answers and the schema is usable.
pub fn check(broker: &Broker) -> Result<()> {
    broker.health()?.schema_problem().map_or(Ok(()), |problem| Err(problem.clone().into()))
}
