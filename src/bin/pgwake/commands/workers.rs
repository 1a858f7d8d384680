//! `pgwake workers`.

use std::time::SystemTime;

use anyhow::Result;
use console::Alignment::{Left, Right};
use pgwake::{WakeMode, WorkerInfo};
use serde_json::{Value, json};

use crate::database::Database;
use crate::exit::Exit;
use crate::output::table::Table;
use crate::output::{self, Format, text};
use crate::time;

pub fn run(database: &Database, format: Format) -> Result<Exit> {
    let workers = database.open()?.workers()?;
    let mut table = Table::new([
        ("HOST", Left),
        ("PID", Right),
        ("STATE", Left),
        ("VERSION", Left),
        ("LABEL", Left),
        ("BUSY", Right),
        ("WAKE MODE", Left),
        ("STARTED", Right),
        ("LAST SEEN", Right),
        ("QUEUES", Left),
    ]);
    output::write(match format {
        Format::Json => workers.iter().map(|worker| text::json_line(&object(worker))).collect(),
        Format::Text => table.render(&Vec::from_iter(workers.iter().map(row))),
    })?;
    Ok(Exit::Success)
}

fn wake_mode(worker: &WorkerInfo) -> &'static str {
    if worker.wake_mode() == WakeMode::Listening { "listening" } else { "polling" }
}

fn row(worker: &WorkerInfo) -> [String; 10] {
    let ago = |moment: SystemTime| format!("{} ago", time::brief(moment.elapsed().unwrap_or_default()));
    [
        text::line(worker.host()),
        worker.pid().to_string(),
        if worker.is_alive() { "alive" } else { "dead" }.into(),
        text::line(worker.version()),
        text::line(worker.label().unwrap_or("-")),
        format!("{}/{}", worker.busy_threads(), worker.threads()),
        wake_mode(worker).into(),
        ago(worker.started_at()),
        ago(worker.seen_at()),
        text::line(worker.queues().join(", ")),
    ]
}

fn object(worker: &WorkerInfo) -> Value {
    json!({
        "name": worker.name(),
        "host": worker.host(),
        "pid": worker.pid(),
        "alive": worker.is_alive(),
        "version": worker.version(),
        "label": worker.label(),
        "queues": worker.queues(),
        "threads": worker.threads(),
        "busy_threads": worker.busy_threads(),
        "wake_mode": wake_mode(worker),
        "started_at": time::utc(worker.started_at()),
        "seen_at": time::utc(worker.seen_at()),
    })
}
