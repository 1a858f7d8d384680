//! The statements for schedules: those declared in code, stored ones, and the list of both.

use std::time::{Duration, SystemTime};

use postgres::Row;
use postgres::types::Type;

use super::info::ScheduleInfo;
use super::rule::{MissedTicks, RuleText, Schedule};
use crate::db::{Deadline, Params, Retry, column};
use crate::enqueue::{Locks, enqueue_call, enqueued};
use crate::error::{Error, ErrorKind, Result};
use crate::store::Store;
use crate::task::{Enqueued, Envelope, Expiry, MAX_HEADER_BYTES, MAX_HEADERS, NewTask, OnDuplicate, TaskId};
use crate::time::to_seconds;

/// The columns that [`rule_text`] reads, which come first in a row.
const RULE: &str = "cron, zone, (extract(epoch FROM every) * 1000000)::bigint";

/// The columns that [`info`] reads after those.
const INFO: &str = "name, stored, queue, key, missed, skip_while_unfinished, paused, last_tick, next_tick, \
                    last_task, skipped, last_error";

/// The stored state of a schedule that is declared in code.
pub(crate) struct Declaration {
    /// The name belongs to a stored schedule instead.
    pub stored: bool,
    pub paused: bool,
    pub rule: RuleText,
    pub missed: MissedTicks,
    pub skip_while_unfinished: bool,
    /// Ticks up to this time have been enqueued or skipped.
    pub handled_until: SystemTime,
}

/// Adds an interval as a parameter. It is sent in microseconds, so that the server has the same ticks.
fn interval(params: &mut Params<'_>, interval: Option<Duration>) -> String {
    let micros = interval.and_then(|interval| i64::try_from(interval.as_micros()).ok());
    format!("{} * interval '1 microsecond'", params.add(micros, Type::INT8))
}

/// The arguments with which `declare_schedule` and `end_tick` begin. The next tick is the first after `time`.
fn declared_arguments<'a>(params: &mut Params<'a>, name: &'a str, schedule: &Schedule, time: SystemTime) -> String {
    let RuleText { cron, zone, every } = schedule.text();
    [
        params.add(name, Type::TEXT),
        params.add(cron, Type::TEXT),
        params.add(zone, Type::TEXT),
        interval(params, every),
        params.add(schedule.missed.as_str(), Type::TEXT),
        params.add(schedule.skip_while_unfinished, Type::BOOL),
        params.add(schedule.tick_after(time), Type::TIMESTAMPTZ),
    ]
    .join(", ")
}

/// A schedule's rule as the SQL type `tick_rule`.
fn tick_rule(params: &mut Params<'_>, schedule: &Schedule) -> String {
    let (RuleText { zone, every, .. }, fields) = (schedule.text(), schedule.cron_fields());
    let (every, zone) = (interval(params, every), params.add(zone, Type::TEXT));
    let fixed_time = params.add(fields.fixed_time, Type::BOOL);
    let sets = [fields.seconds, fields.minutes, fields.hours, fields.days, fields.months];
    let sets = sets.map(|values| params.add(values, Type::INT4_ARRAY)).join(", ");
    let years = params.add(fields.years, Type::INT4_ARRAY);
    format!("ROW({every}, {zone}, {fixed_time}, {sets}, {years})::pgwake.tick_rule")
}

fn rule_text(row: &Row) -> Result<RuleText> {
    let every = column::<Option<i64>>(row, 2)?.map(|micros| Duration::from_micros(micros.unsigned_abs()));
    Ok(RuleText { cron: column(row, 0)?, zone: column(row, 1)?, every })
}

fn info(row: &Row) -> Result<ScheduleInfo> {
    Ok(ScheduleInfo {
        rule: rule_text(row)?,
        name: column(row, 3)?,
        stored: column(row, 4)?,
        queue: column(row, 5)?,
        key: column(row, 6)?,
        missed: column::<&str>(row, 7)?.parse()?,
        skip_while_unfinished: column(row, 8)?,
        paused: column(row, 9)?,
        last_tick: column(row, 10)?,
        next_tick: column(row, 11)?,
        last_task: column::<Option<i64>>(row, 12)?.map(TaskId::from),
        skipped: column::<i64>(row, 13)?.unsigned_abs(),
        last_error: column(row, 14)?,
    })
}

/// The names and values of a stored task's options, which the SQL function `enqueue_tick` reads.
fn stored_options(task: &NewTask) -> Result<(Vec<&'static str>, Vec<String>)> {
    /// Each tick's task gets two more headers, which name the schedule and the tick.
    const HEADERS: usize = MAX_HEADERS - 2;
    const HEADER_BYTES: usize = MAX_HEADER_BYTES - 512;

    let more = task.options();
    let expires_in = match more.expiry {
        Some(Expiry::At(_)) => return Err(Error::invalid("expires_at is one moment for all ticks; use expires_in")),
        Some(Expiry::In(time)) => Some(time),
        None => None,
    };
    if task.run_at.is_some() {
        return Err(Error::invalid("run_at is one moment for all ticks; use a delay"));
    }
    if more.group.or(more.after_group).is_some() {
        return Err(Error::invalid("its task cannot have group or after_group, since a schedule outlasts a group"));
    }
    if more.headers.iter().count() > HEADERS || more.headers.bytes() > HEADER_BYTES {
        return Err(Error::invalid(format!(
            "its task must have at most {HEADERS} headers of {HEADER_BYTES} bytes in all"
        )));
    }
    let seconds = |span: Option<Duration>| span.map(|span| to_seconds(span).to_string());
    let options = [
        ("delay", seconds(task.delay)),
        ("priority", task.priority.map(|priority| priority.to_string())),
        ("max_attempts", task.max_attempts.map(|attempts| attempts.min(i32::MAX.unsigned_abs()).to_string())),
        ("dedup_key", task.dedup_key.clone()),
        ("dedup_window", seconds(task.dedup_window)),
        ("keep", seconds(task.keep)),
        ("notify", task.silent.then(|| "false".into())),
        ("job", more.job.clone()),
        ("headers", more.headers.to_array_literal()),
        ("tenant", more.tenant.clone()),
        ("on_duplicate", (more.on_duplicate == OnDuplicate::Replace).then(|| "replace".into())),
        ("max_delay", seconds(more.max_delay)),
        ("expires_in", seconds(expires_in)),
    ];
    Ok(options.into_iter().filter_map(|(name, value)| Some((name, value?))).unzip())
}

impl Store {
    /// A schedule's state, if it has any, and the database's time.
    pub fn declaration(&self, deadline: Deadline<'_>, name: &str) -> Result<(Option<Declaration>, SystemTime)> {
        let name = name.to_owned();
        self.call(deadline, Retry::Harmless, move |schema, connection| {
            let sql = format!(
                "SELECT {RULE}, stored, paused, missed, skip_while_unfinished, last_tick, pg_catalog.clock_timestamp() \
                 FROM (SELECT) one LEFT JOIN pgwake.schedule ON name = $1"
            );
            let row = schema.query_one(connection, &sql, &[(&name, Type::TEXT)])?;
            let declaration = |handled_until: SystemTime| -> Result<Declaration> {
                Ok(Declaration {
                    rule: rule_text(&row)?,
                    stored: column(&row, 3)?,
                    paused: column(&row, 4)?,
                    missed: column::<&str>(&row, 5)?.parse()?,
                    skip_while_unfinished: column(&row, 6)?,
                    handled_until,
                })
            };
            Ok((column::<Option<SystemTime>>(&row, 7)?.map(declaration).transpose()?, column(&row, 8)?))
        })
    }

    /// Records a schedule's rule, with ticks from after `start`. Returns `false` if the schedule has moved
    /// on since it was `seen` to be handled until then.
    pub fn declare_schedule(
        &self,
        deadline: Deadline<'_>,
        name: &str,
        schedule: &Schedule,
        seen: Option<SystemTime>,
        start: SystemTime,
    ) -> Result<bool> {
        let (name, schedule) = (name.to_owned(), schedule.clone());
        self.call(deadline, Retry::Harmless, move |schema, connection| {
            let mut params = Params::default();
            let declared = declared_arguments(&mut params, &name, &schedule, start);
            let (seen, start) = (params.add(seen, Type::TIMESTAMPTZ), params.add(start, Type::TIMESTAMPTZ));
            let sql = format!("SELECT pgwake.declare_schedule({declared}, {seen}, {start})");
            column(&schema.query_one(connection, &sql, &params.list())?, 0)
        })
    }

    /// Enqueues `task`, unless the schedule has already had this tick or leaves it out.
    pub fn tick(
        &self,
        deadline: Deadline<'_>,
        name: &str,
        schedule: &Schedule,
        tick: SystemTime,
        task: Envelope,
    ) -> Result<()> {
        let (name, schedule, task) = (name.to_owned(), schedule.clone(), self.check_batch([task])?.remove(0));
        self.wrote(self.call(deadline, Retry::Harmless, move |schema, connection| {
            let mut params = Params::default();
            let enqueue = enqueue_call(&mut params, &[&task], Locks::Refuse);
            let declared = declared_arguments(&mut params, &name, &schedule, tick);
            let (name, tick) = (params.add(&name, Type::TEXT), params.add(tick, Type::TIMESTAMPTZ));
            let (queue, skip) = (params.add(task.queue(), Type::TEXT), schedule.skip_while_unfinished);
            let sql = format!(
                "SELECT pgwake.end_tick({declared}, {tick}, {queue}, \
                 CASE WHEN pgwake.begin_tick({name}, {tick}, {skip}) THEN ({enqueue}).ids[1] END)"
            );
            schema.query(connection, &sql, &params.list()).map(drop)
        }))
    }

    pub fn set_schedule(&self, name: &str, schedule: Schedule, task: Envelope) -> Result<ScheduleInfo> {
        let (name, task) = (name.to_owned(), self.check_batch([task])?.remove(0));
        let (option_names, option_values) = stored_options(&task.task)?;
        self.call(self.default_deadline(), Retry::Idempotent, move |schema, connection| {
            let mut params = Params::default();
            let arguments = [
                params.add(&name, Type::TEXT),
                tick_rule(&mut params, &schedule),
                params.add(schedule.text().cron, Type::TEXT),
                params.add(schedule.missed.as_str(), Type::TEXT),
                params.add(schedule.skip_while_unfinished, Type::BOOL),
                params.add(task.queue(), Type::TEXT),
                params.add(task.key(), Type::TEXT),
                params.add(task.payload(), Type::BYTEA),
                params.add(&option_names, Type::TEXT_ARRAY),
                params.add(&option_values, Type::TEXT_ARRAY),
            ];
            let sql = format!("SELECT pgwake.set_schedule({})", arguments.join(", "));
            if let Some(problem) = column::<Option<String>>(&schema.query_one(connection, &sql, &params.list())?, 0)? {
                return Err(Error::invalid(problem));
            }
            let sql = format!("SELECT {RULE}, {INFO} FROM pgwake.schedules WHERE name = $1");
            let rows = schema.query(connection, &sql, &[(&name, Type::TEXT)])?;
            rows.first().map_or_else(|| Err(Error::new(ErrorKind::Conflict, "it was removed at the same time")), info)
        })
    }

    pub fn schedules(&self) -> Result<Vec<ScheduleInfo>> {
        self.call(self.default_deadline(), Retry::Harmless, |schema, connection| {
            let sql = format!("SELECT {RULE}, {INFO} FROM pgwake.schedules ORDER BY name");
            schema.query(connection, &sql, &[])?.iter().map(info).collect()
        })
    }

    pub fn set_schedule_paused(&self, name: &str, paused: bool) -> Result<bool> {
        let name = name.to_owned();
        self.call(self.default_deadline(), Retry::Idempotent, move |schema, connection| {
            let sql = "SELECT pgwake.set_schedule_paused($1, $2)";
            column(&schema.query_one(connection, sql, &[(&name, Type::TEXT), (&paused, Type::BOOL)])?, 0)
        })
    }

    pub fn run_schedule(&self, name: &str) -> Result<Option<Enqueued>> {
        let name = name.to_owned();
        self.wrote(self.call(self.default_deadline(), Retry::Never, move |schema, connection| {
            let row = schema.query_one(connection, "SELECT * FROM pgwake.run_schedule($1)", &[(&name, Type::TEXT)])?;
            if column::<Option<bool>>(&row, 0)? == Some(false) {
                return Err(Error::invalid("it is declared in code, and only that code can make its task"));
            }
            Ok(enqueued(&row)?.pop())
        }))
    }

    pub fn remove_schedule(&self, name: &str) -> Result<bool> {
        let name = name.to_owned();
        self.call(self.default_deadline(), Retry::Never, move |schema, connection| {
            column(&schema.query_one(connection, "SELECT pgwake.remove_schedule($1)", &[(&name, Type::TEXT)])?, 0)
        })
    }
}
