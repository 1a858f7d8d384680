//! Listing, retrying, purging and retention.

use std::time::Duration;

use pgwake::{Kind, NewTask, Queue, State, TaskId};

use crate::keyed::show;
use crate::support::db::{Db, fetch, is_empty};
use crate::support::{NEVER, eventually, ms};

/// Lists in pages of three, and calls `between` after each.
fn list<K: Kind>(queue: &Queue<K>, state: State, mut between: impl FnMut()) -> Vec<TaskId> {
    let (mut ids, mut after) = (Vec::new(), None);
    loop {
        let page = queue.list(state, 3, after).unwrap();
        ids.extend(page.tasks().iter().map(|task| task.id()));
        after = page.next_cursor();
        if after.is_none() {
            return ids;
        }
        between();
    }
}

/// Leaves `count` tasks and as many messages of the queue `q` in each state.
fn fill(db: &Db, count: usize) {
    let (plain, keyed) = (db.queue().with_lease(NEVER), db.broker.keyed_queue("q").unwrap().with_lease(NEVER));
    for state in [State::Done, State::Dead, State::Cancelled, State::Running, State::Scheduled, State::Ready] {
        for n in 0..count {
            let delay = if state == State::Scheduled { NEVER } else { Duration::ZERO };
            let task = NewTask::new(state.as_str()).keep(NEVER).priority(n as i16 % 2).delay(delay);
            let sent = [plain.enqueue(task.clone()).unwrap(), keyed.enqueue(format!("{state} {n}"), task).unwrap()];
            match state {
                State::Done => fetch(&plain).ack().and(fetch(&keyed).ack()).unwrap(),
                State::Dead => {
                    _ = fetch(&plain).fail_permanently("no").and(fetch(&keyed).fail_permanently("no")).unwrap()
                }
                State::Cancelled => sent.iter().for_each(|sent| assert!(db.broker.cancel(sent.id()).unwrap())),
                State::Running => drop((fetch(&plain), fetch(&keyed))),
                _ => {}
            }
        }
    }
}

#[test]
fn every_state_lists_each_of_its_tasks_once() {
    let db = Db::new();
    fill(&db, 4);
    db.broker.queue("other").unwrap().enqueue("x").unwrap();
    for state in State::ALL {
        let mut listed = list(&db.queue(), *state, || {});
        listed.sort();
        let stored: Vec<i64> =
            db.value(&format!("SELECT array_agg(id ORDER BY id) FROM pgwake.tasks WHERE payload = '{state}'"));
        assert_eq!((listed.len(), listed), (8, stored.into_iter().map(TaskId::from).collect()), "{state}");
    }
    let queues = db.broker.queues().unwrap();
    let counts = queues
        .iter()
        .map(|queue| (queue.name(), queue.stats().backlog(), queue.running(), queue.scheduled(), queue.dead()));
    assert_eq!(Vec::from_iter(counts), [("other", 1, 0, 0, 0), ("q", 8, 8, 8, 8)]);
}

#[test]
fn pages_are_stable_while_tasks_come_and_go() {
    let db = Db::new();
    let queue = db.queue();
    let sent = queue.enqueue_many(["x"; 10]).unwrap();
    let listed = list(&queue, State::Ready, || {
        fetch(&queue).ack().unwrap();
        queue.enqueue_many(["new"; 5]).unwrap();
    });
    assert!(listed.into_iter().eq(sent.iter().map(|sent| sent.id())));
}

#[test]
fn a_listing_cuts_payloads_and_a_single_task_is_whole() {
    let db = Db::new();
    let id = db.keyed().enqueue("a", NewTask::new(vec![7; 10_000]).priority(3).max_attempts(4)).unwrap().id();
    let (page, whole) = (db.keyed().list(State::Ready, 9, None).unwrap(), db.broker.task(id).unwrap().unwrap());
    assert_eq!((page.tasks()[0].payload().len(), page.tasks()[0].payload_size()), (4096, 10_000));
    assert_eq!(
        (whole.payload().len(), whole.queue(), whole.key(), whole.priority(), whole.max_attempts()),
        (10_000, "k", Some("a"), 3, 4)
    );
    assert_eq!((whole.due_at(), whole.finished_at()), (Some(whole.created_at()), None));
    assert_eq!(db.broker.task(404.into()).unwrap(), None);
}

#[test]
fn a_purge_deletes_one_state_and_leaves_no_row() {
    let db = Db::new();
    fill(&db, 2);
    assert!(db.queue().purge(State::Running).is_err());
    for state in State::ALL.iter().filter(|&&state| state != State::Running) {
        assert_eq!(db.queue().purge(*state).unwrap(), 4, "{state}");
        assert_eq!(db.count(&format!("tasks WHERE state = '{state}'")), 0);
    }
    assert_eq!((db.count("tasks"), db.count("work")), (4, 4));
}

#[test]
fn bulk_repairs_go_in_steps_and_pass_over_locked_tasks() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    let (queue, mut client) = (broker.queue("q").unwrap(), db.client());
    queue.enqueue_many((0..1200).map(|n| NewTask::new("x").max_attempts(1).dedup_key(n.to_string()))).unwrap();
    db.execute("UPDATE pgwake.work SET attempt = 1, token = 1, lease_until = now()");
    assert!(is_empty(&queue), "one poll makes them all dead");
    assert_eq!((queue.retry_dead().unwrap(), proxy.count(".repair_tasks(")), (1200, 3));
    assert_eq!((db.count("tasks WHERE state = 'ready' AND attempt = 0"), db.count("dedup")), (1200, 1200));

    db.execute_in(&mut client, "BEGIN; SELECT FROM pgwake.work ORDER BY id LIMIT 1 FOR UPDATE");
    assert_eq!((queue.purge(State::Ready).unwrap(), proxy.count(".repair_tasks(")), (1199, 3 + 3));
    assert_eq!(db.count("dedup"), 1);
}

#[test]
fn a_retried_message_goes_back_to_its_place_in_its_key() {
    let db = Db::new();
    let queue = db.keyed();
    let id = queue.enqueue("a", "dead").unwrap().id();
    fetch(&queue).fail_permanently("no").unwrap();
    queue.enqueue("a", "next").unwrap();
    assert_eq!([db.broker.retry(id).unwrap(), db.broker.retry(id).unwrap()], [true, false]);
    assert_eq!(show(&fetch(&queue)), "a:dead,next");
}

#[test]
fn a_dedup_window_outlasts_its_task_and_then_ends() {
    let db = Db::new();
    let task = || NewTask::new("x").dedup_key("d").dedup_window(NEVER);
    let first = db.queue().enqueue(task()).unwrap();
    fetch(&db.queue()).ack().unwrap();
    let second = db.queue().enqueue(task()).unwrap();
    assert_eq!((second.id(), second.is_new()), (first.id(), false));
    db.execute("UPDATE pgwake.dedup SET window_end = now()");
    assert!(db.queue().enqueue(task()).unwrap().is_new());
}

#[test]
fn consumers_clean_up_what_has_expired_and_dead_tasks_only_when_told() {
    let db = Db::new();
    let queue = db.queue();
    queue.enqueue("dead").unwrap();
    fetch(&queue).fail_permanently("no").unwrap();
    queue
        .enqueue_many((0..2500).map(|n| NewTask::new("x").keep(NEVER).dedup_key(n.to_string()).dedup_window(NEVER)))
        .unwrap();
    pgwake::Worker::builder(&queue).run_until_empty(|_| Ok(())).unwrap();
    assert_eq!((db.count("finished"), db.count("dedup")), (2501, 2500));

    db.execute(
        "UPDATE pgwake.finished SET delete_at = now() WHERE state = 'done'; UPDATE pgwake.dedup SET forget_at = now()",
    );
    db.execute("UPDATE pgwake.dispatch SET second = second - 100");
    let tidied_to = |rows| {
        eventually("the outdated rows are deleted", || {
            // An idle broker would otherwise wait 30 s for its next round.
            db.execute(&format!("NOTIFY {}, 'maintenance'", db.schema));
            assert!(queue.fetch_blocking(ms(100)).unwrap().is_none());
            db.count("finished") + db.count("dedup") + db.count("dispatch") == rows
        })
    };
    tidied_to(1);
    queue.set_keep_dead(Some(ms(1))).unwrap();
    tidied_to(0);
}

#[test]
fn a_bulk_step_that_never_committed_is_done_when_it_is_sent_again() {
    let db = Db::new();
    let id = db.queue().enqueue("x").unwrap().id();
    let filter = r#"jsonb_populate_record(NULL::pgwake.task_filter, '{"states": ["ready"]}')"#;
    let step = format!("SELECT changed FROM pgwake.repair_tasks(7, 'purge', ARRAY[{id}], {filter}, false)");
    // A crash of the server undoes a step as this rollback does, and its record with it.
    db.execute(&format!("BEGIN; {step}; ROLLBACK"));
    assert_eq!([db.value::<i64>(&step), db.value(&step), db.count("tasks")], [1, 1, 0]);
}
