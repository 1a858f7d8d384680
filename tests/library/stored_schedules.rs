//! Schedules that are stored in the database.

use std::time::{Duration, SystemTime};

use pgwake::{ErrorKind, MissedTicks, NewTask, Schedule, ScheduleInfo, Task, Worker};

use crate::support::db::{Db, fetch};
use crate::support::{NEVER, eventually, ms};

const YEAR: Duration = Duration::from_secs(365 * 86_400);

fn set(db: &Db, schedule: Schedule) -> ScheduleInfo {
    db.broker.set_schedule("s", schedule, db.queue().envelope("tick")).unwrap()
}

fn listed(db: &Db) -> ScheduleInfo {
    db.broker.schedules().unwrap().remove(0)
}

/// Does what a consumer's maintenance does, and returns when it would do so again.
fn tick(db: &Db) -> Option<SystemTime> {
    db.value("SELECT pgwake.tick_stored_schedules('{q, k}')")
}

/// Moves the stored state in time, which is the same as moving the clock the other way.
fn shift(db: &Db, interval: &str) {
    db.execute(&format!(
        "UPDATE pgwake.schedule
         SET handled_until = handled_until + interval '{interval}', next_tick = next_tick + interval '{interval}'"
    ));
}

/// The ticks of all stored tasks, in the order in which they were enqueued.
fn ticks(db: &Db) -> Vec<SystemTime> {
    db.value("SELECT ARRAY(SELECT (headers->>'pgwake-tick')::timestamptz FROM pgwake.tasks ORDER BY id)")
}

#[test]
fn running_workers_enqueue_each_tick_once_and_follow_an_edit() {
    let db = Db::new();
    let brokers = [0; 3].map(|_| db.builder().connect().unwrap());
    let _workers =
        brokers.each_ref().map(|broker| Worker::builder(&broker.queue("q").unwrap()).start(|_: &Task| Ok(())).unwrap());
    let store = |payload: &str| {
        let task = db.queue().envelope(NewTask::new(payload).keep(NEVER));
        db.broker.set_schedule("s", Schedule::every(ms(50)), task).unwrap();
    };
    store("old");
    eventually("ticks run", || db.count("tasks WHERE state = 'done'") >= 10);
    store("new");
    eventually("the edit runs", || db.count("tasks WHERE state = 'done' AND payload = 'new'") >= 10);
    assert!(db.broker.remove_schedule("s").unwrap() && !db.broker.remove_schedule("s").unwrap());
    let ticks = ticks(&db);
    assert!(ticks.windows(2).all(|pair| pair[1] == pair[0] + ms(50)), "{ticks:?}");
    assert_eq!((tick(&db), db.count("tasks"), db.count("schedule")), (None, ticks.len() as i64, 0));
}

#[test]
fn a_tick_that_another_transaction_is_enqueuing_is_left_to_it_and_survives_its_rollback() {
    let db = Db::new();
    set(&db, Schedule::every(YEAR));
    shift(&db, "-3 years");
    let mut other = db.client();
    db.execute_in(&mut other, "BEGIN; SELECT pgwake.tick_stored_schedules('{q}')");
    assert!(tick(&db).unwrap() < SystemTime::now() + ms(1000));
    assert_eq!(db.count("tasks"), 0);
    db.execute_in(&mut other, "ROLLBACK");
    assert_eq!([tick(&db), tick(&db)], [listed(&db).next_tick(); 2]);
    assert_eq!(ticks(&db), [listed(&db).last_tick().unwrap()]);
}

#[test]
fn missed_ticks_follow_the_policy() {
    let db = Db::new();
    for (policy, count) in [(MissedTicks::Latest, 1), (MissedTicks::All, 250), (MissedTicks::Skip, 0)] {
        let next = set(&db, Schedule::every(YEAR).missed_ticks(policy)).next_tick().unwrap();
        shift(&db, &format!("-{} hours", 250 * 365 * 24));
        while tick(&db) != Some(next) {}
        assert_eq!(ticks(&db), Vec::from_iter((1..=count).rev().map(|back| next - YEAR * back)), "{policy}");
        db.execute("DELETE FROM pgwake.work");
    }
}

#[test]
fn only_an_unchanged_rule_keeps_the_tick_that_it_owes() {
    let db = Db::new();
    set(&db, Schedule::every(YEAR));
    for interval in [YEAR, YEAR * 2] {
        shift(&db, "-10 years");
        set(&db, Schedule::every(interval));
        tick(&db);
        assert_eq!(db.count("tasks"), 1);
    }
}

#[test]
fn state_from_the_future_does_not_silence_a_schedule() {
    let db = Db::new();
    let next = set(&db, Schedule::every(YEAR)).next_tick();
    shift(&db, "10 years");
    assert_eq!((tick(&db), db.count("tasks")), (next, 0));
}

#[test]
fn a_pause_lasts_through_an_edit_and_its_ticks_are_not_made_up() {
    let db = Db::new();
    let next = set(&db, Schedule::every(YEAR)).next_tick();
    assert!(db.broker.pause_schedule("s").unwrap());
    shift(&db, "-10 years");
    let paused = set(&db, Schedule::every(YEAR));
    assert_eq!((paused.is_paused(), paused.next_tick(), tick(&db)), (true, None, None));
    assert!(db.broker.resume_schedule("s").unwrap());
    assert_eq!((tick(&db), db.count("tasks")), (next, 0));
    assert!(!db.broker.pause_schedule("unknown").unwrap());
}

#[test]
fn a_tick_or_a_run_is_skipped_while_the_last_task_is_unfinished() {
    let db = Db::new();
    let schedule = Schedule::every(YEAR).skip_while_unfinished(true);
    db.broker.set_schedule("s", schedule, db.keyed().envelope("key", "tick")).unwrap();
    let owe_and_tick = || (shift(&db, "-3 years"), tick(&db), db.count("tasks")).2;
    let first = db.broker.run_schedule("s").unwrap().unwrap();
    let again = db.broker.run_schedule("s").unwrap().unwrap();
    assert_eq!((first.is_new(), again.is_new(), again.id()), (true, false, first.id()));
    assert_eq!(owe_and_tick(), 1);
    assert_eq!(listed(&db).skipped(), 1);
    assert!(db.broker.cancel(first.id()).unwrap());
    assert_eq!(owe_and_tick(), 2);
    assert_eq!(fetch(&db.keyed()).key(), "key");
    assert_eq!(db.broker.run_schedule("unknown").unwrap(), None);
}

#[test]
fn the_task_has_its_options_and_a_failing_tick_is_shown_and_stops_no_other() {
    let db = Db::new();
    let task = NewTask::new([0, 255]).priority(-3).max_attempts(2).dedup_key("it's").delay(NEVER).keep(ms(1500));
    db.broker.set_schedule("s", Schedule::every(YEAR), db.queue().envelope(task.clone())).unwrap();
    db.broker.set_schedule("t", Schedule::every(YEAR), db.queue().envelope("other")).unwrap();
    shift(&db, "-3 years");
    let mut client = db.client();
    let mut holder = client.transaction().unwrap();
    db.queue().enqueue_in(&mut holder, task).unwrap();
    tick(&db);
    assert_eq!(db.count("tasks"), 1);
    assert!(listed(&db).last_error().unwrap().contains("lock timeout"));

    holder.rollback().unwrap();
    eventually("it is tried again", || (tick(&db), listed(&db)).1.last_error().is_none());
    let same = r"payload = '\x00ff' AND priority = -3 AND max_attempts = 2 AND dedup_key = 'it''s' AND keep = '1.5s'";
    assert_eq!(
        db.count(&format!("tasks WHERE {same} AND state = 'scheduled' AND headers->>'pgwake-schedule' = 's'")),
        1
    );
    assert!(!db.broker.run_schedule("s").unwrap().unwrap().is_new());
}

#[test]
fn a_worker_with_its_grants_ticks_a_task_with_headers_job_tenant_and_expiry() {
    let db = Db::new();
    let role = format!("{}_ticker", db.schema);
    db.execute(&format!("CREATE ROLE {role} LOGIN; SELECT pgwake.grant_role('{role}', 'worker')"));
    let task = NewTask::new("x").job_name("report").tenant("acme").header("a \"b\"", r"{c,\}").expires_in(NEVER);
    let schedule = Schedule::every(ms(20)).skip_while_unfinished(true);
    db.broker.set_schedule("s", schedule, db.queue().envelope(task)).unwrap();
    let worker = db.builder_at(&format!("{}?user={role}", db.server.url())).connect().unwrap();
    let task = fetch(&worker.queue("q").unwrap());
    assert_eq!(task.header("a \"b\""), Some(r"{c,\}"));
    assert_eq!(db.count("tasks WHERE job = 'report' AND tenant = 'acme' AND expires_at > now() + '59 minutes'"), 1);
}

#[test]
fn bad_schedules_and_taken_names_are_refused() {
    let db = Db::new();
    let declare = |name: &str| {
        let queue = db.queue();
        db.broker.schedule(name, Schedule::every(YEAR), move |_| Ok(queue.envelope("x")))
    };
    let _declared = declare("declared").unwrap();
    let refused = |name: &str, schedule: Schedule, task: NewTask, cause: &str| {
        let error = db.broker.set_schedule(name, schedule, db.queue().envelope(task)).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(cause), "{error}");
    };
    refused("", Schedule::every(YEAR), "x".into(), "name");
    refused("s", Schedule::every(Duration::ZERO), "x".into(), "interval");
    refused("s", Schedule::every(YEAR), NewTask::new("x").run_at(SystemTime::now()), "run_at");
    refused("s", Schedule::every(YEAR), NewTask::new("x").max_attempts(0), "max_attempts");
    refused("declared", Schedule::every(YEAR), "x".into(), "declared in code");
    #[cfg(feature = "cron")]
    refused("s", Schedule::cron("0 0 0 1 1 * 2020", "UTC").unwrap(), "x".into(), "in the past");
    assert_eq!(db.count("schedule"), 1);
    set(&db, Schedule::every(YEAR));
    assert!(declare("s").unwrap_err().to_string().contains("a stored schedule has that name"));
}

#[cfg(feature = "cron")]
#[test]
fn the_server_finds_the_same_cron_ticks_as_the_library() {
    const SEED: u64 = 18;
    // Each zone has a clock change at these Unix times. CET is also an abbreviation, Lord Howe moves by
    // half an hour, and Havana changes at midnight.
    const CHANGES: [(&str, [u64; 2]); 6] = [
        ("Europe/Berlin", [1_711_846_800, 1_729_990_800]),
        ("CET", [1_711_846_800, 1_729_990_800]),
        ("America/New_York", [1_710_054_000, 1_730_613_600]),
        ("America/Havana", [1_710_046_800, 1_730_610_000]),
        ("Australia/Lord_Howe", [1_712_415_600, 1_728_142_200]),
        ("Asia/Kolkata", [1_709_164_800, 1_735_689_600]),
    ];
    const FIELDS: [&[&str]; 7] = [
        &["0", "0", "0", "59", "10,40", "*/20"],
        &["0", "30", "15,45", "59", "*", "*/25"],
        &["0", "1", "2", "2", "1-3", "23", "*", "*/2"],
        &["*", "*", "*", "*", "*", "*/2", "L", "LW", "15W", "1,31", "29"],
        &["*", "*", "*", "*", "2", "MAR,OCT", "*/5"],
        &["*", "*", "*", "*", "SUN", "MON-FRI", "0#2", "5L", "*/2"],
        &["*", "*", "*", "2024,2090"],
    ];
    let (db, mut random) = (Db::new(), fastrand::Rng::with_seed(SEED));
    let mut client = db.client();
    let sql = "SELECT pgwake.tick_after(rule, $1), pgwake.latest_tick(rule, $2, $1) FROM pgwake.schedule";
    let statement = client.prepare(&db.sql(sql)).unwrap();
    let mut compared = 0;
    for _ in 0..100 {
        let expression = FIELDS.map(|values| values[random.usize(..values.len())]).join(" ");
        let (zone, changes) = CHANGES[random.usize(..CHANGES.len())];
        let schedule = Schedule::cron(&expression, zone).ok();
        let Some(schedule) = schedule.filter(|rule| rule.tick_after(SystemTime::now()).is_some()) else { continue };
        set(&db, schedule.clone());
        for change in changes.map(|second| SystemTime::UNIX_EPOCH + Duration::from_secs(second)) {
            let starts = [change - ms(1000), change, change - NEVER * 2 + ms(random.u64(..14_400_000))];
            for start in starts.into_iter().chain([change - NEVER * 24 * random.u32(1..300)]) {
                // Three ticks on, the server must find the fourth, and the third from the first.
                let ticks = std::iter::successors(schedule.tick_after(start), |&tick| schedule.tick_after(tick));
                let ticks = Vec::from_iter(ticks.take(4));
                let mut ask = |time: SystemTime| client.query_one(&statement, &[&time, &ticks[0]]).unwrap();
                let case = format!("{expression} in {zone} from {start:?}");
                if let [first, _, third, fourth] = ticks[..] {
                    assert_eq!(ask(start).get::<_, SystemTime>(0), first, "{case}");
                    let row = ask(fourth - ms(1));
                    assert_eq!((row.get(0), row.get(1)), (fourth, third), "{case}");
                    compared += 1;
                }
            }
        }
    }
    assert!(compared > 500, "{compared}");
}

#[test]
fn a_worker_that_runs_until_empty_runs_the_ticks_that_were_due_before_it_started() {
    let db = Db::new();
    // The ticks are more than one round of upkeep enqueues, so the worker finds its queue empty between rounds too.
    set(&db, Schedule::every(YEAR / 365).missed_ticks(MissedTicks::All));
    for (days, runs) in [(1, 10), (250, 1)] {
        for _ in 0..runs {
            shift(&db, &format!("-{days} days"));
            let queue = db.builder().connect().unwrap().queue("q").unwrap();
            let last = Worker::builder(&queue).run_until_empty(|_: &Task| Ok(())).unwrap();
            assert_eq!(last.count(pgwake::Ending::Done), days);
        }
    }
}
