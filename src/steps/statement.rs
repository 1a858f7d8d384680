//! The statements that a claim's steps send. Like an ack, they work after the broker has closed.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use postgres::Row;
use postgres::types::Type;

use super::call::Call;
use super::info::StepKind;
use crate::db::{Batcher, Connection, Executor, Param, Params, Retry, Statement, Urgency, column};
use crate::enqueue::{Locks, enqueue_call};
use crate::error::{Error, ErrorKind, Result};
use crate::group::create_statement;
use crate::lease::{Receipt, StoredStep};
use crate::settle::SettleResult;
use crate::store::{Schema, Store};
use crate::task::{Envelope, GroupRecord};
use crate::time::to_seconds;

/// A step whose closure has returned.
struct Finished {
    call: Call,
    value: Vec<u8>,
    ran_for: Duration,
}

/// The shared statement that stores the steps of many claims.
struct StepWriter(Schema);

impl Statement for StepWriter {
    type Request = Finished;
    type Reply = SettleResult;

    const CALLERS_RETURN: bool = true;

    fn run(&self, connection: &mut Connection, steps: &[&Finished]) -> Result<Vec<SettleResult>> {
        let row = self.0.query_one(
            connection,
            "SELECT pgwake.store_steps($1, $2, $3, $4, $5, $6) FROM pgwake.begin_own_transaction()",
            &[
                (&Vec::from_iter(steps.iter().map(|step| step.call.receipt.id)), Type::INT8_ARRAY),
                (&Vec::from_iter(steps.iter().map(|step| step.call.receipt.token)), Type::INT8_ARRAY),
                (&Vec::from_iter(steps.iter().map(|step| &step.call.name)), Type::TEXT_ARRAY),
                (&Vec::from_iter(steps.iter().map(|step| step.call.occurrence)), Type::INT4_ARRAY),
                (&Vec::from_iter(steps.iter().map(|step| &step.value)), Type::BYTEA_ARRAY),
                (&Vec::from_iter(steps.iter().map(|step| to_seconds(step.ran_for))), Type::FLOAT8_ARRAY),
            ],
        )?;
        column::<Vec<&str>>(&row, 0)?.into_iter().map(SettleResult::parse).collect()
    }

    fn bytes(step: &Finished) -> usize {
        64 + step.call.name.len() + step.value.len()
    }
}

/// The reply of the SQL function `await_step`.
pub(super) struct Awaited {
    pub is_finished: bool,
    pub value: Option<Vec<u8>>,
    pub has_advanced: bool,
}

/// One task, or a group's tasks with its record.
pub(super) struct Spawn {
    pub tasks: Vec<Envelope>,
    pub group: Option<GroupRecord>,
}

impl Call {
    /// Adds the four arguments with which the functions that take one step begin, and returns their placeholders.
    fn arguments<'a>(&'a self, params: &mut Params<'a>) -> String {
        let claim = [params.add(self.receipt.id, Type::INT8), params.add(self.receipt.token, Type::INT8)];
        [claim, [params.add(&self.name, Type::TEXT), params.add(self.occurrence, Type::INT4)]].concat().join(", ")
    }
}

impl Store {
    pub(super) fn load_steps(&self, receipt: Receipt) -> Result<HashMap<(String, i32), StoredStep>> {
        let schema = self.schema.clone();
        let rows = self.pool.run(self.default_deadline(), Retry::Harmless, Urgency::Normal, move |connection, _| {
            let params: [Param<'_>; 2] = [(&receipt.id, Type::INT8), (&receipt.token, Type::INT8)];
            schema.query(connection, "SELECT * FROM pgwake.load_steps($1, $2)", &params)
        })?;
        let read = |row: &Row| {
            let step = StoredStep {
                kind: column(row, "kind")?,
                is_finished: column(row, "is_finished")?,
                value: column(row, "value")?,
                child: column(row, "child")?,
            };
            Ok(((column(row, "name")?, column(row, "occurrence")?), step))
        };
        rows.iter().map(read).collect()
    }

    /// Stores a step in a shared statement, and retries while its task is locked.
    pub(super) fn store_step(&self, call: Call, value: Vec<u8>, ran_for: Duration) -> Result<()> {
        let writer: &Arc<Batcher<StepWriter>> =
            self.parts.get_or_init(|| Batcher::new(StepWriter(self.schema.clone()), Urgency::Normal));
        let (deadline, step) = (self.default_deadline(), Arc::new(Finished { call, value, ran_for }));
        let send = |until, _| writer.try_once(&self.pool, deadline, until, step.clone())?.fail_if_locked();
        match deadline.retry(Retry::Idempotent, send)? {
            SettleResult::Done => Ok(()),
            _ => Err(Error::new(ErrorKind::LeaseLost, "the task was settled, cancelled or claimed again")),
        }
    }

    pub(super) fn store_step_in<D>(
        &self,
        client: &mut impl Executor<D>,
        call: &Call,
        value: &[u8],
        ran_for: Duration,
    ) -> Result<()> {
        let mut params = Params::default();
        let step = call.arguments(&mut params);
        let (value, seconds) = (params.add(value, Type::BYTEA), params.add(to_seconds(ran_for), Type::FLOAT8));
        self.schema
            .query_in(client, &format!("SELECT pgwake.store_step_in({step}, {value}, {seconds})"), &params.list())
            .map(drop)
    }

    pub(super) fn await_step(
        &self,
        call: Call,
        kind: StepKind,
        promise: Option<String>,
        time: Duration,
    ) -> Result<Awaited> {
        let schema = self.schema.clone();
        self.pool.run(self.default_deadline(), Retry::Idempotent, Urgency::Normal, move |connection, _| {
            let mut params = Params::default();
            let (step, kind) = (call.arguments(&mut params), params.add(kind.as_str(), Type::TEXT));
            let (promise, seconds) = (params.add(&promise, Type::TEXT), params.add(to_seconds(time), Type::FLOAT8));
            let sql = format!("SELECT * FROM pgwake.await_step({step}, {kind}, {promise}, {seconds})");
            let row = schema.query_one(connection, &sql, &params.list())?;
            Ok(Awaited {
                is_finished: column(&row, "is_finished")?,
                value: column(&row, "answer")?,
                has_advanced: column(&row, "has_advanced")?,
            })
        })
    }

    /// Adds a child and stores its step in one statement, and returns the child's id.
    pub(super) fn store_spawn(&self, call: Call, spawn: Spawn) -> Result<i64> {
        let (schema, sent) = (self.schema.clone(), call.clone());
        let run = move |connection: &mut Connection, in_doubt| {
            let mut params = Params::default();
            let added = match &spawn.group {
                Some(record) if spawn.tasks.is_empty() => create_statement(&mut params, record),
                _ => {
                    format!("SELECT * FROM {}", enqueue_call(&mut params, &Vec::from_iter(&spawn.tasks), Locks::Refuse))
                }
            };
            let child = match &spawn.group {
                Some(record) => format!("'group', {}", params.add(record.id.get(), Type::INT8)),
                None => "'task', ids[1]".into(),
            };
            let step = sent.arguments(&mut params);
            let sql =
                format!("WITH added AS MATERIALIZED ({added}) SELECT pgwake.store_spawn({step}, {child}) FROM added");
            match schema.query_one(connection, &sql, &params.list()) {
                // A unique violation means that the earlier try committed.
                Err(error) if in_doubt && error.sqlstate() == Some("23505") => Ok(None),
                row => column(&row?, 0),
            }
        };
        match self.wrote(self.pool.run(self.default_deadline(), Retry::Idempotent, Urgency::Normal, run))? {
            Some(child) => Ok(child),
            None => {
                let stored = self.load_steps(call.receipt)?.remove(&(call.name, call.occurrence));
                stored.and_then(|step| step.child).ok_or_else(|| Error::unexpected("a unique violation"))
            }
        }
    }

    /// Returns whether any wait of the queue's tasks was timed out.
    pub(crate) fn time_out_waits(&self, queue: &str) -> Result<bool> {
        let queue = queue.to_owned();
        self.wrote(self.call(self.default_deadline(), Retry::Idempotent, move |schema, connection| {
            column(&schema.query_one(connection, "SELECT pgwake.time_out_waits($1) > 0", &[(&queue, Type::TEXT)])?, 0)
        }))
    }
}
