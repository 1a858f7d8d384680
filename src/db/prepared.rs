//! Named statements, which spare the server parsing and planning a call again.
//!
//! Behind a transaction pooler a name may be unknown, or belong to another client's statement. So they are
//! used only on a connection that is shown to have a server session of its own.

use std::collections::HashMap;

use postgres::types::Type;
use postgres::{Client, Statement};

use super::params::Param;

/// True if the session took its name from our start-up packet. A pooler opens its server connections under
/// its own name or none, and passes the client's name on with SET, which gives it another source.
const HAS_OWN_SESSION: &str = "SELECT source = 'client' AND setting = $1 \
    FROM pg_catalog.pg_settings WHERE name = 'application_name'";

/// Preparing costs a round trip, so a statement is prepared only after it has run this often.
const USES_BEFORE_PREPARING: u32 = 8;

/// Enqueues with different options have different texts, so the number that is remembered needs a bound.
const MAX_STATEMENTS: usize = 100;

enum Entry {
    Counting(u32),
    Prepared(Statement),
}

pub(super) struct PreparedStatements {
    /// The name that the connection was opened with.
    application_name: String,
    entries: HashMap<String, Entry>,
    /// `None` until the first statement is due to be prepared, because the answer costs a round trip too.
    has_own_session: Option<bool>,
}

impl PreparedStatements {
    pub fn new(application_name: String) -> Self {
        Self { application_name, entries: HashMap::new(), has_own_session: None }
    }

    /// Counts a use of `sql`, and returns its named statement if it has one.
    pub fn get(&mut self, sql: &str) -> Option<Statement> {
        let has_room = self.entries.len() < MAX_STATEMENTS;
        match self.entries.get_mut(sql) {
            Some(Entry::Prepared(statement)) => return Some(statement.clone()),
            Some(Entry::Counting(uses)) => *uses = uses.saturating_add(1),
            None if has_room => drop(self.entries.insert(sql.into(), Entry::Counting(1))),
            None => {}
        }
        None
    }

    /// Prepares `sql` if it has run often enough.
    pub fn prepare_if_due(
        &mut self,
        client: &mut Client,
        sql: &str,
        params: &[Param<'_>],
    ) -> Result<(), postgres::Error> {
        let is_due = matches!(self.entries.get(sql), Some(Entry::Counting(USES_BEFORE_PREPARING..)));
        if is_due && self.has_own_session(client)? {
            let types = Vec::from_iter(params.iter().map(|(_, sql_type)| sql_type.clone()));
            self.entries.insert(sql.into(), Entry::Prepared(client.prepare_typed(sql, &types)?));
        }
        Ok(())
    }

    fn has_own_session(&mut self, client: &mut Client) -> Result<bool, postgres::Error> {
        if let Some(known) = self.has_own_session {
            return Ok(known);
        }
        let row = client.query_typed_one(HAS_OWN_SESSION, &[(&self.application_name, Type::TEXT)])?;
        Ok(*self.has_own_session.insert(row.try_get(0)?))
    }

    pub fn clear(&mut self) {
        self.entries.clear();
    }
}

/// Whether a named statement failed because a later migration changed its result, or because it is gone.
pub(super) fn is_outdated(sqlstate: Option<&str>) -> bool {
    matches!(sqlstate, Some("0A000" | "26000" | "42804"))
}
