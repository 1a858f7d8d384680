//! Checks the participants' ledgers against the library's promises.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::Result;

use crate::faults::History;
use crate::ledger::{self, Entry, Fact, nanos};
use crate::plan::{GRACE, Job, LEASE, Number, OPERATOR, TIMEOUT};
use crate::process::{PARTICIPANTS, SLACK};
use crate::rules::Rules;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Violation {
    /// A confirmed task, a follow-up or a committed tick never ran.
    Lost,
    /// One enqueue, follow-up or tick made two tasks.
    Doubled,
    /// A task ran although its enqueue was refused.
    RanThoughRefused,
    RanAfterAck,
    EffectNotOnce,
    OutOfOrder,
    AckedThoughCancelled,
    RanWhilePaused,
    WrongOutcome,
    Overran,
    /// Tasks were left in the queue.
    Stuck,
    Leak,
    OverConcurrency,
    OverTenantConcurrency,
    OverRate,
    FollowerRanEarly,
    /// Two versions of a replaced task ran at once.
    VersionsOverlapped,
    RanAfterExpiry,
    /// The workers took too long to follow a new leader.
    SlowRecovery,
}

/// Each broken promise, with a line for each time.
pub type Violations = BTreeMap<Violation, Vec<String>>;

pub struct Evidence<'a> {
    pub ledgers: &'a Path,
    pub history: &'a History,
    pub effects: Vec<Number>,
    pub ticks: Vec<Number>,
}

/// All that is known of one task.
#[derive(Debug, Default)]
struct TaskRecord {
    id: Option<u64>,
    has_second_id: bool,
    must_run: bool,
    refused: bool,
    cancelled: bool,
    maybe_cancelled: bool,
    held_until: Option<u64>,
    runs: u32,
    first_run: Option<u64>,
    last_run_under_lease: Option<u64>,
    first_ack: Option<u64>,
    effects: u32,
}

impl TaskRecord {
    fn learn(&mut self, Entry { fact, detail, at, .. }: Entry) {
        let earliest = |known: Option<u64>| Some(known.map_or(at, |known| known.min(at)));
        if matches!(fact, Fact::Confirmed | Fact::Ran | Fact::RanLate) {
            self.has_second_id |= self.id.replace(detail).is_some_and(|id| id != detail);
        }
        match fact {
            Fact::Confirmed | Fact::Promised => self.must_run = true,
            Fact::Refused => self.refused = true,
            Fact::Cancelled => self.cancelled = true,
            Fact::MaybeCancelled => self.maybe_cancelled = true,
            Fact::HeldUntilNow => self.held_until = Some(at),
            Fact::Acked => self.first_ack = earliest(self.first_ack),
            Fact::Ran | Fact::RanLate => {
                (self.runs, self.first_run) = (self.runs + 1, earliest(self.first_run));
                self.last_run_under_lease = self.last_run_under_lease.max((fact == Fact::Ran).then_some(at));
            }
            _ => {}
        }
    }
}

impl Evidence<'_> {
    pub fn check(&self) -> Result<Violations> {
        let mut violations = Violations::new();
        let mut report = |violation, what: String| violations.entry(violation).or_default().push(what);
        let mut records = BTreeMap::<Number, TaskRecord>::new();
        let mut rules = Rules::default();
        let (mut confirmed, mut awaited, mut revived) = (0, 0, 0);
        for participant in 0..PARTICIPANTS.len() {
            for entry in ledger::read(self.ledgers, participant)? {
                rules.learn(participant, entry);
                confirmed += u64::from(entry.fact == Fact::Confirmed && entry.number.source() != OPERATOR);
                match entry.fact {
                    Fact::Overran
                        if self.history.time_awake(participant, entry.detail..entry.at)
                            > nanos(TIMEOUT + GRACE + SLACK) =>
                    {
                        report(
                            Violation::Overran,
                            format!("participant {participant}: {} ms", (entry.at - entry.detail) / 1_000_000),
                        );
                    }
                    Fact::Awaited if entry.detail == 0 => {
                        report(Violation::WrongOutcome, format!("{:?}", entry.number))
                    }
                    Fact::Awaited => awaited += 1,
                    Fact::Revived => revived += entry.detail,
                    Fact::Overran | Fact::Offered | Fact::Listening => {}
                    _ => records.entry(entry.number).or_default().learn(entry),
                }
            }
        }
        let hand_offs = records.iter().filter(|(number, record)| number.job() == Job::HandOff && record.runs > 0);
        let follow_ups = Vec::from_iter(hand_offs.map(|(number, _)| number.follow_up()));
        follow_ups.iter().chain(&self.ticks).for_each(|&number| records.entry(number).or_default().must_run = true);
        self.effects.iter().for_each(|&number| records.entry(number).or_default().effects += 1);

        // A key has one producer, so its confirmed messages were committed in the order of their numbers.
        let mut key_reached = HashMap::new();
        for (&number, record) in &records {
            let key = number.key().filter(|_| record.must_run);
            let overtook = key.zip(record.first_run).is_some_and(|(key, at)| key_reached.insert(key, at) > Some(at));
            let ran = record.runs > 0;
            let findings = [
                (Violation::Lost, record.must_run && !ran && !record.cancelled && !record.maybe_cancelled),
                (Violation::Doubled, record.has_second_id),
                (Violation::RanThoughRefused, record.refused && ran),
                (Violation::RanAfterAck, self.ran_after_ack(record)),
                (Violation::EffectNotOnce, number.job() == Job::Transact && record.must_run && record.effects == 0),
                (Violation::EffectNotOnce, record.effects > 1),
                (Violation::OutOfOrder, overtook),
                (Violation::AckedThoughCancelled, record.cancelled && record.first_ack.is_some()),
                (Violation::RanWhilePaused, ran && record.first_run < record.held_until),
            ];
            for (violation, _) in findings.into_iter().filter(|&(_, found)| found) {
                report(violation, format!("source {}, serial {}: {record:?}", number.source(), number.serial()));
            }
        }

        let count = |test: fn(&TaskRecord) -> bool| records.values().filter(|record| test(record)).count();
        println!(
            "{confirmed} tasks confirmed, {} refused; {} ran more than once\n\
             {} transactional effects, {} hand-offs, {} ticks, {} cancellations, {} pauses, {awaited} outcomes awaited, \
             {revived} dead tasks retried under faults",
            count(|record| record.refused),
            count(|record| record.runs > 1),
            self.effects.len(),
            follow_ups.len(),
            self.ticks.len(),
            count(|record| record.cancelled),
            count(|record| record.held_until.is_some()),
        );
        rules.check(self.history, report);
        Ok(violations)
    }

    /// A crash may forget a plain claim, whose holder then believes in its lease while another runs the
    /// task and acks it. That claim came before the ack, so it breaks no promise.
    fn ran_after_ack(&self, record: &TaskRecord) -> bool {
        let Some((ack, run)) = record.first_ack.zip(record.last_run_under_lease) else { return false };
        run > ack && !self.history.crashes.iter().any(|crash| crash.start < ack && run < crash.end + nanos(LEASE))
    }
}
