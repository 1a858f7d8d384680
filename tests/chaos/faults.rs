//! Injects the faults, and heals those that last.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use anyhow::Result;
use rustix::process::Signal;

use crate::failover::Failover;
use crate::ledger::{nanos, now};
use crate::participant::Participant;
use crate::plan::{GRACE, LEASE, TIMEOUT};
use crate::process::{PARTICIPANTS, SLACK};
use crate::support::ms;
use crate::support::proxy::Fault as LinkFault;
use crate::support::server::Server;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Kill,
    /// SIGSTOP, for longer than the lease.
    Freeze,
    Crash,
    KillBackends,
    ShortStall,
    /// Longer than any call may take.
    LongStall,
    Cut,
    LoseReply,
    // The faults of a cluster, which `failover.rs` injects.
    Switchover,
    KillLeader,
    FreezeLeader,
}

/// How often each fault occurs among 20. They are shuffled 20 at a time, so that even a short run has every kind.
const FAULT_MIX: [(Fault, usize); 8] = [
    (Fault::Kill, 4),
    (Fault::Freeze, 3),
    (Fault::Crash, 1),
    (Fault::KillBackends, 3),
    (Fault::ShortStall, 2),
    (Fault::LongStall, 1),
    (Fault::Cut, 2),
    (Fault::LoseReply, 4),
];

/// When things happened, on the ledger's clock.
#[derive(Default)]
pub struct History {
    pub counts: BTreeMap<Fault, u64>,
    /// From just before each crash until the server was back.
    pub crashes: Vec<Range<u64>>,
    pub freezes: Vec<(usize, Range<u64>)>,
    pub failovers: Vec<Failover>,
}

impl History {
    /// The length of `span`, less the time for which the participant was frozen.
    pub fn time_awake(&self, participant: usize, span: Range<u64>) -> u64 {
        let freezes = self.freezes.iter().filter(|(frozen, _)| *frozen == participant);
        let overlap = |freeze: &Range<u64>| freeze.end.min(span.end).saturating_sub(freeze.start.max(span.start));
        span.end - span.start - freezes.map(|(_, freeze)| overlap(freeze)).sum::<u64>()
    }
}

pub struct Injector {
    pub history: History,
    random: fastrand::Rng,
    upcoming: Vec<Fault>,
    /// When each frozen participant was stopped, and when it is to continue.
    frozen: BTreeMap<usize, Range<u64>>,
    /// When each stalled participant's link is to resume.
    stalled: BTreeMap<usize, u64>,
}

impl Injector {
    pub fn new(seed: u64) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        Self {
            history: History::default(),
            random,
            upcoming: Vec::new(),
            frozen: BTreeMap::new(),
            stalled: BTreeMap::new(),
        }
    }

    pub fn injected(&self) -> u64 {
        self.history.counts.values().sum()
    }

    pub fn is_healed(&self) -> bool {
        self.frozen.is_empty() && self.stalled.is_empty()
    }

    pub fn inject(&mut self, server: &Server, participants: &mut [Participant]) -> Result<()> {
        if self.upcoming.is_empty() {
            self.upcoming.extend(FAULT_MIX.iter().flat_map(|&(fault, count)| std::iter::repeat_n(fault, count)));
            self.random.shuffle(&mut self.upcoming);
        }
        let fault = self.upcoming.remove(0);
        *self.history.counts.entry(fault).or_default() += 1;
        let victims = Vec::from_iter(
            (0..PARTICIPANTS.len()).filter(|&participant| fault != Fault::Kill || PARTICIPANTS[participant].1),
        );
        let victim = victims[self.random.usize(..victims.len())];
        let (participant, start) = (&mut participants[victim], now());
        match fault {
            Fault::Kill => participant.replace()?,
            Fault::Freeze => {
                participant.signal(Signal::STOP)?;
                self.frozen.entry(victim).or_insert(start..start).end = start + nanos(LEASE + ms(500));
            }
            Fault::Crash => {
                server.crash();
                server.boot();
                self.history.crashes.push(start..now());
            }
            Fault::KillBackends => server.client().batch_execute(&format!(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity \
                 WHERE backend_type = 'client backend' AND pid <> pg_backend_pid() AND pid % 2 = {}",
                victim % 2
            ))?,
            Fault::ShortStall => self.stall(participant, victim, ms(700)),
            Fault::LongStall => self.stall(participant, victim, TIMEOUT + GRACE + SLACK + ms(1000)),
            Fault::Cut => participant.proxy().cut(),
            Fault::Switchover | Fault::KillLeader | Fault::FreezeLeader => unreachable!("{fault:?} needs a cluster"),
            // Whichever the participant's role, one of these is a write that it makes.
            Fault::LoseReply => [".settle_many(", ".enqueue_"]
                .iter()
                .for_each(|sql| participant.proxy().trap(sql, LinkFault::LoseReply)),
        }
        Ok(())
    }

    fn stall(&mut self, participant: &Participant, victim: usize, span: Duration) {
        participant.proxy().stall();
        let until = self.stalled.entry(victim).or_default();
        *until = (*until).max(now() + nanos(span));
    }

    /// Ends the faults whose time is up.
    pub fn heal(&mut self, participants: &[Participant]) -> Result<()> {
        for (index, participant) in participants.iter().enumerate() {
            if let Some(freeze) = self.frozen.get(&index).filter(|freeze| freeze.end <= now()) {
                participant.signal(Signal::CONT)?;
                self.history.freezes.push((index, freeze.start..now()));
                self.frozen.remove(&index);
            }
            if self.stalled.get(&index).is_some_and(|&until| until <= now()) {
                participant.proxy().resume();
                self.stalled.remove(&index);
            }
        }
        Ok(())
    }
}
