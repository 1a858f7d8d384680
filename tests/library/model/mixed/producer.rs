//! Enqueues with any options, and what they may answer.

use pgwake::{ErrorKind, NewTask, OnDuplicate};

use super::{HOUR, Model, Run, Spec};
use crate::support::NEVER;

/// What an enqueue answered.
pub struct Sent {
    pub id: i64,
    pub is_new: bool,
    pub has_replaced: bool,
}

impl Run {
    fn maybe<T: Copy>(&mut self, odds: u8, choices: &[T]) -> Option<T> {
        self.rng.choice(choices).copied().filter(|_| self.one_in(odds))
    }

    pub(super) fn draw(&mut self, keyed: bool) -> (Spec, NewTask) {
        self.model.count += 1;
        let groups = Vec::from_iter(self.model.groups.keys().rev().take(3).copied());
        let in_an_hour = [self.model.now + HOUR];
        let (tenant, job, dedup_key) =
            (self.maybe(3, &["s", "t"]), self.maybe(6, &["j"]), self.maybe(2, &['x', 'x', 'y']));
        let mut spec = Spec {
            version: self.model.count.to_string(),
            key: keyed.then(|| self.rng.char('a'..='c')),
            tenant,
            scope: dedup_key.map(|key| (keyed, tenant, job, key)),
            replaces: dedup_key.is_some() && self.one_in(2),
            window_end: dedup_key.and(self.maybe(6, &in_an_hour)),
            expires_at: self.maybe(4, &in_an_hour),
            not_before: self.maybe(6, &[self.model.now + HOUR / 2]),
            group: self.maybe(4, &groups),
            after: self.maybe(6, &groups),
            requires_success: !self.one_in(3),
            has_on_dead: self.one_in(3),
            ..Spec::default()
        };
        spec.is_in_line = spec.not_before.is_none() && spec.after.is_none();

        let mut task = NewTask::new(&spec.version).priority(self.rng.i16(0..3)).max_attempts(self.rng.u32(1..=3));
        task = tenant.into_iter().fold(job.into_iter().fold(task, NewTask::job_name), NewTask::tenant);
        task = dedup_key.into_iter().fold(task, NewTask::dedup_key);
        task = spec.window_end.iter().fold(task, |task, _| task.dedup_window(NEVER));
        task = spec.expires_at.iter().fold(task, |task, _| task.expires_in(NEVER));
        task = spec.not_before.iter().fold(task, |task, _| task.delay(NEVER / 2));
        task = spec.group.into_iter().fold(task, NewTask::group);
        task = spec.after.into_iter().fold(task, NewTask::after_group);
        task = self.maybe(4, &[NEVER]).into_iter().fold(task, NewTask::keep);
        task = self.maybe(4, &["v"]).into_iter().fold(task, |task, value| task.header("h", value));
        if !spec.requires_success {
            task = task.require_success(false);
        }
        if spec.has_on_dead {
            task = task.on_dead(self.db.broker.queue("undo").unwrap().envelope("undo"));
        }
        if spec.replaces {
            task = task.on_duplicate(OnDuplicate::Replace);
            if self.one_in(4) {
                (task, spec.not_before) = (task.max_delay(NEVER), None);
            }
        }
        (spec, task)
    }

    pub(super) fn enqueue(&mut self, keyed: bool) {
        let (spec, task) = self.draw(keyed);
        let sent = match (spec.key, self.rng.bool()) {
            (None, false) => self.plain.enqueue(task),
            (None, true) => self.plain.enqueue_in(&mut self.client, task),
            (Some(key), false) => self.keyed.enqueue(key.to_string(), task),
            (Some(key), true) => self.keyed.enqueue_in(&mut self.client, key.to_string(), task),
        };
        self.tell(format!("enqueue {spec:?}: {sent:?}"));
        let sent =
            sent.map(|sent| Sent { id: sent.id().get(), is_new: sent.is_new(), has_replaced: sent.has_replaced() });
        let sent = sent.inspect_err(|error| assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}"));
        self.model.judge_enqueue(spec, sent.map_err(|error| error.to_string()));
    }
}

impl Model {
    pub(super) fn judge_enqueue(&mut self, mut spec: Spec, sent: Result<Sent, String>) {
        let stored = self.holders(spec.scope);
        let mut holders = stored.clone();
        holders.retain(|id| self.seen[id].state == "running" || !self.has_expired(*id));
        let has_group = |spec: &Spec| spec.group.or(spec.after).is_some();
        let cannot_replace = |spec: &Spec| spec.key.is_some() || has_group(spec);
        let is_refused = spec.replaces
            && (cannot_replace(&spec)
                || spec.window_end.is_some()
                || holders.iter().any(|id| cannot_replace(&self.specs[id])));
        let sent = match sent {
            Ok(sent) => sent,
            Err(error) => {
                // An expired holder whose death is yet to be reported is still there to be replaced.
                let meets_dying =
                    spec.replaces && stored.iter().any(|id| self.seen[id].is_spent && cannot_replace(&self.specs[id]));
                let may_be_shut = spec.group.is_some_and(|id| self.groups[&id].is_closed || spec.after.is_some());
                return assert!(is_refused || may_be_shut || meets_dying, "a good enqueue was refused: {error}");
            }
        };
        assert!(!is_refused, "a combination that cannot work was accepted");

        let id = sent.id;
        if sent.is_new {
            assert!(holders.is_empty() || spec.replaces, "a duplicate of {holders:?} was added");
        } else {
            let other = &self.specs[&id];
            assert_eq!(other.scope, spec.scope, "task {id} has another tenant, job or key");
            let has_window = other.window_end.is_some_and(|end| self.now < end)
                && self.seen[&id].state != "cancelled"
                && !spec.replaces;
            let is_renewed = spec.replaces && self.seen[&id].is_unfinished();
            assert!(
                holders.contains(&id) || has_window || is_renewed,
                "task {id} will never run, and swallowed the new one"
            );
            assert_eq!(sent.has_replaced, spec.replaces);
            if !spec.replaces {
                return;
            }
            spec.window_end = other.window_end;
        }
        if let Some(last) = spec.scope.and_then(|scope| self.last_holders.insert(scope, id)) {
            let last_spec = self.specs.get_mut(&last).unwrap();
            if spec.replaces {
                // A replacement inherits the key's window.
                spec.window_end = spec.window_end.max(last_spec.window_end);
            }
            last_spec.replaced_by = (spec.replaces && last_spec.replaces && last != id).then_some(id);
        }
        for (id, old) in self.specs.iter_mut().filter(|(_, old)| spec.replaces && old.scope == spec.scope) {
            old.is_superseded |= self.seen[id].state == "dead";
        }
        self.specs.insert(id, spec);
    }
}
