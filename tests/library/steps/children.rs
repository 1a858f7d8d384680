//! Steps that start tasks and groups, and wait for them.

use pgwake::{ErrorKind, Failure, NewGroup, NewTask, Outcome, State, Task, WaitReason};

use super::{DAY, claim, kind_of, state, suspend, upkeep};
use crate::support::LONG;
use crate::support::db::{Db, fetch};

#[test]
fn a_child_is_started_once_and_its_ending_wakes_its_parent() {
    let db = Db::new();
    let children = db.broker.queue("children").unwrap();
    let endings: [(&dyn Fn(Task), _); 4] = [
        (&|child| child.ack().unwrap(), Outcome::Done(Vec::new())),
        (
            &|child| child.set_result("a\nb").and_then(|()| child.ack_in(&mut db.client())).unwrap(),
            Outcome::Done(b"a\nb".into()),
        ),
        (&|child| _ = child.fail_permanently("boom").unwrap(), Outcome::Dead("boom".into())),
        (&|child| assert!(db.broker.cancel(child.id()).unwrap()), Outcome::Cancelled),
    ];
    let flow = |task: &Task| task.step_join("ended", task.step_spawn("start", children.envelope("child"))?);
    for (end, outcome) in endings {
        let id = db.queue().enqueue("parent").unwrap().id();
        let task = claim(&db);
        suspend(flow(&task), task);
        assert_eq!(db.broker.task(id).unwrap().unwrap().wait_reason(), Some(WaitReason::Child));
        end(fetch(&children));
        let task = fetch(&db.queue());
        assert_eq!(flow(&task).unwrap(), outcome);
        task.ack().unwrap();
        assert_eq!(db.count("work"), 0);
    }
}

#[test]
fn outcomes_last_as_long_as_the_parent() {
    let db = Db::new();
    db.queue().enqueue("parent").unwrap();
    let parent = claim(&db);
    let child = parent.step_spawn("one", db.keyed().envelope("key", "message")).unwrap();
    let group = parent.step_spawn_group("many", NewGroup::new().members([db.queue().envelope("member")])).unwrap();
    let member = claim(&db);
    member.set_result("r").and_then(|()| member.ack()).unwrap();
    fetch(&db.keyed()).ack().unwrap();
    db.move_clock("30 days");
    upkeep(&db);
    assert_eq!(parent.step_join("one ended", child).unwrap(), Outcome::Done(Vec::new()));
    assert_eq!(parent.step_join_group("many ended", group).unwrap().results().next().unwrap().1, b"r");
    parent.ack().unwrap();
    db.move_clock("2 days");
    upkeep(&db);
    crate::support::eventually("the outcomes are deleted", || db.count("promise") == 0);
}

#[test]
fn a_group_gives_its_results_in_order_and_says_whether_it_succeeded() {
    let db = Db::new();
    for (members, expected) in [("a,bb,c", "true abbc"), ("a,fail,c", "false ac"), ("", "true ")] {
        let id = db.queue().enqueue(NewTask::new(members).job_name("parent").keep(DAY)).unwrap().id();
        let queue = db.queue();
        let handler = move |task: &Task| -> Result<(), Failure> {
            match (task.job_name(), std::str::from_utf8(task.payload())?) {
                (None, "fail") => Err("it fails".into()),
                (None, text) => Ok(task.set_result(text)?),
                (Some(_), text) => {
                    let group =
                        NewGroup::new().members(text.split_terminator(',').map(|member| queue.envelope(member)));
                    let outcome = task.step_join_group("ended", task.step_spawn_group("start", group)?)?;
                    let results =
                        String::from_iter(outcome.results().map(|(_, result)| String::from_utf8_lossy(result)));
                    Ok(task.set_result(format!("{} {results}", outcome.has_succeeded()))?)
                }
            }
        };
        db.queue().drain_inline(&handler).unwrap();
        assert_eq!(db.broker.wait(id, LONG).unwrap(), Some(Outcome::Done(expected.into())));
    }
    assert_eq!(db.count("groups"), 3);
}

#[test]
fn a_child_that_could_never_report_is_refused() {
    let db = Db::new();
    let id = db.queue().enqueue("parent").unwrap().id();
    let stranger = db.queue().enqueue("stranger").unwrap().id();
    let task = claim(&db);
    assert_eq!(
        kind_of(task.step_spawn("a", db.queue().envelope(NewTask::new("x").dedup_key("k")))),
        ErrorKind::InvalidInput
    );
    assert_eq!(kind_of(task.step_join("b", stranger)), ErrorKind::InvalidInput);
    assert_eq!((db.count("step"), state(&db, id)), (0, Some(State::Running)));
}
