//! Checks limits, groups, replacement and expiry, from the times that the handlers noted.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::time::Duration;

use crate::check::Violation;
use crate::faults::History;
use crate::ledger::{Entry, Fact, nanos};
use crate::plan::{
    CHILD, CONCURRENCY, FOLLOWER, LEASE, LIMITED, MEMBER, Number, RATE, RATE_PERIOD, RATED, REPLACED, ROUND, STEP,
    TENANT_CONCURRENCY, TRANSACTIONAL_STEP,
};

/// How long a busy machine may take from the library's check of the expiry to the handler's first line.
const EXPIRY_SLACK: Duration = Duration::from_secs(1);

/// The ledger's entries for the tasks of `features.rs`.
#[derive(Default)]
pub struct Rules {
    /// When each task ran, and in which participant.
    runs: BTreeMap<Number, Vec<(u64, usize)>>,
    /// The spans for which handlers certainly held a lease.
    held: Vec<(Number, Range<u64>)>,
    offered: HashMap<Number, u64>,
    expiries: HashMap<Number, u64>,
}

impl Rules {
    pub fn learn(&mut self, participant: usize, Entry { fact, number, detail, at }: Entry) {
        match fact {
            _ if !number.uses_a_feature() => {}
            Fact::Ran | Fact::RanLate => self.runs.entry(number).or_default().push((at, participant)),
            Fact::Held => self.held.push((number, detail..at)),
            Fact::Offered => _ = self.offered.insert(number, at),
            Fact::Expires => _ = self.expiries.insert(number, detail),
            _ => {}
        }
    }

    pub fn check(&self, history: &History, mut report: impl FnMut(Violation, String)) {
        let most_at_once = self.check_concurrency(&mut report);
        self.check_rate(&mut report);
        self.check_groups(&mut report);
        self.check_replacements(history, &mut report);
        self.check_expiries(history, &mut report);
        let ran = |source| self.runs_of(source).count();
        println!("{} steps, {} transactional steps and {} children", ran(STEP), ran(TRANSACTIONAL_STEP), ran(CHILD));
        println!(
            "{} tasks under a concurrency limit, at most {most_at_once} at once; {} under a rate limit\n\
             {} group members and {} followers, {} versions of replaced tasks, {} of {} expiring tasks in time",
            ran(LIMITED),
            ran(RATED),
            ran(MEMBER),
            ran(FOLLOWER),
            ran(REPLACED),
            self.expiries.keys().filter(|number| self.runs.contains_key(number)).count(),
            self.expiries.len(),
        );
    }

    fn runs_of(&self, source: u64) -> impl Iterator<Item = (&Number, &Vec<(u64, usize)>)> {
        self.runs.range(Number::new(source, 0)..Number::new(source + 1, 0))
    }

    fn first_run(&self, number: Number) -> Option<u64> {
        self.runs.get(&number)?.iter().map(|run| run.0).min()
    }

    fn held_spans(&self, source: u64) -> impl Iterator<Item = &(Number, Range<u64>)> {
        self.held.iter().filter(move |(number, _)| number.source() == source)
    }

    /// Returns the most leases that were held at once.
    fn check_concurrency(&self, report: &mut impl FnMut(Violation, String)) -> u32 {
        let edges = |(number, span): &(Number, Range<u64>)| [(span.start, true, *number), (span.end, false, *number)];
        let mut edges = Vec::from_iter(self.held_spans(LIMITED).flat_map(edges));
        edges.sort_unstable();
        let (mut by_tenant, mut most) = (HashMap::<Option<u64>, u32>::new(), 0);
        for (_, is_start, number) in edges {
            let of_tenant = by_tenant.entry(number.tenant()).or_default();
            *of_tenant = if is_start { *of_tenant + 1 } else { *of_tenant - 1 };
            let (of_tenant, in_all) = (*of_tenant, by_tenant.values().sum());
            most = most.max(in_all);
            if is_start && in_all > CONCURRENCY {
                report(Violation::OverConcurrency, format!("{in_all} at once with {number:?}"));
            }
            if is_start && of_tenant > TENANT_CONCURRENCY {
                report(Violation::OverTenantConcurrency, format!("{of_tenant} of a tenant at once with {number:?}"));
            }
        }
        most
    }

    /// A fault can delay a handler long after its claim, so the handlers' own spacing proves nothing. But each claim
    /// lies between the offer of its task and its handler, and that span must be long enough for all claims within it.
    fn check_rate(&self, report: &mut impl FnMut(Violation, String)) {
        let mut spans = Vec::new();
        for (number, runs) in self.runs_of(RATED) {
            spans.extend(runs.iter().map(|run| (run.0, self.offered[number])));
        }
        spans.sort_unstable();
        // The tasks of a round are offered together, and its first has the earliest time.
        for (_, &from) in self.offered.iter().filter(|(number, _)| number.serial() % ROUND == 0) {
            let later = spans[spans.partition_point(|span| span.0 < from)..].iter().filter(|span| span.1 >= from);
            let is_early =
                |&(index, &(at, _)): &(u64, &(u64, u64))| at < from + index / u64::from(RATE) * nanos(RATE_PERIOD);
            if let Some((index, (at, _))) = (0..).zip(later).take(1000).find(is_early) {
                report(Violation::OverRate, format!("{} starts in {} ms", index + 1, (at - from) / 1_000_000));
            }
        }
    }

    fn check_groups(&self, report: &mut impl FnMut(Violation, String)) {
        for (&member, _) in self.runs_of(MEMBER) {
            let follower = Number::new(FOLLOWER, member.round() * ROUND);
            if self.first_run(follower).is_some_and(|at| Some(at) < self.first_run(member)) {
                report(Violation::FollowerRanEarly, format!("member {} of group {}", member.serial(), member.round()));
            }
        }
    }

    fn check_replacements(&self, history: &History, report: &mut impl FnMut(Violation, String)) {
        let mut spans = Vec::from_iter(self.held_spans(REPLACED));
        spans.sort_by_key(|(number, span)| (number.round(), span.start));
        for pair in spans.windows(2) {
            let ((first, earlier), (second, later)) = (pair[0], pair[1]);
            // A crash may forget a plain claim, whose holder then believes in its lease while the task is claimed again.
            let is_near_crash =
                history.crashes.iter().any(|crash| crash.start < later.start && later.start < crash.end + nanos(LEASE));
            if first.round() == second.round() && later.start < earlier.end && !is_near_crash {
                report(Violation::VersionsOverlapped, format!("{first:?} and {second:?}"));
            }
        }
    }

    fn check_expiries(&self, history: &History, report: &mut impl FnMut(Violation, String)) {
        for (number, &expiry) in &self.expiries {
            for &(at, participant) in self.runs.get(number).into_iter().flatten() {
                if at > expiry && history.time_awake(participant, expiry..at) > nanos(EXPIRY_SLACK) {
                    report(Violation::RanAfterExpiry, format!("{number:?}, by {} ms", (at - expiry) / 1_000_000));
                }
            }
        }
    }
}
