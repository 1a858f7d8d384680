//! Migrations while release 0.1.0's producers and workers are running.

use std::time::{Duration, Instant};

use pgwake::{Ending, Worker};

use crate::harness::Release::{New, Old};
use crate::harness::{Action, Database, Release, Report};
use crate::support::{LONG, eventually};

/// A producer and a worker of one release.
struct Load {
    producer: Action,
    worker: Action,
}

impl Load {
    fn start(database: &Database, release: Release) -> Self {
        let mut load = Self { producer: database.start(release, "produce"), worker: database.start(release, "work") };
        load.await_progress(50);
        load
    }

    fn await_progress(&mut self, tasks: usize) {
        self.producer.await_more("sent", tasks);
        self.worker.await_more("ran", tasks);
    }

    fn stop(self) -> Report {
        let mut report = self.producer.finish();
        report.add(self.worker.finish());
        report
    }

    /// Stops the producer, and the worker once it has run everything.
    fn drain(self, database: &Database) -> Report {
        let mut report = self.producer.finish();
        let is_empty = "SELECT NOT EXISTS (SELECT FROM pgwake.tasks WHERE queue LIKE '%-load')";
        eventually("the queues drain", || database.value(is_empty));
        report.add(self.worker.finish());
        report
    }
}

/// Stores tasks, migrates under load, replaces the old processes with new ones, and checks that nothing was lost.
fn roll(stored: usize, tasks_per_step: usize, migrate: impl FnOnce(&Database)) -> Report {
    let database = Database::new();
    let start = Instant::now();
    database.start_with(Old, "fill", stored).finish();
    println!("{stored} tasks were stored in {:.1?}", start.elapsed());
    let mut old = Load::start(&database, Old);
    old.await_progress(tasks_per_step);
    migrate(&database);
    old.await_progress(tasks_per_step);
    let mut new = Load::start(&database, New);
    old.await_progress(tasks_per_step);
    let mut report = old.stop();
    new.await_progress(tasks_per_step);
    report.add(new.drain(&database));
    report.assert_each_sent_task_ran_once();
    let (call, wait) = (report.max("call_ms"), report.max("queue_ms"));
    println!("{} tasks were sent meanwhile, and each ran once; no call failed", report.values("sent").len());
    println!("the longest enqueue took {call} ms, and the longest wait for a worker {wait} ms");

    let queue = database.builder("worker").connect().unwrap().queue("stored").unwrap();
    let last = Worker::builder(&queue).threads(8).run_until_empty(|_| Ok(())).unwrap();
    assert_eq!(last.count(Ending::Done), stored as u64);
    println!("all stored tasks ran; {:.1?} have passed", start.elapsed());
    report
}

#[test]
fn enqueues_and_claims_that_waited_for_the_migration_succeed_and_the_release_rolls_over() {
    roll(2000, 100, |database| database.migrate_while_calls_wait(|| {}, &[".claim(", ".enqueue_all(", ".enqueue("]));
}

#[test]
#[ignore = "it takes a minute and needs a quiet machine; run ./dev upgrade"]
fn a_million_stored_tasks_are_migrated_under_load() {
    let report = roll(1_000_000, 1000, |database| {
        let start = Instant::now();
        database.migrate();
        println!("the migration took {:.2?}", start.elapsed());
    });
    assert!(report.max("call_ms").max(report.max("queue_ms")) <= 2000, "a queue stalled for more than 2 s");
}

#[test]
fn the_indexes_of_large_tables_are_built_while_the_queues_run_also_after_an_interruption() {
    let database = Database::new();
    // Each of these takes a page, which makes the table large enough.
    database.execute("SELECT pgwake.enqueue('large', repeat('x', 1900)) FROM generate_series(1, 2200)");
    let mut load = Load::start(&database, Old);
    // A concurrent build waits for this snapshot.
    let mut reader = database.client("postgres");
    reader.batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").unwrap();
    let migrate = || {
        let broker = database.builder("migrator").timeout(10 * LONG).connect().unwrap();
        std::thread::spawn(move || broker.migrate())
    };
    let builders =
        "FROM pg_stat_progress_create_index WHERE datname = current_database() AND phase LIKE '%old snapshots'";
    let mut migrations = vec![migrate()];
    eventually("an index is being built", || database.value(&format!("SELECT EXISTS (SELECT {builders})")));
    load.await_progress(100);
    assert_eq!(database.format(), 1);

    migrations.push(migrate());
    assert!(database.value::<bool>(&format!("SELECT pg_terminate_backend(pid) {builders}")));
    load.await_progress(50);
    reader.batch_execute("COMMIT").unwrap();
    migrations.pop().unwrap().join().unwrap().unwrap();
    // The interrupted call may have failed, or have tried again.
    drop(migrations.pop().unwrap().join().unwrap());

    let indexes = "SELECT string_agg(indexrelid::regclass || ' ' || indisvalid, ', ') FROM pg_index
                   WHERE indexrelid::regclass::text LIKE '%work_due%' OR NOT indisvalid";
    eventually("the old index is dropped", || database.value::<String>(indexes) == "pgwake.work_due true");
    assert_eq!(
        (database.format(), database.value("SELECT count(*) FROM pgwake.tasks WHERE queue = 'large'")),
        (3, 2200_i64)
    );
    load.await_progress(50);
    load.drain(&database).assert_each_sent_task_ran_once();
}

#[test]
fn a_migration_behind_an_open_transaction_stalls_nothing_and_names_the_backend() {
    let database = Database::new();
    let mut blocker = database.start(Old, "open-transaction");
    let backend = blocker.await_total("backend", 1);
    let mut load = Load::start(&database, Old);

    let hasty = database.builder("migrator").timeout(Duration::from_secs(1)).connect().unwrap();
    let error = hasty.migrate().unwrap_err().to_string();
    assert!(error.contains(&format!("backend {backend} ")), "{error}");

    let broker = database.builder("migrator").timeout(10 * LONG).connect().unwrap();
    let migration = std::thread::spawn(move || broker.migrate());
    let is_waiting = "SELECT EXISTS (SELECT FROM pg_stat_activity
                      WHERE datname = current_database() AND usename = 'migrator' AND wait_event_type = 'Lock')";
    // The queues move after each of several requests for the locks, none of which can have been granted.
    for _ in 0..2 {
        eventually("the migration waits", || database.value(is_waiting));
        load.await_progress(100);
    }
    assert!(!migration.is_finished() && database.format() == 1);

    let mut report = blocker.finish();
    migration.join().unwrap().unwrap();
    load.await_progress(50);
    report.add(load.drain(&database));
    report.assert_each_sent_task_ran_once();
}
