//! `pgwake stats`.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use console::Alignment::{Left, Right};
use console::Term;
use pgwake::{Broker, QueueInfo};
use serde_json::{Value, json};

use crate::database::Database;
use crate::exit::Exit;
use crate::output::{self, Format};
use crate::table::Table;
use crate::{parse, text, time};

const REFRESH: Duration = Duration::from_secs(1);

/// Moves the cursor to the top left corner, and erases from there on.
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

#[derive(clap::Args)]
pub struct Args {
    /// Only this queue
    #[arg(value_parser = parse::name)]
    queue: Option<String>,
    /// Refresh every second, until interrupted
    #[arg(short, long)]
    watch: bool,
}

pub fn run(args: &Args, database: &Database, format: Format) -> Result<Exit> {
    let broker = database.open()?;
    args.print(&args.read(&broker)?, format)?;
    while args.watch && !output::is_closed() {
        std::thread::sleep(REFRESH);
        match args.read(&broker) {
            Err(error) if error.is_transient() => output::say(error),
            queues => args.print(&queues?, format)?,
        }
    }
    Ok(Exit::Success)
}

impl Args {
    fn read(&self, broker: &Broker) -> pgwake::Result<Vec<QueueInfo>> {
        match &self.queue {
            Some(name) => Ok(vec![broker.queue(name)?.info()?]),
            None => broker.queues(),
        }
    }

    fn print(&self, queues: &[QueueInfo], format: Format) -> Result<()> {
        let now = SystemTime::now();
        output::write(match format {
            Format::Json => queues.iter().map(|queue| text::json_line(&object(queue, now))).collect(),
            Format::Text if !self.watch => table(queues),
            Format::Text if Term::stdout().is_term() && !console::is_dumb() => {
                format!("{CLEAR_SCREEN}{}\n{}", time::local(now), table(queues))
            }
            Format::Text => format!("{}\n{}\n", time::local(now), table(queues)),
        })
    }
}

fn object(queue: &QueueInfo, now: SystemTime) -> Value {
    let stats = queue.stats();
    json!({
        "time": time::utc(now),
        "queue": queue.name(),
        "backlog": stats.backlog(),
        "backlog_age_seconds": stats.backlog_age().as_secs_f64(),
        "add_rate": stats.add_rate(),
        "dispatch_rate": stats.dispatch_rate(),
        "running": queue.running(),
        "scheduled": queue.scheduled(),
        "dead": queue.dead(),
        "paused": queue.is_paused(),
    })
}

fn table(queues: &[QueueInfo]) -> String {
    let row = |queue: &QueueInfo| {
        let stats = queue.stats();
        [
            text::line(queue.name()),
            text::count(stats.backlog()),
            if stats.backlog() == 0 { "-".into() } else { time::brief(stats.backlog_age()) },
            format!("{:.1}", stats.add_rate()),
            format!("{:.1}", stats.dispatch_rate()),
            text::count(queue.running()),
            text::count(queue.scheduled()),
            text::count(queue.dead()),
            if queue.is_paused() { "yes" } else { "no" }.into(),
        ]
    };
    let mut table = Table::new([
        ("QUEUE", Left),
        ("BACKLOG", Right),
        ("AGE", Right),
        ("IN/S", Right),
        ("OUT/S", Right),
        ("RUNNING", Right),
        ("SCHEDULED", Right),
        ("DEAD", Right),
        ("PAUSED", Left),
    ]);
    table.render(&Vec::from_iter(queues.iter().map(row)))
}
