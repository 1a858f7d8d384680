//! `pgwake runs`.

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use console::Alignment::{Left, Right};
use pgwake::Broker;
use pgwake::runs::{JobResult, RunInfo};
use serde_json::{Value, json};

use crate::database::{Database, local};
use crate::exit::Exit;
use crate::output::table::Table;
use crate::output::text::{self, count};
use crate::output::{self, Format};
use crate::time;

/// How many failed jobs are read at a time.
const PAGE: u16 = 200;

/// The table shows this many characters of a command.
const COMMAND_WIDTH: usize = 60;

#[derive(clap::Args)]
#[command(after_help = "A run that has succeeded is forgotten, and so not listed, unless it was given a --name.")]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the failed jobs of a run
    Failed {
        /// The run's name, as `pgwake runs` shows it
        name: String,
    },
    /// Print the output of a run's failed jobs
    Output {
        /// The run's name, as `pgwake runs` shows it
        name: String,
        /// Only that of this job, whose number `pgwake runs failed` shows
        #[arg(value_parser = clap::value_parser!(u64).range(1..))]
        job: Option<u64>,
    },
    /// Delete runs with their output, so that their commands start afresh
    #[command(group = clap::ArgGroup::new("which").required(true))]
    Forget {
        /// The runs' names
        #[arg(value_name = "NAME", group = "which")]
        names: Vec<String>,
        /// Every run that no process has worked on for this long
        #[arg(long, value_name = "DURATION", group = "which", value_parser = time::positive_duration)]
        older_than: Option<Duration>,
    },
}

pub fn run(args: &Args, database: &Database, format: Format) -> Result<Exit> {
    let broker = database.open()?;
    let runs = broker.runs()?;
    let find = |name: &String| {
        let run = runs.iter().find(|run| run.short_name() == name);
        run.with_context(|| format!("no run is named {name:?}; `pgwake runs` lists them"))
    };
    match &args.action {
        None => list(&runs, format)?,
        Some(Action::Failed { name }) => list_failed(find(name)?, format)?,
        Some(Action::Output { name, job }) => print_output(find(name)?, *job, format)?,
        Some(Action::Forget { names, older_than }) => {
            let is_old = |run: &&RunInfo| run.processes == 0 && older_than.is_some_and(|age| run.idle_for >= age);
            let mut chosen = names.iter().map(find).collect::<Result<Vec<_>>>()?;
            chosen.extend(runs.iter().filter(is_old));
            forget(&broker, &chosen, local::directory(database).is_some(), format)?;
        }
    }
    Ok(Exit::Success)
}

fn list(runs: &[RunInfo], format: Format) -> Result<()> {
    let mut table = Table::new([
        ("NAME", Left),
        ("STATE", Left),
        ("DONE", Right),
        ("FAILED", Right),
        ("TOTAL", Right),
        ("RATE", Right),
        ("TIME LEFT", Right),
        ("ACTIVE", Right),
        ("COMMAND", Left),
    ]);
    output::write(match format {
        Format::Json => runs.iter().map(|run| text::json_line(&object(run))).collect(),
        Format::Text => table.render(&Vec::from_iter(runs.iter().map(row))),
    })
}

fn row(run: &RunInfo) -> [String; 9] {
    let rate = |rate: f64| if rate < 1.0 { format!("{:.1}/min", rate * 60.0) } else { format!("{rate:.1}/s") };
    let command = text::line(run.command.as_deref().unwrap_or(b"-"));
    [
        text::line(run.short_name()),
        run.state().into(),
        count(run.done),
        count(run.failed),
        count(run.total) + if run.is_list_whole { "" } else { "+" },
        run.rate.map_or("-".into(), rate),
        run.time_left().map_or("-".into(), time::brief),
        if run.processes > 0 { "now".into() } else { format!("{} ago", time::brief(run.idle_for)) },
        console::truncate_str(&command, COMMAND_WIDTH, "...").into(),
    ]
}

fn object(run: &RunInfo) -> Value {
    json!({
        "name": run.short_name(),
        "queue": run.name,
        "command": run.command.as_deref().map(String::from_utf8_lossy),
        "state": run.state(),
        "done": run.done,
        "failed": run.failed,
        "total": run.total,
        "total_is_final": run.is_list_whole,
        "processes": run.processes,
        "rate": run.rate,
        "seconds_left": run.time_left().map(|time| time.as_secs_f64()),
        "idle_seconds": run.idle_for.as_secs_f64(),
    })
}

fn for_each_page(run: &RunInfo, mut visit: impl FnMut(&[JobResult]) -> Result<()>) -> Result<()> {
    let mut after = Some(0);
    while let Some(number) = after.filter(|_| !output::is_closed()) {
        let jobs = run.failures(number, PAGE)?;
        visit(&jobs)?;
        after = jobs.last().map(JobResult::number);
    }
    Ok(())
}

fn list_failed(run: &RunInfo, format: Format) -> Result<()> {
    let mut table = Table::new([("JOB", Right), ("ERROR", Left), ("INPUT", Left)]);
    let row = |job: &JobResult| {
        [job.number().to_string(), text::line(text::cause(job.error().unwrap_or_default())), text::line(job.input())]
    };
    let line = |job: &JobResult| {
        let mut object = json!({ "job": job.number(), "error": job.error() });
        text::insert_bytes(&mut object, "input", Some(job.input()));
        text::json_line(&object)
    };
    for_each_page(run, |jobs| match format {
        Format::Json => output::write(String::from_iter(jobs.iter().map(line))),
        Format::Text => output::write(table.render(&Vec::from_iter(jobs.iter().map(row)))),
    })
}

fn print_output(run: &RunInfo, number: Option<u64>, format: Format) -> Result<()> {
    let Some(number) = number else {
        return for_each_page(run, |jobs| jobs.iter().try_for_each(|job| print_job(job, format)));
    };
    let jobs = run.failures(number - 1, 1)?;
    let job = jobs.iter().find(|job| job.number() == number);
    print_job(job.with_context(|| format!("job {number} is not among the failed jobs of this run"))?, format)
}

/// Each stream goes where the job wrote it. In JSON, a long output is several objects.
fn print_job(job: &JobResult, format: Format) -> Result<()> {
    if format == Format::Text {
        let cause = text::cause(job.error().unwrap_or_default());
        output::say(format_args!("job {}, {}: {cause}", job.number(), text::excerpt(job.input())));
    }
    let harmless = |bytes: Vec<u8>, is_terminal| if is_terminal { text::lines(bytes).into() } else { bytes };
    for part in job.output().take_while(|_| !output::is_closed()) {
        let part = part?;
        if format == Format::Json {
            let mut object = json!({ "job": job.number() });
            text::insert_bytes(&mut object, "stdout", Some(&part.stdout));
            text::insert_bytes(&mut object, "stderr", Some(&part.stderr));
            output::json(&object)?;
        } else {
            output::write(harmless(part.stdout, std::io::stdout().is_terminal()))?;
            output::write_error(harmless(part.stderr, std::io::stderr().is_terminal()));
        }
    }
    Ok(())
}

fn forget(broker: &Broker, runs: &[&RunInfo], is_server_private: bool, format: Format) -> Result<()> {
    if runs.is_empty() && format == Format::Text {
        output::say("no run is that old");
    }
    for run in runs {
        let name = run.short_name();
        ensure!(broker.forget_run(&run.name, is_server_private)?, "run {name:?} has been forgotten already");
        format.confirm(format_args!("forgot run {name:?}"), &json!({ "forgot": name }))?;
    }
    Ok(())
}
