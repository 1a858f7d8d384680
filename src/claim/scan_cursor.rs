//! Decides where each poll starts, and whether it brings statistics. It has no I/O and no clock.
//!
//! A poll that resumes after the last claim need not step over the rows before it, which stay in the
//! index until they are vacuumed. But it misses what committed late or came back, so only a poll from
//! the start may report a queue empty.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use super::stats_cache::stats_interval;
use crate::wake::PollHint;

/// While draining a backlog, how long a task behind the scan may be passed over.
const RESCAN: Duration = Duration::from_millis(100);

/// When three rescans in a row take longer to find the first row, they are stepping over dead ones, as
/// happens while an old snapshot holds vacuum back...
const SLOW_SEEK: Duration = Duration::from_micros(500);

/// ...and the next then waits this many times as long as that took, up to a limit.
const REST: u32 = 50;
const MAX_REST: Duration = Duration::from_secs(30);

/// A task's due time is set at its insert, but others see the task only at its commit, when the scan may have passed
/// that time. So a poll that has caught up starts this long before the last claim's due time. A transaction that
/// takes even longer to commit sends a `CommittedLate` notice, which rewinds the scan.
const OVERLAP: Duration = Duration::from_secs(1);

/// How many priorities have a position. A scan reads the others from their starts.
const MAX_POSITIONS: usize = 16;

/// A busy machine slows rescans too. So priorities stay strict until this many claims have made dead rows the likely cause.
const STRICT_CLAIMS: u64 = 1000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Position {
    pub priority: i32,
    pub due_at: SystemTime,
    pub id: i64,
}

#[derive(Debug, PartialEq)]
pub(super) struct Plan {
    /// Where the poll resumes in each priority, from the lowest up. With none it scans from the start.
    pub resume: Vec<Position>,
    pub stats: bool,
    rewinds: u64,
}

impl Plan {
    /// One field of each position, or `None` for a scan from the start.
    pub fn each<T>(&self, field: impl Fn(&Position) -> T) -> Option<Vec<T>> {
        (!self.resume.is_empty()).then(|| self.resume.iter().map(field).collect())
    }
}

/// What a poll reported.
#[derive(Clone, Copy, Default)]
pub(super) struct ScanResult {
    /// The position of the last claim, if there was one.
    pub position: Option<Position>,
    /// The priority in which the scan began, at the time of the claim.
    pub start: Option<Position>,
    pub hint: PollHint,
    pub seek: Duration,
    /// The server's time for the whole poll.
    pub run_time: Duration,
}

pub(super) struct ScanCursor {
    positions: BTreeMap<i32, Position>,
    /// The priority that is being drained.
    priority: Option<i32>,
    claims: u64,
    draining: bool,
    /// How often the position has been moved back. A poll that began before that must not move it on.
    rewinds: u64,
    /// A caller cannot report the queue empty without a rescan.
    rescan_owed: bool,
    last_seeks: [Duration; 3],
    /// No rescan before this, unless a caller needs its answer.
    rest_until: Instant,
    rescan_at: Instant,
    stats_at: Instant,
}

impl ScanCursor {
    pub fn new(now: Instant) -> Self {
        Self {
            positions: BTreeMap::new(),
            priority: None,
            claims: 0,
            draining: false,
            rewinds: 0,
            rescan_owed: false,
            last_seeks: [Duration::ZERO; 3],
            rest_until: now,
            rescan_at: now,
            stats_at: now,
        }
    }

    /// Makes polls resume before `due_at`, until one of them claims something.
    pub fn rewind(&mut self, due_at: SystemTime) {
        self.rewinds += 1;
        for position in self.positions.values_mut().filter(|position| position.due_at >= due_at) {
            (position.due_at, position.id) = (due_at, 0);
        }
    }

    pub fn plan(&mut self, now: Instant) -> Plan {
        let resumes = now < if self.draining { self.rescan_at } else { self.rest_until };
        let resumes = !std::mem::take(&mut self.rescan_owed) && resumes;
        // Other priorities are read from their starts for as long as that is cheap, so that their order stays strict.
        let uses_all = now < self.rest_until && self.claims >= STRICT_CLAIMS;
        let is_used = |last: &&Position| resumes && (uses_all || Some(last.priority) == self.priority);
        let with_overlap = |&last: &Position| match last.due_at.checked_sub(OVERLAP) {
            Some(due_at) if !self.draining || Some(last.priority) != self.priority => Position { due_at, ..last },
            _ => last,
        };
        let resume = Vec::from_iter(self.positions.values().filter(is_used).map(with_overlap));
        if resume.is_empty() {
            // Polls that start before this one ends should not all rescan.
            self.rescan_at = now + RESCAN;
        }
        // Statistics count from the start of the queue, so they cost what a rescan costs.
        let stats = resume.is_empty() && now >= self.stats_at;
        if stats {
            // Polls that start before this one ends should not all count.
            self.stats_at = now + stats_interval(Duration::ZERO);
        }
        Plan { resume, stats, rewinds: self.rewinds }
    }

    /// Takes note of a poll for a caller who waits until `deadline`, and returns its hint with the
    /// polls that are still owed.
    pub fn record(&mut self, now: Instant, deadline: Instant, plan: &Plan, seen: ScanResult) -> PollHint {
        let mut hint = seen.hint;
        let is_rescan = plan.resume.is_empty();
        let has_position = |last: Position| self.claims >= STRICT_CLAIMS && self.positions.contains_key(&last.priority);
        let is_descending =
            seen.position.is_some_and(|last| Some(last.priority) < self.priority && !has_position(last));
        if let Some(last) = seen.position.filter(|_| plan.rewinds == self.rewinds) {
            self.advance(last, seen.start, is_rescan);
        }
        self.draining = seen.position.is_some() && hint.is_ready();
        if plan.stats {
            self.stats_at = seen.position.map_or(now, |_| now + stats_interval(seen.run_time));
        }

        if is_rescan {
            self.last_seeks = [self.last_seeks[1], self.last_seeks[2], seen.seek];
            let seek = self.last_seeks.into_iter().fold(seen.seek, Duration::min);
            self.rest_until = if seek > SLOW_SEEK { now + MAX_REST.min(seek * REST) } else { now };
            self.rescan_at = self.rest_until.max(now + RESCAN);
            if is_descending {
                // A resumed scan ends with its priority, so it would hold up a drain that passes through many.
                (self.rest_until, self.rescan_at) = (now, now);
            }
        } else if now < self.rest_until && self.rest_until < deadline {
            hint = hint.rescan_within(self.rest_until - now);
        } else if !matches!(hint, PollHint::Limited(_)) {
            self.rescan_owed |= seen.position.is_none();
            hint = if hint.is_ready() { hint } else { PollHint::Rescan };
        }
        hint
    }

    /// Moves the positions on after a claim that went from `start` down to `last`.
    fn advance(&mut self, last: Position, start: Option<Position>, is_rescan: bool) {
        if let Some(start) = start.filter(|start| start.priority > last.priority) {
            // The claim has emptied the priorities that it passed.
            self.positions.insert(start.priority, start);
            for (&priority, position) in self.positions.range_mut(last.priority + 1..) {
                *position = Position { priority, ..start };
            }
        }
        self.positions.insert(last.priority, last);
        self.claims += 1;
        // A resumed scan leaves out the priorities below its own, so a higher one must not take over.
        if is_rescan || Some(last.priority) < self.priority {
            self.priority = Some(last.priority);
        }
        while self.positions.len() > MAX_POSITIONS {
            let highest = self.positions.keys().rev().copied().find(|&priority| Some(priority) != self.priority);
            self.positions.retain(|&priority, _| Some(priority) != highest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const POSITION: Option<Position> = Some(Position { priority: 0, due_at: SystemTime::UNIX_EPOCH, id: 7 });

    const fn ms(n: u64) -> Duration {
        Duration::from_millis(n)
    }

    impl Plan {
        fn only(&self) -> Option<Position> {
            assert!(self.resume.len() <= 1);
            self.resume.first().copied()
        }
    }

    fn claimed(more: usize) -> ScanResult {
        ScanResult { position: POSITION, hint: PollHint::new(more, false, None), ..ScanResult::default() }
    }

    /// Makes a poll at `now`, for a caller with a minute to spare.
    fn poll(scan: &mut ScanCursor, now: Instant, seen: ScanResult) -> (Plan, PollHint) {
        let plan = scan.plan(now);
        let hint = scan.record(now, now + ms(60_000), &plan, seen);
        (plan, hint)
    }

    #[test]
    fn a_drain_resumes_and_rescans_at_intervals() {
        let start = Instant::now();
        let mut scan = ScanCursor::new(start);
        let resumed = [0, 1, 99, 100, 101].map(|at| poll(&mut scan, start + ms(at), claimed(5)).0.only().is_some());
        assert_eq!(resumed, [false, true, true, false, true]);
    }

    #[test]
    fn a_drain_that_passes_through_priorities_does_not_resume() {
        let now = Instant::now();
        let mut scan = ScanCursor::new(now);
        let resumed = [(9, 0), (8, 100), (7, 101), (7, 102), (7, 103)].map(|(priority, at)| {
            let position = POSITION.map(|position| Position { priority, ..position });
            poll(&mut scan, now + ms(at), ScanResult { position, ..claimed(5) }).0.only().is_some()
        });
        assert_eq!(resumed, [false, false, false, false, true]);
    }

    #[test]
    fn polls_that_start_during_a_rescan_resume() {
        let start = Instant::now();
        let mut scan = ScanCursor::new(start);
        poll(&mut scan, start, claimed(5));
        assert_eq!([100, 101].map(|at| scan.plan(start + ms(at)).only()), [None, POSITION]);
    }

    #[test]
    fn a_late_commit_moves_the_position_back_until_a_later_poll_claims() {
        let now = Instant::now();
        let mut scan = ScanCursor::new(now);
        poll(&mut scan, now, claimed(5));
        let in_flight = scan.plan(now);
        [9000, 5000].into_iter().for_each(|ago| scan.rewind(SystemTime::UNIX_EPOCH - ms(ago)));
        scan.record(now, now, &in_flight, claimed(5));
        let _failed = scan.plan(now);
        let rewound = Position { priority: 0, due_at: SystemTime::UNIX_EPOCH - ms(9000), id: 0 };
        assert_eq!([0; 2].map(|_| poll(&mut scan, now, claimed(5)).0.only()), [Some(rewound), POSITION]);
    }

    #[test]
    fn a_task_of_a_higher_priority_does_not_hide_the_backlog_from_the_next_resumed_poll() {
        let now = Instant::now();
        let mut scan = ScanCursor::new(now);
        poll(&mut scan, now, claimed(5));
        let position = POSITION.map(|position| Position { priority: 5, ..position });
        poll(&mut scan, now, ScanResult { position, ..claimed(5) });
        assert_eq!(scan.plan(now).only(), POSITION);
    }

    #[test]
    fn an_empty_resumed_poll_owes_a_rescan() {
        let now = Instant::now();
        let mut scan = ScanCursor::new(now);
        poll(&mut scan, now, claimed(5));
        assert_eq!(poll(&mut scan, now, ScanResult::default()).1, PollHint::Rescan);
        let (plan, hint) = poll(&mut scan, now, ScanResult::default());
        assert_eq!((plan.only(), hint), (None, PollHint::Idle));
    }

    #[test]
    fn slow_rescans_are_spaced_out_unless_a_caller_needs_one() {
        let now = Instant::now();
        let mut scan = ScanCursor::new(now);
        poll(&mut scan, now, ScanResult { seek: ms(900), ..claimed(0) });
        poll(&mut scan, now, ScanResult { seek: ms(900), ..claimed(0) });
        let (plan, _) = poll(&mut scan, now, ScanResult { seek: ms(20), ..claimed(0) });
        assert_eq!(plan.only(), None, "two slow seeks may be a hiccup");
        let overlapping = POSITION.map(|last| Position { due_at: last.due_at - OVERLAP, ..last });
        let (plan, hint) = poll(&mut scan, now + ms(400), ScanResult::default());
        assert_eq!((plan.only(), hint), (overlapping, PollHint::RescanIn(ms(600))));
        assert_eq!([999, 1000].map(|at| scan.plan(now + ms(at)).only()), [overlapping, None]);

        let mut hurried = |seen| {
            let plan = scan.plan(now + ms(400));
            (plan.only(), scan.record(now + ms(400), now + ms(1000), &plan, seen))
        };
        assert_eq!(
            [claimed(0), ScanResult::default(), ScanResult::default()].map(&mut hurried),
            [(overlapping, PollHint::Rescan), (overlapping, PollHint::Rescan), (None, PollHint::Idle)]
        );
    }

    #[test]
    fn while_rescans_are_slow_each_priority_resumes_at_its_own_position() {
        let now = Instant::now();
        let mut scan = ScanCursor::new(now);
        let at =
            |priority, second: u64| Position { priority, due_at: SystemTime::UNIX_EPOCH + ms(1000 * second), id: 0 };
        let slow = |last, start| ScanResult { position: Some(last), start: Some(start), seek: ms(20), ..claimed(0) };
        for last in [at(0, 10), at(5, 20), at(0, 30)] {
            poll(&mut scan, now, slow(last, last));
        }
        assert!(scan.plan(now).resume.len() <= 1, "a few claims leave few dead rows");
        (0..STRICT_CLAIMS).for_each(|_| _ = poll(&mut scan, now, slow(at(0, 30), at(0, 30))));
        assert_eq!(scan.plan(now).resume, [at(0, 29), at(5, 19)]);
        poll(&mut scan, now, slow(at(0, 35), at(9, 40)));
        assert_eq!(scan.plan(now).resume, [at(0, 34), at(5, 39), at(9, 39)]);
        scan.rewind(at(0, 37).due_at);
        assert_eq!(scan.plan(now).resume, [at(0, 34), at(5, 36), at(9, 36)]);

        (10..100).for_each(|priority| _ = poll(&mut scan, now, slow(at(priority, 50), at(priority, 50))));
        assert_eq!(scan.plan(now).resume.len(), MAX_POSITIONS);
    }

    #[test]
    fn statistics_come_once_a_second_with_a_poll_that_claims() {
        let start = Instant::now();
        let mut scan = ScanCursor::new(start);
        assert_eq!([0, 999, 1000].map(|at| poll(&mut scan, start + ms(at), claimed(0)).0.stats), [true, false, true]);

        poll(&mut scan, start + ms(2000), ScanResult::default());
        assert!(scan.plan(start + ms(2001)).stats, "an empty poll brings no statistics, so they are still due");
    }

    #[test]
    fn slow_statistics_come_less_often_and_with_one_poll_at_a_time() {
        let start = Instant::now();
        let mut scan = ScanCursor::new(start);
        let slow = scan.plan(start);
        assert!(slow.stats && !scan.plan(start + ms(400)).stats);
        scan.record(start + ms(500), start + ms(500), &slow, ScanResult { run_time: ms(500), ..claimed(0) });
        assert_eq!([10_499, 10_500].map(|at| scan.plan(start + ms(at)).stats), [false, true]);
    }
}
