//! One odd row, one burst or one open transaction must not stop a queue.

use pgwake::{Batch, Broker, NewTask, State, Worker};

use crate::support::db::{Db, fetch, is_empty, sleeper};
use crate::support::server::Server;

/// The locks in the server's fixed-size table that `client`'s transaction holds.
fn locks(client: &mut postgres::Client) -> i64 {
    client.query_one("SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid()", &[]).unwrap().get(0)
}

#[test]
fn a_key_that_is_not_utf8_is_refused_and_a_stored_one_stops_nothing() {
    let server = Server::shared();
    server.client().batch_execute("CREATE DATABASE ascii ENCODING 'SQL_ASCII' TEMPLATE template0").unwrap();
    let broker = Broker::connect(&format!("{}?dbname=ascii", server.url())).unwrap();
    broker.migrate().unwrap();
    let mut client = broker.open_client().unwrap();
    // The server checks a literal against the client's encoding, so the byte is made on its side.
    let bad = r"convert_from('caf\351'::bytea, 'SQL_ASCII')";
    for option in ["key", "dedup_key", "job", "tenant"] {
        let error = client.batch_execute(&format!("SELECT pgwake.enqueue('q', 'x', {option} => {bad})")).unwrap_err();
        assert!(pgwake::with_causes(&error).contains(&format!("{option} must be valid UTF-8")), "{error:?}");
    }

    // Format 1 could hold such keys.
    let queue = broker.keyed_queue("q").unwrap();
    queue.enqueue_many([("bad", "x"), ("café", "x")]).unwrap();
    let store = format!("UPDATE pgwake.work SET key = {bad} WHERE key = 'bad'");
    client.batch_execute(&store).unwrap();
    let listed = queue.list(State::Ready, 9, None).unwrap();
    assert_eq!(Vec::from_iter(listed.tasks().iter().map(|task| task.key().unwrap())), [r"caf\351", "café"]);
    assert_eq!(Worker::builder(&queue).run_until_empty(|_: &Batch| Ok(())).unwrap().count(pgwake::Ending::Done), 2);
}

#[test]
fn cancelling_many_keys_takes_no_lock_for_each_and_holds_up_no_other_key() {
    let db = Db::new();
    db.keyed().enqueue_many((0..2000).map(|key| (key.to_string(), "x"))).unwrap();
    let mut client = db.client();
    db.execute_in(&mut client, "BEGIN; SELECT pgwake.cancel(id) FROM pgwake.tasks");
    assert!(locks(&mut client) < 60, "{}", locks(&mut client));
    db.keyed().enqueue_many([("7", "behind a cancel"), ("other", "x")]).unwrap();
    assert_eq!(fetch(&db.keyed()).key(), "other");
    client.batch_execute("COMMIT").unwrap();
    assert_eq!(fetch(&db.keyed()).messages()[0].payload(), b"behind a cancel");
    assert!(is_empty(&db.keyed()));
}

#[test]
fn a_claim_passes_over_many_poison_candidates_without_a_lock_for_each() {
    let db = Db::new();
    db.keyed().enqueue_many((0..2000).map(|key| (key.to_string(), "x"))).unwrap();
    let claim = |wanted: i32, poison: &str| {
        format!("FROM pgwake.poll('k', true, {wanted}, 0, 0, {poison}, 7, 60, NULL, 9, 9, false, NULL, NULL, NULL)")
    };
    for _ in 0..2 {
        while db.value(&format!("SELECT ids IS NOT NULL {}", claim(500, "'any'"))) {}
        db.expire_leases();
    }
    db.keyed().enqueue("healthy", "x").unwrap();
    let mut client = db.client();
    client.batch_execute("BEGIN").unwrap();
    let keys: Vec<String> =
        client.query_one(&db.sql(&format!("SELECT keys {}", claim(1, "'none'"))), &[]).unwrap().get(0);
    assert_eq!(keys, ["healthy"]);
    assert!(locks(&mut client) < 60, "{}", locks(&mut client));
}

#[test]
fn a_poison_candidate_stays_one_when_a_claim_has_no_room_for_its_payload() {
    let db = Db::new();
    let claim = |policy: &str| -> String {
        let poll = format!("pgwake.poll('q', false, 2, 0, 0, '{policy}', 7, 60, NULL, 1, 1, false, NULL, NULL, NULL)");
        db.value(&format!("SELECT concat(ids, poison_id) FROM {poll}"))
    };
    let large = || NewTask::new(vec![0; 3 << 20]);
    let poison = db.queue().enqueue(large()).unwrap().id();
    for _ in 0..2 {
        claim("any");
        db.expire_leases();
    }
    let healthy = db.queue().enqueue(large().priority(1)).unwrap().id();
    assert_eq!(
        ["one", "none", "one"].map(claim),
        [format!("{{{healthy}}}"), "".into(), format!("{{{poison}}}{poison}")]
    );
}

#[test]
fn a_transaction_that_fires_its_triggers_early_silences_no_other() {
    let enqueue = "SELECT pgwake.enqueue('q', 'uncommitted')";
    let immediate = "SET CONSTRAINTS ALL IMMEDIATE";
    for steps in [[immediate, enqueue], [enqueue, immediate]] {
        let db = Db::new();
        let (proxy, broker) = db.behind_proxy();
        let waiter = sleeper(&proxy, &broker.queue("q").unwrap());
        let mut open = db.client();
        db.execute_in(&mut open, &format!("BEGIN; {}", steps.join("; ")));
        // Whether another enqueue stays silent depends on a 20 ms window, but it never does without these locks.
        let sql = "SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'advisory'";
        assert_eq!(open.query_one(sql, &[]).unwrap().get::<_, i64>(0), 0);
        db.queue().enqueue("committed").unwrap();
        assert_eq!(waiter.join().unwrap().payload(), b"committed");
    }
}

#[test]
fn a_slow_deferred_trigger_of_the_callers_silences_no_other_transaction() {
    let db = Db::new();
    db.execute("CREATE TABLE pgwake.orders (id integer UNIQUE DEFERRABLE INITIALLY DEFERRED)");
    let (mut first, mut second) = (db.client(), db.client());
    db.execute_in(&mut first, "BEGIN; INSERT INTO pgwake.orders VALUES (1)");
    db.execute_in(&mut second, "BEGIN; SELECT pgwake.enqueue('q', 'x'); INSERT INTO pgwake.orders VALUES (1)");
    let pid: i32 = second.query_one("SELECT pg_backend_pid()", &[]).unwrap().get(0);
    let committing = std::thread::spawn(move || second.batch_execute("COMMIT"));
    db.await_blocked_by(&mut first);
    assert_eq!(
        db.value::<i64>(&format!("SELECT count(*) FROM pg_locks WHERE pid = {pid} AND locktype = 'advisory'")),
        0
    );
    first.batch_execute("ROLLBACK").unwrap();
    committing.join().unwrap().unwrap();
}

#[test]
fn a_poll_moves_many_long_running_tasks_out_of_the_way_and_a_release_puts_one_back() {
    let db = Db::new();
    let queue = db.queue();
    queue.enqueue_many((0..601).map(|_| "x")).unwrap();
    let first = fetch(&queue);
    db.execute(
        "SELECT pgwake.poll('q', false, 600, 0, 0, 'any', 7, 60, NULL, 9, 9, false, NULL, NULL, NULL);
         UPDATE pgwake.work SET started_at = now() - interval '2s'",
    );
    // Another broker's first poll starts at the head of the queue.
    assert!(is_empty(&db.builder().connect().unwrap().queue("q").unwrap()));
    assert_eq!((db.count("work WHERE scan_at <= now()"), db.count("tasks WHERE due_at <= now()")), (0, 601));

    queue.enqueue("later").unwrap();
    let id = first.id();
    first.release(std::time::Duration::ZERO).unwrap();
    assert_eq!(fetch(&queue).id(), id);
}
