//! The model with groups, replacing enqueues and expiry: the tasks that wait for others, or end unstarted.
//!
//! A task that is held back stays outside the oracle until it is released, since no claim may see it.

use std::collections::{BTreeMap, BTreeSet};

use pgwake::{GroupId, GroupState, OnDuplicate};

use super::*;
use crate::support::eventually;

#[derive(Default)]
struct ModelGroup {
    members: Vec<i64>,
    /// Each waiting follower, and whether it requires success.
    followers: BTreeMap<i64, bool>,
    is_closed: bool,
    is_cancelled: bool,
}

struct Waits {
    run: Run,
    groups: BTreeMap<GroupId, ModelGroup>,
    held_back: BTreeMap<i64, Item>,
    /// For each task that was replaced while it ran, its successor.
    successors: BTreeMap<i64, i64>,
    /// The tasks that a replacing enqueue wrote, and the task that last had each plain dedup key.
    replacements: BTreeSet<i64>,
    last_holders: BTreeMap<String, i64>,
    /// The dedup keys whose running task was cancelled, until time passes.
    busy_keys: BTreeSet<String>,
    /// The tasks whose expiry has passed, and those of them that it has ended.
    overdue: BTreeSet<i64>,
    expired: BTreeSet<i64>,
    /// The rare events that have happened, so that a run which misses one fails.
    seen: BTreeSet<&'static str>,
}

impl Waits {
    fn step(&mut self) {
        let keyed = self.run.rng.bool();
        let recent = Vec::from_iter(self.items().into_keys().rev().take(12));
        let id = self.run.rng.choice(recent).unwrap_or(404);
        match self.run.rng.u32(..100) {
            0..22 => self.enqueue(keyed),
            22..30 => self.replace(),
            30..56 => self.fetch(keyed),
            56..80 if !self.run.held.is_empty() => {
                match self.run.held.swap_remove(self.run.rng.usize(..self.run.held.len())) {
                    (claim, Held::Task(task)) => self.run.settle(claim, task, Held::Task),
                    (claim, Held::Batch(batch)) => self.run.settle(claim, batch, Held::Batch),
                }
            }
            80..84 => {
                self.run.db.execute_in(&mut self.run.client, PASS_TIME);
                self.run.oracle.pass_time();
                self.busy_keys.clear();
            }
            84..87 => assert_eq!(self.run.db.broker.cancel(id.into()).unwrap(), self.cancel(&[id]) == 1),
            87..90 => self.retry(),
            90..94 => self.pass_expiry(id),
            _ => self.change_a_group(),
        }
        self.check();
    }

    /// Every stored task, held back or not.
    fn items(&self) -> BTreeMap<i64, &Item> {
        self.run.oracle.items.iter().chain(&self.held_back).map(|(&id, item)| (id, item)).collect()
    }

    /// A task that is done and was not kept is no longer stored.
    fn phase(&self, id: i64) -> Phase {
        self.held_back.get(&id).or(self.run.oracle.items.get(&id)).map_or(Phase::Done, |item| item.phase)
    }

    fn is_unfinished(&self, id: i64) -> bool {
        !matches!(self.phase(id), Phase::Done | Phase::Dead | Phase::Cancelled)
    }

    fn some_group(&mut self) -> Option<GroupId> {
        self.run.rng.choice(Vec::from_iter(self.groups.keys().rev().take(3).copied()))
    }

    fn new_item(&mut self, keyed: bool, has_dedup_key: bool) -> (Item, NewTask) {
        let rng = &mut self.run.rng;
        let item = Item {
            key: keyed.then(|| rng.char('a'..='c').into()),
            tenant: "",
            priority: rng.i16(0..3) + i16::from(has_dedup_key),
            max_attempts: rng.u32(1..=3),
            dedup_key: has_dedup_key.then(|| rng.char('x'..='y').into()),
            kept: false,
            attempt: 0,
            phase: Phase::Ready,
            claim: None,
            place: self.run.oracle.next_place(false),
        };
        let task = NewTask::new("x").priority(item.priority).max_attempts(item.max_attempts).expires_in(NEVER);
        let task = item.dedup_key.iter().fold(task, NewTask::dedup_key);
        (item, task)
    }

    /// Whether group `to` waits for group `from`, or is that group.
    fn reaches(&self, from: GroupId, to: GroupId) -> bool {
        let follows = |group: &ModelGroup| group.members.iter().any(|id| self.groups[&from].followers.contains_key(id));
        from == to || self.groups.iter().any(|(&next, group)| follows(group) && self.reaches(next, to))
    }

    fn enqueue(&mut self, keyed: bool) {
        let group = self.some_group().filter(|_| self.run.rng.u8(..4) > 0);
        let after = self.some_group().filter(|_| self.run.rng.u8(..3) == 0);
        let (strict, has_dedup_key) =
            (after.is_some() && self.run.rng.bool(), after.is_none() && self.run.rng.u8(..4) == 0);
        let (item, task) = self.new_item(keyed, has_dedup_key);
        let task = after.into_iter().fold(group.into_iter().fold(task, NewTask::group), NewTask::after_group);
        let sent = match &item.key {
            None => self.run.plain.enqueue(task.require_success(strict)),
            Some(key) => self.run.keyed.enqueue(key, task.require_success(strict)),
        };
        if let Some(holder) = self.run.oracle.holder_of(&item) {
            return assert_eq!(sent.unwrap().id().get(), holder);
        }
        if let Some(id) = group {
            let group = &self.groups[&id];
            let has = |phase| group.members.iter().any(|&member| self.phase(member) == phase);
            let is_cycle = after.is_some_and(|after| self.reaches(id, after));
            let is_shut = group.is_cancelled || (group.is_closed && !has(Phase::Running));
            // A member whose lease has run out counts as running until a claim takes it back.
            if is_cycle || group.is_cancelled || !has(Phase::Lapsed) || !is_shut {
                assert_eq!(sent.is_err(), is_cycle || is_shut, "{sent:?}");
            }
            if let Err(error) = &sent {
                self.seen.insert(if is_cycle { "a cycle" } else { "a closed group" });
                return assert_eq!(error.kind(), ErrorKind::InvalidInput);
            }
        }
        let id = sent.unwrap().id().get();
        self.last_holders.extend(item.dedup_key.clone().filter(|_| !keyed).map(|key| (key, id)));
        group.into_iter().for_each(|group| self.groups.get_mut(&group).unwrap().members.push(id));
        match after {
            Some(after) => {
                self.groups.get_mut(&after).unwrap().followers.insert(id, strict);
                self.held_back.insert(id, Item { phase: Phase::Scheduled, ..item })
            }
            None => self.run.oracle.items.insert(id, item),
        };
    }

    fn replace(&mut self) {
        let (item, task) = self.new_item(false, true);
        let (sent, holder) =
            (self.run.plain.enqueue(task.on_duplicate(OnDuplicate::Replace)), self.run.oracle.holder_of(&item));
        if holder.is_some_and(|holder| self.groups.values().any(|group| group.members.contains(&holder))) {
            return assert_eq!(sent.unwrap_err().kind(), ErrorKind::InvalidInput);
        }
        let (sent, key) = (sent.unwrap(), item.dedup_key.clone().unwrap());
        let id = sent.id().get();
        if holder.is_none() {
            let last = self.last_holders.insert(key.clone(), id).filter(|last| self.replacements.contains(last));
            if let Some(dead) =
                last.and_then(|last| self.run.oracle.items.get_mut(&last)).filter(|last| last.phase == Phase::Dead)
            {
                dead.phase = Phase::Cancelled;
            }
        }
        self.replacements.insert(id);
        let item = Item { phase: if self.busy_keys.contains(&key) { Phase::Scheduled } else { Phase::Ready }, ..item };
        let successor = holder.and_then(|holder| self.successors.get(&holder).copied());
        let running = holder.filter(|&holder| successor.is_some() || self.phase(holder) == Phase::Running);
        assert_eq!(sent.has_replaced().then_some(id), if running.is_some() { successor } else { holder });
        self.overdue.remove(&id);
        match running {
            Some(holder) => {
                self.successors.insert(holder, id);
                self.held_back.insert(id, Item { phase: Phase::Scheduled, ..item })
            }
            None => self.run.oracle.items.insert(id, item),
        };
    }

    /// A task whose lease has run out is never claimed again if it was replaced or has no attempt left. A fetch
    /// may end it, and then claim a task that this has released.
    fn fetch(&mut self, keyed: bool) {
        let is_over = |(id, item): &(&i64, &Item)| {
            item.phase == Phase::Lapsed && (item.attempt >= item.max_attempts || self.successors.contains_key(id))
        };
        let over = Vec::from_iter(self.run.oracle.items.iter().filter(is_over).map(|(&id, _)| id));
        let over = Vec::from_iter(over.iter().filter_map(|id| self.run.oracle.items.remove_entry(id)));
        let mut allowed = self.run.oracle.claimable(keyed);
        let got =
            match keyed {
                false => self
                    .run
                    .plain
                    .fetch_blocking(Duration::ZERO)
                    .unwrap()
                    .map(|task| (vec![task.id().get()], Held::Task(task))),
                true => self.run.keyed.fetch_blocking(Duration::ZERO).unwrap().map(|batch| {
                    (batch.messages().iter().map(|message| message.id().get()).collect(), Held::Batch(batch))
                }),
            };
        assert!(got.is_some() || allowed.is_empty(), "nothing came of {allowed:?}");

        let (view, held_before) = (self.run.view(), Vec::from_iter(self.held_back.keys().copied()));
        for (id, mut item) in over {
            if view.iter().any(|row| row.0 == id && row.1 != "ready") {
                item.phase = if item.attempt >= item.max_attempts { Phase::Dead } else { Phase::Cancelled };
                item.claim = None;
            }
            self.run.oracle.items.insert(id, item);
        }
        self.end_waits();
        let released = Vec::from_iter(held_before.into_iter().filter(|&id| self.phase(id) == Phase::Ready));
        if !released.is_empty() {
            allowed.extend(self.run.oracle.claimable(keyed));
            allowed.extend(released.into_iter().filter(|_| !keyed).map(|id| vec![id]));
        }

        let Some((ids, held)) = got else { return };
        assert!(allowed.contains(&ids), "{ids:?} is none of {allowed:?} in {:?}", self.items());
        self.run.claims += 1;
        self.run.oracle.claim(&ids, self.run.claims);
        self.run.held.push((self.run.claims, held));
    }

    fn retry(&mut self) {
        let dead = Vec::from_iter(
            self.run.oracle.items.iter().filter(|(_, item)| item.phase == Phase::Dead).map(|(&id, _)| id),
        );
        let Some(id) = self.run.rng.choice(dead) else { return };
        let is_cancelled = self.groups.values().any(|group| group.is_cancelled && group.members.contains(&id));
        let expected = if is_cancelled || self.overdue.contains(&id) { None } else { self.run.oracle.retry(id) };
        assert_eq!(self.run.db.broker.retry(id.into()).ok(), expected);
        let item = &self.run.oracle.items[&id];
        self.last_holders
            .extend(item.dedup_key.clone().filter(|_| expected.is_some() && item.key.is_none()).map(|key| (key, id)));
    }

    /// Moves an unfinished task's expiry into the past.
    fn pass_expiry(&mut self, id: i64) {
        self.run
            .db
            .execute_in(&mut self.run.client, &format!("UPDATE pgwake.work SET start_by = 'epoch' WHERE id = {id}"));
        self.overdue.extend(self.is_unfinished(id).then_some(id));
    }

    fn change_a_group(&mut self) {
        let choice = self.run.rng.u8(..8);
        let Some(id) = self.some_group().filter(|_| choice >= 3) else {
            self.groups.insert(self.run.db.broker.open_group().unwrap().id(), ModelGroup::default());
            return;
        };
        let (handle, has_succeeded) = (self.run.db.broker.group(id), self.has_succeeded(&self.groups[&id]));
        let group = self.groups.get_mut(&id).unwrap();
        group.is_closed = true;
        if choice < 7 {
            return handle.close().unwrap();
        }
        group.is_cancelled |= !has_succeeded;
        let members = group.members.clone();
        assert_eq!(handle.cancel().unwrap(), self.cancel(&members) as u64);
    }

    /// Cancels tasks as one statement does, and returns how many were unfinished.
    fn cancel(&mut self, ids: &[i64]) -> usize {
        let ids = Vec::from_iter(ids.iter().copied().filter(|&id| self.is_unfinished(id)));
        let (oracle, mut batches) = (&mut self.run.oracle, BTreeMap::new());
        for id in &ids {
            oracle.items.extend(self.held_back.remove_entry(id));
        }
        for id in &ids {
            let item = oracle.items.get_mut(id).unwrap();
            let was_running = std::mem::replace(&mut item.phase, Phase::Cancelled) == Phase::Running;
            batches.extend(item.claim.take().zip(item.key.clone().map(|key| (key, was_running))));
            // The handler may still be running, so a replacement waits for the end of the lease.
            self.busy_keys.extend(item.dedup_key.clone().filter(|_| was_running && item.key.is_none()));
        }
        for (claim, (key, was_running)) in batches {
            oracle.settle(claim, Settle::Release { delayed: false });
            oracle.revoked.extend(was_running.then_some((key, claim)));
        }
        ids.len()
    }

    fn is_finished(&self, group: &ModelGroup) -> bool {
        group.is_closed && !group.members.iter().any(|&id| self.is_unfinished(id))
    }

    fn has_succeeded(&self, group: &ModelGroup) -> bool {
        group.is_closed && !group.is_cancelled && group.members.iter().all(|&id| self.phase(id) == Phase::Done)
    }

    fn release(&mut self, id: i64) {
        let item = self.held_back.remove(&id).unwrap();
        self.last_holders.extend(item.dedup_key.clone().map(|key| (key, id)));
        let is_busy = item.dedup_key.as_ref().is_some_and(|key| self.busy_keys.contains(key));
        let phase = if is_busy { Phase::Scheduled } else { Phase::Ready };
        let item = Item { phase, place: self.run.oracle.next_place(false), ..item };
        self.run.oracle.items.insert(id, item);
    }

    /// Releases or cancels the tasks whose wait is over.
    fn end_waits(&mut self) {
        self.successors.retain(|_, successor| self.held_back.contains_key(successor));
        for (holder, successor) in self.successors.clone() {
            if !matches!(self.phase(holder), Phase::Running | Phase::Lapsed) {
                self.cancel(&[holder]);
                self.run.oracle.items.entry(holder).and_modify(|item| item.phase = Phase::Cancelled);
                self.successors.remove(&holder);
                self.release(successor);
                self.seen.insert("a successor");
            }
        }
        loop {
            self.groups.values_mut().for_each(|group| group.followers.retain(|id, _| self.held_back.contains_key(id)));
            let finished = self.groups.values().filter(|group| self.is_finished(group));
            let followers = Vec::from_iter(finished.flat_map(|group| {
                let failed = !self.has_succeeded(group);
                let is_lost = group.is_cancelled || group.members.iter().any(|&id| self.phase(id) == Phase::Cancelled);
                let ends = group.followers.iter().filter(move |&(_, &strict)| !strict || !failed || is_lost);
                ends.map(move |(&id, &strict)| (id, strict && failed))
            }));
            if followers.is_empty() {
                return;
            }
            for (id, is_cancelled) in followers {
                self.release(id);
                self.cancel(is_cancelled.then_some(id).as_slice());
                self.seen.insert(if is_cancelled { "a cancelled follower" } else { "a released follower" });
            }
        }
    }

    /// Works out what follows from the last operation, and compares tasks and groups with the database.
    fn check(&mut self) {
        self.end_waits();
        let can_expire = |id: &i64| self.is_unfinished(*id) && self.phase(*id) != Phase::Running;
        let expiring = Vec::from_iter(self.overdue.iter().copied().filter(can_expire));
        // A task whose last lease has run out dies, unless it was replaced.
        let is_spent = |id: &i64| self.run.oracle.items.get(id).is_some_and(Item::is_spent);
        let spent = Vec::from_iter(expiring.iter().copied().filter(is_spent));
        self.run.oracle.notice_burials(|id| spent.contains(&id));
        self.cancel(&expiring);
        self.end_waits();
        for &id in &expiring {
            // The broker's own upkeep may have the task locked.
            eventually("the task expires", || {
                self.run.db.execute_in(&mut self.run.client, "SELECT pgwake.do_upkeep('{q, k}')");
                self.run.view().iter().any(|row| row.0 == id && ["cancelled", "dead"].contains(&&*row.1))
            });
            self.seen.insert("an expiry");
        }
        self.expired.extend(expiring.into_iter().filter(|id| !spent.contains(id)));

        let mut expected = self.run.oracle.view();
        expected.extend(self.held_back.keys().map(|&id| (id, "scheduled".into(), 0)));
        expected.sort();
        assert_eq!(self.run.view(), expected);

        for info in self.run.db.broker.groups(1000, None).unwrap() {
            let group = &self.groups[&info.id()];
            let count = |test: &dyn Fn(i64) -> bool| group.members.iter().filter(|&&id| test(id)).count() as u64;
            let [done, dead, cancelled] =
                [Phase::Done, Phase::Dead, Phase::Cancelled].map(|phase| count(&|id| self.phase(id) == phase));
            let (expired, followers) = (count(&|id| self.expired.contains(&id)), group.followers.len() as u64);
            assert_eq!(
                [info.members(), info.done(), info.dead(), info.cancelled(), info.expired(), info.followers()],
                [count(&|_| true), done, dead, cancelled - expired, expired, followers],
            );
            assert_eq!(info.state() == GroupState::Finished, self.is_finished(group));
            assert_eq!(info.has_succeeded(), self.has_succeeded(group));
        }
    }
}

/// `MODEL_SEEDS` sets how many runs there are.
#[test]
fn groups_replacements_and_expiry_behave_like_the_model() {
    let mut seen = BTreeSet::new();
    for seed in 0..std::env::var("MODEL_SEEDS").map_or(1, |seeds| seeds.parse().unwrap()) {
        println!("seed {seed}");
        let db = Db::new();
        let plain = db.queue().with_lease(NEVER).with_retry_backoff(Backoff::fixed(NEVER));
        let keyed = db.keyed().with_lease(NEVER).with_retry_backoff(Backoff::fixed(NEVER)).with_batch_count(MAX_BATCH);
        let (client, rng, oracle) = (db.client(), Rng::with_seed(seed), Oracle::default());
        let run =
            Run { db, client, plain, keyed, rng, oracle, held: Vec::new(), claims: 0, limited: false, view: None };
        let (groups, held_back, successors, overdue, expired) = Default::default();
        let (replacements, last_holders, busy_keys) = Default::default();
        let mut waits =
            Waits { run, groups, held_back, successors, replacements, last_holders, busy_keys, overdue, expired, seen };
        (0..500).for_each(|_| waits.step());
        seen = waits.seen;
    }
    assert_eq!(seen.len(), 6, "the runs met only {seen:?}");
}
