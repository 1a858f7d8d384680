//! The size of a run, and what each task's number says about it.

use std::time::Duration;

use anyhow::Result;
use pgwake::NewTask;

pub const LEASE: Duration = Duration::from_millis(1500);
pub const TIMEOUT: Duration = Duration::from_secs(2);
pub const GRACE: Duration = Duration::from_millis(500);

/// The limits of the queue `limited`.
pub const CONCURRENCY: u32 = 4;
pub const TENANT_CONCURRENCY: u32 = 2;

/// The limit of the queue `rated`.
pub const RATE: u32 = 5;
pub const RATE_PERIOD: Duration = Duration::from_millis(200);

/// How many serial numbers are set aside for each round of `features.rs`.
pub const ROUND: u64 = 100;

/// Tasks in one enqueue: enough for a producer to catch up after a fault.
pub const BATCH: u64 = 100;

/// The effects that handlers commit, and the numbers of the ticks that the two schedules have committed.
/// The triggers' arguments are [`TICK`] and [`STORED_TICK`].
/// A stored schedule's task learns its tick from a header, so that number is the millisecond of the day.
pub const TABLES: &str = "
    CREATE TABLE effects (number bigint NOT NULL);
    CREATE TABLE ticks (source bigint NOT NULL, millis bigint NOT NULL);
    CREATE FUNCTION note_tick() RETURNS trigger LANGUAGE plpgsql AS $$
    DECLARE
        millis bigint := floor(extract(epoch FROM NEW.ticked_at) * 1000);
    BEGIN
        INSERT INTO public.ticks VALUES (TG_ARGV[0]::bigint, CASE WHEN NEW.payload IS NULL THEN millis ELSE millis % 86400000 END);
        RETURN NULL;
    END $$;
    CREATE TRIGGER note_tick AFTER UPDATE ON pgwake.schedule FOR EACH ROW
        WHEN (NEW.ticked_at IS DISTINCT FROM OLD.ticked_at AND NEW.payload IS NULL) EXECUTE FUNCTION note_tick(9);
    CREATE TRIGGER note_stored_tick AFTER UPDATE ON pgwake.schedule FOR EACH ROW
        WHEN (NEW.ticked_at IS DISTINCT FROM OLD.ticked_at AND NEW.payload IS NOT NULL) EXECUTE FUNCTION note_tick(10)";

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub seed: u64,
    /// How many enqueues the producers must have confirmed.
    pub tasks: u64,
    pub faults: u64,
    /// Makes the handlers misbehave and leaves options out, to show that the checks notice.
    pub plant_bugs: bool,
    pub topology: Topology,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Topology {
    Single,
    /// A Patroni cluster whose commits wait for a standby.
    Synchronous,
    Asynchronous,
}

impl Plan {
    pub const SHORT: Self = Self { seed: 1, tasks: 10_000, faults: 20, plant_bugs: false, topology: Topology::Single };

    /// The time from one fault to the next. On a single server most faults last longer, so they overlap.
    pub fn fault_interval(&self) -> Duration {
        Duration::from_millis(if self.topology == Topology::Single { 400 } else { 30_000 })
    }

    /// The producers spread their tasks over this long, so that every fault meets traffic.
    pub fn span(&self) -> Duration {
        self.fault_interval().mul_f64(self.faults as f64)
    }
}

/// A task's payload: its source in the top byte, and a serial number. Producers are sources 0 and 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Number(pub u64);

pub const PRODUCERS: u64 = 2;
pub const OPERATOR: u64 = 8;
pub const TICK: u64 = 9;
pub const STORED_TICK: u64 = 10;
const FOLLOW_UP: u64 = 16;

// The sources of `features.rs`.
pub const LIMITED: u64 = 32;
pub const RATED: u64 = 33;
pub const MEMBER: u64 = 34;
pub const FOLLOWER: u64 = 35;
pub const REPLACED: u64 = 36;
pub const EXPIRING: u64 = 37;

// The sources of `flows.rs`.
pub const STEP: u64 = 48;
pub const TRANSACTIONAL_STEP: u64 = 49;
pub const CHILD: u64 = 50;

/// What a handler does with a task.
#[derive(Clone, Copy, PartialEq)]
pub enum Job {
    Simple,
    /// Writes a row, and acks in the same transaction.
    Transact,
    /// Fails its first attempt.
    FailOnce,
    /// Acks with a follow-up.
    HandOff,
    /// Is dead until the operator retries it.
    Die,
    /// Acks with its own payload as the result.
    Answer,
    /// Takes a while, and notes for how long it held its lease.
    Hold,
}

impl Number {
    pub fn new(source: u64, serial: u64) -> Self {
        Self(source << 56 | serial)
    }

    pub fn parse(payload: &[u8]) -> Result<Self> {
        Ok(Self(u64::from_be_bytes(payload.try_into()?)))
    }

    pub fn source(self) -> u64 {
        self.0 >> 56
    }

    pub fn serial(self) -> u64 {
        self.0 & ((1 << 56) - 1)
    }

    /// It has attempts to spare, so that only [`Job::Die`] dies.
    pub fn task(self) -> NewTask {
        NewTask::new(self.0.to_be_bytes()).max_attempts(1000)
    }

    /// A quarter of a producer's batches are keyed, each over ten of its keys.
    pub fn key(self) -> Option<u64> {
        let is_keyed = self.source() < PRODUCERS && self.serial() / BATCH % 4 == 1;
        is_keyed.then(|| self.source() * 100 + self.serial() / 10 % 35)
    }

    pub fn uses_a_feature(self) -> bool {
        self.source() >= LIMITED
    }

    /// Tasks of one round share a group or a dedup key.
    pub fn round(self) -> u64 {
        self.serial() / ROUND
    }

    /// Half of the limited tasks belong to one tenant, so that its limit binds. Some have no tenant.
    pub fn tenant(self) -> Option<u64> {
        [Some(0), Some(0), Some(0), Some(1), Some(2), None][self.serial() as usize % 6]
    }

    pub fn follow_up(self) -> Self {
        Self::new(self.source() + FOLLOW_UP, self.serial())
    }

    pub fn job(self) -> Job {
        match (self.source(), self.serial() % 499, self.key()) {
            (OPERATOR | CHILD, ..) => Job::Answer,
            (TRANSACTIONAL_STEP, ..) => Job::Transact,
            (LIMITED | REPLACED, ..) => Job::Hold,
            (MEMBER | RATED, _, _) if self.serial() % 11 == 3 => Job::FailOnce,
            (PRODUCERS.., ..) => Job::Simple,
            (_, 7 | 57 | 157 | 257 | 357, _) => Job::Transact,
            (_, 61, _) => Job::FailOnce,
            (_, 13, None) => Job::HandOff,
            (_, 17, None) => Job::Die,
            _ => Job::Simple,
        }
    }
}
