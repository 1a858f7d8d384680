//! Claims and settlements, and what they may answer.

use std::time::Duration;

use pgwake::{Claim, ErrorKind, Failure, Kind, Task};

use super::{HOUR, Held, Lease, Model, Run};
use crate::support::NEVER;

/// The way to settle that releases a claim at once, or suspends it.
const RELEASE: u8 = 8;

impl Run {
    /// Returns whether it claimed anything.
    pub(super) fn fetch(&mut self, keyed: bool) -> bool {
        let held = match keyed {
            false => self.plain.fetch_blocking(Duration::ZERO).unwrap().map(Held::Task),
            true => self.keyed.fetch_blocking(Duration::ZERO).unwrap().map(Held::Batch),
        };
        let tasks = match &held {
            None => Vec::new(),
            Some(Held::Task(task)) => vec![(task.id().get(), task.payload().to_vec())],
            Some(Held::Batch(batch)) => {
                batch.messages().iter().map(|message| (message.id().get(), message.payload().to_vec())).collect()
            }
        };
        let ids = Vec::from_iter(tasks.iter().map(|task| task.0));
        self.tell(format!("fetch, keyed {keyed}: {ids:?}"));
        // A claim may end a lapsed task, and then take one that this has released.
        self.check();
        let model = &mut self.model;
        if held.is_none() {
            model.check_nothing_was_eligible(keyed);
            return false;
        }
        model.count += 1;
        for (id, payload) in tasks {
            assert_eq!(payload, model.specs[&id].version.as_bytes(), "task {id} has an old payload");
            model.check_start(id);
            model.specs.get_mut(&id).unwrap().claim = Some(model.count);
        }
        model.check_order(&ids);
        model.check_rules(keyed, ids[0]);
        model.rules[usize::from(keyed)].starts.push(model.now);
        let first = model.specs[&ids[0]].clone();
        model.leases.push(Lease { number: model.count, held, ids, first, until: model.now + HOUR, is_live: true });
        true
    }

    pub(super) fn settle(&mut self) {
        let held = self.model.leases.iter().enumerate().filter(|(_, lease)| lease.held.is_some());
        if let Some(index) = self.rng.choice(Vec::from_iter(held.map(|(index, _)| index))) {
            let mut how = self.rng.u8(..13);
            // A claim that is kept would count a later call of the same step as another step.
            if how != 10 && self.one_in(2) {
                let sleeps = how >= 4 && self.one_in(3);
                how = if self.model.take_steps(index, sleeps) { RELEASE } else { how };
            }
            self.settle_lease(index, how);
        }
    }

    /// `how` chooses among the ways to settle, and 0 is an ack.
    pub(super) fn settle_lease(&mut self, index: usize, how: u8) {
        let mut lease = self.model.leases.remove(index);
        let result = match lease.held.take().unwrap() {
            Held::Task(task) => self.settle_claim(task, how, &mut lease, Held::Task),
            Held::Batch(batch) => self.settle_claim(batch, how, &mut lease, Held::Batch),
        };
        self.tell(format!("settle {:?} in way {how}: {result:?}", lease.ids));
        let model = &mut self.model;
        let is_own = |id: &i64| model.specs[id].claim == Some(lease.number) && model.seen[id].is_unfinished();
        match &result {
            Some(Ok(())) => assert!(lease.ids.iter().all(is_own), "a claim that was overtaken still counted"),
            Some(Err(error)) => {
                assert_eq!(error.kind(), ErrorKind::LeaseLost, "{error}");
                assert!(!(lease.is_live && lease.ids.iter().all(is_own)), "a live lease was lost");
                model.met.insert("a lost lease");
            }
            None => {}
        }
        match (how, result) {
            (0..4, Some(Ok(()))) => model.endings.extend(lease.ids.iter().map(|&id| (id, "done"))),
            (6 | 7, Some(Ok(()))) => model.endings.extend(lease.ids.iter().map(|&id| (id, "dead"))),
            (10, Some(Ok(()))) => model.leases.push(Lease { until: lease.until.max(model.now + HOUR), ..lease }),
            (10.., _) => model.leases.push(lease),
            // The key of a cancelled batch may stay shut until the end of its lease.
            (_, Some(Err(_))) => model.leases.push(Lease { is_live: false, ..lease }),
            _ => {}
        }
    }

    fn settle_claim<K: Kind>(
        &mut self,
        claim: Claim<K>,
        how: u8,
        lease: &mut Lease,
        keep: fn(Claim<K>) -> Held,
    ) -> Option<pgwake::Result<()>> {
        Some(match how {
            0..3 => claim.ack(),
            3 => claim.ack_in(&mut self.client),
            4 | 5 => claim.fail("no").map(drop),
            6 | 7 => claim.fail_permanently("never").map(drop),
            RELEASE => claim.release(Duration::ZERO),
            9 => claim.release(NEVER),
            10 => {
                let extended = claim.extend(NEVER);
                lease.held = Some(keep(claim));
                extended
            }
            _ => return None,
        })
    }
}

impl Model {
    /// Runs a step, and then perhaps a sleep, as the holder of a plain task. Returns whether the task must suspend.
    fn take_steps(&mut self, index: usize, sleeps: bool) -> bool {
        let lease = &self.leases[index];
        let Some(Held::Task(task)) = &lease.held else { return false };
        let (id, (value, has_run)) = (lease.ids[0], echo_step(task));
        self.story.push(format!("    step of {id}: {value:?}, ran {has_run}, then sleeps {sleeps}"));
        let spec = self.specs.get_mut(&id).unwrap();
        if spec.claim != Some(lease.number) || !self.seen[&id].is_unfinished() {
            assert!(value.is_none() || !has_run, "a claim that was overtaken stored a step");
            return false;
        }
        let Some(value) = value else {
            assert!(!lease.is_live, "a live lease could not store a step");
            return false;
        };
        assert_eq!(value, spec.version.as_bytes(), "task {id} has the step of an old payload");
        assert_ne!(has_run, std::mem::replace(&mut spec.has_stored_step, true), "a step runs exactly once");
        self.met.extend((!has_run).then_some("a stored step"));

        let slept = sleeps.then(|| task.step_sleep("nap", NEVER / 2).map_err(|error| error.kind()));
        let suspends = slept == Some(Err(ErrorKind::Suspended));
        assert!(suspends || !sleeps || !lease.is_live || (spec.has_slept && slept == Some(Ok(()))), "{slept:?}");
        if suspends && !std::mem::replace(&mut spec.has_slept, true) {
            spec.not_before = Some(self.now + HOUR / 2);
            self.met.insert("a suspension");
        }
        suspends
    }

    fn check_start(&mut self, id: i64) {
        let spec = &self.specs[&id];
        assert!(!self.has_expired(id), "task {id} started after its expiry");
        assert_eq!(spec.not_before, None, "task {id} started early");
        for other in self.leases.iter().filter(|lease| lease.is_live) {
            assert!(spec.key.is_none() || other.first.key != spec.key, "{id} and {:?} hold one key", other.ids);
            assert!(!spec.replaces || other.first.scope != spec.scope, "{id} runs beside version {:?}", other.ids);
            assert!(!other.ids.contains(&id), "task {id} has two holders");
        }
        if let Some(group) = spec.after {
            assert!(self.groups[&group].has_finished, "follower {id} started before its group had finished");
            assert!(!spec.requires_success || self.has_succeeded(group), "follower {id} started after a failure");
            self.met.insert("a released follower");
        }
    }

    /// The messages in line that a batch has must be the first ones of their key.
    fn check_order(&self, batch: &[i64]) {
        let Some(key) = self.specs[&batch[0]].key else { return };
        let is_in_line = |id: &i64| self.specs[id].is_in_line && self.specs[id].key == Some(key);
        let taken = Vec::from_iter(batch.iter().copied().filter(is_in_line));
        let line = self.specs.keys().copied().filter(|id| is_in_line(id) && self.seen[id].is_unfinished());
        assert_eq!(taken, Vec::from_iter(line.take(taken.len())), "key {key} is out of order");
    }

    fn check_rules(&self, keyed: bool, id: i64) {
        let (rules, tenant) = (&self.rules[usize::from(keyed)], self.specs[&id].tenant);
        assert!(!rules.is_paused && (tenant.is_none() || tenant != rules.paused_tenant), "{id} started in a pause");
        let is_held = rules.held_until.and(rules.hold).is_some_and(|held| held.is_none() || held == tenant);
        assert!(!is_held, "{id} started during a hold");
        let has_slot = |lease: &&Lease| {
            lease.is_live && lease.first.key.is_some() == keyed && self.seen[&lease.ids[0]].state == "running"
        };
        let slots = Vec::from_iter(self.leases.iter().filter(has_slot));
        let own_slots = slots.iter().filter(|lease| lease.first.tenant == tenant).count();
        for (used, limit) in
            [(slots.len(), rules.concurrency), (own_slots, rules.tenant_concurrency), (rules.starts.len(), rules.rate)]
        {
            assert!(limit.is_none_or(|limit| used < limit as usize), "{id} started beside {used}, limit {limit:?}");
        }
    }

    fn check_nothing_was_eligible(&self, keyed: bool) {
        let rules = &self.rules[usize::from(keyed)];
        let has_limit = rules.concurrency.or(rules.tenant_concurrency).or(rules.rate).is_some();
        if rules.is_paused || rules.paused_tenant.is_some() || rules.hold.is_some() || has_limit {
            return;
        }
        let is_free = |key: Option<char>| {
            let is_waiting =
                |id: &i64| self.specs[id].key == key && ["scheduled", "running"].contains(&&*self.seen[id].state);
            !self.specs.keys().any(is_waiting)
                && !self.leases.iter().any(|lease| lease.first.key == key && lease.until > self.now)
        };
        for (&id, spec) in self.specs.iter().filter(|(_, spec)| spec.key.is_some() == keyed) {
            let is_eligible = self.seen[&id].state == "ready" && !self.has_expired(id) && (!keyed || is_free(spec.key));
            assert!(!is_eligible, "task {id} is ready, and the fetch found nothing");
        }
    }
}

/// Calls a step whose value is the payload. Returns that value unless the call failed, and whether the closure ran.
fn echo_step(task: &Task) -> (Option<Vec<u8>>, bool) {
    let mut has_run = false;
    let value = task.step_bytes("echo", |_| {
        has_run = true;
        Ok::<_, Failure>(task.payload().to_vec())
    });
    (value.ok(), has_run)
}
