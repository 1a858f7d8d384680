//! `--local`: a private server in a directory, in place of a database that the user has set up.

use std::path::Path;

use anyhow::Result;
use pgwake::LocalServer;

use crate::database::Database;

/// Where `run` keeps its server when nothing names a database.
pub const DEFAULT_DIRECTORY: &str = ".pgwake";

/// Whether a flag or a variable, such as one of libpq's, says which database to use.
pub fn is_database_named(database: &Database) -> bool {
    let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    directory(database).is_some()
        || database.database_url.as_ref().is_some_and(|url| !url.trim().is_empty())
        || ["PGHOST", "PGHOSTADDR", "PGPORT", "PGDATABASE", "PGSERVICE"].into_iter().any(is_set)
}

/// Starts or joins the private server, if one is asked for, migrates it and points `database` at it. The server
/// runs at least until the returned value is dropped.
pub fn start(database: &mut Database) -> Result<Option<LocalServer>> {
    let Some(server) = directory(database).map(LocalServer::start).transpose()? else { return Ok(None) };
    (database.database_url, database.listener_url) = (Some(server.url().into()), None);
    database.open()?.migrate()?;
    Ok(Some(server))
}

/// An empty value counts as none, as it does for the other variables.
pub fn directory(database: &Database) -> Option<&Path> {
    database.local.as_deref().filter(|directory| !directory.is_empty()).map(Path::new)
}
