//! Schedules.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{SystemTime, UNIX_EPOCH};

use pgwake::{Broker, ErrorKind, Periodic, Schedule};

use crate::support::db::{Db, fetch};
use crate::support::proxy::{Fault, Proxy};
use crate::support::server::Server;
use crate::support::{NEVER, eventually, ms};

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
    proxies[1].trap(".tick(", Fault::LoseReply);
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

    db.execute("UPDATE pgwake.schedule SET last_tick = last_tick - '10 years'::interval");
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
