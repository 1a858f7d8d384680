//! The `pgwake` command: a durable `xargs -P` across machines, and the operator's view of the queues.

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]
// The printing macros panic on a closed pipe.
#![deny(clippy::print_stdout, clippy::print_stderr)]

#[cfg(not(unix))]
compile_error!("the pgwake command needs Unix process groups; build without the \"cli\" feature");

mod args;
mod commands;
mod database;
mod exit;
mod help;
mod input;
mod jobs;
mod output;
mod shell;
mod time;

use std::process::ExitCode;

use anyhow::Result;
use clap::CommandFactory;

use crate::args::{Cli, Command};
use crate::commands::{
    admin, bulk, doctor, enqueue, group, limit, list, reschedule, run, schedule, show, stats, steps, wait, web, work,
    workers,
};
use crate::database::local;
use crate::exit::Exit;
use crate::jobs::process::{init, signals, watchdog};

fn main() -> ExitCode {
    if let Some(exit) = watchdog::run_if_asked() {
        return exit.into();
    }
    let ended = Cli::from_arguments().map_or_else(Ok, run);
    local::check_not_lost().and(ended).unwrap_or_else(|error| exit::report(&error)).into()
}

fn run(Cli { mut database, json, command }: Cli) -> Result<Exit> {
    signals::keep_exit_statuses()?;
    if matches!(command, Command::Work(_) | Command::Run(_)) {
        init::run_if_first_process()?;
    }
    let _server = match command {
        // `run` starts the server itself, `step` uses its worker's, and the other two need none.
        Command::Run(_) | Command::Step(_) | Command::Completions { .. } | Command::Migrate { print: true, .. } => None,
        _ => {
            local::find_default(&mut database);
            if !command.can_fill_a_new_database() {
                local::require_existing(&database)?;
            }
            match command {
                Command::Migrate { .. } => local::start_unmigrated(&mut database)?,
                _ => local::start(&mut database)?,
            }
        }
    };
    let format = if json { output::Format::Json } else { output::Format::Text };
    match command {
        Command::Migrate { print: true, .. } => admin::print_migration(&database, format),
        Command::Migrate { stop_old, wait, .. } => admin::migrate(&database, stop_old, wait, format),
        Command::Run(args) => run::run(args, database, format),
        Command::Runs(args) => run::inspect::run(&args, &database, format),
        Command::Enqueue(args) => enqueue::run(&args, &database, format),
        Command::Work(args) => work::run(args, &database, format),
        Command::Wait(args) => wait::run(&args, &database, format),
        Command::Step(args) => steps::step(&args),
        Command::Resolve(args) => steps::resolve(&args, &database, format),
        Command::Stats(args) => stats::run(&args, &database, format),
        Command::Workers => workers::run(&database, format),
        Command::List(args) => list::run(&args, &database, format),
        Command::Show { id } => show::run(id, &database, format),
        Command::Retry(args) => bulk::retry(&args, &database, format),
        Command::Cancel(args) => bulk::cancel(&args, &database, format),
        Command::Reschedule(args) => reschedule::run(&args, &database, format),
        Command::Pause { queue } => admin::pause(&queue, &database, format),
        Command::Resume { queue } => admin::resume(&queue, &database, format),
        Command::Limit(args) => limit::run(&args, &database, format),
        Command::Delete { ids } => admin::DELETE.apply(&ids, &database, format),
        Command::Purge(args) => bulk::purge(&args, &database, format),
        Command::Schedule(command) => schedule::run(&command, &database, format),
        Command::Group(command) => group::run(command, &database, format),
        Command::Web(args) => web::run(&args, &database, format),
        Command::Doctor => doctor::run(&database, format),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "pgwake", &mut script);
            output::write(&script).map(|()| Exit::Success)
        }
    }
}
