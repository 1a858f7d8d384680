//! The flags that set a new task's options, for every command that makes tasks.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, bail};
use pgwake::{GroupId, NewTask, OnDuplicate};

use super::parse;
use crate::exit::Usage;
use crate::output::text;
use crate::time;

#[derive(clap::Args)]
#[command(next_help_heading = "Task options")]
pub struct TaskOptions {
    /// Run no sooner than this long from now, such as 5m
    #[arg(long, value_name = "DURATION", value_parser = time::duration)]
    delay: Option<Duration>,
    /// Run no sooner than this time, such as 2031-05-17T09:00:00Z
    #[arg(long, value_name = "TIME", value_parser = time::moment, conflicts_with = "delay")]
    at: Option<SystemTime>,
    /// Higher runs first [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    priority: Option<i16>,
    /// Attempts before the task is dead [default: 10]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i32::MAX.into()))]
    max_attempts: Option<u32>,
    /// Skip the task if an unfinished one of the same tenant and job has this dedup key; {} stands for the payload
    #[arg(long, value_name = "KEY", value_parser = parse::name)]
    dedup_key: Option<String>,
    /// Whether to keep or replace a task that has the dedup key [default: keep]
    #[arg(long, value_name = "ACTION", value_enum, ignore_case = true, requires = "dedup_key")]
    on_duplicate: Option<Duplicate>,
    /// Replacements put a task off by at most this long after it was first enqueued
    #[arg(long, value_name = "DURATION", value_parser = time::duration, requires = "on_duplicate")]
    max_delay: Option<Duration>,
    /// Add messages to this key, for `work --keyed` to run in order
    #[arg(long, value_parser = parse::name)]
    pub key: Option<String>,
    /// Keep the outcome for this long, for `wait`
    #[arg(long, value_name = "DURATION", value_parser = time::positive_duration)]
    keep: Option<Duration>,
    /// The name of the kind of job
    #[arg(long, value_name = "NAME", value_parser = parse::name)]
    job: Option<String>,
    /// A header; may be repeated
    #[arg(long = "header", value_name = "K=V", allow_hyphen_values = true)]
    headers: Vec<String>,
    /// The tenant that the task belongs to
    #[arg(long, value_name = "NAME", value_parser = parse::name)]
    tenant: Option<String>,
    /// Start no attempt later than this long after the enqueue
    #[arg(long, value_name = "DURATION", value_parser = time::positive_duration)]
    expires_in: Option<Duration>,
    /// Start no attempt after this time
    #[arg(long, value_name = "TIME", value_parser = time::moment, conflicts_with = "expires_in")]
    expires_at: Option<SystemTime>,
    /// Make the task a member of this group
    #[arg(long, value_name = "ID")]
    group: Option<GroupId>,
    /// Wait until this group is closed and its members are done
    #[arg(long, value_name = "ID")]
    after_group: Option<GroupId>,
    /// Run only once every member of --after-group is done, which is the default
    #[arg(long, requires = "after_group")]
    require_success: bool,
    /// Run once the members of --after-group have finished, however they ended
    #[arg(long, requires = "after_group", conflicts_with = "require_success")]
    even_if_failed: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Duplicate {
    Keep,
    Replace,
}

impl TaskOptions {
    /// Makes a task with these options. A combination that cannot work is a usage error.
    pub fn task(&self, payload: Vec<u8>) -> Result<NewTask> {
        fn with<T>(task: NewTask, option: Option<T>, set: fn(NewTask, T) -> NewTask) -> NewTask {
            option.into_iter().fold(task, set)
        }
        self.check()?;
        let dedup_key = self.dedup_key.as_deref().map(|template| fill_dedup_key(template, &payload)).transpose()?;
        let task = with(payload.into(), dedup_key, NewTask::dedup_key);
        let task = with(task, self.replaces().then_some(OnDuplicate::Replace), NewTask::on_duplicate);
        let task = with(task, self.max_delay, NewTask::max_delay);
        let task = with(task, self.delay, NewTask::delay);
        let task = with(task, self.at, NewTask::run_at);
        let task = with(task, self.priority, NewTask::priority);
        let task = with(task, self.max_attempts, NewTask::max_attempts);
        let task = with(task, self.keep, NewTask::keep);
        let task = with(task, self.job.clone(), NewTask::job_name);
        let task = with(task, self.tenant.clone(), NewTask::tenant);
        let task = with(task, self.expires_in, NewTask::expires_in);
        let task = with(task, self.expires_at, NewTask::expires_at);
        let task = with(task, self.group, NewTask::group);
        let task = with(task, self.after_group, NewTask::after_group);
        let task = with(
            task,
            (self.require_success || self.even_if_failed).then_some(self.require_success),
            NewTask::require_success,
        );
        let headers = self.headers.iter().filter_map(|header| header.split_once('='));
        Ok(headers.fold(task, |task, (name, value)| task.header(name, value)))
    }

    /// Checks what the argument parser cannot. The headers are checked here so that no error quotes one,
    /// since a header may hold a credential.
    pub fn check(&self) -> Result<(), Usage> {
        let problem = if self.headers.iter().any(|header| header.find('=').is_none_or(|at| at == 0)) {
            "write --header as NAME=VALUE"
        } else if self.has_repeated_header() {
            "two --header options have the same name, and a task keeps only one value for each"
        } else if self.expires_before_it_is_due() {
            "the task would expire before it is due, and so would never run; expiry counts from the enqueue"
        } else if self.max_delay.is_some() && !self.replaces() {
            "--max-delay needs --on-duplicate replace"
        } else if self.replaces() && (self.key.is_some() || self.group.or(self.after_group).is_some()) {
            "--on-duplicate replace cannot be combined with --key, --group or --after-group"
        } else {
            return Ok(());
        };
        Err(Usage(problem))
    }

    fn has_repeated_header(&self) -> bool {
        let mut names = std::collections::HashSet::new();
        !self.headers.iter().all(|header| names.insert(header.split('=').next()))
    }

    fn expires_before_it_is_due(&self) -> bool {
        let now = SystemTime::now();
        let due = self.at.or(self.delay.map(|delay| now + delay));
        let expiry = self.expires_at.or(self.expires_in.map(|time| now + time));
        due.zip(expiry).is_some_and(|(due, expiry)| expiry <= due)
    }

    /// Checks that the options make sense for more than one payload.
    pub fn check_for_many(&self) -> Result<()> {
        if self.dedup_key.as_ref().is_some_and(|template| text::placeholder(template.as_bytes()).is_none()) {
            bail!(Usage("with one --dedup-key, only one task would be added; put {} in it to stand for the payload"));
        }
        Ok(())
    }

    /// The size of the headers that each task carries.
    pub fn header_bytes(&self) -> usize {
        self.headers.iter().map(String::len).sum()
    }

    pub fn has_dedup_key(&self) -> bool {
        self.dedup_key.is_some()
    }

    pub fn replaces(&self) -> bool {
        self.on_duplicate == Some(Duplicate::Replace)
    }
}

fn fill_dedup_key(template: &str, payload: &[u8]) -> Result<String> {
    let key = String::from_utf8(text::fill(template.as_bytes(), payload)).context("the dedup key is not text")?;
    parse::name(&key).map_err(|problem| anyhow!("the dedup key is refused: {problem}"))
}
