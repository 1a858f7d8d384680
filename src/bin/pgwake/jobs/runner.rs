//! What all jobs of one `work` or `run` command share.

use std::sync::Arc;
use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use pgwake::Broker;

use super::control::Control;
use super::environment::Environment;
use super::options::JobOptions;
use super::process::groups::Groups;
use super::slots::Slots;
use super::streams::logs::JobLog;
use super::streams::order::Order;
use super::streams::printer::Printer;
use super::tally::Tally;
use super::template::Template;
use crate::output::Format;
use crate::shell::Hints;

/// Which command the jobs belong to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// A job reads its payload on standard input, and its standard output is the task's result.
    Work,
    /// A job has no standard input and no result, and its output goes to the run's record.
    Run,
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
    pub threads: usize,
}

impl Runner {
    /// Whether `--halt` has stopped the worker.
    pub fn has_halted(&self) -> bool {
        self.options.halt.is_some_and(|halt| self.tally.failures() >= halt.failures.get())
    }
}
