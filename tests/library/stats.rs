//! Poll data and statistics, and what polls cost.

use std::thread;

use pgwake::NewTask;
use pgwake::postgres::Client;

use crate::support::db::{Db, fetch, sleeper};
use crate::support::server::Server;
use crate::support::{NEVER, ms};

#[test]
fn poll_data_tells_a_sync_match_from_the_backlog() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    let queue = broker.keyed_queue("k").unwrap();
    db.keyed().enqueue("a", "x").unwrap();
    thread::sleep(ms(100));
    let backlog = fetch(&queue).poll_info();
    assert!(!backlog.sync_match() && backlog.queue_time() >= ms(100));

    // Inserted before the fetch began, but not ready until its commit.
    let mut client = db.client();
    let mut transaction = client.transaction().unwrap();
    db.keyed().enqueue_in(&mut transaction, "b", "x").unwrap();
    let waiter = sleeper(&proxy, &queue);
    transaction.commit().unwrap();
    let matched = waiter.join().unwrap().poll_info();
    assert!(matched.sync_match() && matched.waited() >= ms(30));
}

#[test]
fn statistics_cover_other_processes_and_sql_producers() {
    let db = Db::new();
    db.execute(
        "SELECT pgwake.enqueue('q', 'x'), pgwake.enqueue('k', 'x', key => (n / 2)::text) FROM generate_series(0, 89) n",
    );
    db.queue().enqueue(NewTask::new("x").delay(NEVER)).unwrap();
    (0..15).for_each(|_| fetch(&db.keyed()).ack().unwrap());
    (0..29).for_each(|_| fetch(&db.queue()).ack().unwrap());
    let _running = fetch(&db.queue());

    let other = db.builder().connect().unwrap();
    for stats in [other.queue("q").unwrap().describe().unwrap(), other.keyed_queue("k").unwrap().describe().unwrap()] {
        assert_eq!((stats.backlog(), stats.add_rate(), stats.dispatch_rate()), (60, 3.0, 1.0));
        assert!(stats.backlog_age() > ms(1));
    }

    db.execute(
        "UPDATE pgwake.work SET due_at = due_at - '40 s'::interval, scan_at = scan_at - '40 s'::interval;
         UPDATE pgwake.dispatch SET second = second - 40",
    );
    let later = db.queue().describe().unwrap();
    assert_eq!((later.backlog(), later.add_rate(), later.dispatch_rate()), (60, 0.0, 0.0));
    assert!(later.backlog_age() > ms(40_000));
}

#[test]
fn statistics_ride_on_a_claim_and_describe_is_shared() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    let queue = broker.queue("q").unwrap();
    queue.enqueue_many(["x"; 5]).unwrap();
    assert_eq!(fetch(&queue).poll_info().stats().unwrap().backlog(), 4);
    assert_eq!(proxy.count(".queue_stats("), 0);

    let start = std::time::Instant::now();
    thread::scope(|scope| {
        (0..16).for_each(|_| drop(scope.spawn(|| (0..50).for_each(|_| _ = queue.describe().unwrap()))))
    });
    assert!(proxy.count(".queue_stats(") as u128 <= 1 + start.elapsed().as_millis() / 100);
    queue.enqueue("x").unwrap();
    assert_eq!(queue.describe().unwrap().backlog(), 5, "the broker's own writes always show");
}

/// Other tests' DDL, or autovacuum, would make a statement plan anew, which reads pages too.
fn undisturbed() -> Server {
    Server::start(&["autovacuum = off"])
}

/// The pages that a statement reads, which unlike its time is the same on every machine.
fn pages(db: &Db, client: &mut Client, call: &str) -> u64 {
    let plan = client.query(&db.sql(&format!("EXPLAIN (ANALYZE, BUFFERS) SELECT * FROM pgwake.{call}")), &[]).unwrap();
    let buffers = plan.iter().map(|line| line.get::<_, &str>(0)).find(|line| line.contains("Buffers:")).unwrap();
    let read = buffers.split([' ', ',']).filter_map(|word| word.strip_prefix("hit=").or(word.strip_prefix("read=")));
    read.map(|count| count.parse::<u64>().unwrap()).sum()
}

#[test]
fn plans_that_were_made_for_tiny_tables_stay_cheap_on_large_ones() {
    let server = undisturbed();
    let db = Db::on(&server);
    let mut client = db.client();
    let filter = |queue, state| {
        format!(
            "ROW('{queue}', '{{{state}}}', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL, false)"
        )
    };
    let page = |queue, state| {
        format!("search({}, 10, 1000, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL)", filter(queue, state))
    };
    let mut round = || {
        let mut costs = Vec::new();
        for (queue, keyed, key) in [("q", false, "NULL"), ("k", true, "'a'")] {
            let enqueue =
                db.sql(&format!("SELECT pgwake.enqueue('{queue}', 'x', key => {key}, keep => '1h', dedup_key => 'd')"));
            let id: i64 = client.query_one(&enqueue, &[]).unwrap().get(0);
            let claim = format!("poll('{queue}', {keyed}, 1, 0, 0, 'any', 7, 60, NULL, 9, 9, false, NULL, NULL, NULL)");
            costs.push(pages(&db, &mut client, &claim));
            let held: i64 = db.value("SELECT id FROM pgwake.work WHERE token = 7");
            for call in [
                format!("renew_leases('{{{held}}}', '{{7}}', '{{60}}')"),
                format!("settle_many('{{{held}}}', '{{7}}', NULL, NULL, NULL, NULL, NULL)"),
                format!("outcome('{{{id}}}')"),
                format!("cancel({id})"),
                format!("revive_tasks('{{{id}}}')"),
                format!("foresee_retries('{{{id}}}')"),
                format!("followers_at_stake('{{{id}}}', '{{}}')"),
                format!("longest_running('{queue}', 9)"),
                format!("repair_tasks({id}, 'cancel', '{{{id}}}', {}, false)", filter(queue, "ready")),
                page(queue, "scheduled"),
                page(queue, "dead"),
                "queue_contents('{q}', '{false}')".into(),
            ] {
                costs.push(pages(&db, &mut client, &call));
            }
        }
        costs
    };
    let later = |_| NewTask::new("x").delay(NEVER);
    db.queue().enqueue(later(0)).unwrap();
    db.keyed().enqueue("b", later(0)).unwrap();
    round();
    db.execute("VACUUM ANALYZE pgwake.work, pgwake.finished");
    round();

    db.queue().enqueue_many((0..40_000).map(later)).unwrap();
    db.keyed().enqueue_many((0..40_000).map(|n| (n.to_string(), later(n)))).unwrap();
    db.execute(
        "INSERT INTO pgwake.finished (id, created_at, finished_at, attempt, max_attempts, priority, state, queue, payload)
         SELECT -n, now(), now(), 1, 1, 0, 'dead', 'q', '' FROM generate_series(1, 40000) n",
    );
    // A scan of a whole index would read 200 pages or more.
    let costs = round();
    assert!(costs.iter().all(|&pages| pages < 150), "{costs:?}");
}

#[test]
fn a_large_backlog_is_estimated_at_a_bounded_cost() {
    let server = undisturbed();
    let db = Db::on(&server);
    let mut client = db.client();
    let mut cost_after_adding = |count| {
        db.queue().enqueue_many(vec![""; count]).unwrap();
        (0..2).map(|_| pages(&db, &mut client, "queue_stats('q', false)")).min().unwrap()
    };
    let (small, large) = (cost_after_adding(20_000), cost_after_adding(130_000));
    assert!(large < small * 3 / 2, "{small} pages, then {large}");
    let backlog = db.queue().describe().unwrap().backlog();
    assert!((100_000..200_000).contains(&backlog), "{backlog}");
}

#[test]
fn a_claim_reads_about_as_much_among_many_tenants_as_among_few_whether_or_not_they_are_blocked() {
    let server = undisturbed();
    let db = Db::on(&server);
    let mut client = db.client();
    let mut cost = |tenants: u32, are_blocked: bool| {
        let queue = format!("{tenants} {are_blocked}");
        let poll = |count| {
            format!("poll('{queue}', false, {count}, 0, 0, 'any', 7, 3600, 'w', 1, 1, false, NULL, NULL, NULL)")
        };
        let enqueue = |prefix, tenants| {
            db.execute(&format!(
                "SELECT pgwake.enqueue_many('{queue}', array_agg(''::bytea), array_agg(jsonb_build_object('tenant', '{prefix}' || n % {tenants}))) \
                 FROM generate_series(1, 2 * {tenants}) n"
            ));
        };
        enqueue("t", tenants);
        if are_blocked {
            db.broker.queue(&queue).unwrap().set_limits(pgwake::Limits::new().tenant_concurrency(1)).unwrap();
            while db.value(&format!("SELECT ids IS NOT NULL OR ready > 0 FROM pgwake.{}", poll(1000))) {}
            enqueue("free", 100);
        }
        db.execute("VACUUM pgwake.turn");
        // The first call also reads the catalogs.
        [0; 2].map(|_| pages(&db, &mut client, &poll(8)))[1]
    };
    for are_blocked in [false, true] {
        let (few, many) = (cost(100, are_blocked), cost(5000, are_blocked));
        assert!(many <= 2 * few, "{many} pages against {few}");
    }
}

#[test]
fn a_resumed_claim_steps_over_no_dead_rows_of_any_priority() {
    let server = undisturbed();
    let db = Db::on(&server);
    let (mut client, mut old_snapshot) = (db.client(), db.client());
    old_snapshot.batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").unwrap();
    for (queue, tenant) in [("plain", "NULL"), ("tenants", "n::text")] {
        let enqueue = |count, priority| {
            db.execute(&format!(
                "SELECT pgwake.enqueue_many('{queue}', array_agg(''::bytea),
                            array_agg(jsonb_build_object('priority', {priority}, 'tenant', {tenant})))
                 FROM generate_series(1, {count}) n"
            ));
        };
        let poll = |count, resume: &str| {
            format!("poll('{queue}', false, {count}, 0, 0, 'any', 7, 3600, 'w', 1, 1, false, {resume})")
        };
        enqueue(9000, "n % 3 * 10");
        db.execute(&format!("SELECT pgwake.{}; DELETE FROM pgwake.work", poll(9000, "NULL, NULL, NULL")));
        let now: String = db.value("SELECT pgwake.clock()::text");
        let resumed = poll(9, &format!("'{{0, 10, 20}}', array_fill(timestamptz '{now}', '{{3}}'), '{{0, 0, 0}}'"));
        enqueue(5, "n * 5 - 5");
        let priorities = format!(
            "SELECT array_agg(priority::integer ORDER BY n) FROM pgwake.{resumed},
                    unnest(coalesce(start_order, ids)) WITH ORDINALITY c (id, n) JOIN pgwake.work USING (id)"
        );
        assert_eq!(db.value::<Vec<i32>>(&priorities), [20, 15, 10, 5, 0]);
        // The first call also reads the catalogs.
        let mut cost = |poll: &str| [0; 2].map(|_| pages(&db, &mut client, poll))[1];
        let (resumed, from_start) = (cost(&resumed), cost(&poll(9, "NULL, NULL, NULL")));
        assert!(resumed * 3 < from_start, "{resumed} pages against {from_start}");
    }
}

#[test]
fn a_sample_of_the_backlogs_does_not_read_the_tasks_that_wait_for_later() {
    let server = undisturbed();
    let db = Db::on(&server);
    let mut client = db.client();
    let mut cost_after_adding = |count| {
        db.queue().enqueue_many(vec![NewTask::new("x").delay(NEVER); count]).unwrap();
        let sample = |_| (db.execute("DELETE FROM pgwake.metric_step"), pages(&db, &mut client, "sample_backlogs()")).1;
        (0..2).map(sample).min().unwrap()
    };
    let (few, many) = (cost_after_adding(1), cost_after_adding(20_000));
    assert!(many < 2 * few, "{many} pages against {few}");
}

#[test]
fn an_enqueue_with_a_dedup_key_reads_no_other_keys_dead_or_expired_tasks() {
    let server = undisturbed();
    let db = Db::on(&server);
    let mut client = db.client();
    let enqueues =
        ["enqueue('q', 'x', dedup_key => 'a')", "enqueue('q', 'x', dedup_key => 'b', on_duplicate => 'replace')"];
    // The plans are made while the tables are tiny.
    db.execute("ANALYZE");
    let mut costs = || enqueues.map(|enqueue| [0; 3].map(|_| pages(&db, &mut client, enqueue))[2]);
    let before = costs();
    db.execute(
        "SELECT pgwake.enqueue_many('other', array_agg(''::bytea), array_agg(jsonb_build_object('dedup_key', n::text, 'expires_in', 0)))
         FROM generate_series(1, 8000) n;
         SELECT set_config('search_path', relnamespace::regnamespace::text, true) FROM pg_class WHERE oid = 'pgwake.work'::regclass;
         SELECT end_tasks(array_agg(id), 'dead') FROM work WHERE queue = 'other' AND id % 2 = 0",
    );
    let after = costs();
    assert!(after[0] < 3 * before[0] && after[1] < 3 * before[1], "{before:?} pages, then {after:?}");
}
