//! Injects the faults, and heals those that last.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use anyhow::Result;
use rustix::process::Signal;

use crate::fleet::Seat;
use crate::ledger::{nanos, now};
use crate::plan::{GRACE, LEASE, TIMEOUT};
use crate::process::{SEATS, SLACK};
use crate::support::ms;
use crate::support::proxy::Fault as Break;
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
}

/// Dealt in a new order each time through, so that even a short run has every kind.
const DECK: [(Fault, usize); 8] = [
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
}

pub struct Saboteur {
    pub history: History,
    random: fastrand::Rng,
    deck: Vec<Fault>,
    /// By seat: when it was frozen, and when to thaw it.
    frozen: BTreeMap<usize, Range<u64>>,
    /// By seat: when to let its link go on.
    stalled: BTreeMap<usize, u64>,
}

impl Saboteur {
    pub fn new(seed: u64) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        Self {
            history: History::default(),
            random,
            deck: Vec::new(),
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

    pub fn inject(&mut self, server: &Server, seats: &mut [Seat]) -> Result<()> {
        if self.deck.is_empty() {
            self.deck.extend(DECK.iter().flat_map(|&(fault, count)| std::iter::repeat_n(fault, count)));
            self.random.shuffle(&mut self.deck);
        }
        let fault = self.deck.remove(0);
        *self.history.counts.entry(fault).or_default() += 1;
        let victims = Vec::from_iter((0..SEATS.len()).filter(|&seat| fault != Fault::Kill || SEATS[seat].1));
        let victim = victims[self.random.usize(..victims.len())];
        let (seat, start) = (&mut seats[victim], now());
        match fault {
            Fault::Kill => seat.replace()?,
            Fault::Freeze => {
                seat.signal(Signal::STOP)?;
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
            Fault::ShortStall => self.stall(seat, victim, ms(700)),
            Fault::LongStall => self.stall(seat, victim, TIMEOUT + GRACE + SLACK + ms(1000)),
            Fault::Cut => seat.proxy.cut(),
            // Whichever the seat's role, one of these is a write that it makes.
            Fault::LoseReply => {
                [".settle(", ".enqueue_all("].iter().for_each(|sql| seat.proxy.trap(sql, Break::LoseReply))
            }
        }
        Ok(())
    }

    fn stall(&mut self, seat: &Seat, victim: usize, span: Duration) {
        seat.proxy.stall();
        let until = self.stalled.entry(victim).or_default();
        *until = (*until).max(now() + nanos(span));
    }

    /// Ends the faults whose time is up.
    pub fn heal(&mut self, seats: &[Seat]) -> Result<()> {
        for (index, seat) in seats.iter().enumerate() {
            if let Some(freeze) = self.frozen.get(&index).filter(|freeze| freeze.end <= now()) {
                seat.signal(Signal::CONT)?;
                self.history.freezes.push((index, freeze.start..now()));
                self.frozen.remove(&index);
            }
            if self.stalled.get(&index).is_some_and(|&until| until <= now()) {
                seat.proxy.resume();
                self.stalled.remove(&index);
            }
        }
        Ok(())
    }
}
