//! Steps in a process that a task's holder has started, such as a shell job's `pgwake step`.

use std::time::Instant;

use postgres::types::Type;

use super::call::{Call, check_kind, check_not_passed, check_totals, in_step};
use super::info::StepKind;
use crate::bounds::{MAX_NAME_BYTES, check_name};
use crate::broker::Broker;
use crate::db::{Param, Retry, column};
use crate::error::{Error, Result};
use crate::lease::{Receipt, Task};
use crate::task::TaskId;
use crate::worker::Failure;

impl Task {
    /// The token with which another process can run this claim's steps, through [`Broker::delegated_step`].
    #[doc(hidden)]
    pub fn step_token(&self) -> i64 {
        self.lease.receipt.token
    }
}

impl Broker {
    /// [`Task::step_bytes`] for a process that does not hold the task, but was given its id and its
    /// [token](Task::step_token) by the holder. The holder must not use the same names for steps of its own.
    ///
    /// # Errors
    ///
    /// As for `step_bytes`.
    #[doc(hidden)]
    pub fn delegated_step<E: Into<Failure>>(
        &self,
        task: TaskId,
        token: i64,
        name: &str,
        body: impl FnOnce(&str) -> Result<Vec<u8>, E>,
    ) -> Result<Vec<u8>> {
        let (store, receipt) = (self.store(), Receipt { id: task.get(), token });
        let step = || {
            check_name("a step's name", name, MAX_NAME_BYTES)?;
            let sent_name = name.to_owned();
            // A second try would count the call twice.
            let row = store.call(store.default_deadline(), Retry::Never, move |schema, connection| {
                let params: [Param<'_>; 3] =
                    [(&receipt.id, Type::INT8), (&token, Type::INT8), (&sent_name, Type::TEXT)];
                schema.query_one(connection, "SELECT * FROM pgwake.begin_delegated_step($1, $2, $3)", &params)
            })?;
            if let Some(kind) = column(&row, "kind")? {
                return check_kind(kind, StepKind::Run).and_then(|()| column(&row, "value"));
            }
            check_not_passed(column(&row, "is_passed")?)?;
            let total = |name| column(&row, name).map(|total: i64| usize::try_from(total).unwrap_or(usize::MAX));
            let (steps, bytes) = (total("steps")? + 1, total("bytes")?);
            check_totals(steps, bytes)?;

            let (call, began) =
                (Call { receipt, name: name.into(), occurrence: column(&row, "occurrence")? }, Instant::now());
            let key = call.key(column(&row, "origin")?, column(&row, "created_at")?);
            let value = body(&key).map_err(|error| error.into().into_error())?;
            check_totals(steps, bytes + value.len())?;
            store.store_step(call, value.clone(), began.elapsed()).map(|()| value)
        };
        step().map_err(|error: Error| in_step(name, error))
    }
}
