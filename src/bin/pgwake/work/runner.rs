//! What all jobs of one `work` or `run` command share, and the life of its worker.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use indicatif::ProgressBar;
use pgwake::{Backoff, Batch, Broker, Kind, PoolBuilder, Queue, Snapshot, Task, Worker};

use super::control::Control;
use super::environment::Environment;
use super::groups::Groups;
use super::job::Job;
use super::logs::JobLog;
use super::options::JobOptions;
use super::order::Order;
use super::printer::Printer;
use super::slots::Slots;
use super::tally::Tally;
use super::template::Template;
use super::{progress, signals, throttle};
use crate::database::Database;
use crate::exit::Exit;
use crate::output::{self, Format};
use crate::shell::Hints;

pub const DEFAULT_LEASE: Duration = Duration::from_secs(30);

/// How long the last outcomes may take to reach the server. A task whose outcome does not runs again.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(5);

/// Which command the jobs belong to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// A job reads its payload on standard input, and its standard output is the task's result.
    Work,
    /// A job has no standard input and no result, and its output goes to the run's record.
    Run,
}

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

pub struct Runner {
    pub mode: Mode,
    pub queues: Vec<String>,
    pub template: Template,
    pub options: JobOptions,
    pub environment: Environment,
    pub slots: Slots,
    pub lease: Duration,
    pub is_grouped: bool,
    pub format: Format,
    pub hints: Hints,
    pub broker: Broker,
    pub control: Arc<Control>,
    pub printer: Printer,
    pub bar: ProgressBar,
    pub groups: Arc<Groups>,
    pub order: Option<Arc<Order>>,
    pub job_log: Option<JobLog>,
    pub tally: Tally,
    pub began: Instant,
    pub keyed: bool,
    threads: usize,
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

impl Runner {
    pub fn start_worker(self: &Arc<Self>) -> Result<Worker> {
        let mut pool = Worker::pool();
        for name in self.queues.clone() {
            let runner = self.clone();
            pool = if self.keyed {
                let queue = self.configure(self.broker.keyed_queue(&name)?.with_batch_count(1));
                pool.queue(&queue, move |batch: &Batch| {
                    batch.messages().iter().try_for_each(|message| runner.run(&Job::of_message(&name, batch, message)))
                })
            } else {
                let queue = self.configure(self.broker.queue(&name)?);
                pool.queue(&queue, move |task: &Task| runner.run(&Job::of_task(&name, task)))
            };
        }
        self.start_pool(pool)
    }

    /// Starts a pool that has its queues and their handlers.
    pub fn start_pool(self: &Arc<Self>, pool: PoolBuilder) -> Result<Worker> {
        self.apply_rate()?;
        let reporter = self.clone();
        let pool = pool.on_event(move |event| reporter.report(event));
        let worker = self.options.label.iter().fold(pool, PoolBuilder::label).start_idle()?;
        throttle::start(self, &worker, self.threads).map(|()| worker)
    }

    /// Stores `--rate` with each queue, so that it holds for all workers together. Other limits stay as they are.
    fn apply_rate(&self) -> pgwake::Result<()> {
        let Some((count, period)) = self.options.rate else { return Ok(()) };
        self.queues
            .iter()
            .try_for_each(|name| self.broker.queue(name)?.change_limits(pgwake::Limits::new().rate(count, period)))
    }

    pub fn configure<K: Kind>(&self, queue: Queue<K>) -> Queue<K> {
        let backoff = self.options.retry_delay.map(|delay| Backoff::fixed(delay.max(Duration::from_millis(1))));
        backoff.into_iter().fold(queue.with_lease(self.lease), Queue::with_retry_backoff)
    }

    /// Whether `--halt` has stopped the worker.
    pub fn has_halted(&self) -> bool {
        self.options.halt.is_some_and(|halt| self.tally.failures() >= halt.failures.get())
    }

    /// Runs `wait`, which must return once the worker is stopping. Then waits for the running jobs and their outcomes.
    pub fn supervise<T>(&self, worker: &Worker, wait: impl FnOnce() -> T) -> Result<(Snapshot, T)> {
        let waited = std::thread::scope(|scope| {
            let stopper = std::thread::Builder::new().spawn_scoped(scope, || {
                self.control.await_stop();
                drop(worker.shutdown(Duration::ZERO));
            });
            let waited = stopper.map(|_| wait());
            // An error that has ended the worker starts the grace period, and the last shutdown returns it.
            match worker.wait(Duration::ZERO) {
                Ok(_) => self.control.stop_starting(),
                Err(_) => self.control.drain(),
            }
            waited
        });
        // Each job's thread ends the job when the grace period is over.
        while worker.snapshot().busy() > 0 {
            std::thread::sleep(Duration::from_millis(5));
        }
        let last = worker.shutdown(SETTLE_TIMEOUT);
        self.control.end();
        self.bar.finish_and_clear();
        self.order.iter().for_each(|order| order.print_before(i64::MAX, &self.printer));
        Ok((last?, waited?))
    }
}
