//! The statements for schedules: those declared in code, stored ones, and the list of both.

use std::time::{Duration, SystemTime};

use postgres::Row;
use postgres::types::Type;

use super::info::ScheduleInfo;
use super::rule::{RuleText, Schedule};
use crate::db::{Deadline, Params, Retry, column};
use crate::enqueue::{enqueued, options_of};
use crate::error::{Error, ErrorKind, Result};
use crate::store::Store;
use crate::task::{Enqueued, Envelope, Expiry, MAX_HEADER_BYTES, MAX_HEADERS, NewTask, TaskId};
use crate::time::from_seconds;

/// The columns that [`rule_text`] reads, which come first in a row.
const RULE: &str = "cron, zone, (extract(epoch FROM every) * 1000000)::bigint";

/// The columns that [`info`] reads after those.
const INFO: &str = "name, stored, queue, key, missed, skip_while_unfinished, paused, last_tick, next_tick, \
                    last_task, skipped, last_error";

/// Adds an interval as a parameter. It is sent in microseconds, so that the server has the same ticks.
fn interval(params: &mut Params<'_>, interval: Option<Duration>) -> String {
    let micros = interval.and_then(|interval| i64::try_from(interval.as_micros()).ok());
    format!("{} * interval '1 microsecond'", params.add(micros, Type::INT8))
}

/// The arguments with which `store_schedule` and `next_declared_tick` begin.
fn rule_arguments<'a>(params: &mut Params<'a>, name: &'a str, schedule: &Schedule) -> String {
    [
        params.add(name, Type::TEXT),
        tick_rule(params, schedule),
        params.add(schedule.text().cron, Type::TEXT),
        params.add(schedule.missed.as_str(), Type::TEXT),
        params.add(schedule.skip_while_unfinished, Type::BOOL),
    ]
    .join(", ")
}

/// The arguments with which `store_schedule` and `enqueue_declared_tick` end.
fn task_arguments<'a>(params: &mut Params<'a>, task: &'a Envelope) -> String {
    let (queue, payload) = (params.add(task.queue(), Type::TEXT), params.add(task.payload(), Type::BYTEA));
    format!(
        "{queue}, {payload}, {}::pg_catalog.jsonb",
        params.add(options_of(task, task.queue()).to_string(), Type::TEXT)
    )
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

/// Refuses the options that cannot hold for every tick.
fn check_stored(task: &NewTask) -> Result<()> {
    /// Each tick's task gets two more headers, which name the schedule and the tick.
    const HEADERS: usize = MAX_HEADERS - 2;
    const HEADER_BYTES: usize = MAX_HEADER_BYTES - 512;

    let more = task.options();
    if let Some(Expiry::At(_)) = more.expiry {
        return Err(Error::invalid("expires_at is one moment for all ticks; use expires_in"));
    }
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
    Ok(())
}

impl Store {
    /// A declared schedule's next tick with the time until then, which is zero if it is owed. With `declares`, it first
    /// stores the rule.
    pub fn next_declared_tick(
        &self,
        deadline: Deadline<'_>,
        name: &str,
        schedule: &Schedule,
        declares: bool,
    ) -> Result<Option<(SystemTime, Duration)>> {
        let (name, schedule) = (name.to_owned(), schedule.clone());
        self.call(deadline, Retry::Harmless, move |schema, connection| {
            let mut params = Params::default();
            let sql = format!(
                "SELECT * FROM pgwake.next_declared_tick({}, {declares})",
                rule_arguments(&mut params, &name, &schedule)
            );
            let row = schema.query_one(connection, &sql, &params.list())?;
            Ok(column::<Option<_>>(&row, "tick")?.zip(column::<Option<f64>>(&row, "due_in")?.map(from_seconds)))
        })
    }

    /// Enqueues `task`, unless the schedule has already had this tick or leaves it out.
    pub fn tick(&self, name: &str, schedule: &Schedule, tick: SystemTime, task: Envelope) -> Result<()> {
        self.check_envelope(&task)?;
        let (name, schedule) = (name.to_owned(), schedule.clone());
        self.wrote(self.call(self.default_deadline(), Retry::Harmless, move |schema, connection| {
            let mut params = Params::default();
            let (name, rule) = (params.add(&name, Type::TEXT), tick_rule(&mut params, &schedule));
            let (tick, task) = (params.add(tick, Type::TIMESTAMPTZ), task_arguments(&mut params, &task));
            let sql = format!("SELECT pgwake.enqueue_declared_tick({name}, {rule}, {tick}, {task})");
            schema.query(connection, &sql, &params.list()).map(drop)
        }))
    }

    pub fn set_schedule(&self, name: &str, schedule: Schedule, task: Envelope) -> Result<ScheduleInfo> {
        let task = task.without_hook_headers();
        self.check_envelope(&task).and_then(|()| check_stored(&task.task))?;
        let name = name.to_owned();
        self.call(self.default_deadline(), Retry::Idempotent, move |schema, connection| {
            let mut params = Params::default();
            let (rule, task) = (rule_arguments(&mut params, &name, &schedule), task_arguments(&mut params, &task));
            schema.query(connection, &format!("SELECT pgwake.store_schedule({rule}, {task})"), &params.list())?;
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
            let sql = "SELECT pgwake.pause_schedule($1, $2)";
            column(&schema.query_one(connection, sql, &[(&name, Type::TEXT), (&paused, Type::BOOL)])?, 0)
        })
    }

    pub fn run_schedule(&self, name: &str) -> Result<Option<Enqueued>> {
        let name = name.to_owned();
        self.wrote(self.call(self.default_deadline(), Retry::Never, move |schema, connection| {
            let mut rows =
                schema.query(connection, "SELECT * FROM pgwake.run_schedule_now($1)", &[(&name, Type::TEXT)])?;
            rows.pop().map_or(Ok(None), |row| Ok(enqueued(&row.into())?.pop()))
        }))
    }

    pub fn remove_schedule(&self, name: &str) -> Result<bool> {
        let name = name.to_owned();
        self.call(self.default_deadline(), Retry::Never, move |schema, connection| {
            column(
                &schema.query_one(connection, "SELECT pgwake.delete_schedule($1) IS TRUE", &[(&name, Type::TEXT)])?,
                0,
            )
        })
    }
}
