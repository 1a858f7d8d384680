//! The variables that tell a job about its task.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use pgwake::Kind;
use serde_json::Value;

use super::job::Job;
use crate::database::Database;

/// A worker tells each job of a plain queue where its claim is, in variables that the job's own use of pgwake leaves alone.
pub const STEP_TOKEN: &str = "PGWAKE_STEP_TOKEN";
pub const STEP_URL: &str = "PGWAKE_STEP_DATABASE_URL";
pub const STEP_SCHEMA: &str = "PGWAKE_STEP_SCHEMA";

const HEADER_PREFIX: &str = "PGWAKE_HEADER_";

pub struct Environment {
    /// A worker that is itself a job has its own task's headers, which its jobs must not mistake for theirs.
    inherited_headers: Vec<OsString>,
    /// Where `pgwake step` finds the worker's database.
    database: [(&'static str, String); 2],
}

impl Environment {
    pub fn new(database: &Database) -> Self {
        let names = std::env::vars_os().map(|(name, _)| name);
        Self {
            inherited_headers: names.filter(|name| name.as_bytes().starts_with(HEADER_PREFIX.as_bytes())).collect(),
            database: [
                (STEP_URL, database.database_url.clone().unwrap_or_default()),
                (STEP_SCHEMA, database.schema.clone()),
            ],
        }
    }

    pub fn apply<K: Kind>(&self, command: &mut Command, job: &Job<'_, K>) {
        let claim = job.claim;
        command.envs([
            ("PGWAKE_TASK_ID", job.id.to_string().as_str()),
            ("PGWAKE_ATTEMPT", claim.attempt().to_string().as_str()),
            ("PGWAKE_QUEUE", job.queue),
            ("PGWAKE_KEY", job.key),
            ("PGWAKE_JOB", claim.job_name().unwrap_or_default()),
            ("PGWAKE_TENANT", claim.tenant().unwrap_or_default()),
            ("PGWAKE_AFTER_GROUP", claim.after_group().map(|id| id.to_string()).unwrap_or_default().as_str()),
            ("PGWAKE_DEAD_TASK", claim.dead_task().map(|id| id.to_string()).unwrap_or_default().as_str()),
            ("PGWAKE_DEAD_ERROR", claim.dead_error().unwrap_or_default()),
            ("PGWAKE_HEADERS", Value::from_iter(claim.headers()).to_string().as_str()),
        ]);
        command
            .envs(self.database.clone())
            .env(STEP_TOKEN, job.step_token.map(|token| token.to_string()).unwrap_or_default());
        self.inherited_headers.iter().for_each(|name| _ = command.env_remove(name));
        command.envs(claim.headers().map(|(name, value)| (header_variable(name), value)));
    }
}

/// The prefix keeps a header from setting a variable such as `PATH`, and shells can name only these characters.
fn header_variable(name: &str) -> String {
    let letters = name.chars().map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_uppercase() } else { '_' });
    HEADER_PREFIX.chars().chain(letters).collect()
}
