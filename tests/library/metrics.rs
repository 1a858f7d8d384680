//! Counts, histograms and time series.

use std::time::Duration;

use pgwake::{Claim, JobMetrics, Kind, NewTask, Queue};

use crate::support::db::{Db, fetch};
use crate::support::{NEVER, eventually, ms};

const DAY: Duration = Duration::from_secs(86_400);

fn counts(job: &JobMetrics) -> (Option<&str>, [u64; 4]) {
    let counts = job.counts();
    (job.job_name(), [counts.done(), counts.failed(), counts.dead(), counts.expired()])
}

fn fold(db: &Db) {
    eventually("the log is folded", || {
        db.execute("SELECT pgwake.fold_metrics('0')");
        db.count("metric_log") == 0
    });
}

#[test]
fn every_way_to_end_is_counted_once_for_both_kinds() {
    fn check<K: Kind>(db: &Db, queue: &Queue<K>, enqueue: impl Fn(NewTask)) {
        let task = || NewTask::new("x").job_name("mail").max_attempts(3);
        let end = |task, end: &dyn Fn(Claim<K>)| (enqueue(task), end(fetch(queue)));
        end(task(), &|claim| claim.ack().unwrap());
        end(task().keep(NEVER), &|claim| claim.ack().unwrap());
        end(task(), &|claim| claim.ack_in(&mut db.client()).unwrap());
        end(NewTask::new("no job"), &|claim| claim.ack().unwrap());
        end(task(), &|claim| claim.release(Duration::ZERO).unwrap());
        fetch(queue).fail("first").unwrap();
        drop(fetch(queue));
        db.expire_leases();
        fetch(queue).fail("third").unwrap();
        enqueue(task().delay(NEVER).expires_in(NEVER * 2));
        db.execute("UPDATE pgwake.work SET start_by = now()");
        eventually("it has expired", || {
            db.execute("SELECT pgwake.do_upkeep('{}')");
            db.count("tasks WHERE state = 'scheduled'") == 0
        });

        let before = db.broker.metrics(Some(queue.name()), DAY).unwrap();
        assert_eq!(Vec::from_iter(before.iter().map(counts)), [(None, [1, 0, 0, 0]), (Some("mail"), [3, 3, 1, 1])]);
        assert_eq!((before[1].wait_time().count(), before[1].run_time().count()), (6, 6));
        fold(db);
        let mut totals = db.broker.metric_totals().unwrap();
        totals.retain(|job| job.queue() == queue.name());
        for after in [db.broker.metrics(Some(queue.name()), DAY).unwrap(), totals] {
            assert!(after.iter().map(counts).eq(before.iter().map(counts)));
            assert!(after[1].run_time().buckets().eq(before[1].run_time().buckets()));
        }
    }
    let db = Db::new();
    check(&db, &db.queue(), |task| _ = db.queue().enqueue(task).unwrap());
    check(&db, &db.keyed(), |task| _ = db.keyed().enqueue("key", task).unwrap());
    assert_eq!(db.value::<i64>("SELECT sum(done + failed)::bigint FROM pgwake.metrics WHERE job = 'mail'"), 12);
}

#[test]
fn histograms_hold_the_wait_and_the_run_even_after_a_renewal() {
    let db = Db::new();
    db.queue().enqueue("x").unwrap();
    db.keyed().enqueue_many([("key", "x"); 1]).unwrap();
    let (task, batch) = (fetch(&db.queue()), fetch(&db.keyed()));
    db.execute(
        "UPDATE pgwake.work SET started_at = now() - '2 minutes'::interval, due_at = now() - '32 minutes'::interval",
    );
    task.extend(NEVER).and(batch.extend(NEVER)).and(task.ack()).and(batch.ack()).unwrap();
    let jobs = db.broker.metrics(None, DAY).unwrap();
    assert_eq!(jobs.len(), 2);
    for job in jobs {
        let used = |histogram: &pgwake::Histogram| histogram.buckets().find(|&(_, count)| count == 1).unwrap().0;
        assert_eq!((used(job.wait_time()), used(job.run_time())), (Some(ms(3_600_000)), Some(ms(300_000))));
        assert_eq!(job.wait_time().mean().unwrap().as_secs_f64().round(), 1800.0);
    }
}

#[test]
fn a_drained_queue_stays_listed_for_a_day() {
    let db = Db::new();
    db.queue().enqueue("x").unwrap();
    fetch(&db.queue()).ack().unwrap();
    assert_eq!(db.broker.queues().unwrap()[0].name(), "q");
    fold(&db);
    assert_eq!(db.broker.overview().unwrap()[0].name(), "q");
    db.move_clock("26 hours");
    assert_eq!(db.broker.queues().unwrap(), []);
}

#[test]
fn space_is_bounded_without_a_consumer() {
    let db = Db::new();
    db.execute(
        "SELECT pgwake.enqueue('q', 'x', job => 'job ' || n) FROM generate_series(1, 2000) n;
         UPDATE pgwake.work SET token = 1; SELECT pgwake.ack(id, 1) FROM pgwake.work",
    );
    assert!(db.count("rollup") > 0, "the writers fold the log themselves");
    fold(&db);
    let jobs = db.broker.metric_totals().unwrap();
    assert_eq!((jobs.len(), jobs.iter().map(|job| job.counts().done()).sum::<u64>()), (101, 2000));

    db.move_clock("8 days");
    db.execute("SELECT pgwake.enqueue('new', 'x'); UPDATE pgwake.work SET token = 1; SELECT pgwake.ack(id, 1) FROM pgwake.work");
    fold(&db);
    assert_eq!(
        ["= 3600", "= 0", "IN (10, 60, 900)"].map(|step| db.count(&format!("rollup WHERE step {step}"))),
        [1, 1, 6]
    );
}

#[test]
fn consumers_store_the_series() {
    let db = Db::new();
    let unsampled = db.broker.series(None, ms(600_000)).unwrap();
    assert_eq!((unsampled.step(), unsampled.points().len()), (ms(10_000), 61));
    assert!(unsampled.points().iter().all(|point| point.backlog().is_none()));

    db.broker.queue("unserved").unwrap().enqueue_many(["x"; 7]).unwrap();
    let queue = db.queue();
    queue.enqueue_many(["x"; 2]).unwrap();
    (0..2).for_each(|_| fetch(&queue).ack().unwrap());
    eventually("a sample is taken", || db.count("rollup WHERE backlog IS NOT NULL") > 0);
    for (span, step) in [(ms(600_000), 10), (NEVER, 60), (DAY * 7, 900)] {
        let summary = |queue| {
            let series = db.broker.series(queue, span).unwrap();
            assert_eq!(series.step().as_secs(), step);
            let points = series.points().iter();
            (points.clone().map(|point| point.counts().done()).sum::<u64>(), points.filter_map(|p| p.backlog()).max())
        };
        assert_eq!((summary(Some("unserved")), summary(Some("unknown"))), ((0, Some(7)), (0, Some(0))));
        assert_eq!((summary(Some("q")).0, summary(None).0), (2, 2));
        assert!(summary(None).1 >= Some(7));
        fold(&db);
    }
    assert!(db.broker.series(None, DAY * 8).unwrap_err().to_string().contains("7 days"));
}
