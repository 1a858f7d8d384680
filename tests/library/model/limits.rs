//! What limits and tenants should do, in the simplest terms.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use pgwake::{Limits, TenantLimits};

use super::Run;
use super::oracle::{Oracle, Phase};
use crate::support::NEVER;

/// The empty name stands for no tenant.
pub const TENANTS: [&str; 3] = ["", "s", "t"];

/// The tenant that has overrides.
const SPECIAL: &str = "t";

/// Each key keeps to one tenant.
pub fn tenant_of(key: &str) -> &'static str {
    if key == "a" { "" } else { SPECIAL }
}

/// One queue's limits, and what has been used of them.
#[derive(Default)]
pub struct Rules {
    concurrency: Option<u32>,
    tenant_concurrency: Option<u32>,
    special_concurrency: Option<u32>,
    special_paused: bool,
    rate: Option<u32>,
    tenant_rate: Option<u32>,
    /// The tenant of each claim since time last passed, which is longer than a rate's period.
    starts: Vec<&'static str>,
    /// The number of claims when a concurrency limit last changed.
    changed_after: Option<usize>,
    /// For each priority and tenant that could be served, the others that have been served instead.
    overtaken_by: BTreeMap<(i16, &'static str), BTreeSet<&'static str>>,
}

impl Rules {
    fn slots_of(&self, tenant: &str) -> Option<u32> {
        self.special_concurrency.filter(|_| tenant == SPECIAL).or(self.tenant_concurrency)
    }
}

/// Whether `extra` more fit beside `used`, under a limit for all and one for `tenant`.
fn fits(used: &[&str], extra: usize, tenant: &str, for_all: Option<u32>, for_tenant: Option<u32>) -> bool {
    let own = used.iter().filter(|&&other| other == tenant).count();
    for_all.is_none_or(|limit| used.len() + extra <= limit as usize)
        && for_tenant.is_none_or(|limit| own + extra <= limit as usize)
}

impl Oracle {
    /// The tenant of each live lease.
    fn leases(&self, keyed: bool) -> Vec<&'static str> {
        let running = self.items.values().filter(|item| item.phase == Phase::Running && item.key.is_some() == keyed);
        BTreeMap::from_iter(running.map(|item| (item.claim, item.tenant))).into_values().collect()
    }

    pub fn may_start(&self, keyed: bool, tenant: &str) -> bool {
        let rules = &self.rules[usize::from(keyed)];
        !(rules.special_paused && tenant == SPECIAL)
            && fits(&self.leases(keyed), 1, tenant, rules.concurrency, rules.slots_of(tenant))
            && fits(&rules.starts, 1, tenant, rules.rate, rules.tenant_rate)
    }

    /// The priorities and tenants of the plain tasks that may be claimed next.
    fn contenders(&self) -> BTreeSet<(i16, &'static str)> {
        self.claimable(false).iter().map(|ids| (self.items[&ids[0]].priority, self.items[&ids[0]].tenant)).collect()
    }

    /// A tenant that cannot be served for a moment may lose its turn.
    pub fn forget_absent_tenants(&mut self) {
        let contenders = self.contenders();
        self.rules[0].overtaken_by.retain(|waiter, _| contenders.contains(waiter));
    }

    /// Counts a start, and checks that its tenant has not had two turns while another waited.
    pub fn start(&mut self, id: i64) {
        let (keyed, tenant) = (self.items[&id].key.is_some(), self.items[&id].tenant);
        let contenders = if keyed { BTreeSet::new() } else { self.contenders() };
        let rules = &mut self.rules[usize::from(keyed)];
        rules.starts.push(tenant);
        for waiter in contenders {
            if waiter.1 == tenant {
                rules.overtaken_by.remove(&waiter);
            } else {
                assert!(
                    rules.overtaken_by.entry(waiter).or_default().insert(tenant),
                    "{tenant:?} passed {waiter:?} twice"
                );
            }
        }
    }

    /// Whether a claim's lease has run out on a queue where a limit may have given its slot away.
    pub fn may_have_lost_slot(&self, claim: usize) -> bool {
        self.items.values().any(|item| {
            item.claim == Some(claim)
                && item.phase == Phase::Lapsed
                && self.rules[usize::from(item.key.is_some())].changed_after.is_some()
        })
    }

    /// Checks that a lease which was extended is within the limits, unless it is older than they are.
    pub fn check_slot(&self, claim: usize) {
        let Some(item) = self.items.values().find(|item| item.claim == Some(claim)) else { return };
        let (leases, rules) = (self.leases(item.key.is_some()), &self.rules[usize::from(item.key.is_some())]);
        if rules.changed_after.is_some_and(|claims| claims < claim) {
            assert!(fits(&leases, 0, item.tenant, rules.concurrency, rules.slots_of(item.tenant)), "{leases:?}");
        }
    }
}

fn maybe(rng: &mut Rng, most: u32) -> Option<u32> {
    (rng.u8(..3) == 0).then(|| rng.u32(1..=most))
}

impl Run {
    pub fn change_concurrency(&mut self, keyed: bool) {
        let (rules, rng) = (&mut self.oracle.rules[usize::from(keyed)], &mut self.rng);
        (rules.concurrency, rules.tenant_concurrency) = (maybe(rng, 3), maybe(rng, 2));
        (rules.special_concurrency, rules.special_paused) = (maybe(rng, 3), rng.u8(..5) == 0);
        rules.changed_after = Some(self.claims);
        self.store_limits(keyed);
    }

    /// Rates change only when time has passed, because starts from before a rate need not count against it.
    pub fn change_rates(&mut self) {
        for keyed in [false, true] {
            let rules = &mut self.oracle.rules[usize::from(keyed)];
            (rules.rate, rules.tenant_rate, rules.starts) =
                (maybe(&mut self.rng, 6), maybe(&mut self.rng, 3), Vec::new());
            self.store_limits(keyed);
        }
    }

    pub fn remove_limits(&mut self) {
        self.oracle.rules = Default::default();
        [false, true].into_iter().for_each(|keyed| self.store_limits(keyed));
    }

    fn store_limits(&self, keyed: bool) {
        let rules = &self.oracle.rules[usize::from(keyed)];
        let mut limits = rules.concurrency.into_iter().fold(Limits::new(), Limits::concurrency);
        limits = rules.tenant_concurrency.into_iter().fold(limits, Limits::tenant_concurrency);
        limits = rules.rate.map_or(limits, |count| limits.rate(count, NEVER));
        limits = rules.tenant_rate.map_or(limits, |count| limits.tenant_rate(count, NEVER));
        let overrides = rules.special_concurrency.into_iter().fold(TenantLimits::new(), TenantLimits::concurrency);

        let queue = self.db.broker.queue(if keyed { "k" } else { "q" }).unwrap();
        queue.set_limits(limits).and(queue.set_tenant_limits(SPECIAL, overrides)).unwrap();
        if rules.special_paused { queue.pause_tenant(SPECIAL) } else { queue.resume_tenant(SPECIAL) }.unwrap();
    }
}
