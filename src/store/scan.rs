//! Where each look starts, and which chores ride on it: a state machine with no I/O and no clock.
//!
//! A look that resumes after the last claim need not step over the rows before it, which stay in the
//! index until they are vacuumed. But it misses what committed late or came back, so only a look from
//! the start may report a queue empty.

use std::time::{Duration, Instant, SystemTime};

use crate::wake::Outlook;

/// While draining a backlog, how long a task behind the scan may be passed over.
const RESCAN: Duration = Duration::from_millis(100);

/// When three rescans in a row take longer to find the first row, they are stepping over dead ones, as
/// happens while an old snapshot holds vacuum back...
const SLOW_SEEK: Duration = Duration::from_micros(500);

/// ...and the next then waits this many times as long as that took, up to a limit.
const REST: u32 = 50;
const MAX_REST: Duration = Duration::from_secs(30);

const STATS_EVERY: Duration = Duration::from_secs(1);
const TIDY_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Place {
    pub priority: i16,
    pub due_at: SystemTime,
    pub id: i64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Plan {
    pub resume: Option<Place>,
    pub stats: bool,
    pub tidy: bool,
}

/// What a look reported.
#[derive(Clone, Copy, Default)]
pub(super) struct Seen {
    /// That of the last claim, if there was one.
    pub place: Option<Place>,
    pub outlook: Outlook,
    pub untidy: bool,
    pub seek: Duration,
}

pub(super) struct Scan {
    place: Option<Place>,
    draining: bool,
    /// A caller cannot report the queue empty without a rescan.
    rescan_owed: bool,
    last_seeks: [Duration; 3],
    /// No rescan before this, unless a caller needs its answer.
    rest_until: Instant,
    rescan_at: Instant,
    stats_at: Instant,
    tidy_at: Instant,
}

impl Scan {
    pub fn new(now: Instant) -> Self {
        Self {
            place: None,
            draining: false,
            rescan_owed: false,
            last_seeks: [Duration::ZERO; 3],
            rest_until: now,
            rescan_at: now,
            stats_at: now,
            tidy_at: now,
        }
    }

    pub fn plan(&mut self, now: Instant) -> Plan {
        let resumes = now < if self.draining { self.rescan_at } else { self.rest_until };
        let owed = std::mem::take(&mut self.rescan_owed);
        let resume = self.place.filter(|_| resumes && !owed);
        if resume.is_none() {
            // Looks that start before this one ends should not all rescan.
            self.rescan_at = now + RESCAN;
        }
        let tidy = now >= self.tidy_at;
        if tidy {
            self.tidy_at = now + TIDY_EVERY;
        }
        // Statistics count from the start of the queue, so they cost what a rescan costs.
        Plan { resume, stats: resume.is_none() && now >= self.stats_at, tidy }
    }

    /// Takes note of a look for a caller who waits until `deadline`, and returns its outlook with the
    /// looks that are still owed.
    pub fn record(&mut self, now: Instant, deadline: Instant, plan: Plan, seen: Seen) -> Outlook {
        let mut outlook = seen.outlook;
        self.place = seen.place.or(self.place);
        self.draining = seen.place.is_some() && outlook.more > 0;
        if plan.stats && seen.place.is_some() {
            self.stats_at = now + STATS_EVERY;
        }
        if seen.untidy {
            (self.tidy_at, outlook.next_in) = (now, Some(Duration::ZERO));
        }

        if plan.resume.is_none() {
            self.last_seeks = [self.last_seeks[1], self.last_seeks[2], seen.seek];
            let seek = self.last_seeks.into_iter().fold(seen.seek, Duration::min);
            self.rest_until = if seek > SLOW_SEEK { now + MAX_REST.min(seek * REST) } else { now };
            self.rescan_at = self.rest_until.max(now + RESCAN);
        } else if now < self.rest_until && self.rest_until < deadline {
            outlook.next_in = outlook.next_in.into_iter().chain([self.rest_until - now]).min();
        } else {
            self.rescan_owed |= seen.place.is_none();
            outlook.more = outlook.more.max(1);
        }
        outlook
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLACE: Option<Place> = Some(Place { priority: 0, due_at: SystemTime::UNIX_EPOCH, id: 7 });

    const fn ms(n: u64) -> Duration {
        Duration::from_millis(n)
    }

    fn claimed(more: usize) -> Seen {
        Seen { place: PLACE, outlook: Outlook { more, ..Outlook::default() }, ..Seen::default() }
    }

    /// Makes a look at `now`, for a caller with a minute to spare.
    fn look(scan: &mut Scan, now: Instant, seen: Seen) -> (Plan, Outlook) {
        let plan = scan.plan(now);
        (plan, scan.record(now, now + ms(60_000), plan, seen))
    }

    #[test]
    fn a_drain_resumes_and_rescans_at_intervals() {
        let start = Instant::now();
        let mut scan = Scan::new(start);
        let resumed = [0, 1, 99, 100, 101].map(|at| look(&mut scan, start + ms(at), claimed(5)).0.resume.is_some());
        assert_eq!(resumed, [false, true, true, false, true]);
    }

    #[test]
    fn looks_that_start_during_a_rescan_resume() {
        let start = Instant::now();
        let mut scan = Scan::new(start);
        look(&mut scan, start, claimed(5));
        assert_eq!([100, 101].map(|at| scan.plan(start + ms(at)).resume), [None, PLACE]);
    }

    #[test]
    fn an_empty_resumed_look_owes_a_rescan() {
        let now = Instant::now();
        let mut scan = Scan::new(now);
        look(&mut scan, now, claimed(5));
        assert_eq!(look(&mut scan, now, Seen::default()).1.more, 1);
        let (plan, outlook) = look(&mut scan, now, Seen::default());
        assert_eq!((plan.resume, outlook.more, outlook.next_in), (None, 0, None));
    }

    #[test]
    fn slow_rescans_are_spaced_out_unless_a_caller_needs_one() {
        let now = Instant::now();
        let mut scan = Scan::new(now);
        look(&mut scan, now, Seen { seek: ms(900), ..claimed(0) });
        look(&mut scan, now, Seen { seek: ms(900), ..claimed(0) });
        let (plan, _) = look(&mut scan, now, Seen { seek: ms(20), ..claimed(0) });
        assert_eq!(plan.resume, None, "two slow seeks may be a hiccup");
        let (plan, outlook) = look(&mut scan, now + ms(400), Seen::default());
        assert_eq!((plan.resume, outlook.more, outlook.next_in), (PLACE, 0, Some(ms(600))));
        assert_eq!([999, 1000].map(|at| scan.plan(now + ms(at)).resume), [PLACE, None]);

        let mut hurried = |seen| {
            let plan = scan.plan(now + ms(400));
            (plan.resume, scan.record(now + ms(400), now + ms(1000), plan, seen).more)
        };
        assert_eq!(
            [claimed(0), Seen::default(), Seen::default()].map(&mut hurried),
            [(PLACE, 1), (PLACE, 1), (None, 0)]
        );
    }

    #[test]
    fn chores_come_once_a_second_unless_rows_are_left() {
        let start = Instant::now();
        let mut scan = Scan::new(start);
        let chores =
            [0, 999, 1000].map(|at| look(&mut scan, start + ms(at), claimed(0)).0).map(|plan| (plan.stats, plan.tidy));
        assert_eq!(chores, [(true, true), (false, false), (true, true)]);

        let (_, outlook) = look(&mut scan, start + ms(2000), Seen { untidy: true, ..Seen::default() });
        assert_eq!(outlook.next_in, Some(Duration::ZERO));
        let plan = scan.plan(start + ms(2001));
        assert!(plan.tidy && plan.stats, "an empty look brings no statistics, so they are still due");
    }
}
