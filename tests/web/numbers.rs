//! Figures and badges that must be true, or marked as estimates.

use std::time::Duration;

use pgwake::{NewGroup, NewTask, Schedule, Task, Worker};

use crate::site::Site;
use crate::support::db::fetch;
use crate::support::{NEVER, eventually};

#[test]
fn running_tasks_and_small_tenants_are_counted_in_a_long_queue() {
    let site = Site::new();
    let queue = site.db.queue().with_lease(NEVER);
    for (tenant, count) in [("a", 15_000), ("b", 15_000), ("c", 40)] {
        queue.enqueue_many((0..count).map(|_| NewTask::new("x").tenant(tenant))).unwrap();
    }
    let _held = Vec::from_iter((0..9).map(|_| fetch(&queue)));
    site.get("/metrics").has("pgwake_queue_running_tasks{queue=\"q\"} 9\n");
    let tenants = queue.busiest_tenants(25).unwrap();
    assert_eq!(
        Vec::from_iter(tenants.iter().map(|load| (load.running(), load.is_exact()))),
        [(3, false), (3, false), (3, true)]
    );
    assert_eq!(tenants[2].backlog(), 37);
    site.get("/queue?name=q").has(r#"data-label="Ready">37<"#).has(r#"data-label="Ready"><span title="Estimated"#);
    // A sample deletes the watches of leases that were settled, and must keep the others.
    fetch(&queue).ack().unwrap();
    eventually("nine watches are left", || {
        site.db.execute("DELETE FROM pgwake.metric_step; SELECT pgwake.sample_backlogs()");
        site.db.count("turn WHERE leases IS NOT NULL") == 9
    });
    site.get("/metrics").has("pgwake_queue_running_tasks{queue=\"q\"} 9\n");
    site.get("/queue?name=q").has(r#"data-label="Run p95"><span title="Estimated from a histogram">~"#);
}

#[test]
fn a_backlog_that_nothing_serves_and_a_hold_have_badges() {
    let site = Site::new();
    let _worker = Worker::builder(&site.db.queue()).start(|_: &Task| Ok(())).unwrap();
    eventually("the worker is listed", || site.db.count("workers") == 1);
    site.db.execute("SELECT pgwake.enqueue('q', 'x', key => 'k', tenant => 'a')");
    site.db.queue().pause_tenant("a").unwrap();
    site.get("/").has(">no worker<").lacks("on hold");
    site.get("/queue?name=q").has("no worker is known");
    site.get("/metrics").has("pgwake_queue_unserved{queue=\"q\"} 1\n");
    site.db.queue().hold(NEVER).unwrap();
    site.get("/").has(">on hold<");
}

#[test]
fn a_worker_stays_listed_in_its_grace_and_a_dead_holder_is_named() {
    let site = Site::new();
    let (finish, finished) = crossbeam_channel::bounded::<()>(0);
    let handler = move |_: &Task| {
        _ = finished.recv();
        Ok(())
    };
    let worker = Worker::builder(&site.db.queue()).start(handler).unwrap();
    let id = site.db.queue().enqueue("x").unwrap().id();
    eventually("it is busy", || site.db.count("workers WHERE busy_threads = 1") == 1);
    worker.shutdown(Duration::ZERO).unwrap();
    site.get("/workers").has("1 live worker");
    site.get(&format!("/task?id={id}")).lacks("is dead");
    eventually("its silence is shown", || {
        site.db.execute("UPDATE pgwake.heartbeat SET seen_at = seen_at - interval '2 minutes'");
        site.db.count("workers WHERE busy_threads = 0") == 1
            && site.get(&format!("/task?id={id}")).body.contains("holds this task is dead")
    });
    drop(finish);
    eventually("it leaves", || site.db.count("heartbeat") == 0);
}

#[test]
fn a_long_chart_has_the_present_interval_and_calls_no_old_peak_now() {
    let site = Site::with(|db| pgwake::Dashboard::builder(db.builder()).read_only(true));
    site.db.execute(
        "INSERT INTO pgwake.rollup (step, queue, at, job, delete_at, backlog, backlog_age, running)
         SELECT step, '', pgwake.interval_start(now(), step), '', 'infinity', backlog, 0, 0 FROM (VALUES (10, 7), (900, 500)) v (step, backlog)",
    );
    for range in ["24h", "7d"] {
        site.get(&format!("/?range={range}")).has("Backlog, at most 500").has("ready <strong>7<");
    }
}

#[test]
fn a_schedule_shows_its_whole_interval_its_zone_and_why_it_is_overdue() {
    let site = Site::new();
    let (broker, task) = (&site.db.broker, site.db.queue().envelope("x"));
    broker.set_schedule("odd", Schedule::every(Duration::from_secs(88_200)), task.clone()).unwrap();
    broker.set_schedule("tokyo", Schedule::cron("0 9 * * *", "Asia/Tokyo").unwrap(), task).unwrap();
    site.db.execute("UPDATE pgwake.schedule SET next_tick = now() - interval '1 hour' WHERE name = 'odd'");
    site.get("/schedules").has("every 1d 30m").has("09:00:00 JST").has("No consumer of its queue");
}

#[test]
fn a_failed_group_lists_every_failure_and_its_former_followers() {
    let site = Site::new();
    let queue = site.db.queue();
    let group = site.db.broker.enqueue_group(NewGroup::new().members((0..60).map(|_| queue.envelope("x")))).unwrap();
    let follower =
        site.db.broker.queue("next").unwrap().enqueue(NewTask::new("x").after_group(group.id()).require_success(false));
    let follower = follower.unwrap().id();
    (0..60).for_each(|n| _ = fetch(&queue).fail_permanently(format!("error {n}.")).unwrap());
    let target = format!("/group?id={}", group.id());
    let page = site.get(&target).has(&format!(">#{follower}<")).has(r#"<progress class="dead""#).has("Retry 60 dead");
    site.get(&page.link(&format!("{target}&amp;after=")).replace("&amp;", "&")).has("error 59.");
    queue.purge(pgwake::State::Dead).unwrap();
    site.get(&target).lacks("retry-group");
}

#[test]
fn the_overview_warns_of_bloat() {
    let site = Site::new();
    site.get("/").lacks("Vacuum is held up");
    site.db.execute("ALTER TABLE pgwake.work SET (autovacuum_enabled = off)");
    site.db.queue().enqueue_many(vec!["x"; 12_000]).unwrap();
    // A backend reports its counts of dead rows when it ends, at the latest.
    site.db.execute_in(&mut site.db.client(), "DELETE FROM pgwake.work");
    eventually("it warns", || site.get("/").body.contains("Vacuum is held up: table"));
}
