//! The public SQL consumer: `claim`, `extend`, `fail`, `release`, `ack` and `next_poll`.

use std::time::Duration;

use fallible_iterator::FallibleIterator;
use pgwake::postgres::{Client, GenericClient};
use pgwake::{Limits, NewGroup, NewTask, Schedule};

use crate::support::db::{Db, fetch};
use crate::support::{LONG, NEVER, ms};

struct Claimed {
    /// The first two arguments of the functions that settle.
    receipt: String,
    payload: String,
}

fn claim_in(db: &Db, client: &mut impl GenericClient, arguments: &str) -> Vec<Claimed> {
    let sql = format!("SELECT id || ', ' || token, convert_from(payload, 'UTF8') FROM pgwake.claim({arguments})");
    let rows = client.query(&db.sql(&sql), &[]).unwrap();
    rows.iter().map(|row| Claimed { receipt: row.get(0), payload: row.get(1) }).collect()
}

fn claim(db: &Db, arguments: &str) -> Vec<Claimed> {
    claim_in(db, &mut db.client(), arguments)
}

fn payloads(claims: &[Claimed]) -> Vec<&str> {
    claims.iter().map(|claim| &*claim.payload).collect()
}

fn next_poll(db: &Db, arguments: &str) -> f64 {
    db.value(&format!("SELECT date_part('epoch', pgwake.next_poll({arguments}))"))
}

fn sqlstate(db: &Db, client: &mut Client, call: &str) -> String {
    let error = client.batch_execute(&db.sql(&format!("SELECT pgwake.{call}"))).expect_err(call);
    error.code().unwrap().code().into()
}

#[test]
fn a_claim_gives_tasks_in_order_with_their_details() {
    let db = Db::new();
    let urgent = NewTask::new("urgent").priority(1).job_name("mail").header("trace", "7").max_attempts(3);
    db.queue()
        .enqueue_many([NewTask::new("first"), "second".into(), urgent, NewTask::new("later").delay(NEVER)])
        .unwrap();
    let details = "SELECT ROW(attempt, max_attempts, job, headers ->> 'trace', key)::text FROM pgwake.claim('q')";
    assert_eq!(db.value::<String>(details), "(1,3,mail,7,)");
    db.queue().enqueue(NewTask::new("third").priority(1)).unwrap();
    assert_eq!(payloads(&claim(&db, "'q', count => 10")), ["third", "first", "second"]);
    assert_eq!(db.count("tasks WHERE state = 'running' AND worker LIKE 'sql/%'"), 4);
}

#[test]
fn a_key_gives_its_next_message_only_after_the_ack_and_a_failure_keeps_its_place() {
    let db = Db::new();
    db.keyed().enqueue_many([("a", "a1"), ("a", "a2"), ("b", "b1")]).unwrap();
    let next = || claim(&db, "'k', count => 10, keyed => true");
    let first = next();
    assert_eq!(payloads(&first), ["a1", "b1"]);
    assert!(next().is_empty() && claim(&db, "'k'").is_empty() && next_poll(&db, "'k', keyed => true") > 1.0);
    db.execute(&format!("SELECT pgwake.fail({}, 'no', retry_in => '0')", first[0].receipt));
    let again = next();
    assert_eq!(payloads(&again), ["a1"]);
    db.execute(&format!("SELECT pgwake.extend({0}), pgwake.ack({0})", again[0].receipt));
    assert_eq!((next_poll(&db, "'k', keyed => true"), payloads(&next())), (0.0, vec!["a2"]));
}

#[test]
fn extend_release_and_fail_do_what_they_say_and_leave_a_history() {
    let db = Db::new();
    db.queue().enqueue("x").unwrap();
    db.execute(&format!(
        "SELECT pgwake.extend({0}, '1 hour'), pgwake.extend({0}, '1 s')",
        claim(&db, "'q'")[0].receipt
    ));
    db.move_clock("59 minutes");
    assert!(claim(&db, "'q'").is_empty());
    db.move_clock("2 minutes");
    db.execute(&format!("SELECT pgwake.release({}, delay => '1 hour')", claim(&db, "'q'")[0].receipt));
    assert_eq!(db.count("tasks WHERE state = 'scheduled' AND attempt = 1"), 1);
    db.move_clock("1 hour");
    let fail =
        format!("SELECT pgwake.fail({}, 'x' || repeat('é', 9000), permanent => true)", claim(&db, "'q'")[0].receipt);
    assert_eq!(db.value::<String>(&fail), "dead");
    assert_eq!(db.count("tasks WHERE state = 'dead' AND octet_length(last_error) = 16383"), 1);
    assert_eq!((db.count("attempts"), db.value("SELECT sum(failed)::bigint FROM pgwake.metrics")), (2, 2_i64));
}

#[test]
fn a_failure_waits_as_long_as_one_in_rust() {
    let db = Db::new();
    let queue = db.broker.queue("q").unwrap();
    queue.enqueue_many([0; 2].map(|_| NewTask::new("").max_attempts(99))).unwrap();
    for attempt in 0..14 {
        fetch(&queue).fail("rust").unwrap();
        db.execute("SELECT pgwake.fail(id, token, 'sql') FROM pgwake.claim('q')");
        let longest = 2_f64.powi(attempt).min(3600.0);
        let delays: Vec<f64> = db.value(
            "SELECT array_agg(date_part('epoch', due_at - (SELECT max(ended_at) FROM pgwake.attempts WHERE task_id = id))) FROM pgwake.tasks",
        );
        // A failure is recorded a moment after its delay has begun.
        assert!(delays.iter().all(|delay| (0.75 * longest - 0.5..=longest).contains(delay)), "{attempt}: {delays:?}");
        db.move_clock("2 hours");
    }
}

#[test]
fn a_wrong_token_is_pw001_and_bad_input_is_22023() {
    let (db, calls) = (Db::new(), ["ack({})", "extend({})", "fail({}, 'why')", "release({})"]);
    db.queue().enqueue("x").unwrap();
    let (stale, mut client) = (claim(&db, "'q'").remove(0).receipt, db.client());
    db.expire_leases();
    let held = claim(&db, "'q'").remove(0).receipt;
    for call in calls {
        assert_eq!(sqlstate(&db, &mut client, &call.replace("{}", &stale)), "PW001", "{call}");
        assert_eq!(sqlstate(&db, &mut client, &call.replace("{}", "NULL, NULL")), "22023", "{call}");
    }
    for call in [
        "claim(NULL)",
        "claim('')",
        "claim('q', count => 0)",
        "claim('q', count => 1001)",
        "claim('q', count => NULL)",
        "claim('q', lease => '0')",
        "claim('q', lease => NULL)",
        "claim('q', lease => '9999 years')",
        "claim('q', keyed => NULL)",
        "next_poll('')",
        "extend({}, '-1 s')",
        "fail({}, NULL)",
        "fail({}, 'x', retry_in => '-1 s')",
        "fail({}, 'x', retry_in => '1 s', permanent => true)",
        "release({}, delay => '-1 s')",
    ] {
        assert_eq!(sqlstate(&db, &mut client, &call.replace("{}", &held)), "22023", "{call}");
    }
    db.execute(&format!("SELECT pgwake.ack({held})"));
    client.batch_execute("SET default_transaction_isolation = 'repeatable read'").unwrap();
    assert_eq!(sqlstate(&db, &mut client, "claim('q')"), "22023");
}

#[test]
fn the_callers_transaction_keeps_its_settings_and_can_undo_a_claim() {
    let db = Db::new();
    db.queue().enqueue_many([0; 3].map(|_| NewTask::new([b'x'; 20_000]).tenant("acme"))).unwrap();
    db.broker.queue("plain").unwrap().enqueue("x").unwrap();
    let mut client = db.client();
    let mut transaction = client.transaction().unwrap();
    transaction.batch_execute("SET LOCAL synchronous_commit = on; SET LOCAL lock_timeout = '77s'").unwrap();
    let settings = "SELECT string_agg(name || setting, ' ' ORDER BY name) || coalesce(current_setting('pgwake.own_transaction', true), '') \
                    FROM pg_settings WHERE name !~ '^plpgsql'";
    let before: String = transaction.query_one(settings, &[]).unwrap().get(0);
    db.execute_in(&mut transaction, "SELECT pgwake.claim('plain'), pgwake.claim('none'), pgwake.next_poll('q')");
    let [a, b, c] = &claim_in(&db, &mut transaction, "'q', 3")[..] else { panic!("not three tasks") };
    let (a, b, c) = (&a.receipt, &b.receipt, &c.receipt);
    db.execute_in(
        &mut transaction,
        &format!("SELECT pgwake.extend({a}), pgwake.ack({a}), pgwake.fail({b}, ''), pgwake.release({c})"),
    );
    assert_eq!(transaction.query_one(settings, &[]).unwrap().get::<_, String>(0), before);
    transaction.rollback().unwrap();
    assert_eq!(db.count("tasks WHERE state = 'ready' AND attempt = 0"), 4);
}

#[test]
fn limits_pauses_and_fairness_hold_and_a_freed_slot_is_announced() {
    let db = Db::new();
    db.queue().enqueue_many(["a", "a", "a", "b"].map(|tenant| NewTask::new(tenant).tenant(tenant))).unwrap();
    db.queue().set_limits(Limits::new().concurrency(2)).unwrap();
    db.queue().pause().unwrap();
    assert!(claim(&db, "'q'").is_empty() && next_poll(&db, "'q'") > 1.0);
    db.queue().resume().unwrap();
    let held = claim(&db, "'q', count => 10");
    assert_eq!(payloads(&held), ["a", "b"]);

    let mut listener = db.client();
    listener.batch_execute(&format!("LISTEN {}", db.schema)).unwrap();
    assert!(claim(&db, "'q'").is_empty() && next_poll(&db, "'q'") > 1.0);
    db.execute(&format!("SELECT pgwake.ack({})", held[0].receipt));
    assert!(listener.notifications().timeout_iter(LONG).any(|note| Ok(note.payload() == "plain:q")).unwrap());
    assert_eq!(payloads(&claim(&db, "'q', count => 10")), ["a"]);
}

#[test]
fn next_poll_is_zero_only_for_work_that_a_claim_can_take() {
    let db = Db::new();
    assert!((20.0..=30.0).contains(&next_poll(&db, "'q'")));
    db.queue().enqueue(NewTask::new("x").delay(NEVER)).unwrap();
    db.move_clock("59 minutes 51 seconds");
    assert!((1.0..=9.0).contains(&next_poll(&db, "'q'")));
    db.move_clock("1 minute");
    assert_eq!((next_poll(&db, "'q'"), db.count("tasks WHERE state = 'ready' AND attempt = 0")), (0.0, 1));

    // A rollback sends no notification, so the consumer must come back soon, but not at once.
    for limits in [Limits::new(), Limits::new().concurrency(5)] {
        db.queue().set_limits(limits).unwrap();
        let mut client = db.client();
        let mut rival = client.transaction().unwrap();
        assert_eq!(claim_in(&db, &mut rival, "'q'").len(), 1);
        assert_eq!(next_poll(&db, "'q'"), 0.1);
    }
}

#[test]
fn a_consumer_does_not_sleep_through_a_commit_that_shared_its_notification() {
    let db = Db::new();
    let mut client = db.client();
    let mut silent = client.transaction().unwrap();
    // This is the state of an enqueue that has left the notification to another and is about to become visible.
    db.execute_in(
        &mut silent,
        &format!(
            "SELECT pgwake.enqueue('q', 'x', notify => false); SET LOCAL search_path = {};
             SELECT pg_advisory_xact_lock_shared(lock_id('committing', 'plain:q'))",
            db.schema
        ),
    );
    assert!(claim(&db, "'q'").is_empty());
    assert_eq!(next_poll(&db, "'q'"), 0.1);
    silent.commit().unwrap();
    assert_eq!(next_poll(&db, "'q'"), 0.0);
}

#[test]
fn idle_and_busy_consumers_both_do_the_upkeep() {
    for call in ["next_poll('q')", "claim('q')"] {
        let db = Db::new();
        db.queue().enqueue_many([0; 3].map(|_| NewTask::new("backlog").priority(1))).unwrap();
        db.execute("SELECT pgwake.ack(id, token) FROM pgwake.claim('q')");
        db.queue().enqueue(NewTask::new("stale").expires_in(ms(1))).unwrap();
        db.broker
            .set_schedule("daily", Schedule::every(Duration::from_secs(86_400)), db.queue().envelope("tick"))
            .unwrap();
        db.move_clock("1 day");
        db.execute(&format!("SELECT pgwake.{call}"));
        assert_eq!(
            [db.count("tasks WHERE payload = 'tick'"), db.count("tasks WHERE last_error = 'expired'")],
            [1, 1],
            "{call}"
        );
        db.move_clock("2 hours");
        db.execute(&format!("SELECT pgwake.{call}"));
        assert_eq!(db.count("finished"), 0, "{call}");
    }
}

#[test]
fn a_worker_role_finishes_a_group_and_its_follower_runs() {
    let db = Db::new();
    let (queue, role) = (db.queue(), format!("{}_consumer", db.schema));
    db.broker
        .enqueue_group(NewGroup::new().members([queue.envelope("member")]).follower(queue.envelope("follower")))
        .unwrap();
    db.execute(&format!("CREATE ROLE {role}; SELECT pgwake.grant_role('{role}', 'worker')"));
    let mut client = db.client();
    db.execute_in(&mut client, &format!("SET ROLE {role}; SELECT pgwake.next_poll('q')"));
    for expected in ["member", "follower"] {
        let claims = claim_in(&db, &mut client, "'q', count => 10");
        assert_eq!(payloads(&claims), [expected]);
        db.execute_in(&mut client, &format!("SELECT pgwake.ack({})", claims[0].receipt));
    }
}
