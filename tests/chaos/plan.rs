//! The size of a run, and what each task's number says about it.

use std::time::Duration;

use anyhow::Result;
use pgwake::NewTask;

pub const LEASE: Duration = Duration::from_millis(1500);
pub const TIMEOUT: Duration = Duration::from_secs(2);
pub const GRACE: Duration = Duration::from_millis(500);

/// The time from one fault to the next. Most last longer, so they overlap.
pub const FAULT_EVERY: Duration = Duration::from_millis(400);

/// Tasks in one enqueue: enough for a producer to catch up after a fault.
pub const BATCH: u64 = 100;

/// The effects that handlers commit, and the ticks that the schedule has committed.
pub const TABLES: &str = "
    CREATE TABLE effects (number bigint NOT NULL);
    CREATE TABLE ticks (millis bigint NOT NULL);
    CREATE FUNCTION note_tick() RETURNS trigger LANGUAGE plpgsql AS
        'BEGIN INSERT INTO public.ticks VALUES (floor(extract(epoch FROM NEW.last_tick) * 1000)); RETURN NULL; END';
    CREATE TRIGGER note_tick AFTER UPDATE ON pgwake.schedule FOR EACH ROW EXECUTE FUNCTION note_tick()";

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub seed: u64,
    /// How many enqueues the producers must have confirmed.
    pub tasks: u64,
    pub faults: u64,
    pub plant_bugs: bool,
}

impl Plan {
    pub const SHORT: Self = Self { seed: 1, tasks: 10_000, faults: 20, plant_bugs: false };

    /// The producers spread their tasks over this long, so that every fault meets traffic.
    pub fn span(&self) -> Duration {
        FAULT_EVERY.mul_f64(self.faults as f64)
    }
}

/// A task's payload: its source in the top byte, and a serial number. Producers are sources 0 and 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Number(pub u64);

pub const PRODUCERS: u64 = 2;
pub const OPERATOR: u64 = 8;
pub const TICK: u64 = 9;
const FOLLOW_UP: u64 = 16;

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

    pub fn follow_up(self) -> Self {
        Self::new(self.source() + FOLLOW_UP, self.serial())
    }

    pub fn job(self) -> Job {
        match (self.source(), self.serial() % 499, self.key()) {
            (OPERATOR, ..) => Job::Answer,
            (PRODUCERS.., ..) => Job::Simple,
            (_, 7 | 57 | 157 | 257 | 357, _) => Job::Transact,
            (_, 61, _) => Job::FailOnce,
            (_, 13, None) => Job::HandOff,
            (_, 17, None) => Job::Die,
            _ => Job::Simple,
        }
    }
}
