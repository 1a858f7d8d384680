//! Promises, and every order in which one can meet a task that is suspending.

use std::time::Duration;

use pgwake::{ErrorKind, State};

use super::{DAY, claim, kind_of, state, suspend, upkeep};
use crate::support::db::{Db, fetch};

#[test]
fn the_first_value_wins_and_is_kept_for_seven_days() {
    let db = Db::new();
    assert_eq!(["early", "second"].map(|value| db.broker.resolve("p", value).unwrap()), [true, false]);
    db.queue().enqueue("x").unwrap();
    db.move_clock("167 hours");
    let task = claim(&db);
    assert_eq!(task.step_wait_bytes("a", "p", Duration::ZERO).unwrap().unwrap(), b"early");
    db.move_clock("2 hours");
    suspend(task.step_wait_bytes("b", "p", DAY), task);
    assert!(db.value::<bool>("SELECT pgwake.resolve('p')"));

    db.move_clock("8 days");
    upkeep(&db);
    crate::support::eventually("the promise is deleted", || db.count("promise") == 0);
    let task = claim(&db);
    assert_eq!(["a", "b"].map(|name| task.step_wait_bytes(name, "p", DAY).unwrap().unwrap()), [&b"early"[..], b"null"]);
}

#[test]
fn bad_names_and_values_are_refused() {
    let db = Db::new();
    for (name, size) in [("", 0), ("pgwake:child:1", 0), (&"n".repeat(256), 0), ("p", (1 << 20) + 1)] {
        assert_eq!(kind_of(db.broker.resolve(name, vec![0; size])), ErrorKind::InvalidInput);
        let error = db
            .client()
            .execute(&db.sql("SELECT pgwake.resolve($1, $2::bytea)"), &[&name, &vec![0_u8; size]])
            .unwrap_err();
        assert_eq!(error.code().unwrap().code(), "22023");
    }
    assert!(db.broker.resolve("p", vec![0; 1 << 20]).unwrap());
}

#[test]
fn a_producer_can_resolve() {
    let db = Db::new();
    let id = db.queue().enqueue(pgwake::NewTask::new("x").tenant("t")).unwrap().id();
    let task = claim(&db);
    suspend(task.step_wait_bytes("a", "p", DAY), task);
    db.execute(&format!("CREATE ROLE {0}_producer; SELECT pgwake.grant_role('{0}_producer', 'producer')", db.schema));
    db.execute(&format!("SET ROLE {}_producer; SELECT pgwake.resolve('p', 'paid')", db.schema));
    assert_eq!(state(&db, id), Some(State::Ready));
}

#[test]
fn a_resolve_that_rolls_back_wakes_nobody_and_an_open_one_holds_no_task() {
    let db = Db::new();
    let id = db.queue().enqueue("x").unwrap().id();
    let task = claim(&db);
    suspend(task.step_wait_bytes("a", "p", DAY), task);
    let mut client = db.client();
    let mut transaction = client.transaction().unwrap();
    assert!(db.broker.resolve_in(&mut transaction, "p", "no").unwrap());
    transaction.rollback().unwrap();
    assert_eq!(state(&db, id), Some(State::Scheduled));

    let mut transaction = client.transaction().unwrap();
    assert!(db.broker.resolve_in(&mut transaction, "p", "yes").unwrap());
    assert!(db.broker.cancel(id).unwrap());
    transaction.commit().unwrap();
    assert_eq!(state(&db, id), Some(State::Cancelled));
}

#[test]
fn a_sleeping_consumer_hears_of_a_resolve_at_every_isolation_level() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    let (queue, mut client) = (broker.queue("q").unwrap(), db.client());
    for level in LEVELS {
        client.batch_execute(&format!("BEGIN ISOLATION LEVEL {level}; SELECT")).unwrap();
        queue.enqueue("x").unwrap();
        let task = fetch(&queue);
        suspend(task.step_wait_bytes("a", level, DAY), task);
        let sleeper = crate::support::db::sleeper(&proxy, &queue);
        db.broker.resolve_in(&mut client, level, "yes").unwrap();
        client.batch_execute("COMMIT").unwrap();
        sleeper.join().unwrap().ack().unwrap();
    }
}

const LEVELS: [&str; 3] = ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"];

/// Every merge of two sequences that keeps the order of each.
fn merges(left: &[&'static str], right: &[&'static str]) -> Vec<Vec<&'static str>> {
    if left.is_empty() || right.is_empty() {
        return vec![[left, right].concat()];
    }
    let after = |first, rests: Vec<Vec<_>>| rests.into_iter().map(move |rest| [vec![first], rest].concat());
    after(left[0], merges(&left[1..], right)).chain(after(right[0], merges(left, &right[1..]))).collect()
}

/// Each side's statements and commits are sent one at a time, in every order. The task is claimed in SQL, so no broker does
/// upkeep of its own accord. Once both sides have committed, one more round may retry what the first found locked.
#[test]
fn no_order_of_commits_loses_a_wake_up() {
    let db = Db::new();
    let (mut resolver, mut holder, mut observer) = (db.client(), db.client(), db.client());
    db.execute_in(&mut observer, &format!("SET search_path = {}", db.schema));
    db.move_clock("0");
    let resolving = ["snapshot", "resolve", "deliver", "commit resolve", "upkeep"];
    let suspending = ["wait", "commit wait", "suspend", "commit suspension"];
    let orders = merges(&resolving, &suspending);
    assert_eq!(orders.len(), 126);
    let cases = LEVELS.iter().flat_map(|level| orders.iter().map(move |order| (level, order)));
    for (number, (level, order)) in cases.enumerate() {
        let id: i64 = db.value("SELECT pgwake.enqueue('q', 'x')");
        db.execute(&format!("UPDATE pgwake.work SET token = 1, attempt = 1, lease_until = 'infinity' WHERE id = {id}"));
        // A suspension that meets the resolver's lock on its task is sent again after the resolver's commit.
        let (mut deferred, mut has_committed, mut is_finished) = (Vec::new(), false, false);
        let mut events = std::collections::VecDeque::from_iter(order.iter().copied());
        while let Some(event) = events.pop_front() {
            if suspending.contains(&event) && !deferred.is_empty() {
                deferred.push(event);
                continue;
            }
            match event {
                "snapshot" => db.execute_in(&mut resolver, &format!("BEGIN ISOLATION LEVEL {level}; SELECT")),
                "resolve" => db.execute_in(&mut resolver, &format!("SELECT pgwake.resolve('p{number}', 'yes')")),
                "deliver" => db.execute_in(&mut resolver, "SET CONSTRAINTS ALL IMMEDIATE"),
                "commit resolve" => {
                    db.execute_in(&mut resolver, "COMMIT");
                    deferred.drain(..).rev().for_each(|event| events.push_front(event));
                    has_committed = true;
                }
                "upkeep" => db.execute_in(&mut observer, "SELECT maintain_promises(10, clock())"),
                "wait" => {
                    let sql = format!(
                        "SELECT is_finished FROM pgwake.await_step({id}, 1, 'a', 0, 'wait', 'p{number}', 9999999)"
                    );
                    db.execute_in(&mut holder, "BEGIN");
                    is_finished = holder.query_one(&db.sql(&sql), &[]).unwrap().get(0);
                }
                "suspend" => {
                    let sql = format!(
                        "SELECT outcomes[1] FROM pgwake.settle_many('{{{id}}}', '{{1}}', '{{release}}', '{{0}}', NULL, NULL, NULL)"
                    );
                    db.execute_in(&mut holder, "BEGIN");
                    if holder.query_one(&db.sql(&sql), &[]).unwrap().get::<_, &str>(0) == "locked" {
                        assert!(!has_committed);
                        db.execute_in(&mut holder, "ROLLBACK");
                        deferred.push(event);
                    }
                }
                _ => db.execute_in(&mut holder, "COMMIT"),
            }
        }
        db.move_clock("1 second");
        db.execute_in(&mut observer, "SELECT maintain_promises(10, clock())");
        let woken: String = db.value(&format!("SELECT state FROM pgwake.tasks WHERE id = {id}"));
        assert_eq!(woken, "ready", "{level}: {order:?}, with the wait finished at once: {is_finished}");
    }
}
