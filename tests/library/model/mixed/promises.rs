//! What must hold after every action: each change of a task has a cause, and groups count their members.

use std::collections::{BTreeMap, BTreeSet};

use pgwake::GroupId;
use pgwake::postgres::Row;

use super::{HOUR, Model, Run, Scope, Seen};

/// The tasks, the deaths that `on_dead` has announced since the last look, and the groups.
pub const QUERIES: [&str; 3] = [
    "SELECT id, state, attempt >= max_attempts, last_error, attempt <= max_attempts FROM pgwake.tasks WHERE queue <> 'undo'",
    "DELETE FROM pgwake.work WHERE queue = 'undo' RETURNING (options -> 'dead_task')::bigint",
    "SELECT id, ARRAY[members, unfinished, done, dead], succeeded, followers FROM pgwake.groups",
];

impl Run {
    pub(super) fn check(&mut self) {
        let [tasks, deaths, groups] = self.queries.each_ref().map(|query| self.client.query(query, &[]).unwrap());
        assert!(tasks.iter().all(|row| row.get::<_, bool>(4)), "a task has had too many attempts");
        let seen = |row: &Row| (row.get(0), Seen { state: row.get(1), is_spent: row.get(2), error: row.get(3) });
        let model = &mut self.model;
        let before = model.record(tasks.iter().map(seen).collect());
        model.check_changes(&before);
        model.check_deaths(&before, deaths.iter().map(|row| row.get(0)).collect());
        groups.iter().for_each(|row| model.check_group(row));
        model.endings.clear();
    }
}

impl Model {
    pub(super) fn has_expired(&self, id: i64) -> bool {
        self.specs[&id].expires_at.is_some_and(|time| time <= self.now)
    }

    /// The unfinished tasks that have a dedup key.
    pub(super) fn holders(&self, scope: Option<Scope>) -> Vec<i64> {
        let has_key = |id: &i64| {
            scope.is_some()
                && self.specs[id].scope == scope
                && !self.specs[id].has_lost_key
                && self.seen[id].is_unfinished()
        };
        self.specs.keys().copied().filter(has_key).collect()
    }

    pub(super) fn members(&self, group: GroupId) -> Vec<i64> {
        self.specs.iter().filter(|(_, spec)| spec.group == Some(group)).map(|(&id, _)| id).collect()
    }

    pub(super) fn has_succeeded(&self, id: GroupId) -> bool {
        let group = &self.groups[&id];
        group.is_closed && !group.is_cancelled && self.members(id).iter().all(|id| self.seen[id].state == "done")
    }

    /// Whether no retry can make the group succeed.
    fn is_lost(&self, id: GroupId) -> bool {
        let is_gone = |id: &i64| ["cancelled", "purged"].contains(&&*self.seen[id].state);
        self.groups[&id].is_cancelled || self.members(id).iter().any(is_gone)
    }

    pub(super) fn forbids_retry(&self, id: i64) -> bool {
        self.has_expired(id) || self.specs[&id].group.is_some_and(|group| self.groups[&group].is_cancelled)
    }

    /// Takes in the view, and returns what was seen before. Only an ack or a purge lets a task that matters leave it.
    fn record(&mut self, mut view: BTreeMap<i64, Seen>) -> BTreeMap<i64, Seen> {
        for (id, old) in &self.seen {
            let state = match (self.endings.get(id), &*old.state) {
                (Some(&state @ ("done" | "purged")), _) | (_, state @ ("done" | "cancelled" | "purged")) => state,
                _ => continue,
            };
            let new = view.entry(*id).or_insert_with(|| Seen { state: state.into(), ..old.clone() });
            assert_eq!(new.state, state, "task {id}");
        }
        let missing = Vec::from_iter(self.specs.keys().filter(|id| !view.contains_key(id)));
        assert!(missing.is_empty() && view.len() == self.specs.len(), "the tasks {missing:?} have vanished");
        std::mem::replace(&mut self.seen, view)
    }

    fn check_changes(&mut self, before: &BTreeMap<i64, Seen>) {
        for (&id, new) in &self.seen {
            let (spec, asked) = (&self.specs[&id], self.endings.get(&id).copied());
            let old = before.get(&id).map_or("new", |old| &old.state);
            assert!(asked != Some("cancelled") || new.state == "cancelled", "task {id} was not cancelled");
            if old == new.state {
                continue;
            }
            self.story.push(format!("    {id}: {old} -> {new:?}"));
            if new.state == "dead" {
                assert!(new.is_spent || asked == Some("dead"), "task {id} died with attempts left");
            } else if new.state == "done" {
                assert_eq!(asked, Some("done"), "task {id} is done without an ack");
            } else if new.state == "cancelled" && asked != Some("cancelled") {
                let is_newer_version = |other: &super::Spec| other.replaces && other.scope == spec.scope;
                let (cause, holds) = match new.error.as_deref() {
                    Some("expired") => ("an expiry", self.has_expired(id) && old != "running"),
                    Some("replaced") => (
                        "a replaced task",
                        spec.is_superseded || self.specs.range(id + 1..).any(|(_, it)| is_newer_version(it)),
                    ),
                    _ => {
                        ("a cancelled follower", spec.requires_success && spec.after.is_some_and(|it| self.is_lost(it)))
                    }
                };
                assert!(holds, "task {id} was cancelled without cause: {new:?}");
                self.met.insert(cause);
            } else if old == "dead" && new.is_unfinished() {
                assert!(
                    !self.forbids_retry(id),
                    "task {id} came back, though it has expired or its group is cancelled"
                );
                self.last_holders.extend(spec.scope.map(|scope| (scope, id)));
                self.met.insert("a retry");
            }
        }
        let was_unfinished = |id: i64| before.get(&id).is_some_and(Seen::is_unfinished);
        let mut arrivals = Vec::new();
        for id in Vec::from_iter(self.specs.keys().copied()) {
            if !was_unfinished(id) && self.seen[&id].is_unfinished() {
                self.arrive(id, before.contains_key(&id), |other| was_unfinished(other) || arrivals.contains(&other));
                arrivals.push(id);
            }
        }
        for (&id, spec) in &self.specs {
            let is_superseded = spec.is_superseded
                || spec.replaced_by.is_some_and(|it| !["cancelled", "purged"].contains(&&*self.seen[&it].state));
            assert!(!(is_superseded && self.seen[&id].state == "dead"), "a retry of {id} would undo its replacement");
        }
        for &scope in self.last_holders.keys() {
            let holders = self.holders(Some(scope));
            let has_successor = holders.len() == 2 && holders.iter().any(|id| self.specs[id].replaces);
            assert!(holders.len() < 2 || has_successor, "the tasks {holders:?} have one dedup key");
        }
    }

    /// Takes in a task that an enqueue has added or a retry has brought back.
    fn arrive(&mut self, id: i64, is_retry: bool, was_unfinished: impl Fn(i64) -> bool) {
        for other in self.holders(self.specs[&id].scope) {
            let is_dying = self.has_expired(other) && self.seen[&other].is_spent && self.seen[&other].state == "ready";
            self.specs.get_mut(&other).unwrap().has_lost_key = is_dying;
        }
        if is_retry {
            let spec = self.specs.get_mut(&id).unwrap();
            // A retry may take the dedup key anew, and its window with it.
            (spec.window_end, spec.has_lost_key) = (spec.window_end.map(|end| end.max(self.now + HOUR)), false);
            if spec.is_scheduled {
                self.retry_scheduled(id, was_unfinished);
            }
        }
    }

    fn check_deaths(&mut self, before: &BTreeMap<i64, Seen>, announced: Vec<i64>) {
        assert_eq!(BTreeSet::from_iter(&announced).len(), announced.len(), "a death was announced twice");
        for (id, old) in before.iter().filter(|(id, _)| self.specs[*id].has_on_dead || announced.contains(id)) {
            let new = &self.seen[id];
            let has_died = old.state != "dead" && new.state == "dead";
            assert!(announced.contains(id) == has_died, "on_dead of {id}: {old:?} -> {new:?}");
            self.met.extend(has_died.then_some("a death with on_dead"));
        }
    }

    fn check_group(&mut self, row: &Row) {
        let id = GroupId::from(row.get::<_, i64>(0));
        let members = self.members(id);
        let count = |test: &dyn Fn(&Seen) -> bool| members.iter().filter(|&id| test(&self.seen[id])).count() as i64;
        let [done, dead] = ["done", "dead"].map(|state| count(&|seen| seen.state == state));
        let unfinished = count(&Seen::is_unfinished);
        assert_eq!(row.get::<_, Vec<i64>>(1), [members.len() as i64, unfinished, done, dead], "group {id}");
        let has_finished = self.groups[&id].is_closed && unfinished == 0;
        assert_eq!(row.get::<_, Option<bool>>(2), has_finished.then(|| self.has_succeeded(id)), "group {id}");
        if has_finished {
            let may_be_retried = !self.has_succeeded(id) && !self.is_lost(id);
            let waits = |&task: &&i64| {
                let spec = &self.specs[task];
                may_be_retried && spec.after == Some(id) && spec.requires_success && self.seen[task].is_unfinished()
            };
            assert_eq!(row.get::<_, i64>(3), self.specs.keys().filter(waits).count() as i64, "followers of {id}");
            self.groups.get_mut(&id).unwrap().has_finished = true;
        }
    }
}
