//! What operators and time do, and what their calls may answer.

use pgwake::{ErrorKind, GroupId, Limits, Queue, Reschedule, State};

use super::{HOUR, ModelGroup, RATE_PERIOD, Rules, Run, minutes};
use crate::support::NEVER;

impl Run {
    /// A handle for the calls that act on a queue's name.
    fn queue(&self, keyed: bool) -> Queue {
        self.db.broker.queue(if keyed { "k" } else { "q" }).unwrap()
    }

    fn ids_in(&self, keyed: bool, state: &str) -> Vec<i64> {
        let matches = |id: &i64| self.model.specs[id].key.is_some() == keyed && self.model.seen[id].state == state;
        self.model.specs.keys().copied().filter(matches).collect()
    }

    pub(super) fn move_clock(&mut self, by: i64) {
        self.db.move_clock(&format!("{by} minutes"));
        self.tell(format!("the clock moves by {by}"));
        let (now, model) = (self.model.now + by, &mut self.model);
        model.now = now;
        model.leases.iter_mut().for_each(|lease| lease.is_live &= now < lease.until);
        for rules in &mut model.rules {
            rules.starts.retain(|start| now < start + RATE_PERIOD);
            rules.held_until = rules.held_until.filter(|&time| now < time);
        }
        for spec in model.specs.values_mut() {
            spec.not_before = spec.not_before.filter(|&time| now < time);
            spec.is_in_line &= spec.expires_at.is_none_or(|time| now < time);
        }
    }

    pub(super) fn do_upkeep(&mut self) {
        [false, true].into_iter().for_each(|keyed| self.tick(keyed));
        self.tell("upkeep".into());
        assert_eq!(self.db.value::<Option<String>>("SELECT problem FROM pgwake.upkeep_now('{q, k}')"), None);
    }

    pub(super) fn repair(&mut self, keyed: bool) {
        let choice = self.rng.u8(..12);
        let states = ["scheduled", "ready", "running"];
        let state = if choice < 4 { "dead" } else { states[self.rng.usize(..3)] };
        match (choice, self.rng.choice(self.ids_in(keyed, state))) {
            (0..3, Some(id)) => self.retry(id),
            (3, _) => {
                let count = self.queue(keyed).retry_dead().unwrap();
                self.tell(format!("retry all, keyed {keyed}: {count}"));
                let dead = self.ids_in(keyed, "dead");
                self.check();
                assert_eq!(dead.iter().filter(|&id| self.model.seen[id].is_unfinished()).count() as u64, count);
            }
            (4..7, Some(id)) => {
                self.tell(format!("cancel {id}"));
                assert!(self.db.broker.cancel(id.into()).unwrap());
                self.model.endings.insert(id, "cancelled");
            }
            (7..11, Some(id)) => self.reschedule(id),
            (11, _) => {
                let state = [State::Ready, State::Dead, State::Cancelled, State::Done][self.rng.usize(..4)];
                self.purge(keyed, state);
            }
            _ => {}
        }
    }

    fn retry(&mut self, id: i64) {
        let retried = self.db.broker.retry(id.into());
        self.tell(format!("retry {id}: {retried:?}"));
        let before = self.model.seen[&id].clone();
        let spec = &self.model.specs[&id];
        let overlaps = spec.is_scheduled && self.model.awaited_task(spec.key.is_some()).is_some();
        let has_reason = overlaps || self.model.forbids_retry(id) || !self.model.holders(spec.scope).is_empty();
        self.check();
        match retried {
            Ok(retried) => assert!(retried && self.model.seen[&id].is_unfinished()),
            Err(error) => {
                assert!(error.kind() == ErrorKind::InvalidInput && has_reason, "{error}");
                assert_eq!(self.model.seen[&id], before, "a refused retry changed the task");
                self.model.met.insert("a refused retry");
            }
        }
    }

    fn reschedule(&mut self, id: i64) {
        let (choice, seen) = (self.rng.u8(..3), self.model.seen[&id].clone());
        let change =
            [Reschedule::now(), Reschedule::new().delay(NEVER), Reschedule::new().priority(self.rng.i16(0..3))];
        let changed = self.db.broker.reschedule(id.into(), change[usize::from(choice)]).unwrap();
        self.tell(format!("reschedule {id} in way {choice}: {changed}"));
        assert!(!changed || seen.state != "running");
        assert!(changed || seen.state != "scheduled");
        let spec = self.model.specs.get_mut(&id).unwrap();
        if changed {
            spec.claim = None;
            spec.not_before = [None, Some(self.model.now + HOUR), spec.not_before][usize::from(choice)];
            spec.is_in_line &= choice != 1;
        }
    }

    pub(super) fn purge(&mut self, keyed: bool, state: State) {
        let count = self.queue(keyed).purge(state).unwrap();
        let ids = self.ids_in(keyed, state.as_str());
        self.tell(format!("purge {state} {ids:?}: {count}"));
        for id in ids {
            self.model.endings.extend([State::Ready, State::Dead].contains(&state).then_some((id, "purged")));
        }
    }

    pub(super) fn close_group(&mut self, id: GroupId) {
        self.tell(format!("close group {id}"));
        self.db.broker.group(id).close().unwrap();
        self.model.groups.get_mut(&id).unwrap().is_closed = true;
    }

    pub(super) fn change_a_group(&mut self) {
        let recent = Vec::from_iter(self.model.groups.keys().rev().take(4).copied());
        match (self.rng.u8(..10), self.rng.choice(recent)) {
            (0..5, Some(id)) => self.close_group(id),
            (5, Some(id)) => {
                self.tell(format!("cancel group {id}"));
                let mut members = self.model.members(id);
                members.retain(|member| self.model.seen[member].is_unfinished());
                assert_eq!(self.db.broker.group(id).cancel().unwrap(), members.len() as u64);
                let is_cancelled = !self.model.has_succeeded(id);
                self.model
                    .groups
                    .entry(id)
                    .and_modify(|group| (group.is_closed, group.is_cancelled) = (true, is_cancelled));
                self.model.endings.extend(members.into_iter().map(|member| (member, "cancelled")));
            }
            (6, Some(id)) => {
                let retried = self.db.broker.group(id).retry_dead();
                self.tell(format!("retry group {id}: {retried:?}"));
                self.check();
                let has_dead = self.model.members(id).iter().any(|member| self.model.seen[member].state == "dead");
                assert!(retried.is_err() || !has_dead, "the retry left a member dead, and reported success");
            }
            _ => _ = self.model.groups.insert(self.db.broker.open_group().unwrap().id(), ModelGroup::default()),
        }
    }

    pub(super) fn change_rules(&mut self, keyed: bool) {
        let [concurrency, tenant_concurrency, rate] =
            [4, 2, 6].map(|most| self.one_in(6).then(|| self.rng.u32(1..=most)));
        let (is_paused, paused_tenant) = (self.one_in(10), self.one_in(8).then_some("t"));
        let hold = self.rng.choice([None, Some("t")]).filter(|_| self.one_in(4));
        let held_until = hold.map(|_| self.model.now + RATE_PERIOD);
        self.tell(format!(
            "keyed {keyed}: {concurrency:?} {tenant_concurrency:?} {rate:?} {is_paused} {paused_tenant:?} {hold:?}"
        ));
        self.set_rules(
            keyed,
            Rules {
                is_paused,
                paused_tenant,
                concurrency,
                tenant_concurrency,
                rate,
                hold,
                held_until,
                starts: Vec::new(),
            },
        );
    }

    pub(super) fn set_rules(&mut self, keyed: bool, rules: Rules) {
        let mut limits = rules.concurrency.into_iter().fold(Limits::new(), Limits::concurrency);
        limits = rules.tenant_concurrency.into_iter().fold(limits, Limits::tenant_concurrency);
        limits = rules.rate.map_or(limits, |count| limits.rate(count, minutes(RATE_PERIOD)));
        let queue = self.queue(keyed);
        queue.set_limits(limits).and(if rules.is_paused { queue.pause() } else { queue.resume() }).unwrap();
        queue.end_hold().and(queue.resume_tenant("t")).unwrap();
        rules.paused_tenant.iter().for_each(|tenant| queue.pause_tenant(tenant).unwrap());
        if let Some(tenant) = rules.hold {
            let time = minutes(RATE_PERIOD);
            tenant.map_or_else(|| queue.hold(time), |tenant| queue.hold_tenant(tenant, time)).unwrap();
            self.model.met.insert("a hold");
        }
        self.model.rules[usize::from(keyed)] = rules;
    }
}
