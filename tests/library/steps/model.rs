//! Random histories of flows, checked against a model of what each has stored.

use std::collections::HashMap;
use std::time::Duration;

use fastrand::Rng;
use pgwake::{ErrorKind, Failed, NewTask, State, Task, TaskId};

use super::{DAY, upkeep};
use crate::support::db::Db;

const MAX_ATTEMPTS: u32 = 3;
const PROMISES: u32 = 6;

/// Times are whole days, which the seconds that the test takes never add up to.
#[derive(Clone, Copy, Debug)]
enum Step {
    Run,
    Sleep { days: u32 },
    Wait { promise: u32, days: u32 },
}

#[derive(Debug, Default)]
struct Flow {
    program: Vec<Step>,
    /// The values of the finished steps.
    values: Vec<Option<u32>>,
    /// The deadline of the next step, once that has begun to wait.
    deadline: Option<u32>,
    /// The value that its promise has given to the next step.
    answer: Option<u32>,
    failures: u32,
    is_suspended: bool,
    end: Option<State>,
}

struct World {
    db: Db<'static>,
    rng: Rng,
    today: u32,
    flows: HashMap<TaskId, Flow>,
    /// Each promise's value, and the day on which it expires.
    promises: HashMap<u32, (u32, u32)>,
}

impl World {
    fn expected_state(&self, flow: &Flow) -> State {
        let waits = flow.is_suspended && flow.answer.is_none() && flow.deadline > Some(self.today);
        flow.end.unwrap_or(if waits { State::Scheduled } else { State::Ready })
    }

    fn enqueue(&mut self) {
        let rng = &mut self.rng;
        let step = |_| match rng.u32(..4) {
            0 => Step::Sleep { days: rng.u32(..3) },
            1 => Step::Wait { promise: rng.u32(..PROMISES), days: rng.u32(..5) },
            _ => Step::Run,
        };
        let program = (0..6).map(step).collect();
        let task = NewTask::new("").max_attempts(MAX_ATTEMPTS).keep(9999 * DAY);
        let task = if self.rng.bool() { task.tenant("t") } else { task };
        self.flows.insert(self.db.queue().enqueue(task).unwrap().id(), Flow { program, ..Flow::default() });
    }

    fn resolve(&mut self) {
        let (promise, value) = (self.rng.u32(..PROMISES), self.rng.u32(..));
        let is_free = self.promises.get(&promise).is_none_or(|&(_, expiry)| expiry <= self.today);
        assert_eq!(self.db.broker.resolve(&promise.to_string(), value.to_string()).unwrap(), is_free);
        if is_free {
            self.promises.insert(promise, (value, self.today + 7));
            for flow in self.flows.values_mut().filter(|flow| flow.deadline > Some(self.today) && flow.end.is_none()) {
                if matches!(flow.program[flow.values.len()], Step::Wait { promise: awaited, .. } if awaited == promise)
                {
                    flow.answer.get_or_insert(value);
                }
            }
        }
    }

    /// Runs the steps of one attempt. Returns `None` if a closure failed, and otherwise whether the task must suspend.
    fn replay(&mut self, task: &Task) -> Option<bool> {
        let flow = self.flows.get_mut(&task.id()).unwrap();
        for (index, step) in flow.program.clone().into_iter().enumerate() {
            let (stored, fresh) =
                (flow.values.get(index).copied(), Some(self.rng.u32(..)).filter(|value| value % 3 > 0));
            let result = match step {
                Step::Run => task.step("run", |_| {
                    assert_eq!(stored, None, "a finished step ran again");
                    fresh.map(Some).ok_or("it fails")
                }),
                Step::Sleep { days } => task.step_sleep("sleep", days * DAY).map(|()| None),
                Step::Wait { promise, days } => task.step_wait("wait", promise.to_string(), days * DAY),
            };
            let expected = match (stored, step) {
                (Some(value), _) => Ok(value),
                (None, Step::Run) => fresh.map(Some).ok_or(ErrorKind::Callback),
                (None, Step::Sleep { days } | Step::Wait { days, .. }) => {
                    if flow.deadline.is_none() {
                        (flow.deadline, flow.failures) = (Some(self.today + days), 0);
                        if let Step::Wait { promise, .. } = step {
                            flow.answer = self
                                .promises
                                .get(&promise)
                                .filter(|(_, expiry)| *expiry > self.today)
                                .map(|(value, _)| *value);
                        }
                    }
                    if flow.answer.is_some() || flow.deadline <= Some(self.today) {
                        Ok(flow.answer)
                    } else {
                        Err(ErrorKind::Suspended)
                    }
                }
            };
            assert_eq!(result.map_err(|error| error.kind()), expected, "step {index} of {flow:?}");
            match expected {
                Ok(value) if stored.is_none() => {
                    flow.values.push(value);
                    (flow.deadline, flow.answer, flow.failures) = (None, None, 0);
                }
                Ok(_) => {}
                Err(kind) => return (kind == ErrorKind::Suspended).then_some(true),
            }
        }
        Some(false)
    }

    fn attempt(&mut self) {
        let has_ready = self.flows.values().any(|flow| self.expected_state(flow) == State::Ready);
        let task =
            self.db.queue().with_retry_backoff(pgwake::Backoff::fixed(DAY)).fetch_blocking(Duration::ZERO).unwrap();
        assert_eq!(task.is_some(), has_ready);
        let Some(task) = task else { return };
        let id = task.id();
        assert_eq!(task.attempt(), self.flows[&id].failures + 1);
        let ending = self.replay(&task);
        // A promise may come between a wait and its suspension.
        if self.rng.u32(..4) == 0 {
            self.resolve();
        }
        let flow = self.flows.get_mut(&id).unwrap();
        flow.is_suspended = ending == Some(true);
        match ending {
            Some(true) if self.rng.bool() => assert!(task.ack().is_err()),
            Some(true) => drop(task.fail_permanently("it swallowed the suspension").unwrap()),
            Some(false) => flow.end = Some(task.ack().map(|()| State::Done).unwrap()),
            None => {
                flow.failures += 1;
                flow.end = (flow.failures == MAX_ATTEMPTS).then_some(State::Dead);
                assert_eq!(task.fail("it failed").unwrap() == Failed::Dead, flow.end.is_some());
                assert_eq!(self.db.broker.reschedule(id, pgwake::Reschedule::now()).unwrap(), flow.end.is_none());
            }
        }
    }

    fn operate(&mut self) {
        let mut ids = Vec::from_iter(self.flows.keys().copied());
        ids.sort();
        let dead = ids.iter().copied().find(|id| self.flows[id].end == Some(State::Dead));
        let Some(id) = dead.or(self.rng.choice(ids)) else { return };
        let flow = self.flows.get_mut(&id).unwrap();
        if dead.is_none() {
            assert_eq!(self.db.broker.cancel(id).unwrap(), flow.end.is_none());
            flow.end.get_or_insert(State::Cancelled);
        } else if self.rng.bool() {
            assert!(self.db.broker.retry(id).unwrap());
            (flow.end, flow.failures) = (None, 0);
        } else {
            assert!(self.db.broker.retry_with(id, pgwake::Correction::new().forget_steps()).unwrap());
            *flow = Flow { program: flow.program.clone(), ..Flow::default() };
        }
    }

    fn check(&self) {
        let states: Vec<String> =
            self.db.value("SELECT ARRAY(SELECT id || ' ' || state FROM pgwake.tasks ORDER BY id)");
        let mut expected = Vec::from_iter(self.flows.iter().map(|(id, flow)| (id, self.expected_state(flow))));
        expected.sort_by_key(|(id, _)| **id);
        assert_eq!(states, Vec::from_iter(expected.iter().map(|(id, state)| format!("{id} {state}"))));
    }
}

#[test]
fn random_flows_agree_with_the_model() {
    for seed in 0..3 {
        let mut world = World {
            db: Db::new(),
            rng: Rng::with_seed(seed),
            today: 0,
            flows: HashMap::new(),
            promises: HashMap::new(),
        };
        for _ in 0..250 {
            match world.rng.u32(..20) {
                0..3 => world.enqueue(),
                3 => world.resolve(),
                4 => world.operate(),
                5 | 6 => {
                    world.today += 1;
                    world.db.move_clock("24 hours");
                    upkeep(&world.db);
                }
                _ => world.attempt(),
            }
            world.check();
        }
        assert!(
            world.flows.values().filter(|flow| flow.end == Some(State::Done)).count() > 5,
            "seed {seed} finished too few flows"
        );
    }
}
