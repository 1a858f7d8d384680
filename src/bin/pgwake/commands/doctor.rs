//! `pgwake doctor`.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use console::style;
use pgwake::postgres::types::Type;
use pgwake::{Broker, ErrorKind, Health, WakeMode};
use serde_json::json;

use crate::database::Database;
use crate::exit::{self, Exit};
use crate::output::{self, Format, text};

/// This is longer than the listener's first health check takes to pass or fail.
const LISTENER_TIMEOUT: Duration = Duration::from_secs(15);

/// How many notifications are timed. The median is reported.
const SAMPLES: usize = 7;

const TLS_CURE: &str = "set ssl = on in postgresql.conf, and add sslmode=verify-full to the connection string";

const GRANT_CURE: &str = "have the schema's owner grant this user access to it";

const RENAME_CURE: &str =
    "give it its old name back with ALTER SCHEMA ... RENAME TO; until then, enqueues and workers fail";

const BLOAT_CURE: &str = "remove that cause, and then run VACUUM on the table";

const KINDS_CURE: &str = "a worker takes only one kind, so run `pgwake work` on it both with and without --keyed";

const NOTIFICATIONS_CURE: &str = "set --listener-url or PGWAKE_LISTENER_URL to a direct connection to the same \
                                  database; until then workers poll, and tasks start up to 2 s late";

/// The finding of one check.
struct Check {
    name: &'static str,
    status: Status,
    detail: String,
    time: Option<Duration>,
}

/// A warning or a failure comes with its cure.
#[derive(Clone, Copy)]
enum Status {
    Ok,
    Warning(&'static str),
    Failed(&'static str),
}

pub fn run(database: &Database, format: Format) -> Result<Exit> {
    let mut exit = Exit::Success;
    let mut report = |check: Check| {
        if matches!(check.status, Status::Failed(_)) {
            exit = Exit::Error;
        }
        check.print(format)
    };
    match database.one_shot().connect_lazy().and_then(|broker| Ok((broker.health()?, broker))) {
        Err(error) => report(Check::new("server", Status::Failed(server_cure(&error)), error))?,
        Ok((health, broker)) => {
            let answer = format!("PostgreSQL {} answers", health.server_version());
            report(Check { time: Some(health.round_trip()), ..Check::new("server", Status::Ok, answer) })?;
            report(tls(&health))?;
            let schema = schema(&health, &database.schema);
            let is_usable = matches!(schema.status, Status::Ok);
            report(schema)?;
            report(match await_listener(&broker).and_then(|()| time_notifications(&broker)) {
                Ok(time) => Check { time: Some(time), ..Check::new("notifications", Status::Ok, "they arrive") },
                Err(error) => Check::new("notifications", Status::Failed(NOTIFICATIONS_CURE), exit::describe(&error)),
            })?;
            if is_usable {
                let unread = |error| vec![Check::new("queues", Status::Warning(GRANT_CURE), exit::describe(&error))];
                queues(&broker).unwrap_or_else(unread).into_iter().try_for_each(&mut report)?;
                report(match broker.bloat_warning() {
                    Ok(None) => Check::new("vacuum", Status::Ok, "no old snapshot or setting is piling up dead rows"),
                    Ok(Some(warning)) => Check::new("vacuum", Status::Warning(BLOAT_CURE), warning),
                    Err(error) => Check::new("vacuum", Status::Warning(GRANT_CURE), error),
                })?;
            }
        }
    }
    Ok(exit)
}

fn server_cure(error: &pgwake::Error) -> &'static str {
    match (error.kind(), error.sqlstate()) {
        (ErrorKind::InvalidInput, _) => "correct --database-url, DATABASE_URL or the PG* variables",
        (_, Some("28P01")) => "correct the password in the connection string, PGPASSWORD or ~/.pgpass",
        (_, Some("28000")) => "check the user's name, and that pg_hba.conf admits it from this machine",
        (_, Some("3D000")) => "correct the database's name, or create it with createdb",
        (ErrorKind::Overloaded, _) => "free some of the server's connections, or raise max_connections",
        (ErrorKind::Database, _) => "check the password, sslmode and sslrootcert of the connection string",
        _ => "start the server, or correct the host and port in --database-url, DATABASE_URL or the PG* variables",
    }
}

fn tls(health: &Health) -> Check {
    match (health.is_encrypted(), health.is_local()) {
        (true, _) => Check::new("tls", Status::Ok, "the connection is encrypted"),
        (false, true) => Check::new("tls", Status::Ok, "not needed, as the connection stays on this machine"),
        (false, false) => Check::new("tls", Status::Warning(TLS_CURE), "the connection is not encrypted"),
    }
}

fn schema(health: &Health, name: &str) -> Check {
    if let Some(problem) = health.schema_problem() {
        let cure = match problem.kind() {
            ErrorKind::Schema => "run `pgwake migrate` with the newest pgwake that you use, or correct --schema",
            _ => GRANT_CURE,
        };
        return Check::new("schema", Status::Failed(cure), problem);
    }
    match health.schema_renamed_from() {
        None => Check::new("schema", Status::Ok, format_args!("{name:?} is current")),
        Some(former) => {
            let detail =
                format!("{name:?} was renamed from {former}, and its functions still look for their tables there");
            Check::new("schema", Status::Failed(RENAME_CURE), detail)
        }
    }
}

/// Finds work that a worker would not take: that of a paused queue, and that of the other kind than its own.
fn queues(broker: &Broker) -> Result<Vec<Check>> {
    let mut checks = Vec::new();
    for queue in broker.overview()? {
        let name = queue.name();
        let (plain, keyed) = (broker.queue(name)?.has_unfinished()?, broker.keyed_queue(name)?.has_unfinished()?);
        if (plain || keyed) && queue.is_paused() {
            let detail = format!("{name:?} is paused, and holds unfinished work");
            checks.push(Check::new("queues", Status::Warning("run `pgwake resume` on it"), detail));
        }
        if plain && keyed {
            let detail = format!("{name:?} holds both plain tasks and keyed messages");
            checks.push(Check::new("queues", Status::Warning(KINDS_CURE), detail));
        }
    }
    if checks.is_empty() {
        checks.push(Check::new("queues", Status::Ok, "none holds work that is paused or of both kinds"));
    }
    Ok(checks)
}

/// The reason for polling changes when the listener's first health check ends.
fn await_listener(broker: &Broker) -> Result<()> {
    let (starting, deadline) = (broker.polling_reason(), Instant::now() + LISTENER_TIMEOUT);
    while broker.wake_mode() != WakeMode::Listening {
        if let Some(reason) = broker.polling_reason()
            && (starting.as_ref() != Some(&reason) || Instant::now() >= deadline)
        {
            bail!(reason);
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}

/// Measures the time from sending a notification to the waking of a thread that waits for it.
fn time_notifications(broker: &Broker) -> Result<Duration> {
    let signal = broker.signal(&format!("pgwake_doctor_{}", std::process::id()))?;
    let mut client = broker.open_client()?;
    let mut times = Vec::new();
    for _ in 0..SAMPLES {
        let mut sent: Option<Instant> = None;
        let time = signal.wait_for(LISTENER_TIMEOUT, || match sent {
            Some(sent) => Ok(Some(sent.elapsed())),
            None => {
                sent = Some(Instant::now());
                client
                    .query_typed("SELECT pg_catalog.pg_notify($1, '')", &[(&signal.channel(), Type::TEXT)])
                    .map(|_| None)
            }
        })?;
        match time {
            Some(time) if broker.wake_mode() == WakeMode::Listening && time < LISTENER_TIMEOUT / 2 => times.push(time),
            _ => bail!("a notification did not arrive"),
        }
        // The start of listening also ends a wait. Its notification must not end the next one early.
        std::thread::sleep(Duration::from_millis(20));
    }
    times.sort();
    Ok(times[SAMPLES / 2])
}

impl Check {
    fn new(name: &'static str, status: Status, detail: impl ToString) -> Self {
        Self { name, status, detail: detail.to_string(), time: None }
    }

    fn print(&self, format: Format) -> Result<()> {
        let Self { name, detail, .. } = self;
        let (status, colour, cure) = match self.status {
            Status::Ok => ("ok", console::Color::Green, None),
            Status::Warning(cure) => ("warning", console::Color::Yellow, Some(cure)),
            Status::Failed(cure) => ("failed", console::Color::Red, Some(cure)),
        };
        let seconds = self.time.map(|time| time.as_secs_f64());
        if format == Format::Json {
            let object = json!({ "check": name, "status": status, "detail": detail, "cure": cure, "seconds": seconds });
            return output::json(&object);
        }
        let time = seconds.map(|seconds| format!(" in {:.2} ms", seconds * 1e3)).unwrap_or_default();
        let cure = cure.map(|cure| format!("{:24}cure: {cure}\n", "")).unwrap_or_default();
        output::write(format!("{:9}{name:15}{}{time}\n{cure}", style(status).fg(colour), text::line(detail)))
    }
}
