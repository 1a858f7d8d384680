//! One process's part in a run: how it begins, what it does about the other processes, and how it ends.

use std::fmt;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use postgres::types::Type;

use super::calls::{Argument, argument, in_steps, int8, query, query_within, value};
use super::ended::EndedJob;
use crate::bounds::check_span;
use crate::broker::{Broker, Queue};
use crate::db::{Deadline, column};
use crate::error::{Error, Result};
use crate::holder::{Liveness, Mark};
use crate::host::process_name;
use crate::limits::Limits;
use crate::random::random_bits;
use crate::store::Store;
use crate::thread::spawn;
use crate::time::to_seconds;

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);

/// How long a new session waits for a heartbeat of the others. The list of one that sends none is withdrawn. That is
/// safe even if it lives, since it then enqueues its inputs again.
const PROOF_OF_LIFE: Duration = Duration::from_secs(2);

/// How long a session may take to end when it is dropped. If it fails to, the next session finds it dead.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(1);

/// What a process does in a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// It has a list of inputs. Those that earlier lists left behind run only if this one names them too.
    List,
    /// It has no list, and helps with the latest one.
    Join,
    /// It learns what `List` would run, and runs nothing.
    Preview,
}

impl Role {
    fn as_str(self) -> &'static str {
        match self {
            Self::List => "list",
            Self::Join => "join",
            Self::Preview => "preview",
        }
    }
}

/// Which run to [open](Run::open), and how.
#[derive(Clone)]
#[non_exhaustive]
pub struct RunOptions {
    /// The name of the run's queue.
    pub name: String,
    /// What this process does.
    pub role: Role,
    /// What the jobs do, as it should be shown. A run that has another command is refused. `None` accepts any.
    pub command: Option<Vec<u8>>,
    /// Whether a new run is remembered after it has succeeded. The default is `false`.
    pub is_kept: bool,
    /// Whether inputs that failed earlier run again. The default is `false`.
    pub retries_failed: bool,
    /// The attempts of each job. The default is 1.
    pub max_attempts: u32,
    /// After this much silence, other machines take this process for dead. The default is 30 s.
    pub timeout: Duration,
    /// Whether the server stops only after all its users have, as a private one does. A process that has been silent
    /// since the server's start is then known to be dead. The default is `false`.
    pub is_server_private: bool,
}

impl RunOptions {
    /// The defaults.
    pub fn new(name: impl Into<String>, role: Role) -> Self {
        Self {
            name: name.into(),
            role,
            command: None,
            is_kept: false,
            retries_failed: false,
            max_attempts: 1,
            timeout: Duration::from_secs(30),
            is_server_private: false,
        }
    }
}

/// This process's part in a run. Clones share it.
///
/// A thread tells the run's other processes that this one lives. Dropping the last clone is like [`leave`](Self::leave).
#[derive(Clone)]
pub struct Run(pub(super) Arc<Session>);

pub(super) struct Session {
    pub queue: Queue,
    pub options: RunOptions,
    pub run: i64,
    pub id: i64,
    is_resumed: bool,
    /// The length of the list so far.
    pub lines: Mutex<i64>,
    /// The jobs that have ended, and are not stored yet.
    pub ended_jobs: Mutex<Vec<EndedJob>>,
    has_left: Mutex<bool>,
}

/// Another session of the same run.
struct Peer {
    id: i64,
    is_preview: bool,
    liveness: Liveness,
    seen_at: SystemTime,
    /// Whether its timeout has passed, and nothing proves that it lives.
    is_expired: bool,
}

impl Run {
    /// Begins this process's part in a run. Returns `None` if there is no such run and the role is not
    /// [`List`](Role::List).
    ///
    /// It first clears up after processes that are gone, and may wait 2 s to learn whether others are.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the run has another command.
    pub fn open(broker: &Broker, options: RunOptions) -> Result<Option<Self>> {
        let Some(session) = Session::begin(broker, options)?.map(Arc::new) else { return Ok(None) };
        let weak = Arc::downgrade(&session);
        if session.options.role != Role::Preview {
            let (silent, is_alone) = session.await_proof_of_life()?;
            spawn("run", move || keep_alive(&weak))?;
            session.sweep()?;
            if session.options.role == Role::List || is_alone {
                session.withdraw(silent)?;
            }
            if session.options.role == Role::Join {
                session.requeue(is_alone)?;
            }
        }
        Ok(Some(Self(session)))
    }

    /// Whether the run had inputs when it was opened.
    pub fn is_resumed(&self) -> bool {
        self.0.is_resumed
    }

    /// Enqueues again the list's inputs whose tasks died with a process, or were withdrawn by another one. Returns
    /// how many of its inputs are then waiting or running. Call it when the queue is empty.
    ///
    /// A task that an operator has cancelled or deleted stays so until the run is opened again.
    pub fn requeue(&self) -> Result<u64> {
        self.0.requeue(false)
    }

    /// Ends this process's part in a run whose list is all done and whose output has been delivered. Unless the run is
    /// kept, it is forgotten, so the same list would run afresh.
    pub fn succeed(&self) -> Result<()> {
        let session = &self.0;
        // An empty list says nothing about the work of an earlier one. It may only mean that its source failed.
        let forgets = !session.options.is_kept && (*session.lines.lock() > 0 || !session.is_resumed);
        let mut is_forgotten = forgets && session.forget()?;
        if forgets && !is_forgotten {
            session.in_steps("SELECT pgwake.spend_inputs($1, $2, $3)", &[])?;
            // Processes that end together each see the other at work, so each asks again once it has left.
            session.leave();
            is_forgotten = session.forget_if_alone()?;
        }
        if is_forgotten && let Err(error) = session.clear_away() {
            log::debug!("the forgotten run's rows stay until a run is opened: {error}");
        }
        self.leave();
        Ok(())
    }

    /// Ends this process's part, so that the run can be resumed. It gives up soon if the server does not answer.
    pub fn leave(&self) {
        self.0.leave();
    }
}

#[doc(hidden)]
impl Broker {
    /// Deletes a run's record, its output, its tasks and its queue's limits. Returns `false` if there is no such run.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if a process is working on the run. The argument is as
    /// [`RunOptions::is_server_private`].
    pub fn forget_run(&self, name: &str, is_server_private: bool) -> Result<bool> {
        let options = RunOptions { is_server_private, ..RunOptions::new(name, Role::Preview) };
        let Some(session) = Session::begin(self, options)? else { return Ok(false) };
        if session.forget()? {
            return session.clear_away().map(|()| true);
        }
        Err(Error::invalid(format!(
            "another process is working on run {name:?}; stop it first, or if its machine is down, wait for its lease to end"
        )))
    }
}

impl Session {
    fn begin(broker: &Broker, options: RunOptions) -> Result<Option<Self>> {
        let (queue, id) = (broker.queue(&options.name)?, (random_bits() >> 1).cast_signed());
        check_span("timeout", options.timeout)?;
        let arguments = vec![
            int8(id),
            argument(options.name.clone(), Type::TEXT),
            argument(options.command.clone(), Type::BYTEA),
            argument(options.is_kept, Type::BOOL),
            argument(options.role.as_str(), Type::TEXT),
            argument(process_name(), Type::TEXT),
            argument(queue.store().mark().0, Type::INT4),
            argument(to_seconds(options.timeout.max(PROOF_OF_LIFE)), Type::FLOAT8),
        ];
        let rows = query(queue.store(), "SELECT * FROM pgwake.open_run($1, $2, $3, $4, $5, $6, $7, $8)", arguments)?;
        let Some(row) = rows.first() else { return Ok(None) };
        if !column::<bool>(row, "is_same_command")? {
            // The command is left out, because it may hold a password.
            return Err(Error::invalid(format!("run {:?} was started with another command", options.name)));
        }
        let (run, is_resumed) = (column(row, "run_id")?, column(row, "is_resumed")?);
        let (lines, ended_jobs, has_left) = Default::default();
        Ok(Some(Self { queue, options, run, id, is_resumed, lines, ended_jobs, has_left }))
    }

    pub fn store(&self) -> &Arc<Store> {
        self.queue.store()
    }

    pub fn in_steps(&self, sql: &'static str, others: &[Argument]) -> Result<u64> {
        in_steps(self.store(), self.run, self.id, sql, others)
    }

    pub fn max_attempts(&self) -> Argument {
        argument(i32::try_from(self.options.max_attempts).unwrap_or(i32::MAX), Type::INT4)
    }

    /// Reports that this session lives, and ends those that have certainly died. Returns the other sessions, and how
    /// many with a list had ended.
    fn heartbeat(&self) -> Result<(Vec<Peer>, i64)> {
        let (mut peers, mut departures) = (Vec::new(), 0);
        for row in query(self.store(), "SELECT * FROM pgwake.run_heartbeat($1)", vec![int8(self.id)])? {
            let liveness = match Mark(column(&row, "mark")?).liveness(column(&row, "holder")?) {
                Liveness::Unknown if self.options.is_server_private && column(&row, "predates_server")? => {
                    Liveness::Dead
                }
                liveness => liveness,
            };
            departures = column(&row, "departures")?;
            peers.push(Peer {
                id: column(&row, "session")?,
                is_preview: column::<&str>(&row, "role")? == Role::Preview.as_str(),
                seen_at: column(&row, "seen_at")?,
                is_expired: liveness == Liveness::Unknown && column(&row, "is_expired")?,
                liveness,
            });
        }
        peers.retain(|peer| peer.id != self.id);
        let dead = Vec::from_iter(peers.extract_if(.., |peer| peer.liveness == Liveness::Dead).map(|peer| peer.id));
        if !dead.is_empty() {
            self.store().end_leases_of_dead_processes(self.store().default_deadline())?;
            self.end_sessions(dead, self.store().default_deadline())?;
        }
        Ok((peers, departures))
    }

    fn end_sessions(&self, ids: Vec<i64>, deadline: Deadline<'_>) -> Result<()> {
        let arguments = vec![int8(self.run), argument(ids, Type::INT8_ARRAY)];
        query_within(self.store(), deadline, "SELECT pgwake.end_run_sessions($1, $2)", arguments).map(drop)
    }

    fn end_expired(&self, peers: &[Peer]) -> Result<()> {
        let expired = Vec::from_iter(peers.iter().filter(|peer| peer.is_expired).map(|peer| peer.id));
        if expired.is_empty() { Ok(()) } else { self.end_sessions(expired, self.store().default_deadline()) }
    }

    /// Returns the sessions that sent no heartbeat in time, and whether none did.
    ///
    /// Even an expired session gets this time, because after an outage of the server all have expired.
    fn await_proof_of_life(&self) -> Result<(Vec<i64>, bool)> {
        let (first, deadline) = (self.heartbeat()?.0, Instant::now() + PROOF_OF_LIFE);
        let is_silent = |peer: &&Peer| first.iter().any(|was| (was.id, was.seen_at) == (peer.id, peer.seen_at));
        if first.is_empty() {
            return Ok((Vec::new(), true));
        }
        loop {
            let (peers, _) = self.heartbeat()?;
            let working = || peers.iter().filter(|peer| !peer.is_preview);
            let silent = Vec::from_iter(working().filter(is_silent).map(|peer| peer.id));
            if silent.is_empty() || Instant::now() >= deadline {
                let is_alone = working().count() == silent.len();
                return self.end_expired(&peers).map(|()| (silent, is_alone));
            }
            std::thread::sleep(HEARTBEAT_INTERVAL / 10);
        }
    }

    fn withdraw(&self, silent: Vec<i64>) -> Result<()> {
        self.in_steps("SELECT pgwake.withdraw_inputs($1, $2, $3, $4)", &[argument(silent, Type::INT8_ARRAY)]).map(drop)
    }

    fn requeue(&self, overrides_operator: bool) -> Result<u64> {
        let others = [self.max_attempts(), argument(overrides_operator, Type::BOOL)];
        self.in_steps("SELECT pgwake.requeue_inputs($1, $2, $3, $4, $5)", &others)
    }

    /// Returns `false`, and forgets nothing, if other processes are working on the run.
    fn forget(&self) -> Result<bool> {
        self.end_expired(&self.heartbeat()?.0)?;
        self.forget_if_alone()
    }

    fn forget_if_alone(&self) -> Result<bool> {
        let forgot = query(self.store(), "SELECT pgwake.forget_run($1, $2)", vec![int8(self.run), int8(self.id)])?;
        let is_forgotten = value(&forgot)? == Some(true);
        *self.has_left.lock() |= is_forgotten;
        Ok(is_forgotten)
    }

    /// Deletes what a forgotten run has left.
    fn clear_away(&self) -> Result<()> {
        if self.queue.limits()? != Limits::new() {
            self.queue.set_limits(Limits::new())?;
        }
        self.sweep()
    }

    fn sweep(&self) -> Result<()> {
        while value(&query(self.store(), "SELECT pgwake.sweep_runs()", Vec::new())?)? == Some(true) {}
        Ok(())
    }

    fn leave(&self) {
        let deadline = Deadline { deadline: Instant::now(), grace: LEAVE_TIMEOUT, interrupt: None };
        if !std::mem::replace(&mut *self.has_left.lock(), true)
            && let Err(error) = self.end_sessions(vec![self.id], deadline)
        {
            log::debug!("this process stays on the run's list of processes for now: {error}");
        }
    }
}

/// Sends heartbeats. When a process with a list is gone, it withdraws the inputs that only that list named, so that
/// this process does not go on with a list which the user has interrupted.
fn keep_alive(session: &Weak<Session>) {
    let mut handled = None;
    while let Some(session) = session.upgrade().filter(|session| !*session.has_left.lock()) {
        let round = session.heartbeat().and_then(|(peers, departures)| {
            let expired = Vec::from_iter(peers.iter().filter(|peer| peer.is_expired).map(|peer| peer.id));
            let gone = (departures, expired);
            if session.options.role == Role::List && handled.as_ref().is_some_and(|handled| *handled != gone) {
                session.withdraw(gone.1.clone())?;
            }
            handled = Some(gone);
            Ok(())
        });
        if let Err(error) = round {
            log::debug!("a heartbeat of the run failed: {error}");
        }
        drop(session);
        std::thread::sleep(HEARTBEAT_INTERVAL);
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.leave();
    }
}

impl fmt::Debug for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Run").field(&self.0.options).finish()
    }
}

/// Leaves out the command, which may hold a password.
impl fmt::Debug for RunOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RunOptions").field("name", &self.name).field("role", &self.role).finish_non_exhaustive()
    }
}
