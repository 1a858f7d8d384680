//! The statement that polls a queue. Fetches of one task that have the same options share it.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use postgres::Row;
use postgres::types::Type;

use super::permit_backoff::{NextPermit, PermitBackoff};
use super::reply::{Claimed, claims_from};
use super::scan_cursor::{Position, ScanCursor, ScanResult};
use super::server_clock::ServerClock;
use crate::broker::{ClaimOptions, Stats};
use crate::db::{Batcher, Connection, Deadline, Param, Retry, Statement, Urgency, column};
use crate::error::Result;
use crate::holder::new_token;
use crate::host::process_name;
use crate::lease::{Subject, log_deaths};
use crate::random::noise;
use crate::settle::{Settlement, Settler};
use crate::store::{Schema, Store};
use crate::time::{from_seconds, to_seconds};
use crate::wake::{Notice, Notifier, PollHint, Subscription};

/// The most by which a poll is sent ahead of a rate's next permit. One that arrives too early is wasted.
const MAX_LEAD: Duration = Duration::from_millis(2);

/// How many poison candidates a claim may take. Those are tasks that may have crashed their holders.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum PoisonPolicy {
    #[default]
    Any,
    One,
    None,
}

impl PoisonPolicy {
    fn as_str(self) -> &'static str {
        match self {
            Self::Any => "any",
            Self::One => "one",
            Self::None => "none",
        }
    }
}

/// How much a caller wants. A demand for nothing only asks whether there is work.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Demand {
    /// Claims that it can start at once.
    pub now: usize,
    /// Further claims that it will start soon, up to `ahead_bytes` in all.
    pub ahead: usize,
    pub ahead_bytes: usize,
    pub poison_policy: PoisonPolicy,
    /// Nobody would read the queue's statistics, so the claim need not bring them.
    pub skips_stats: bool,
}

pub(crate) struct ClaimRequest {
    pub demand: Demand,
    /// When the caller stops waiting. An empty poll before then may put off its rescan.
    pub deadline: Instant,
    /// The caller renews its leases, so the claim must take nothing if the server's clock has stepped past them.
    pub renews: bool,
}

pub(crate) struct ClaimResult {
    pub claims: Vec<Claimed>,
    /// The tasks that it found with their last lease run out. They have been logged.
    pub deaths: Vec<Subject>,
    pub hint: PollHint,
    pub stats: Option<Stats>,
    /// When the statement was sent. The leases last at least from then.
    pub sent: Instant,
    /// The claim did nothing, because the server's clock has stepped forward. See [`ServerClock`].
    pub clock_stepped: bool,
}

#[derive(Clone)]
struct ClaimStatement {
    schema: Schema,
    queue: Arc<str>,
    keyed: bool,
    options: ClaimOptions,
    scan: Arc<Mutex<ScanCursor>>,
    permits: Arc<Mutex<PermitBackoff>>,
    clock: Arc<Mutex<ServerClock>>,
}

/// Claims from one queue with one set of options.
pub(crate) struct Claimer {
    batcher: Arc<Batcher<ClaimStatement>>,
    clock: Arc<Mutex<ServerClock>>,
    /// Tells the scan of late commits.
    _subscription: Arc<Subscription>,
}

impl Claimer {
    pub fn new(schema: Schema, notifier: &Notifier, queue: Arc<str>, keyed: bool, options: ClaimOptions) -> Self {
        let scan = Arc::new(Mutex::new(ScanCursor::new(Instant::now())));
        let topic = schema.work_topic(&queue, keyed);
        let clock = Arc::<Mutex<ServerClock>>::default();
        let statement = ClaimStatement {
            schema,
            queue,
            keyed,
            options,
            scan: scan.clone(),
            permits: Arc::default(),
            clock: clock.clone(),
        };
        let _subscription = notifier.subscribe(topic, move |notice| {
            if let Notice::CommittedLate(due_at) = notice {
                scan.lock().rewind(due_at);
            }
        });
        Self { batcher: Batcher::new(statement, Urgency::Normal), clock, _subscription }
    }

    /// Lets claims go on after a step of the server's clock. The held leases must have been renewed since.
    pub fn accept_clock(&self) {
        *self.clock.lock() = ServerClock::default();
    }

    /// Requests for a single claim share statements. Any other gets its own, so that a worker has as
    /// many claims in flight as it has pollers.
    pub fn claim(&self, store: &Store, deadline: Deadline<'_>, request: ClaimRequest) -> Result<ClaimResult> {
        // The claim's token will carry the mark.
        store.mark();
        let result = match request.demand == (Demand { now: 1, ..Demand::default() }) {
            true => self.batcher.call(&store.pool, deadline, Retry::Harmless, request),
            false => self.batcher.call_alone(&store.pool, deadline, Retry::Harmless, request),
        }?;
        Ok(if result.claims.is_empty() { result } else { store.wrote(result) })
    }
}

impl Statement for ClaimStatement {
    type Request = ClaimRequest;
    type Reply = ClaimResult;

    fn run(&self, connection: &mut Connection, requests: &[&ClaimRequest]) -> Result<Vec<ClaimResult>> {
        let Some(first) = requests.first() else { return Ok(Vec::new()) };
        let demand = Demand { now: requests.iter().map(|request| request.demand.now).sum(), ..first.demand };
        let deadline = requests.iter().map(|request| request.deadline).fold(first.deadline, Instant::min);
        let renews = requests.iter().any(|request| request.renews);
        let ClaimResult { claims, mut deaths, hint, stats, sent, clock_stepped } =
            self.poll(connection, demand, deadline, renews)?;

        let mut claims = claims.into_iter();
        let split_replies = |request: &&ClaimRequest| {
            let claims: Vec<_> = claims.by_ref().take(request.demand.now + request.demand.ahead).collect();
            ClaimResult { claims, deaths: std::mem::take(&mut deaths), hint, stats, sent, clock_stepped }
        };
        Ok(requests.iter().map(split_replies).collect())
    }

    /// Releases claims whose caller has stopped waiting. If this fails, their leases run out.
    fn undo(&self, connection: &mut Connection, result: ClaimResult) {
        let unspent =
            Vec::from_iter(result.claims.iter().map(|claim| Settlement::give_back(claim.receipt, claim.last)));
        if !unspent.is_empty() {
            drop(Settler(self.schema.clone()).run(connection, &[&unspent]));
        }
    }
}

impl ClaimStatement {
    fn poll(
        &self,
        connection: &mut Connection,
        demand: Demand,
        deadline: Instant,
        renews: bool,
    ) -> Result<ClaimResult> {
        let sent = Instant::now();
        let latest = self.clock.lock().latest(sent, self.options.lease).filter(|_| renews);
        let plan = self.scan.lock().plan(sent);
        let token = new_token();
        let int = |n: usize| i32::try_from(n).unwrap_or(i32::MAX);
        let row = self.schema.query_one(
            connection,
            "SELECT * FROM pgwake.poll($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16)",
            &[
                (&&*self.queue, Type::TEXT),
                (&self.keyed, Type::BOOL),
                (&int(demand.now), Type::INT4),
                (&int(demand.ahead), Type::INT4),
                (&i64::from(int(demand.ahead_bytes)), Type::INT8),
                (&demand.poison_policy.as_str(), Type::TEXT),
                (&token, Type::INT8),
                (&to_seconds(self.options.lease), Type::FLOAT8),
                (&process_name(), Type::TEXT),
                (&int(self.options.batch_count), Type::INT4),
                (&i64::from(int(self.options.batch_bytes)), Type::INT8),
                (&(plan.stats && !demand.skips_stats), Type::BOOL),
                (&plan.each(|position| position.priority), Type::INT4_ARRAY),
                (&plan.each(|position| position.due_at), Type::TIMESTAMPTZ_ARRAY),
                (&plan.each(|position| position.id), Type::INT8_ARRAY),
                (&latest, Type::TIMESTAMPTZ),
            ],
        )?;

        if latest.is_some() && column::<Option<SystemTime>>(&row, "claimed_at")?.is_none() {
            return Ok(ClaimResult {
                claims: Vec::new(),
                deaths: Vec::new(),
                hint: PollHint::Rescan,
                stats: None,
                sent,
                clock_stepped: true,
            });
        }
        // A caller that does not renew has not been checked, and must not hide a step from one that does.
        if renews {
            *self.clock.lock() = ServerClock::read_at(column(&row, "claimed_at")?, sent);
        }

        let position = position_from(&row)?;
        let permit = permit_from(&row, sent)?;
        let extra_wait = self.permits.lock().record(Instant::now(), position.is_some(), permit, noise());
        let hint = match (hint_from(&row)?, permit) {
            (PollHint::Limited(_), Some(permit)) => PollHint::Limited(Some(permit.wait + extra_wait)),
            (hint, _) => hint,
        };
        let (seek, run_time) = (from_seconds(column(&row, "seek_time")?), from_seconds(column(&row, "run_time")?));
        let seen = ScanResult { position, start: start_from(&row)?, hint, seek, run_time };
        let hint = self.scan.lock().record(Instant::now(), deadline, &plan, seen);
        Ok(ClaimResult {
            claims: claims_from(&row, token, sent)?,
            deaths: log_deaths(&row)?.into_iter().map(|(_, task)| task).collect(),
            hint,
            stats: column::<Option<i64>>(&row, "backlog")?.map(|_| stats_from(&row)).transpose()?,
            sent,
            clock_stepped: false,
        })
    }
}

impl Store {
    /// Tells the queue's other workers that a poll found nothing, and when its hint says to poll again.
    pub fn report_empty(&self, deadline: Deadline<'_>, queue: &str, keyed: bool, hint: PollHint) -> Result<()> {
        let topic = self.schema.work_topic(queue, keyed);
        let payload = topic.found_empty(if let PollHint::At(time) = hint { Some(time) } else { None });
        self.call(deadline, Retry::Never, move |_, connection| {
            let params: [Param<'_>; 2] = [(&topic.channel, Type::TEXT), (&payload, Type::TEXT)];
            connection.query("SELECT pg_catalog.pg_notify($1, $2)", &params).map(drop)
        })
    }

    /// Says for each queue, given by its name and whether it is keyed, when to poll it. It claims nothing.
    pub fn survey(&self, deadline: Deadline<'_>, queues: &[(Arc<str>, bool)]) -> Result<Vec<PollHint>> {
        let (names, kinds): (Vec<_>, Vec<_>) = queues.iter().map(|(name, keyed)| (name.to_string(), *keyed)).unzip();
        self.call(deadline, Retry::Harmless, move |schema, connection| {
            let sql = "SELECT * FROM pgwake.survey_queues($1, $2)";
            let rows = schema.query(connection, sql, &[(&names, Type::TEXT_ARRAY), (&kinds, Type::BOOL_ARRAY)])?;
            rows.iter().map(hint_from).collect()
        })
    }
}

fn hint_from(row: &Row) -> Result<PollHint> {
    let next_in = column::<Option<f64>>(row, "next_in")?.map(from_seconds);
    let ready = usize::try_from(column::<i32>(row, "ready")?).unwrap_or(0);
    Ok(match PollHint::new(ready, column(row, "contended")?, next_in) {
        PollHint::At(_) | PollHint::Idle if column(row, "limited")? => PollHint::Limited(next_in),
        hint => hint,
    })
}

/// The next permit of a spent rate, if that is what the poll says to wait for.
///
/// The next poll is to reach the server just as the permit comes, since a start that is late is lost to the rate. So
/// the wait leaves out the time that this statement spent outside the server's function.
fn permit_from(row: &Row, sent: Instant) -> Result<Option<NextPermit>> {
    let Some(slack) = column::<Option<f64>>(row, "slack")? else { return Ok(None) };
    let round_trip = sent.elapsed().saturating_sub(from_seconds(column(row, "run_time")?));
    let wait = from_seconds(column(row, "next_in")?).saturating_sub(round_trip.min(MAX_LEAD));
    Ok(Some(NextPermit { wait, slack: from_seconds(slack) }))
}

/// The position of the last claim, if there was one.
fn position_from(row: &Row) -> Result<Option<Position>> {
    let Some(id) = column(row, "last_id")? else { return Ok(None) };
    Ok(Some(Position { priority: column(row, "last_priority")?, due_at: column(row, "last_at")?, id }))
}

/// The priority in which the scan of a claim began, at the claim's time.
fn start_from(row: &Row) -> Result<Option<Position>> {
    let Some(priority) = column(row, "first_priority")? else { return Ok(None) };
    Ok(Some(Position { priority, due_at: column(row, "claimed_at")?, id: 0 }))
}

/// Reads the figures that a claim's reply, a queue's statistics and its overview have in common.
pub(crate) fn stats_from(row: &Row) -> Result<Stats> {
    Ok(Stats {
        backlog: column::<i64>(row, "backlog")?.unsigned_abs(),
        backlog_age: from_seconds(column(row, "backlog_age")?),
        add_rate: column(row, "add_rate")?,
        dispatch_rate: column(row, "dispatch_rate")?,
    })
}
