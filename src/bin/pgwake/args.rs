//! The subcommands and the global options.

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::parser::ValueSource;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use pgwake::TaskId;

use crate::database::Database;
use crate::exit::Exit;
use crate::input::parse;

const EXAMPLE: &str = "\
Examples:
  find . -name '*.wav' | pgwake run -j 8 -- ffmpeg -i {} {.}.mp3

  pgwake migrate
  find logs -name '*.log' | pgwake enqueue compress --file -
  pgwake work compress -j 4 --until-empty -- gzip -f -- {}

Exit status: 0 success, 1 error, 2 wrong usage, 3 dead, 4 cancelled, 5 unfinished.";

/// A durable job runner on PostgreSQL
#[derive(Parser)]
#[command(name = "pgwake", version, after_help = EXAMPLE, max_term_width = 100)]
pub struct Cli {
    /// Print JSON, one object a line
    #[arg(long, global = true, help_heading = "Global options")]
    pub json: bool,
    #[command(flatten)]
    pub database: Database,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a command for each input, in parallel; repeat it to resume
    Run(crate::commands::run::Args),
    /// List the runs with their progress, show what failed, or forget them
    Runs(crate::commands::run::inspect::Args),
    /// Install or upgrade the schema
    Migrate {
        /// Print the SQL instead, without connecting
        #[arg(long)]
        print: bool,
        /// Upgrade under the processes of an older release, which fail from then on
        #[arg(long, conflicts_with = "print")]
        stop_old: bool,
        /// How long to wait for the tasks that those processes are running; one that takes longer runs again [default: 1m]
        #[arg(long, value_name = "DURATION", requires = "stop_old", value_parser = crate::time::duration)]
        wait: Option<std::time::Duration>,
    },
    /// Add tasks, all or none, and print their ids
    Enqueue(crate::commands::enqueue::Args),
    /// Run a command once for each task
    Work(crate::commands::work::Args),
    /// Wait for a task that was enqueued with --keep, and print its result
    Wait(crate::commands::wait::Args),
    /// In a job, run a command once, and print its stored output in later attempts
    Step(crate::commands::steps::StepArgs),
    /// Give a promise its value, and wake the tasks that wait for it
    Resolve(crate::commands::steps::ResolveArgs),
    /// Show each queue's backlog, rates and counts
    Stats(crate::commands::stats::Args),
    /// List the workers of all machines
    Workers,
    /// List tasks, or group the dead ones by error
    List(crate::commands::list::Args),
    /// Show one task in full
    Show {
        /// The id that enqueue printed
        id: TaskId,
    },
    /// Make dead tasks ready again, with all their attempts
    Retry(crate::commands::bulk::RetryArgs),
    /// Cancel waiting or running tasks
    Cancel(crate::commands::bulk::CancelArgs),
    /// Change waiting tasks' time or priority; with no option, run them now
    Reschedule(crate::commands::reschedule::Args),
    /// Stop all workers from starting a queue's tasks
    Pause {
        /// The queue's name
        #[arg(value_parser = parse::name)]
        queue: String,
    },
    /// End a pause
    Resume {
        /// The queue's name
        #[arg(value_parser = parse::name)]
        queue: String,
    },
    /// Set or show the concurrency and rate limits of a queue or a tenant
    Limit(crate::commands::limit::Args),
    /// Delete tasks by id, with their dedup keys, errors and results
    Delete {
        /// The tasks; running ones are left, and named
        #[arg(value_name = "ID", required = true)]
        ids: Vec<TaskId>,
    },
    /// Delete the tasks that a filter matches, except running ones
    Purge(crate::commands::bulk::PurgeArgs),
    /// Store, list and control periodic tasks
    #[command(subcommand)]
    Schedule(crate::commands::schedule::Command),
    /// Open, close, show, wait for and cancel groups of tasks
    #[command(subcommand)]
    Group(crate::commands::group::Command),
    /// Serve the dashboard, /metrics and /healthz
    Web(crate::commands::web::Args),
    /// Check the server, TLS, the schema, notifications and vacuum
    Doctor,
    /// Print a completion script
    Completions {
        /// The shell that will read it
        shell: clap_complete::Shell,
    },
}

impl Command {
    /// Whether it makes sense on a database that has just been created. The others only read or change what is there.
    pub fn can_fill_a_new_database(&self) -> bool {
        match self {
            Self::Run(_) | Self::Migrate { .. } | Self::Enqueue(_) | Self::Pause { .. } => true,
            Self::Work(args) => !args.options.dry_run,
            Self::Limit(args) => args.restricts(),
            Self::Schedule(command) => matches!(command, crate::commands::schedule::Command::Set(_)),
            Self::Group(command) => matches!(command, crate::commands::group::Command::Open { .. }),
            _ => false,
        }
    }
}

impl Cli {
    /// Parses this process's arguments. On an error, the help or the usage error has been printed.
    pub fn from_arguments() -> Result<Self, Exit> {
        Self::parse_and_resolve().map_err(|mut error| {
            conceal(&mut error);
            drop(error.print());
            if error.use_stderr() { Exit::Usage } else { Exit::Success }
        })
    }

    /// Of `--local` and `--database-url`, a flag beats the other's variable. Of the two variables, `PGWAKE_LOCAL` wins.
    fn parse_and_resolve() -> Result<Self, clap::Error> {
        let matches = crate::help::with_details(Self::command()).try_get_matches()?;
        let mut cli = Self::from_arg_matches(&matches)?;
        match ["local", "database_url"].map(|id| matches.value_source(id) == Some(ValueSource::CommandLine)) {
            [true, true] => {
                let message = "give --local or --database-url, not both\n";
                return Err(clap::Error::raw(ErrorKind::ArgumentConflict, message));
            }
            // `--local "$DIRECTORY"` with an unset variable would otherwise reach some other database.
            [true, false] if cli.database.local.as_ref().is_some_and(|directory| directory.is_empty()) => {
                return Err(clap::Error::raw(ErrorKind::InvalidValue, "the directory of --local is empty\n"));
            }
            [false, true] => cli.database.local = None,
            [_, false] => {}
        }
        Ok(cli)
    }
}

/// Replaces a usage error that would quote a misplaced connection string, because that may hold a password.
fn conceal(error: &mut clap::Error) {
    for kind in [ContextKind::InvalidArg, ContextKind::InvalidSubcommand, ContextKind::InvalidValue] {
        if let Some(ContextValue::String(quoted)) = error.get(kind)
            && may_hold_password(quoted)
        {
            let advice = "that looks like a connection string; give it with --database-url or DATABASE_URL\n";
            *error = clap::Error::raw(error.kind(), advice);
        }
    }
}

fn may_hold_password(argument: &str) -> bool {
    argument.contains("://") || (argument.contains('=') && argument.to_ascii_lowercase().contains("password"))
}
