//! The statements behind periodic schedules.

use std::time::SystemTime;

use postgres::types::Type;

use super::Store;
use super::enqueue::{Locks, enqueue_call};
use crate::db::{Deadline, Params, Retry, column};
use crate::error::Result;
use crate::task::Envelope;

impl Store {
    /// Returns a schedule's last tick and the database's present time.
    pub fn last_tick(&self, deadline: Deadline<'_>, name: &str) -> Result<(SystemTime, SystemTime)> {
        let name = name.to_owned();
        self.call(deadline, Retry::Harmless, move |schema, connection| {
            let row = schema.query_one(connection, "SELECT * FROM pgwake.last_tick($1)", &[(&name, Type::TEXT)])?;
            Ok((column(&row, 0)?, column(&row, 1)?))
        })
    }

    /// Enqueues `task`, unless the schedule has already had this tick.
    pub fn tick(&self, deadline: Deadline<'_>, name: &str, tick: SystemTime, task: Envelope) -> Result<()> {
        let (name, tasks) = (name.to_owned(), self.check_batch([task])?);
        self.wrote(self.call(deadline, Retry::Harmless, move |schema, connection| {
            let mut params = Params::default();
            let enqueue = enqueue_call(&mut params, &Vec::from_iter(&tasks), Locks::Refuse);
            let (name, tick) = (params.add(&name, Type::TEXT), params.add(tick, Type::TIMESTAMPTZ));
            let sql = format!("SELECT CASE WHEN pgwake.tick({name}, {tick}) THEN {enqueue} END");
            schema.query(connection, &sql, &params.list()).map(drop)
        }))
    }
}
