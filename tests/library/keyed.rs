//! Keyed queues, and hand-offs between queues of both kinds.

use std::collections::HashSet;
use std::thread;
use std::time::Duration;

use pgwake::{Backoff, Batch, ErrorKind, Failed, NewTask};

use crate::support::db::{Db, fetch, is_empty, sleeper};
use crate::support::{NEVER, ms};

/// The key, a colon, and the payloads.
pub fn show(batch: &Batch) -> String {
    let payloads = batch.messages().iter().map(|message| String::from_utf8_lossy(message.payload()));
    format!("{}:{}", batch.key(), payloads.collect::<Vec<_>>().join(","))
}

fn take(queue: &pgwake::KeyedQueue) -> String {
    let batch = fetch(queue);
    (show(&batch), batch.ack().unwrap()).0
}

#[test]
fn a_batch_is_one_keys_messages_in_order_and_leaves_no_row() {
    let db = Db::new();
    let queue = db.keyed();
    queue.enqueue_many([("z", "1"), ("a", "2"), ("z", "3")]).unwrap();
    queue.enqueue("z", "4").unwrap();
    db.execute("SELECT pgwake.enqueue('k', '5', key => 'z')");
    assert!(is_empty(&db.broker.queue("k").unwrap()), "a plain queue of the same name has none of them");

    let batch = fetch(&queue);
    assert_eq!(show(&batch), "z:1,3,4,5");
    assert_eq!(db.count("tasks WHERE state = 'running' AND key = 'z' AND attempt = 1"), 4);
    batch.ack().unwrap();
    assert_eq!(take(&queue), "a:2");
    assert_eq!(["work", "key_lease", "tasks"].map(|table| db.count(table)), [0; 3]);
}

#[test]
fn a_batch_is_bounded_in_count_and_bytes_and_a_long_key_takes_turns() {
    let db = Db::new();
    let queue = db.keyed().with_batch_count(3).with_batch_bytes(4);
    queue.enqueue_many(["1", "2", "3", "4", "555", "6", "oversized"].map(|payload| ("long", payload))).unwrap();
    queue.enqueue("short", "x").unwrap();
    assert_eq!([0; 5].map(|_| take(&queue)), ["long:1,2,3", "short:x", "long:4,555", "long:6", "long:oversized"]);
}

#[test]
fn a_message_for_a_held_key_wakes_a_waiter_when_the_key_is_free() {
    let db = Db::new();
    db.keyed().enqueue("a", "1").unwrap();
    let held = fetch(&db.keyed().with_lease(NEVER));
    db.keyed().enqueue("a", "2").unwrap();
    let (proxy, broker) = db.behind_proxy();
    let waiter = sleeper(&proxy, &broker.keyed_queue("k").unwrap());
    assert!(!waiter.is_finished());
    held.ack().unwrap();
    assert_eq!(show(&waiter.join().unwrap()), "a:2");
}

#[test]
fn a_timer_blocks_nothing_and_wakes_a_waiter_at_its_moment() {
    let db = Db::new();
    let queue = db.keyed();
    queue.enqueue("a", NewTask::new("far").delay(NEVER)).unwrap();
    queue.enqueue("a", "now").unwrap();
    assert_eq!(take(&queue), "a:now");
    queue.enqueue("a", NewTask::new("near").delay(ms(300))).unwrap();
    assert_eq!(take(&queue), "a:near");
    assert!(is_empty(&queue));
    assert_eq!(db.count("tasks WHERE state = 'scheduled'"), 1);
}

#[test]
fn nothing_overtakes_a_retry_not_even_an_earlier_message_that_commits_late() {
    let db = Db::new();
    let (queue, mut client) = (db.keyed().with_retry_backoff(Backoff::fixed(NEVER)), db.client());
    let mut late = client.transaction().unwrap();
    queue.enqueue_in(&mut late, "a", "late").unwrap();
    queue.enqueue("a", "failing").unwrap();
    assert_eq!(fetch(&queue).fail("no").unwrap(), Failed::Retry);
    late.commit().unwrap();
    queue.enqueue("a", NewTask::new("urgent").priority(9)).unwrap();
    assert!(is_empty(&queue));

    db.move_clock("2 hours");
    assert_eq!([0; 2].map(|_| take(&queue)), ["a:failing", "a:late,urgent"]);
}

#[test]
fn a_poison_message_dies_alone_whether_it_fails_or_crashes_its_holder() {
    let endings: [fn(&Db, Batch); 3] = [
        |_, batch| _ = batch.fail("bad").unwrap(),
        |_, batch| _ = batch.fail_permanently("bad").unwrap(),
        |db, _| db.expire_leases(),
    ];
    for end in endings {
        let db = Db::new();
        let queue = db.keyed();
        queue.enqueue_many(["1", "poison", "3"].map(|payload| ("a", NewTask::new(payload).max_attempts(2)))).unwrap();
        let seen = [0; 4].map(|_| {
            let batch = fetch(&queue);
            let shown = show(&batch);
            if shown.contains("poison") {
                end(&db, batch)
            } else {
                batch.ack().unwrap()
            }
            shown
        });
        assert_eq!(seen, ["a:1,poison,3", "a:1", "a:poison", "a:3"]);
        assert_eq!((db.count("tasks"), db.count("tasks WHERE state = 'dead' AND payload = 'poison'")), (1, 1));
        assert_eq!(db.count("work"), 0);
    }
}

#[test]
fn a_message_with_one_attempt_comes_alone() {
    let db = Db::new();
    let queue = db.keyed();
    queue
        .enqueue_many([("a", NewTask::new("1")), ("a", NewTask::new("once").max_attempts(1)), ("a", NewTask::new("3"))])
        .unwrap();
    assert_eq!([0; 3].map(|_| take(&queue)), ["a:1", "a:once", "a:3"]);
}

#[test]
fn a_released_batch_comes_again_whole_and_unspent() {
    let db = Db::new();
    let queue = db.keyed();
    queue.enqueue_many([("a", "1"), ("a", "2")]).unwrap();
    fetch(&queue).release(Duration::ZERO).unwrap();
    let again = fetch(&queue);
    assert_eq!((show(&again).as_str(), again.attempt()), ("a:1,2", 1));
}

#[test]
fn an_overtaken_batch_cannot_be_settled() {
    let db = Db::new();
    db.keyed().enqueue("a", "1").unwrap();
    let old = fetch(&db.keyed());
    db.expire_leases();
    let new = fetch(&db.keyed());
    assert_eq!(old.extend(NEVER).unwrap_err().kind(), ErrorKind::LeaseLost);
    assert_eq!(old.ack().unwrap_err().kind(), ErrorKind::LeaseLost);
    new.ack().unwrap();
}

#[test]
fn ten_fetchers_at_once_get_ten_keys() {
    let db = Db::new();
    let queues = [0; 10].map(|_| db.builder().connect().unwrap().keyed_queue("k").unwrap());
    for _ in 0..5 {
        (0..30).for_each(|n| _ = db.keyed().enqueue((n / 3).to_string(), "x").unwrap());
        let batches = thread::scope(|scope| {
            queues
                .each_ref()
                .map(|queue| scope.spawn(|| queue.fetch_blocking(Duration::ZERO).unwrap()))
                .map(|thread| thread.join().unwrap())
        });
        assert_eq!(HashSet::<&str>::from_iter(batches.iter().flatten().map(Batch::key)).len(), 10);
        batches.into_iter().flatten().for_each(|batch| batch.ack().unwrap());
    }
}

#[test]
fn a_key_whose_claim_is_uncommitted_is_not_claimed_again() {
    let db = Db::new();
    let (queue, mut client) = (db.keyed(), db.client());
    queue.enqueue("a", "1").unwrap();
    let mut claim = client.transaction().unwrap();
    db.execute_in(
        &mut claim,
        "SELECT pgwake.poll('k', true, 1, 0, 0, 'any', 7, 3600, NULL, 9, 9, false, NULL, NULL, NULL)",
    );
    queue.enqueue_many([("a", "2"), ("b", "3")]).unwrap();
    assert_eq!(take(&queue), "b:3");
    assert!(is_empty(&queue));

    // No notification follows a rollback, so the waiter has to poll again by itself.
    let (proxy, broker) = db.behind_proxy();
    let waiter = sleeper(&proxy, &broker.keyed_queue("k").unwrap());
    claim.rollback().unwrap();
    assert_eq!(show(&waiter.join().unwrap()), "a:1,2");
}

#[test]
fn a_message_that_was_uncommitted_during_the_ack_runs_after_its_commit() {
    let db = Db::new();
    let (queue, mut client) = (db.keyed(), db.client());
    queue.enqueue("a", "1").unwrap();
    let held = fetch(&queue);
    let mut transaction = client.transaction().unwrap();
    queue.enqueue_in(&mut transaction, "a", "2").unwrap();
    held.ack().unwrap();
    let (proxy, broker) = db.behind_proxy();
    let waiter = sleeper(&proxy, &broker.keyed_queue("k").unwrap());
    transaction.commit().unwrap();
    assert_eq!(show(&waiter.join().unwrap()), "a:2");
}

#[test]
fn an_ack_whose_snapshot_misses_a_new_message_does_not_strand_it() {
    let db = Db::new();
    let (queue, mut client) = (db.keyed(), db.client());
    queue.enqueue("a", "1").unwrap();
    let held = fetch(&queue);
    client.batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").unwrap();
    queue.enqueue("a", "2").unwrap();
    assert!(is_empty(&queue), "this poll parks the new message");
    assert_eq!(held.ack_in(&mut client).unwrap_err().kind(), ErrorKind::Conflict);
    client.batch_execute("ROLLBACK").unwrap();
    held.ack_in(&mut client).unwrap();
    assert_eq!(take(&queue), "a:2");
}

#[test]
fn producers_wait_neither_for_the_holder_nor_for_each_other() {
    let db = Db::new();
    let queue = db.keyed();
    queue.enqueue("a", "0").unwrap();
    let mut clients = [0; 3].map(|_| db.client());
    let [mut holder, mut one, mut other] = clients.each_mut().map(|client| client.transaction().unwrap());
    fetch(&queue).ack_in(&mut holder).unwrap();
    for transaction in [&mut one, &mut other] {
        transaction.batch_execute("SET LOCAL lock_timeout = 1").unwrap();
    }
    for (first, second) in [("a", "b"), ("b", "a")] {
        queue.enqueue_in(&mut one, first, "1").unwrap();
        queue.enqueue_many_in(&mut other, [(second, "2")]).unwrap();
    }
    for mut transaction in [one, other, holder] {
        // A commit that notifies may briefly wait for another's, anywhere on the server.
        transaction.batch_execute("SET LOCAL lock_timeout = 0").unwrap();
        transaction.commit().unwrap();
    }
    assert_eq!([0; 2].map(|_| take(&queue)), ["a:1,2", "b:2,1"]);
}

#[test]
fn a_flood_for_a_held_or_locked_key_does_not_keep_another_waiting() {
    for locked in [false, true] {
        let db = Db::new();
        let (queue, mut client) = (db.keyed().with_lease(NEVER), db.client());
        queue.enqueue("busy", "0").unwrap();
        let held = fetch(&queue);
        let mut transaction = client.transaction().unwrap();
        if locked {
            held.ack_in(&mut transaction).unwrap();
        }
        // Each call leaves a message that claims scan, and one statement parks only some of those.
        db.execute("SELECT count(pgwake.enqueue('k', 'x', key => 'busy')) FROM generate_series(1, 11000)");
        queue.enqueue_many((0..20_000).map(|_| ("busy", "x"))).unwrap();
        queue.enqueue("quiet", "1").unwrap();
        assert_eq!(show(&queue.fetch_blocking(Duration::ZERO).unwrap().unwrap()), "quiet:1");
    }
}

#[test]
fn keyed_messages_are_deduplicated() {
    let db = Db::new();
    let queue = db.keyed();
    let sent = ["a", "b"].map(|key| queue.enqueue(key, NewTask::new("x").dedup_key("d")).unwrap());
    assert_eq!((sent[1].id(), sent[1].is_new()), (sent[0].id(), false));
    assert_eq!(take(&queue), "a:x");
    assert_eq!(db.count("work") + db.count("dedup"), 0);
}

#[test]
fn an_ack_with_follow_ups_is_one_statement() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    let (plain, keyed) = (broker.queue("q").unwrap(), broker.keyed_queue("k").unwrap());
    keyed.enqueue("a", "1").unwrap();
    let batch = fetch(&keyed);
    proxy.record();
    batch.ack_with([plain.envelope("step"), keyed.envelope("a", "2")]).unwrap();
    assert_eq!(
        proxy.count(&db.schema)
            - proxy.count("schema_version")
            - proxy.count(".do_upkeep(")
            - proxy.count(".lease_holders("),
        1
    );
    fetch(&plain).ack_with([keyed.envelope("a", "3")]).unwrap();
    assert_eq!(take(&keyed), "a:2,3");
    assert_eq!(db.count("tasks"), 0);
}

#[test]
fn a_holder_who_lost_the_claim_commits_nothing() {
    let db = Db::new();
    let (queue, mut client) = (db.queue(), db.client());
    db.execute("CREATE TABLE pgwake.effect (n int)");
    queue.enqueue("x").unwrap();
    let [first, second, winner] = [0; 3].map(|_| {
        db.expire_leases();
        fetch(&queue)
    });
    assert_eq!(first.ack_with([db.keyed().envelope("a", "1")]).unwrap_err().kind(), ErrorKind::LeaseLost);

    for (task, committed) in [(second, 0), (winner, 1)] {
        let mut transaction = client.transaction().unwrap();
        db.execute_in(&mut transaction, "INSERT INTO pgwake.effect VALUES (1)");
        task.follow_up(db.keyed().envelope("a", "1")).unwrap();
        // Even a caller who ignores the error and commits.
        drop(task.ack_in(&mut transaction));
        transaction.commit().unwrap();
        assert_eq!([db.count("effect"), db.count("tasks WHERE key = 'a'")], [committed; 2]);
    }
}

#[test]
fn a_bad_follow_up_leaves_the_task_unacked() {
    let db = Db::new();
    let elsewhere = Db::unmigrated(db.server);
    for follow_up in [db.keyed().envelope("", "x"), elsewhere.queue().envelope("x")] {
        db.queue().enqueue("x").unwrap();
        assert_eq!(fetch(&db.queue()).ack_with([follow_up]).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    assert_eq!((db.count("tasks"), db.count("tasks WHERE state = 'running'")), (2, 2));
}

#[test]
fn two_transactions_that_cancel_messages_of_one_key_do_not_deadlock() {
    let db = Db::new();
    let timers = [0; 2].map(|_| db.keyed().enqueue("a", NewTask::new("later").delay(NEVER)).unwrap().id());
    let mut first = db.client();
    db.execute_in(&mut first, &format!("BEGIN; SELECT pgwake.cancel({})", timers[0]));
    let due = db.keyed().enqueue("a", "now").unwrap().id();
    thread::scope(|scope| {
        scope.spawn(|| db.execute(&format!("SELECT pgwake.cancel({due})")));
        db.await_blocked_by(&mut first);
        db.execute_in(&mut first, &format!("SELECT pgwake.cancel({}); COMMIT", timers[1]));
    });
    assert_eq!(db.count("tasks WHERE state = 'cancelled'"), 3);
}
