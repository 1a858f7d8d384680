//! The statements that set and read limits.

use std::time::Duration;

use postgres::Row;
use postgres::types::Type;

use super::held_back::{HeldBack, HoldCause};
use super::settings::{Limits, Rate, TenantLimits};
use super::tenants::{TenantLoad, TenantSettings};
use crate::db::{Param, Retry, column};
use crate::error::Result;
use crate::store::Store;
use crate::task::TaskId;
use crate::time::{from_seconds, to_seconds};

impl Store {
    pub fn set_limits(&self, queue: &str, limits: Limits) -> Result<()> {
        let name = queue.to_owned();
        self.call(self.default_deadline(), Retry::Idempotent, move |schema, connection| {
            let ((count, period), (tenant_count, tenant_period)) = (rate_to(limits.rate), rate_to(limits.tenant_rate));
            let params: [Param<'_>; 7] = [
                (&name, Type::TEXT),
                (&count_to(limits.concurrency), Type::INT4),
                (&count, Type::INT4),
                (&period, Type::FLOAT8),
                (&count_to(limits.tenant_concurrency), Type::INT4),
                (&tenant_count, Type::INT4),
                (&tenant_period, Type::FLOAT8),
            ];
            schema.query(connection, "SELECT pgwake.set_limits($1, $2, $3, $4, $5, $6, $7)", &params).map(drop)
        })?;
        match limits.concurrency.or(limits.tenant_concurrency) {
            Some(_) => self.call_on_scope("SELECT pgwake.adopt_leases($1, $2)", queue, None),
            None => Ok(()),
        }
    }

    pub fn set_tenant_limits(&self, queue: &str, tenant: &str, limits: TenantLimits) -> Result<()> {
        let names = (queue.to_owned(), tenant.to_owned());
        self.call(self.default_deadline(), Retry::Idempotent, move |schema, connection| {
            let (count, period) = rate_to(limits.rate);
            let params: [Param<'_>; 6] = [
                (&names.0, Type::TEXT),
                (&names.1, Type::TEXT),
                (&count_to(limits.weight), Type::INT4),
                (&count_to(limits.concurrency), Type::INT4),
                (&count, Type::INT4),
                (&period, Type::FLOAT8),
            ];
            schema.query(connection, "SELECT pgwake.set_tenant_limits($1, $2, $3, $4, $5, $6)", &params).map(drop)
        })?;
        match limits.concurrency {
            Some(_) => self.call_on_scope("SELECT pgwake.adopt_leases($1, $2)", queue, Some(tenant)),
            None => Ok(()),
        }
    }

    pub fn pause_tenant(&self, queue: &str, tenant: &str) -> Result<()> {
        self.call_on_scope("SELECT pgwake.pause_tenant($1, $2)", queue, Some(tenant))
    }

    /// Ends the hold and the pause of a tenant, or the hold of the whole queue.
    pub fn resume_scope(&self, queue: &str, tenant: Option<&str>) -> Result<()> {
        self.call_on_scope("SELECT pgwake.resume_scope($1, $2)", queue, tenant)
    }

    /// Holds a tenant, or the whole queue. The tenant "" stands for the tasks that name none.
    pub fn hold_scope(&self, queue: &str, tenant: Option<&str>, time: Duration) -> Result<()> {
        let (queue, tenant) = (queue.to_owned(), tenant.map(String::from));
        self.call(self.default_deadline(), Retry::Idempotent, move |schema, connection| {
            let params: [Param<'_>; 3] =
                [(&queue, Type::TEXT), (&tenant, Type::TEXT), (&to_seconds(time), Type::FLOAT8)];
            schema.query(connection, "SELECT pgwake.hold_scope($1, $2, $3)", &params).map(drop)
        })
    }

    pub fn limits(&self, queue: &str) -> Result<Limits> {
        let queue = queue.to_owned();
        self.call(self.default_deadline(), Retry::Harmless, move |schema, connection| {
            let row = schema.query_one(connection, "SELECT * FROM pgwake.queue_limits($1)", &[(&queue, Type::TEXT)])?;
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

    /// Runs a statement that takes a queue and a tenant, and returns nothing.
    fn call_on_scope(&self, sql: &'static str, queue: &str, tenant: Option<&str>) -> Result<()> {
        let (queue, tenant) = (queue.to_owned(), tenant.map(String::from));
        self.call(self.default_deadline(), Retry::Idempotent, move |schema, connection| {
            schema.query(connection, sql, &[(&queue, Type::TEXT), (&tenant, Type::TEXT)]).map(drop)
        })
    }
}

/// The count has been checked, so it fits.
fn count_to(count: Option<u32>) -> Option<i32> {
    count.map(u32::cast_signed)
}

fn rate_to(rate: Option<Rate>) -> (Option<i32>, Option<f64>) {
    (count_to(rate.map(|rate| rate.count)), rate.map(|rate| to_seconds(rate.period)))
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
        Some(_) => HoldCause::Unknown,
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
        held_back: held_back_from(row)?.filter(|_| backlog > 0),
    })
}
