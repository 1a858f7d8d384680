//! `pgwake stats`.

mod job_stats;
mod limit_stats;

use std::time::{Duration, SystemTime};

use anyhow::Result;
use console::Alignment::{Left, Right};
use console::Term;
use pgwake::{Broker, QueueInfo};
use serde_json::{Value, json};

use self::limit_stats::Limited;
use crate::database::{Database, known};
use crate::exit::Exit;
use crate::input::parse;
use crate::output::table::Table;
use crate::output::{self, Format, text};
use crate::time;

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
    /// Show counts and times for each job name instead
    #[arg(long)]
    jobs: bool,
    /// The time that --jobs covers, from the start of an hour; at most 7d
    #[arg(long, value_name = "DURATION", default_value = "1d", requires = "jobs", value_parser = time::positive_duration)]
    last: Duration,
}

pub fn run(args: &Args, database: &Database, format: Format) -> Result<Exit> {
    let broker = database.open()?;
    match &args.queue {
        Some(queue) if args.watch => known::remark(&broker, queue)?,
        Some(queue) => known::require(&broker, queue)?,
        None => {}
    }
    output::write(args.report(&broker, format)?)?;
    while args.watch && !output::is_closed() {
        std::thread::sleep(REFRESH);
        match args.report(&broker, format) {
            Err(error) if error.is_transient() => output::say(error),
            report => output::write(report?)?,
        }
    }
    Ok(Exit::Success)
}

impl Args {
    fn report(&self, broker: &Broker, format: Format) -> pgwake::Result<String> {
        if self.jobs {
            let jobs = broker.metrics(self.queue.as_deref(), self.last)?;
            return Ok(self.render(&jobs, format, job_stats::object, job_stats::table));
        }
        let queues = match &self.queue {
            Some(name) => vec![broker.queue(name)?.info()?],
            None if self.watch => broker.overview()?,
            None => broker.queues()?,
        };
        let limited = queues.into_iter().map(|info| Limited::read(broker, info, self.queue.is_some()));
        let queues = limited.collect::<pgwake::Result<Vec<_>>>()?;
        Ok(self.render(&queues, format, |queue, now| queue.extend(object(&queue.info, now)), table))
    }

    fn render<T>(
        &self,
        rows: &[T],
        format: Format,
        object: fn(&T, SystemTime) -> Value,
        table: fn(&[T]) -> String,
    ) -> String {
        let now = SystemTime::now();
        match format {
            Format::Json => rows.iter().map(|row| text::json_line(&object(row, now))).collect(),
            Format::Text if !self.watch => table(rows),
            Format::Text if Term::stdout().is_term() && !console::is_dumb() => {
                format!("{CLEAR_SCREEN}{}\n{}", time::local(now), table(rows))
            }
            Format::Text => format!("{}\n{}\n", time::local(now), table(rows)),
        }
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
        "exact": queue.is_exact(),
    })
}

fn table(queues: &[Limited]) -> String {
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
    let notes: String = queues.iter().map(Limited::notes).collect();
    table.render(&Vec::from_iter(queues.iter().map(|queue| row(&queue.info)))) + &notes
}
