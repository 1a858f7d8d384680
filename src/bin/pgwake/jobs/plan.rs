//! Sets up the runner of a `work` or `run` command, and takes it down.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use indicatif::ProgressBar;

use super::control::Control;
use super::environment::Environment;
use super::options::JobOptions;
use super::process::groups::Groups;
use super::process::signals;
use super::progress;
use super::runner::{Mode, Runner};
use super::slots::Slots;
use super::streams::logs::JobLog;
use super::streams::order::Order;
use super::streams::printer::Printer;
use super::tally::Tally;
use super::template::Template;
use crate::database::Database;
use crate::exit::Exit;
use crate::output::{self, Format};
use crate::shell::Hints;

pub const DEFAULT_LEASE: Duration = Duration::from_secs(30);

/// What a command asks of its runner.
pub struct Plan {
    pub mode: Mode,
    pub queues: Vec<String>,
    pub keyed: bool,
    pub threads: usize,
    pub until_empty: bool,
    pub template: Template,
    pub options: JobOptions,
}

impl Plan {
    /// Sets up signals, output and the connection, calls `body`, and then waits for the last output.
    pub fn carry_out(
        self,
        database: &Database,
        format: Format,
        body: impl FnOnce(&Arc<Runner>) -> Result<Exit>,
    ) -> Result<Exit> {
        let Self { mode, queues, keyed, threads, until_empty, template, options } = self;
        let began = Instant::now();
        let control = Arc::new(Control::new(options.grace));
        let bar = if until_empty { output::progress_bar(progress::BAR)? } else { ProgressBar::hidden() };
        let printer = Printer::start(bar.clone(), control.clone())?;
        let level = if until_empty { log::LevelFilter::Warn } else { log::LevelFilter::Info };
        // The library names a failed task by its id. `run` leaves those messages out, and names the input instead.
        printer.take_log(level, if mode == Mode::Work { |_| true } else { |target| target != "pgwake::failures" });

        let work = || -> Result<Exit> {
            let builder = database.builder();
            let groups = Arc::new(Groups::new().context("cannot start the process that watches over the jobs")?);
            signals::obey(control.clone(), printer.clone(), groups.clone())?;
            let broker = builder.connect()?;
            if let Some(directory) = &options.log_dir {
                std::fs::create_dir_all(directory).with_context(|| format!("cannot create {}", directory.display()))?;
            }
            let order = || Order::start(broker.clone(), queues.clone(), keyed, printer.clone());
            body(&Arc::new(Runner {
                lease: options.lease.unwrap_or(DEFAULT_LEASE),
                is_grouped: options.group || options.keep_order || (mode != Mode::Work && !options.line_buffer),
                order: (options.keep_order && mode == Mode::Work).then(order).transpose()?,
                job_log: options.joblog.as_deref().map(JobLog::open).transpose()?,
                tally: Tally::default(),
                environment: Environment::new(database),
                slots: Slots::default(),
                hints: Hints::new(database),
                control: control.clone(),
                printer: printer.clone(),
                bar: bar.clone(),
                mode,
                queues,
                template,
                options,
                format,
                broker,
                groups,
                began,
                keyed,
                threads,
            }))
        };
        let exit = work();
        // A private server stops next, and the library's threads would report that as an outage.
        log::set_max_level(log::LevelFilter::Off);
        bar.finish_and_clear();
        printer.flush(&control);
        control.take_error().map_or(exit, Err)
    }
}
