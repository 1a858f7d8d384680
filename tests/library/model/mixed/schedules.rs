//! One stored schedule for each queue, whose task has any options.

use pgwake::{ErrorKind, Schedule};

use super::producer::Sent;
use super::{HOUR, Model, Run, Spec};
use crate::support::NEVER;

/// Takes the clock to a minute past the hour. It moves in steps of five, so the time that a run takes decides no tick.
pub const SHIFT_TO_START: &str = "SELECT (date_bin('1 hour', now(), 'epoch') + interval '1 minute' - now())::text";

/// A schedule that ticks every hour.
pub struct ModelSchedule {
    spec: Spec,
    skips: bool,
    /// Ticks up to this minute have been enqueued or skipped.
    handled_until: i64,
    last_task: Option<i64>,
}

fn name(keyed: bool) -> &'static str {
    if keyed { "k" } else { "q" }
}

impl Run {
    pub(super) fn change_schedule(&mut self, keyed: bool) {
        match (self.model.schedules[usize::from(keyed)].is_some(), self.rng.u8(..8)) {
            (true, 0) => self.remove_schedule(keyed),
            (true, 1..5) => {
                let sent = self.db.broker.run_schedule(name(keyed)).map(|sent| sent.unwrap().id().get());
                self.judge_scheduled(keyed, sent.map_err(|error| error.to_string()));
            }
            _ => self.set_schedule(keyed),
        }
    }

    pub(super) fn remove_schedule(&mut self, keyed: bool) {
        let old = self.model.schedules[usize::from(keyed)].take();
        assert_eq!(self.db.broker.remove_schedule(name(keyed)).unwrap(), old.is_some());
    }

    fn set_schedule(&mut self, keyed: bool) {
        let ((spec, task), skips) = (self.draw(keyed), self.rng.bool());
        let task = match spec.key {
            Some(key) => self.keyed.envelope(key.to_string(), task),
            None => self.plain.envelope(task),
        };
        let set = self.db.broker.set_schedule(name(keyed), Schedule::every(NEVER).skip_while_unfinished(skips), task);
        self.tell(format!("schedule {spec:?}, skips {skips}: {}", set.is_ok()));
        let is_refused = spec.group.or(spec.after).is_some() || (spec.replaces && (keyed || spec.window_end.is_some()));
        assert_eq!(set.err().map(|error| error.kind()), is_refused.then_some(ErrorKind::InvalidInput));
        if !is_refused {
            let slot = &mut self.model.schedules[usize::from(keyed)];
            let (handled_until, last_task) =
                slot.take().map_or((self.model.now + 1, None), |old| (old.handled_until, old.last_task));
            *slot = Some(ModelSchedule { spec, skips, handled_until, last_task });
        }
    }

    /// Does the part of the upkeep that ticks a queue's schedule, so that its task can be told from the rest's effects.
    pub(super) fn tick(&mut self, keyed: bool) {
        let Some(schedule) = &mut self.model.schedules[usize::from(keyed)] else { return };
        let (clock, name) = (self.model.now + 1, name(keyed));
        let tick = clock - clock.rem_euclid(HOUR);
        if tick + HOUR < schedule.handled_until {
            schedule.handled_until = clock;
        }
        self.db.execute(&format!("SELECT pgwake.tick_stored_schedules('{{{name}}}')"));
        if tick > schedule.handled_until {
            schedule.handled_until = tick;
            let info = self.db.broker.schedules().unwrap().into_iter().find(|info| info.name() == name).unwrap();
            let sent =
                info.last_error().map_or_else(|| Ok(info.last_task().unwrap().get()), |error| Err(error.to_owned()));
            self.judge_scheduled(keyed, sent);
            self.model.met.insert("a tick");
            // A tick that failed is tried again after a second of real time, which no seed decides.
            if info.last_error().is_some() {
                self.remove_schedule(keyed);
            }
        }
        self.check();
    }

    fn judge_scheduled(&mut self, keyed: bool, sent: Result<i64, String>) {
        self.tell(format!("the schedule of {} gives {sent:?}", name(keyed)));
        if let Some(last) = self.model.awaited_task(keyed) {
            return assert_eq!(sent, Ok(last), "the schedule did not wait for its last task");
        }
        let (now, schedule) = (self.model.now, self.model.schedules[usize::from(keyed)].as_mut().unwrap());
        schedule.last_task = sent.clone().ok().or(schedule.last_task);
        let mut spec = Spec { is_scheduled: true, ..schedule.spec.clone() };
        for (time, from_now) in
            [(&mut spec.window_end, HOUR), (&mut spec.expires_at, HOUR), (&mut spec.not_before, HOUR / 2)]
        {
            *time = time.map(|_| now + from_now);
        }
        let sent = sent.map(|id| {
            let is_new = !self.model.specs.contains_key(&id);
            Sent { id, is_new, has_replaced: spec.replaces && !is_new }
        });
        self.model.judge_enqueue(spec, sent);
    }
}

impl Model {
    /// The unfinished task that keeps a queue's schedule from having another.
    pub(super) fn awaited_task(&self, keyed: bool) -> Option<i64> {
        let schedule = self.schedules[usize::from(keyed)].as_ref().filter(|schedule| schedule.skips)?;
        schedule.last_task.filter(|id| self.seen[id].is_unfinished())
    }

    /// Makes a scheduled task that a retry has brought back its schedule's last.
    pub(super) fn retry_scheduled(&mut self, id: i64, was_unfinished: impl Fn(i64) -> bool) {
        let keyed = self.specs[&id].key.is_some();
        assert!(
            !self.awaited_task(keyed).is_some_and(was_unfinished),
            "task {id} came back beside its schedule's last"
        );
        if let Some(schedule) = self.schedules[usize::from(keyed)].as_mut().filter(|schedule| schedule.skips) {
            schedule.last_task = Some(id);
        }
    }
}
