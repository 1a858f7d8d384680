//! `pgwake limit`: sets and shows a queue's limits and those of its tenants.

use std::time::Duration;

use anyhow::Result;
use console::Alignment::{Left, Right};
use pgwake::parse::{count, rate};
use pgwake::{HeldBack, Limits, Queue, Rate, TenantLimits, TenantSettings};
use serde_json::{Value, json};

use crate::database::{Database, known};
use crate::exit::Exit;
use crate::input::parse;
use crate::output::table::Table;
use crate::output::{self, Format, text};
use crate::time;

/// The library's bound, repeated here so that a bad value is a usage error that names its option.
const MAX_WEIGHT: i64 = 1_000_000;

const PAGE: usize = 1000;

const EXAMPLE: &str = "\
Limits that are not named stay as they are. With no option, it only shows them.

Examples:
  pgwake limit emails --concurrency 5 --rate 20/1s --tenant-concurrency 2
  pgwake limit emails --tenant acme --weight 3 --rate 500/1h
  pgwake limit emails --clear";

#[derive(clap::Args)]
#[command(after_help = EXAMPLE)]
pub struct Args {
    /// The queue's name
    #[arg(value_parser = parse::name)]
    queue: String,
    /// Act on this tenant instead of the whole queue
    #[arg(long, value_name = "NAME", value_parser = parse::name)]
    tenant: Option<String>,
    /// The most tasks that run at once
    #[arg(long, value_name = "N", value_parser = count, allow_hyphen_values = true)]
    concurrency: Option<u32>,
    /// The most starts in any window of this length, such as 20/1s or 500/1h
    #[arg(long, value_name = "N/DURATION", value_parser = rate, allow_hyphen_values = true)]
    rate: Option<(u32, Duration)>,
    /// As --concurrency, for each tenant
    #[arg(long, value_name = "N", value_parser = count, allow_hyphen_values = true, conflicts_with = "tenant")]
    tenant_concurrency: Option<u32>,
    /// As --rate, for each tenant
    #[arg(long, value_name = "N/DURATION", value_parser = rate, allow_hyphen_values = true, conflicts_with = "tenant")]
    tenant_rate: Option<(u32, Duration)>,
    /// The starts that the tenant gets in each of its turns [default: 1]
    #[arg(long, value_name = "N", requires = "tenant", allow_hyphen_values = true)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=MAX_WEIGHT))]
    weight: Option<u32>,
    /// Remove the limits that this command does not set
    #[arg(long)]
    clear: bool,
    /// Start nothing for this long; a longer hold stays, unless --resume ends it first
    #[arg(long, value_name = "DURATION", value_parser = time::positive_duration)]
    hold: Option<Duration>,
    /// Start none of the tenant's tasks until --resume
    #[arg(long, requires = "tenant")]
    pause: bool,
    /// End a hold, and a tenant's pause
    #[arg(long, conflicts_with_all = ["hold", "pause"])]
    resume: bool,
}

pub fn run(args: &Args, database: &Database, format: Format) -> Result<Exit> {
    let broker = database.open()?;
    let queue = broker.queue(&args.queue)?;
    known::remark(&broker, &args.queue)?;
    match &args.tenant {
        Some(tenant) => {
            args.change_tenant(&queue, tenant)?;
            let settings = queue.tenant_settings(tenant)?;
            match format {
                Format::Json => output::json(&tenant_object(&queue, &settings))?,
                Format::Text => output::write(settings_table().render(&[tenant_row(&settings)]))?,
            }
        }
        None => {
            args.change_queue(&queue)?;
            print_queue(&queue, format)?;
        }
    }
    Ok(Exit::Success)
}

impl Args {
    /// Whether it sets something that is worth setting before the queue has any task.
    pub fn restricts(&self) -> bool {
        self.sets_limits() || self.pause || self.hold.is_some()
    }

    fn sets_limits(&self) -> bool {
        self.clear
            || self.concurrency.or(self.tenant_concurrency).or(self.weight).is_some()
            || self.rate.or(self.tenant_rate).is_some()
    }

    fn change_queue(&self, queue: &Queue) -> pgwake::Result<()> {
        if self.sets_limits() {
            let mut limits = Limits::new();
            limits = self.concurrency.map_or(limits, |count| limits.concurrency(count));
            limits = self.rate.map_or(limits, |(count, period)| limits.rate(count, period));
            limits = self.tenant_concurrency.map_or(limits, |count| limits.tenant_concurrency(count));
            limits = self.tenant_rate.map_or(limits, |(count, period)| limits.tenant_rate(count, period));
            if self.clear { queue.set_limits(limits) } else { queue.change_limits(limits) }?;
        }
        if self.resume {
            queue.end_hold()?;
        }
        self.hold.map_or(Ok(()), |time| queue.hold(time))
    }

    fn change_tenant(&self, queue: &Queue, tenant: &str) -> pgwake::Result<()> {
        if self.sets_limits() {
            let mut limits = TenantLimits::new();
            limits = self.weight.map_or(limits, |weight| limits.weight(weight));
            limits = self.concurrency.map_or(limits, |count| limits.concurrency(count));
            limits = self.rate.map_or(limits, |(count, period)| limits.rate(count, period));
            match self.clear {
                true => queue.set_tenant_limits(tenant, limits)?,
                false => queue.change_tenant_limits(tenant, limits)?,
            }
        }
        if self.pause {
            queue.pause_tenant(tenant)?;
        } else if self.resume {
            queue.resume_tenant(tenant)?;
        }
        self.hold.map_or(Ok(()), |time| queue.hold_tenant(tenant, time))
    }
}

/// Prints the queue's limits, and then those of each tenant that has any of its own.
fn print_queue(queue: &Queue, format: Format) -> Result<()> {
    let (limits, held_back) = (queue.limits()?, queue.held_back()?);
    let mut rows = Vec::new();
    match format {
        Format::Json => output::json(&json!({
            "queue": queue.name(),
            "concurrency": limits.max_concurrency(),
            "rate": limits.max_rate().map(rate_object),
            "tenant_concurrency": limits.max_tenant_concurrency(),
            "tenant_rate": limits.max_tenant_rate().map(rate_object),
            "held_back": held_back.map(|held_back| held_back.as_str()),
        }))?,
        Format::Text => rows.extend([
            [
                "queue".into(),
                cell(limits.max_concurrency()),
                cell(limits.max_rate()),
                "-".into(),
                queue_state(queue)?.into(),
            ],
            [
                "each tenant".into(),
                cell(limits.max_tenant_concurrency()),
                cell(limits.max_tenant_rate()),
                "1".into(),
                "-".into(),
            ],
        ]),
    }

    let (mut table, mut after) = (settings_table(), None);
    loop {
        let page = queue.configured_tenants(PAGE, after.as_deref())?;
        match format {
            Format::Json => page.iter().try_for_each(|settings| output::json(&tenant_object(queue, settings)))?,
            Format::Text => {
                rows.extend(page.iter().map(tenant_row));
                output::write(table.render(&std::mem::take(&mut rows)))?;
            }
        }
        after = page.last().map(|settings| settings.name().to_owned());
        if page.len() < PAGE || output::is_closed() {
            break;
        }
    }
    if let (Format::Text, Some(held_back)) = (format, held_back) {
        output::say(format_args!("work is held back by {}", reason(held_back)));
    }
    Ok(())
}

fn queue_state(queue: &Queue) -> pgwake::Result<&'static str> {
    let info = queue.info()?;
    Ok(match (info.is_paused(), info.is_on_hold()) {
        (true, _) => "paused",
        (false, true) => "held",
        (false, false) => "-",
    })
}

fn settings_table() -> Table<5> {
    Table::new([("SCOPE", Left), ("CONCURRENCY", Right), ("RATE", Right), ("WEIGHT", Right), ("STATE", Left)])
}

fn cell(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}

fn tenant_row(settings: &TenantSettings) -> [String; 5] {
    let limits = settings.limits();
    let held = settings.held_for().map(|left| format!("held for {}", time::brief(left)));
    [
        format!("tenant {}", text::line(settings.name())),
        cell(limits.max_concurrency()),
        cell(limits.max_rate()),
        limits.starts_per_turn().to_string(),
        if settings.is_paused() { "paused".into() } else { cell(held) },
    ]
}

fn tenant_object(queue: &Queue, settings: &TenantSettings) -> Value {
    let limits = settings.limits();
    json!({
        "queue": queue.name(),
        "tenant": settings.name(),
        "concurrency": limits.max_concurrency(),
        "rate": limits.max_rate().map(rate_object),
        "weight": limits.starts_per_turn(),
        "paused": settings.is_paused(),
        "held_seconds": settings.held_for().map(|left| left.as_secs_f64()),
    })
}

fn rate_object(rate: Rate) -> Value {
    json!({ "count": rate.count(), "period_seconds": rate.period().as_secs_f64() })
}

/// Names the rule that holds work back, and says for how much longer if that is known.
pub fn reason(held_back: HeldBack) -> String {
    match held_back.remaining() {
        Some(left) => format!("{held_back}, for {}", time::brief(left)),
        None => held_back.to_string(),
    }
}
