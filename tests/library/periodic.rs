//! Schedules that are declared in code.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use pgwake::{Broker, ErrorKind, Periodic, Schedule};

use crate::support::db::{Db, fetch};
use crate::support::proxy::{Fault, Proxy};
use crate::support::server::Server;
use crate::support::{NEVER, eventually, ms};

const YEAR: Duration = Duration::from_secs(365 * 86_400);

/// Each payload is its tick's time in milliseconds.
fn declare(broker: &Broker, schedule: Schedule) -> pgwake::Result<Periodic> {
    let queue = broker.queue("q").unwrap();
    broker.schedule("s", schedule, move |tick| {
        Ok(queue.envelope(tick.duration_since(UNIX_EPOCH)?.as_millis().to_string()))
    })
}

fn take_tick(db: &Db) -> u128 {
    let task = fetch(&db.queue());
    (std::str::from_utf8(task.payload()).unwrap().parse().unwrap(), task.ack().unwrap()).0
}

#[test]
fn five_schedulers_give_each_tick_once_although_one_is_slow_and_one_dies_in_mid_tick() {
    let db = Db::new();
    let proxies = [0; 5].map(|_| Proxy::start(db.server.port()));
    proxies[0].delay(ms(150));
    let brokers = proxies.each_ref().map(|proxy| db.builder_at(&proxy.url()).connect().unwrap());
    proxies[1].trap(".enqueue_declared_tick(", Fault::LoseReply);
    let _schedulers = brokers.each_ref().map(|broker| declare(broker, Schedule::every(ms(50))).unwrap());

    // Each task is gone long before the slow scheduler gets to its tick.
    let mut ticks = Vec::new();
    eventually("one has been cut off", || (ticks.push(take_tick(&db)), proxies[1].traps_sprung()).1);
    proxies[1].refuse();
    ticks.extend((0..20).map(|_| take_tick(&db)));
    assert!(ticks[0] % 50 == 0 && ticks.windows(2).all(|pair| pair[1] == pair[0] + 50), "{ticks:?}");
}

#[test]
fn a_new_schedule_waits_for_its_next_tick_and_missed_ticks_become_one() {
    let db = Db::new();
    let yearly = || Schedule::every(NEVER * 24 * 365);
    drop(declare(&db.broker, yearly()).unwrap());
    assert_eq!(db.count("tasks"), 0);

    db.execute("UPDATE pgwake.schedule SET handled_until = handled_until - '10 years'::interval");
    let _ticking = declare(&db.broker, yearly()).unwrap();
    let age = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() - take_tick(&db);
    assert!(age < (NEVER * 24 * 365).as_millis());
    assert!(db.queue().fetch_blocking(ms(200)).unwrap().is_none());
}

#[test]
fn a_tick_whose_closure_fails_is_tried_again() {
    let db = Db::new();
    let (queue, failed) = (db.queue(), AtomicBool::new(false));
    let ticking = db.broker.schedule("s", Schedule::every(ms(50)), move |_| match failed.swap(true, SeqCst) {
        false => Err("not yet".into()),
        true => Ok(queue.envelope("tick")),
    });
    assert_eq!(fetch(&db.queue()).payload(), b"tick");
    drop(ticking);
}

#[test]
fn a_schedule_on_a_missing_schema_is_refused() {
    let db = Db::unmigrated(Server::shared());
    assert_eq!(declare(&db.broker, Schedule::every(NEVER)).unwrap_err().kind(), ErrorKind::Schema);
}

#[cfg(feature = "cron")]
#[test]
fn a_cron_schedule_ticks() {
    let db = Db::new();
    let _ticking = declare(&db.broker, Schedule::cron("* * * * * *", "Asia/Kolkata").unwrap()).unwrap();
    let [first, second] = [0; 2].map(|_| take_tick(&db));
    assert_eq!((first % 1000, second - first), (0, 1000));
}

/// Moves the schedule's state in time, which is the same as moving the clock the other way.
fn shift(db: &Db, interval: &str) {
    db.execute(&format!("UPDATE pgwake.schedule SET handled_until = handled_until + '{interval}'::interval"));
}

/// A tick from the past would be enqueued before this is true.
fn await_next_tick_ahead(db: &Db) {
    eventually("the next tick is ahead", || db.count("schedules WHERE next_tick > now()") == 1);
}

#[test]
fn an_edited_rule_enqueues_no_tick_from_the_past() {
    let mut edits = vec![(Schedule::every(YEAR), Schedule::every(YEAR * 2))];
    #[cfg(feature = "cron")]
    {
        let cron = |expression, zone| Schedule::cron(expression, zone).unwrap();
        edits.push((cron("0 0 1 1 *", "UTC"), cron("0 0 1 1,7 *", "UTC")));
        edits.push((cron("0 0 1 1 *", "UTC"), cron("0 0 1 1 *", "Asia/Tokyo")));
    }
    let db = Db::new();
    for (n, (old, new)) in edits.drain(..).enumerate() {
        // An earlier round's thread may still store its schedule, so each round has its own.
        let name = format!("edited {n}");
        drop(declare(&db.broker, old).unwrap());
        // The old rule's thread may still be on its first step, and must not see the state move.
        let edited = db.builder().connect().unwrap();
        db.execute(&format!(
            "INSERT INTO pgwake.schedule (name, handled_until, cron, rule, missed, skip_while_unfinished)
             SELECT '{name}', handled_until - '10 years'::interval, cron, rule, missed, false
             FROM pgwake.schedule WHERE name = 's'",
        ));
        let queue = edited.queue("q").unwrap();
        let next = new.tick_after(SystemTime::now());
        let _ticking = edited.schedule(&name, new, move |_| Ok(queue.envelope("tick"))).unwrap();
        assert_eq!(edited.schedules().unwrap()[n].next_tick(), next);
        assert_eq!(db.count("tasks"), 0);
        edited.close();
    }
}

#[test]
fn a_schedule_with_no_stored_rule_owes_a_tick_only_if_it_fits_the_rule() {
    for (last_tick, owed) in [("1970-01-01", 1), ("1970-01-02", 0)] {
        let db = Db::new();
        db.execute(&format!(
            "INSERT INTO pgwake.schedule (name, handled_until, missed, skip_while_unfinished) \
             VALUES ('s', '{last_tick} 00:00+00', 'latest', false)"
        ));
        let _ticking = declare(&db.broker, Schedule::every(YEAR)).unwrap();
        await_next_tick_ahead(&db);
        assert_eq!(db.count("tasks"), owed, "{last_tick}");
    }
}

#[test]
fn a_last_tick_in_the_future_does_not_silence_a_schedule() {
    let db = Db::new();
    let _ticking = declare(&db.broker, Schedule::every(ms(50))).unwrap();
    take_tick(&db);
    shift(&db, "1 year");
    let shifted: i64 = db.value("SELECT (extract(epoch FROM now()) * 1000)::bigint");
    eventually("it ticks again", || take_tick(&db) > shifted as u128 + 50);
}

#[test]
fn a_declared_schedule_is_listed_paused_and_resumed() {
    let db = Db::new();
    let _ticking = declare(&db.broker, Schedule::every(ms(50))).unwrap();
    take_tick(&db);
    let listed = db.broker.schedules().unwrap().remove(0);
    assert_eq!((listed.is_stored(), listed.queue(), listed.interval()), (false, Some("q"), Some(ms(50))));
    assert_eq!(listed.next_tick(), listed.last_tick().map(|tick| tick + ms(50)));
    assert!(db.broker.run_schedule("s").unwrap_err().to_string().contains("declared in code"));

    assert!(db.broker.pause_schedule("s").unwrap());
    let tasks = db.count("tasks");
    db.execute("SELECT pgwake.enqueue_declared_tick(name, rule, now() + '1 ms', 'q', 'x', '{}') FROM pgwake.schedule");
    db.execute("SELECT pg_sleep(0.2)");
    assert_eq!(db.count("tasks"), tasks);
    assert!(db.broker.resume_schedule("s").unwrap());
    eventually("it ticks again", || db.count("tasks") > tasks);
}

#[test]
fn a_declared_schedule_skips_ticks_while_its_last_task_is_unfinished() {
    let db = Db::new();
    let _ticking = declare(&db.broker, Schedule::every(ms(20)).skip_while_unfinished(true)).unwrap();
    let running = fetch(&db.queue());
    eventually("ticks are skipped", || db.broker.schedules().unwrap()[0].skipped() >= 3);
    assert_eq!(db.count("tasks"), 1);
    running.ack().unwrap();
    take_tick(&db);
}
