//! The options that select tasks for `list`, `retry`, `cancel` and `purge`.

use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use pgwake::{Filter, GroupId};

use super::parse;
use crate::exit::Usage;
use crate::time;

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "Filter")]
#[group(id = "filter")]
pub struct FilterArgs {
    /// Only tasks of this queue
    #[arg(long, value_parser = parse::name)]
    pub queue: Option<String>,
    /// Only tasks with this job name
    #[arg(long, value_name = "NAME", value_parser = parse::name)]
    job: Option<String>,
    /// Only tasks of this tenant
    #[arg(long, value_name = "NAME", value_parser = parse::name)]
    tenant: Option<String>,
    /// Only messages with this key
    #[arg(long, value_parser = parse::name)]
    key: Option<String>,
    /// Only members of this group
    #[arg(long, value_name = "ID")]
    group: Option<GroupId>,
    /// Only tasks whose payload contains exactly this text
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    payload_contains: Option<String>,
    /// Only tasks with this header; may be repeated
    #[arg(long = "header", value_name = "K=V", value_parser = header)]
    headers: Vec<(String, String)>,
    /// Only tasks with this dedup key
    #[arg(long, value_name = "KEY", value_parser = parse::name)]
    dedup_key: Option<String>,
    /// Only tasks whose last error contains this text, in any letter case
    #[arg(long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    error: Option<String>,
    /// Only tasks whose last error has this pattern, as `list --by-error` prints it
    #[arg(long, value_name = "PATTERN")]
    error_pattern: Option<String>,
    /// Only tasks that finished, or else were enqueued, at or after this time, or this long ago
    #[arg(long, value_name = "TIME", value_parser = past_moment)]
    since: Option<SystemTime>,
    /// Only tasks that finished, or else were enqueued, before this time, or this long ago
    #[arg(long, value_name = "TIME", value_parser = past_moment)]
    until: Option<SystemTime>,
}

impl FilterArgs {
    pub fn is_narrower_than_a_queue(&self) -> bool {
        *self != Self { queue: self.queue.clone(), ..Self::default() }
    }

    /// The filter that the options describe. `queue` is the command's positional argument, if it has one.
    pub fn build(&self, queue: Option<&String>) -> Result<Filter> {
        let is_reversed = self.since.zip(self.until).is_some_and(|(since, until)| since >= until);
        ensure!(!is_reversed, Usage("--since is not before --until, so no task could match"));
        let mut filter = queue.or(self.queue.as_ref()).into_iter().fold(Filter::new(), Filter::queue);
        filter = self.job.iter().fold(filter, Filter::job_name);
        filter = self.tenant.iter().fold(filter, Filter::tenant);
        filter = self.key.iter().fold(filter, Filter::key);
        filter = self.group.into_iter().fold(filter, Filter::group);
        filter = self.payload_contains.clone().into_iter().fold(filter, Filter::payload_contains);
        filter = self.headers.iter().fold(filter, |filter, (name, value)| filter.header(name, value));
        filter = self.dedup_key.iter().fold(filter, Filter::dedup_key);
        filter = self.error.iter().fold(filter, Filter::error_contains);
        filter = self.error_pattern.iter().fold(filter, Filter::error_pattern);
        filter = self.since.into_iter().fold(filter, Filter::since);
        Ok(self.until.into_iter().fold(filter, Filter::until))
    }
}

fn header(text: &str) -> Result<(String, String)> {
    let (name, value) = text.split_once('=').context("write a name and a value, such as order=4711")?;
    Ok((name.into(), value.into()))
}

/// A date and time, or a duration before now.
fn past_moment(text: &str) -> Result<SystemTime> {
    // As seconds, `purge --until 2024` would match nearly every task.
    ensure!(text.trim().parse::<f64>().is_err(), "a bare number could be a year or seconds; write 2031-01-01, or 90s");
    match time::duration(text.trim().trim_end_matches("ago")) {
        Ok(span) => Ok(SystemTime::now().checked_sub(span).unwrap_or(UNIX_EPOCH)),
        Err(_) => time::moment(text).map_err(|error| anyhow::anyhow!("{error}, or a duration such as 2h")),
    }
}
