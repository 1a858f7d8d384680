//! The statements that set and read limits.

use std::time::Duration;

use postgres::Row;
use postgres::types::Type;

use super::held_back::{HeldBack, HoldCause};
use super::settings::{Limits, Rate, TenantLimits};
use super::tenants::{TenantLoad, TenantSettings};
use crate::db::{Deadline, JsonObject, Param, Retry, column};
use crate::error::{Error, Result};
use crate::store::Store;
use crate::task::TaskId;
use crate::time::{from_seconds, to_seconds};

/// Which of the stored limits a change replaces.
#[derive(Clone, Copy)]
pub(crate) enum Replaces<L> {
    All,
    /// Those that the new limits name.
    Named,
    /// Those in which the new limits differ from these, and only if they still are as here.
    #[cfg_attr(not(feature = "web"), expect(dead_code, reason = "only the dashboard's forms need it"))]
    Differing(L),
}

/// Each limit as the columns that store it, with their values as JSON.
type Columns = Vec<Vec<(String, Option<String>)>>;

fn count_columns(name: &str, count: Option<u32>) -> Vec<(String, Option<String>)> {
    vec![(name.into(), count.map(|count| count.to_string()))]
}

fn rate_columns(name: &str, rate: Option<Rate>) -> Vec<(String, Option<String>)> {
    let period = (format!("{name}_period"), rate.map(|rate| to_seconds(rate.period).to_string()));
    [count_columns(&format!("{name}_count"), rate.map(|rate| rate.count)), vec![period]].concat()
}

impl<L: Copy> Replaces<L> {
    /// The change as settings.sql takes it.
    fn change(self, new: L, columns: fn(L) -> Columns) -> JsonObject {
        let object = |limits: Columns| {
            limits.into_iter().flatten().fold(JsonObject::default(), |all, (name, value)| all.setting(&name, value))
        };
        let new = columns(new).into_iter();
        match self {
            Self::All => object(new.collect()),
            Self::Named => object(new.filter(|limit| limit.iter().any(|(_, value)| value.is_some())).collect()),
            Self::Differing(old) => {
                let (new, old) = new.zip(columns(old)).filter(|(new, old)| new != old).unzip();
                object(new).value("was", Some(object(old)))
            }
        }
    }
}

impl Store {
    pub fn set_limits(&self, queue: &str, limits: Limits, replaces: Replaces<Limits>) -> Result<()> {
        let deadline = self.default_deadline();
        let change = replaces.change(limits, |limits| {
            vec![
                count_columns("concurrency", limits.concurrency),
                count_columns("tenant_concurrency", limits.tenant_concurrency),
                rate_columns("rate", limits.rate),
                rate_columns("tenant_rate", limits.tenant_rate),
            ]
        });
        self.change_queue(deadline, queue, change)?;
        self.count_older_leases(deadline, queue, limits.concurrency.or(limits.tenant_concurrency))
    }

    pub fn set_tenant_limits(
        &self,
        queue: &str,
        tenant: &str,
        limits: TenantLimits,
        replaces: Replaces<TenantLimits>,
    ) -> Result<()> {
        let deadline = self.default_deadline();
        let change = replaces.change(limits, |limits| {
            vec![
                count_columns("weight", limits.weight),
                count_columns("concurrency", limits.concurrency),
                rate_columns("rate", limits.rate),
            ]
        });
        self.change_scope(deadline, queue, Some(tenant), change)?;
        self.count_older_leases(deadline, queue, limits.concurrency)
    }

    pub fn pause_tenant(&self, queue: &str, tenant: &str) -> Result<()> {
        self.change_scope(
            self.default_deadline(),
            queue,
            Some(tenant),
            JsonObject::default().setting("paused", Some(true)),
        )
    }

    /// Ends the hold and the pause of a tenant, or the hold of the whole queue.
    pub fn resume_scope(&self, queue: &str, tenant: Option<&str>) -> Result<()> {
        let change = JsonObject::default().setting("paused", Some(false)).setting("held_until", None::<bool>);
        self.change_scope(self.default_deadline(), queue, tenant, change)
    }

    /// Holds a tenant, or the whole queue. The tenant "" stands for the tasks that name none.
    pub fn hold_scope(&self, queue: &str, tenant: Option<&str>, time: Duration) -> Result<()> {
        let (queue, tenant) = (queue.to_owned(), tenant.map(String::from));
        self.call(self.default_deadline(), Retry::Idempotent, move |schema, connection| {
            let params: [Param<'_>; 3] =
                [(&queue, Type::TEXT), (&tenant, Type::TEXT), (&to_seconds(time), Type::FLOAT8)];
            schema.query(connection, "SELECT pgwake.extend_hold($1, $2, $3)", &params).map(drop)
        })
    }

    pub fn limits(&self, queue: &str) -> Result<Limits> {
        let queue = queue.to_owned();
        self.call(self.default_deadline(), Retry::Harmless, move |schema, connection| {
            let row =
                schema.query_one(connection, "SELECT * FROM pgwake.queue_settings($1)", &[(&queue, Type::TEXT)])?;
            Ok(Limits {
                concurrency: count_from(&row, "concurrency")?,
                rate: rate_from(&row, "rate_count", "rate_period")?,
                tenant_concurrency: count_from(&row, "tenant_concurrency")?,
                tenant_rate: rate_from(&row, "tenant_rate_count", "tenant_rate_period")?,
            })
        })
    }

    pub fn queue_held_back(&self, queue: &str) -> Result<Option<HeldBack>> {
        let queue = queue.to_owned();
        self.call(self.default_deadline(), Retry::Harmless, move |schema, connection| {
            let rows = schema.query(connection, "SELECT * FROM pgwake.queue_held_back($1)", &[(&queue, Type::TEXT)])?;
            rows.first().map_or(Ok(None), held_back_from)
        })
    }

    pub fn task_held_back(&self, id: TaskId) -> Result<Option<HeldBack>> {
        self.call(self.default_deadline(), Retry::Harmless, move |schema, connection| {
            let sql = "SELECT * FROM pgwake.task_held_back($1)";
            schema.query(connection, sql, &[(&id.get(), Type::INT8)])?.first().map_or(Ok(None), held_back_from)
        })
    }

    /// Up to `count` of the tenants that have settings, from the name `from` on.
    pub fn tenant_settings(&self, queue: &str, from: &str, count: usize) -> Result<Vec<TenantSettings>> {
        let (queue, from, count) = (queue.to_owned(), from.to_owned(), i32::try_from(count).unwrap_or(i32::MAX));
        self.call(self.default_deadline(), Retry::Harmless, move |schema, connection| {
            let params: [Param<'_>; 3] = [(&queue, Type::TEXT), (&from, Type::TEXT), (&count, Type::INT4)];
            let rows = schema.query(connection, "SELECT * FROM pgwake.tenant_settings($1, $2, $3)", &params)?;
            rows.iter().map(settings_from).collect()
        })
    }

    pub fn busiest_tenants(&self, queue: &str, count: usize) -> Result<Vec<TenantLoad>> {
        let (queue, count) = (queue.to_owned(), i32::try_from(count).unwrap_or(i32::MAX));
        self.call(self.default_deadline(), Retry::Harmless, move |schema, connection| {
            let sql = "SELECT * FROM pgwake.busiest_tenants($1, $2)";
            schema
                .query(connection, sql, &[(&queue, Type::TEXT), (&count, Type::INT4)])?
                .iter()
                .map(load_from)
                .collect()
        })
    }

    /// Sets those of the settings of a tenant, or of the whole queue's hold, that `change` names.
    fn change_scope(
        &self,
        deadline: Deadline<'_>,
        queue: &str,
        tenant: Option<&str>,
        change: JsonObject,
    ) -> Result<()> {
        let (queue, tenant, change) = (queue.to_owned(), tenant.map(String::from), change.to_string());
        self.call(deadline, Retry::Idempotent, move |schema, connection| {
            let params: [Param<'_>; 3] = [(&queue, Type::TEXT), (&tenant, Type::TEXT), (&change, Type::TEXT)];
            schema.query(connection, "SELECT pgwake.change_scope($1, $2, $3::pg_catalog.jsonb)", &params).map(drop)
        })
    }

    /// Counts the leases that are already live against a `concurrency` limit that has just been set.
    fn count_older_leases(&self, deadline: Deadline<'_>, queue: &str, concurrency: Option<u32>) -> Result<()> {
        let Some(queue) = concurrency.map(|_| queue.to_owned()) else { return Ok(()) };
        self.call(deadline, Retry::Idempotent, move |schema, connection| {
            schema.query(connection, "SELECT pgwake.count_older_leases($1)", &[(&queue, Type::TEXT)]).map(drop)
        })
        .map_err(|error| error.context("the limits are saved, but counting the running tasks against them failed"))
    }
}

fn count_from(row: &Row, name: &str) -> Result<Option<u32>> {
    Ok(column::<Option<i32>>(row, name)?.map(i32::unsigned_abs))
}

fn span_from(row: &Row, name: &str) -> Result<Option<Duration>> {
    Ok(column::<Option<f64>>(row, name)?.map(from_seconds))
}

fn rate_from(row: &Row, count: &str, period: &str) -> Result<Option<Rate>> {
    Ok(count_from(row, count)?.zip(span_from(row, period)?).map(|(count, period)| Rate { count, period }))
}

fn held_back_from(row: &Row) -> Result<Option<HeldBack>> {
    let cause = match column(row, "cause")? {
        None => return Ok(None),
        Some("concurrency") => HoldCause::Concurrency,
        Some("rate") => HoldCause::Rate,
        Some("hold") => HoldCause::Hold,
        Some("paused") => HoldCause::Paused,
        Some(other) => return Err(Error::unexpected(other)),
    };
    Ok(Some(HeldBack { cause, per_tenant: column(row, "per_tenant")?, remaining: span_from(row, "seconds")? }))
}

fn settings_from(row: &Row) -> Result<TenantSettings> {
    Ok(TenantSettings {
        name: column(row, "tenant")?,
        limits: TenantLimits {
            weight: count_from(row, "weight")?,
            concurrency: count_from(row, "concurrency")?,
            rate: rate_from(row, "rate_count", "rate_period")?,
        },
        paused: column(row, "paused")?,
        held_for: span_from(row, "held_for")?,
    })
}

fn load_from(row: &Row) -> Result<TenantLoad> {
    let backlog = column::<i64>(row, "backlog")?.unsigned_abs();
    Ok(TenantLoad {
        name: column(row, "tenant")?,
        backlog,
        running: column::<i64>(row, "running")?.unsigned_abs(),
        is_exact: column(row, "is_exact")?,
        held_back: held_back_from(row)?.filter(|_| backlog > 0),
    })
}
