//! Counts of long queues: near the truth for any mix of states, at a bounded cost.

use pgwake::{Backoff, NewTask, QueueInfo};

use crate::support::NEVER;
use crate::support::db::{Db, fetch};

/// Inserts plain tasks directly, which is far quicker than claiming them. `due` and `lease` are SQL.
fn insert(db: &Db, queue: &str, count: u64, due: &str, lease: &str) {
    db.execute(&format!(
        "INSERT INTO pgwake.work (id, lane, queue, payload, priority, attempt, max_attempts, created_at, scan_at, due_at,
                                  lease_until, is_timer, needs_finish, notifies)
         SELECT nextval('pgwake.task_id'), pgwake.lane_of({queue}, false), {queue}, '', 0, 0, 9, now(), {due}, {due},
                {lease}, true, false, false
         FROM generate_series(1, {count}) n"
    ));
}

const LATER: &str = "now() + '1 hour'";

fn counts(queue: &QueueInfo) -> [u64; 4] {
    [queue.stats().backlog(), queue.running(), queue.scheduled(), queue.dead()]
}

#[track_caller]
fn assert_near(found: [u64; 4], truth: [u64; 4]) {
    let is_near = |(found, truth): (u64, u64)| found.abs_diff(truth) <= truth / 5;
    assert!(found.into_iter().zip(truth).all(is_near), "{found:?} is not near {truth:?}");
}

#[test]
fn running_tasks_do_not_count_as_backlog() {
    let db = Db::new();
    let check = |truth: [u64; 4]| {
        assert_near(counts(&db.queue().info().unwrap()), truth);
        assert_near(counts(&db.broker.overview().unwrap()[0]), truth);
        let stats = db.builder().connect().unwrap().queue("q").unwrap().describe().unwrap();
        assert_near([stats.backlog(), 0, 0, 0], [truth[0], 0, 0, 0]);
        assert_eq!(stats.backlog_age().is_zero(), truth[0] == 0);
    };
    insert(&db, "'q'", 50_000, "now() - '1 minute'::interval", LATER);
    db.execute("INSERT INTO pgwake.dispatch VALUES (0, 1, now(), 0, false, 'q', ROW(0, now(), 0), now() + '1 hour')");
    check([0, 50_000, 0, 0]);
    insert(&db, "'q'", 5000, "now() - '1 minute'::interval", "NULL");
    check([5000, 50_000, 0, 0]);
    insert(&db, "'q'", 12_000, LATER, LATER);
    db.execute("UPDATE pgwake.work SET due_at = now() WHERE scan_at > now()");
    insert(&db, "'q'", 12_000, LATER, "NULL");
    check([5000, 62_000, 12_000, 0]);
}

#[test]
fn the_overview_finds_small_counts_among_long_queues_in_one_statement() {
    let db = Db::new();
    insert(&db, "'long ' || n % 4", 60_000, "now()", "NULL");
    insert(&db, "'long 0'", 15_000, "now() + '1 minute'", "NULL");
    insert(&db, "'short'", 70, "now()", "NULL");
    db.execute(
        "INSERT INTO pgwake.finished (id, created_at, finished_at, attempt, max_attempts, priority, state, queue, payload)
         SELECT -n, now(), now(), 1, 1, 0, 'dead', 'long 1', '' FROM generate_series(1, 40000) n",
    );
    let queue = db.broker.queue("long 0").unwrap().with_lease(NEVER);
    let running = Vec::from_iter((0..30).map(|_| fetch(&queue)));
    // A renewal moves a task behind the scheduled ones.
    running[..10].iter().for_each(|task| task.extend(NEVER).unwrap());

    let (proxy, broker) = db.behind_proxy();
    let queues = broker.overview().unwrap();
    assert_eq!(proxy.count(".queue_overview("), 1);
    assert_near(counts(&queues[0]), [15_000, 30, 15_000, 0]);
    assert_near(counts(&queues[1]), [15_000, 0, 0, 40_000]);
    assert!(!queues[0].is_exact());
    assert_eq!((queues[4].name(), counts(&queues[4]), queues[4].is_exact()), ("short", [70, 0, 0, 0], true));

    // `queues` still counts exactly up to 10,000.
    insert(&db, "'middle ' || n % 3", 27_000, "now()", "NULL");
    let middle = broker.queues().unwrap().into_iter().filter(|queue| queue.name().starts_with("middle"));
    assert_eq!(Vec::from_iter(middle.map(|queue| (queue.stats().backlog(), queue.is_exact()))), [(9000, true); 3]);
}

#[test]
fn messages_behind_a_retry_are_not_backlog() {
    let db = Db::new();
    let queue = db.keyed().with_retry_backoff(Backoff::fixed(NEVER));
    queue.enqueue("stuck", "first").unwrap();
    fetch(&queue).fail("no").unwrap();
    queue.enqueue_many(vec![("stuck", "behind"); 5]).unwrap();
    assert_eq!(counts(&queue.info().unwrap()), [0, 0, 6, 0]);
    assert!(queue.describe().unwrap().backlog_age().is_zero());

    // A delayed message holds up nobody.
    queue.enqueue("free", NewTask::new("later").delay(NEVER)).unwrap();
    queue.enqueue("free", "now").unwrap();
    assert_eq!((counts(&queue.info().unwrap()), queue.describe().unwrap().backlog()), ([1, 0, 7, 0], 1));

    queue.enqueue_many(vec![("stuck", "behind"); 15_000]).unwrap();
    queue.enqueue_many(vec![("free", "now"); 15_000]).unwrap();
    assert_near(counts(&queue.info().unwrap()), [15_000, 0, 15_000, 0]);
}

#[test]
fn running_tasks_are_counted_exactly_wherever_they_lie() {
    let db = Db::new();
    let queue = db.queue().with_lease(NEVER);
    let check = |running: u64| {
        assert_eq!(db.count("tasks WHERE state = 'running'").unsigned_abs(), running);
        assert_eq!([queue.info().unwrap().running(), db.broker.overview().unwrap()[0].running()], [running; 2]);
        assert_eq!(db.broker.longest_running(None, 100).unwrap().len() as u64, running);
    };
    let claim = |count: u32| {
        db.execute(&format!(
            "SELECT FROM pgwake.poll('q', false, {count}, 0, 0, 'any', 7, 3600, 'w', 1, 1, false, NULL, NULL, NULL)"
        ))
    };
    // Tasks whose enqueue commits late come to lie before those that are running, at each priority.
    let mut client = db.client();
    let mut late = client.transaction().unwrap();
    queue.enqueue_many_in(&mut late, (0..200).map(|n| NewTask::new("late").priority(n % 2))).unwrap();
    queue.enqueue(NewTask::new("x").priority(1)).unwrap();
    queue.enqueue_many(vec!["x"; 12_000]).unwrap();
    claim(3);
    late.commit().unwrap();
    check(3);

    // A lapse puts a task behind the whole backlog, and the same claim takes it again.
    db.expire_leases();
    check(0);
    claim(205);
    db.execute("DELETE FROM pgwake.work WHERE payload = 'late'");
    check(5);

    // The records of these claims are merged long before their leases end, which must lock no running task.
    db.move_clock("5 minutes");
    let mut upkeep = client.transaction().unwrap();
    db.execute_in(&mut upkeep, "SELECT pgwake.do_upkeep('{q}')");
    assert_eq!(
        db.value::<i64>(
            "SELECT count(*) FROM (SELECT FROM pgwake.work WHERE token IS NOT NULL FOR UPDATE SKIP LOCKED) free"
        ),
        5
    );
    upkeep.commit().unwrap();
    assert_eq!(db.count("dispatch WHERE tasks > 0"), 0);
    check(5);

    // A task without a tenant is claimed by turn while a tenant has tasks, and outlasts that tenant's turns.
    let id = queue.enqueue(NewTask::new("x").tenant("acme").delay(NEVER)).unwrap().id();
    claim(1);
    check(6);
    assert!(db.broker.cancel(id).unwrap());
    db.execute("SELECT pgwake.do_upkeep('{q}')");
    assert_eq!(db.count("turn WHERE tenant IS NOT NULL"), 0);
    check(6);
}
