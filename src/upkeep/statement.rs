//! The statement that does one round of upkeep.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use postgres::types::Type;

use super::heartbeat::heartbeat_call;
use crate::db::{Deadline, Params, Retry, column};
use crate::error::Result;
use crate::lease::{Subject, log_deaths};
use crate::store::Store;
use crate::time::from_seconds;

/// What failed in the last round. It is logged only when it changes, since a round may come every second.
#[derive(Default)]
struct LastProblem(Mutex<Option<String>>);

/// What a round of upkeep reports.
pub(crate) struct Round {
    /// How soon the next round is needed, if that is known.
    pub needed_in: Option<Duration>,
    /// The expired tasks whose last lease had run out, each with its queue.
    pub deaths: Vec<(String, Subject)>,
}

impl Store {
    /// Does one bounded round for a consumer of `queues`.
    ///
    /// The same statement stores the workers' heartbeats and, with `samples`, a sample of the backlogs.
    pub fn maintain(&self, deadline: Deadline<'_>, queues: Vec<String>, samples: bool) -> Result<Round> {
        let (heartbeats, _sending) = self.heartbeats().take_due();
        let (mut round, similar_workers, problem) =
            self.call(deadline, Retry::Harmless, move |schema, connection| {
                let mut params = Params::default();
                let (names, heartbeats) =
                    (params.add(&queues, Type::TEXT_ARRAY), heartbeat_call(&mut params, &heartbeats));
                let sql = format!(
                    "SELECT needed_in, {heartbeats}, problem, deaths FROM pgwake.do_upkeep({names}, {samples})"
                );
                let row = match schema.query_one(connection, &sql, &params.list()) {
                    // Upkeep must go on even if, say, the database's encoding cannot store a worker's label.
                    Err(error) if !error.is_transient() => {
                        log::debug!("the upkeep is tried again without heartbeats: {error}");
                        let sql = "SELECT needed_in, NULL::integer, problem, deaths FROM pgwake.do_upkeep($1)";
                        schema.query_one(connection, sql, &[(&queues, Type::TEXT_ARRAY)])?
                    }
                    row => row?,
                };
                let needed_in = column::<Option<f64>>(&row, 0)?.map(from_seconds);
                Ok((
                    Round { needed_in, deaths: log_deaths(&row)? },
                    column::<Option<i32>>(&row, 1)?,
                    column::<Option<String>>(&row, 2)?,
                ))
            })?;
        similar_workers.inspect(|count| self.heartbeats().similar_workers.store(count.unsigned_abs(), Relaxed));
        let mut last = self.parts.get_or_init(LastProblem::default).0.lock();
        if let Some(problem) = problem.as_ref().filter(|_| problem != *last) {
            log::warn!("a part of the upkeep fails, and will be tried again: {}", problem.escape_debug());
        }
        *last = problem;
        let settled_in = self.heartbeats().is_settling().then_some(Duration::from_secs(1));
        round.needed_in = round.needed_in.into_iter().chain(settled_in).min();
        Ok(round)
    }
}
