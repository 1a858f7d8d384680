//! Ends the leases of this machine's dead processes.

use std::sync::Arc;

use postgres::types::Type;

use super::mark::{Liveness, Mark, Presence};
use crate::db::{Deadline, Retry, column};
use crate::error::Result;
use crate::host::host_name;
use crate::store::Store;

impl Store {
    /// This process's mark, which stays alive from now on for as long as the store does.
    pub fn mark(&self) -> Mark {
        self.parts.get_or_init::<Arc<Presence>>(Presence::shared).mark
    }

    /// Makes the leases run out whose holders are certainly dead. It reads every unfinished task of the schema.
    pub fn end_leases_of_dead_processes(&self, deadline: Deadline<'_>) -> Result<()> {
        // Without its mark, this process would take the leases of its own earlier brokers for dead.
        self.mark();
        self.call(deadline, Retry::Harmless, |schema, connection| {
            let (mut holders, mut marks) = (Vec::<String>::new(), Vec::<i32>::new());
            for row in
                schema.query(connection, "SELECT * FROM pgwake.lease_holders($1)", &[(&host_name(), Type::TEXT)])?
            {
                let (holder, mark): (String, i32) = (column(&row, "holder")?, column(&row, "mark")?);
                if Mark(mark).liveness(&holder) == Liveness::Dead {
                    holders.push(holder);
                    marks.push(mark);
                }
            }
            if !holders.is_empty() {
                log::info!("taking over the tasks of {}, which died", holders.join(" and "));
                let sql = "SELECT pgwake.end_leases($1, $2)";
                schema.query(connection, sql, &[(&holders, Type::TEXT_ARRAY), (&marks, Type::INT4_ARRAY)])?;
            }
            Ok(())
        })
    }
}
