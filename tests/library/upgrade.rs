//! Upgrades from the released formats.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use pgwake::postgres::types::FromSqlOwned;
use pgwake::postgres::{Client, NoTls};
use pgwake::{Broker, NewTask, Outcome, State, Worker};

use crate::support::db::fetch;
use crate::support::proxy::Proxy;
use crate::support::server::Server;
use crate::support::tour::tour;
use crate::support::{LONG, NEVER, eventually, ms};

// The dumps are of released formats. They must never be edited or made anew.
const FORMAT_1: &str = include_str!("../formats/format_1.sql");
const FORMAT_2: &str = include_str!("../formats/format_2.sql");
const FORMAT_3: &str = include_str!("../formats/format_3.sql");

/// The claim of a worker that uses format 2, from the queue `q`.
const OLD_CLAIM: &str =
    r#"SELECT * FROM "pgwake".claim_v2('q', false, 1, 0, 0, 'any', 7, 3600, 'old:1', 1, 1, false, NULL, NULL, NULL)"#;

/// A database that has an old format.
struct Old {
    name: String,
    broker: Broker,
    client: Client,
}

impl Old {
    fn restore(dump: &str) -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let name = format!("old_{}", COUNT.fetch_add(1, Relaxed));
        Server::shared().client().batch_execute(&format!("CREATE DATABASE {name}")).unwrap();
        let broker = log_in(&name, "postgres");
        let mut client = broker.open_client().unwrap();
        client.batch_execute(dump).unwrap();
        client.batch_execute("RESET ALL").unwrap();
        Self { name, broker, client }
    }

    /// The same, with the dump's leases run out, so that no old process seems to be at work.
    fn idle(dump: &str) -> Self {
        let mut old = Self::restore(dump);
        old.execute("UPDATE pgwake.work SET lease_until = now() - interval '1 s' WHERE token IS NOT NULL");
        old
    }

    fn upgraded(dump: &str) -> Self {
        let old = Self::restore(dump);
        old.broker.migrate_and_stop_old(Duration::ZERO).unwrap();
        old
    }

    fn connect(&self) -> Client {
        Client::connect(&format!("{}?dbname={}", Server::shared().url(), self.name), NoTls).unwrap()
    }

    fn execute(&mut self, sql: &str) {
        self.client.batch_execute(sql).unwrap();
    }

    fn value<T: FromSqlOwned>(&mut self, sql: &str) -> T {
        self.client.query_one(sql, &[]).unwrap().get(0)
    }

    fn format(&mut self) -> i32 {
        self.value("SELECT version FROM pgwake.schema_version()")
    }

    /// Enqueues a task and claims it as an old worker would.
    fn start_task(&mut self) -> i64 {
        let id = self.value("SELECT pgwake.enqueue('q', 'x', max_attempts => 1)");
        self.connect().batch_execute(OLD_CLAIM).unwrap();
        id
    }

    /// Waits until an upgrade has stopped the claims.
    fn await_upgrade(&mut self) {
        self.await_exclusive_lock("relation = 'pgwake.queue'::regclass AND granted");
    }

    fn await_exclusive_lock(&mut self, condition: &str) {
        let sql = format!(
            "SELECT count(*) > 0 FROM pg_locks WHERE {condition} AND mode = 'AccessExclusiveLock' \
             AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
        );
        eventually(condition, || self.value(&sql));
    }
}

fn log_in(database: &str, role: &str) -> Broker {
    let url = format!("{}?dbname={database}&user={role}", Server::shared().url());
    Broker::builder(&url).grace(LONG).connect_lazy().unwrap()
}

#[test]
fn migrate_names_the_old_processes_and_changes_nothing_until_they_have_stopped() {
    let mut old = Old::idle(FORMAT_2);
    old.execute("SELECT pgwake.store_heartbeat(1, 'billing:42', '0.2.0', NULL, '{q}', '{}', 1, 0, true, 1)");
    let error = old.broker.migrate().unwrap_err().to_string();
    assert!(error.contains("worker billing:42") && error.contains("--stop-old"), "{error}");

    old.execute("SELECT pgwake.delete_heartbeat(1)");
    let mut fetcher = old.connect();
    fetcher.batch_execute("SET application_name = mailer").unwrap();
    fetcher.batch_execute(OLD_CLAIM).unwrap();
    let error = old.broker.migrate().unwrap_err().to_string();
    assert!(error.contains("mailer"), "{error}");
    assert_eq!(old.format(), 2);

    fetcher.batch_execute("SELECT 1").unwrap();
    old.broker.migrate().unwrap();
    assert_eq!(old.format(), 3);
}

#[test]
fn migrate_refuses_also_where_the_server_hides_what_sessions_do() {
    let mut old = Old::restore(FORMAT_2);
    old.execute("SET track_activities = off");
    old.execute("SELECT 1");
    assert!(old.broker.migrate().unwrap_err().to_string().contains("worker host:1"));
}

#[test]
fn migrate_refuses_under_an_idle_worker_of_another_role() {
    let mut old = Old::idle(FORMAT_1);
    let name = old.name.clone();
    old.execute(&format!(
        "CREATE ROLE {name}_migrator LOGIN; GRANT USAGE ON SCHEMA pgwake TO {name}_migrator;
         GRANT SELECT ON pgwake.work TO {name}_migrator; SET application_name = 'billing listener'"
    ));
    let error = log_in(&name, &format!("{name}_migrator")).migrate().unwrap_err().to_string();
    assert!(error.contains("billing listener") && !error.contains("pgwake: "), "{error}");
}

#[test]
fn an_object_of_the_users_that_an_upgrade_would_break_stops_it_and_is_named() {
    let objects = [
        "CREATE INDEX mine ON pgwake.work (attempt)",
        "CREATE TRIGGER mine BEFORE UPDATE ON pgwake.work FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()",
        "ALTER TABLE pgwake.queue ADD CONSTRAINT mine CHECK (name <> '')",
        "CREATE TABLE public.mine (id bigint REFERENCES pgwake.finished)",
        "CREATE VIEW public.mine AS SELECT id FROM pgwake.work",
        "CREATE VIEW pgwake.mine AS SELECT id FROM pgwake.work",
    ];
    for (dump, format) in [(FORMAT_1, 1), (FORMAT_2, 2)] {
        for object in objects {
            let mut old = Old::idle(dump);
            old.execute(object);
            let error = old.broker.migrate().unwrap_err().to_string();
            assert!(error.contains("first drop") && error.contains("mine") && !error.contains("old_"), "{error}");
            assert_eq!(old.format(), format);
        }
    }
}

#[test]
fn a_lease_that_runs_out_while_the_upgrade_holds_up_its_renewal_costs_no_attempt() {
    let mut old = Old::idle(FORMAT_2);
    let (id, broker, mut producer) = (old.start_task(), old.broker.clone(), old.connect());
    producer.batch_execute("BEGIN; SELECT pgwake.enqueue('other', 'x')").unwrap();
    let upgrade = thread::spawn(move || broker.migrate_and_stop_old(Duration::ZERO));
    old.await_exclusive_lock("relation = 'pgwake.work'::regclass");
    let lapse = format!("UPDATE pgwake.work SET lease_until = clock_timestamp() WHERE id = {id}; COMMIT");
    producer.batch_execute(&lapse).unwrap();
    upgrade.join().unwrap().unwrap();
    assert_eq!(old.value::<i32>(&format!("SELECT attempt FROM pgwake.tasks WHERE id = {id}")), 0);
}

#[test]
fn stop_old_stops_claims_and_waits_for_the_running_task() {
    let mut old = Old::idle(FORMAT_2);
    let (id, broker, mut worker) = (old.start_task(), old.broker.clone(), old.connect());
    let upgrade = thread::spawn(move || broker.migrate_and_stop_old(NEVER));
    old.await_upgrade();

    let waiting: i64 = old.value("SELECT pgwake.enqueue('q', 'sent meanwhile')");
    worker.batch_execute("SET lock_timeout = '10ms'").unwrap();
    assert_eq!(worker.batch_execute(OLD_CLAIM).unwrap_err().code().unwrap().code(), "55P03");
    old.execute(&format!("SELECT pgwake.ack({id}, 7)"));
    upgrade.join().unwrap().unwrap();

    let old_enqueue = "SELECT pgwake.enqueue_plain('q', '{x}', false)";
    let old_ack = format!("SELECT pgwake.settle('{{{waiting}}}', '{{7}}', NULL, NULL, NULL, NULL, NULL)");
    for statement in [OLD_CLAIM, old_enqueue, &old_ack] {
        assert_eq!(worker.batch_execute(statement).unwrap_err().code().unwrap().code(), "42883");
    }
    let left = "SELECT array_agg(id) FROM pgwake.tasks WHERE queue = 'q' AND attempt = 0";
    assert_eq!(old.value::<Vec<i64>>(left), [waiting]);
}

#[test]
fn a_killed_upgrade_leaves_nothing_behind_and_a_task_that_is_cut_off_keeps_its_attempt() {
    let mut old = Old::idle(FORMAT_2);
    let (id, proxy) = (old.start_task(), Proxy::start(Server::shared().port()));
    let url = format!("{}?dbname={}", proxy.url(), old.name);
    let doomed = Broker::builder(&url).timeout(ms(1500)).connect().unwrap();
    let upgrade = thread::spawn(move || doomed.migrate_and_stop_old(NEVER));
    old.await_upgrade();
    drop(proxy);
    upgrade.join().unwrap().unwrap_err();
    // This claim waits until the server has noticed that the upgrade's client is gone.
    old.connect().batch_execute(OLD_CLAIM).unwrap();

    old.broker.migrate_and_stop_old(Duration::ZERO).unwrap();
    old.execute(
        "CREATE OR REPLACE FUNCTION pgwake.clock() RETURNS timestamptz RETURN clock_timestamp() + interval '2 hours'",
    );
    let task = fetch(&old.broker.queue("q").unwrap());
    assert_eq!((i64::from(task.id()), task.attempt()), (id, 1));
}

#[test]
fn an_upgrade_names_the_open_transaction_that_it_waits_for_and_keeps_its_task() {
    let mut old = Old::idle(FORMAT_2);
    let mut producer = old.connect();
    producer.batch_execute("SET application_name = checkout; BEGIN; SELECT pgwake.enqueue('q', 'late')").unwrap();
    let url = format!("{}?dbname={}", Server::shared().url(), old.name);
    let error =
        Broker::builder(&url).timeout(ms(500)).grace(LONG).connect().unwrap().migrate().unwrap_err().to_string();
    assert!(error.contains("application checkout"), "{error}");

    producer.batch_execute("COMMIT").unwrap();
    old.broker.migrate().unwrap();
    producer.batch_execute("SELECT pgwake.enqueue('q', 'after')").unwrap();
    assert_eq!(old.value::<i64>("SELECT count(*) FROM pgwake.tasks WHERE queue = 'q'"), 2);
}

#[test]
fn the_public_views_and_the_users_own_show_the_same_rows_after_an_upgrade() {
    let mut old = Old::idle(FORMAT_2);
    old.execute(
        r#"SELECT pgwake.enqueue('q', 'all', key => key, delay => delay, priority => -3, max_attempts => 4, job => 'j', tenant => 't',
                                 dedup_key => concat(key, delay, '.'), dedup_window => '1 day', keep => '2 days',
                                 headers => '{"a": "b"}', expires_in => '1 day')
           FROM unnest('{NULL, k}'::text[]) key, unnest('{NULL, 1 hour}'::interval[]) delay;
           SELECT pgwake.enqueue('r', 'failing', dedup_key => 'v', on_duplicate => 'replace');
           SELECT pgwake.settle(ids, '{7}', '{fail}', '{0}', '{oops}', NULL, NULL)
           FROM pgwake.claim_v2('r', false, 1, 0, 0, 'any', 7, 3600, 'old:1', 1, 1, false, NULL, NULL, NULL);
           SELECT pgwake.ack(14, 7), pgwake.fold_metrics('0');
           CREATE VIEW public.mine AS SELECT id, state, last_error FROM pgwake.tasks"#,
    );
    let read = |old: &mut Old| {
        // Ages grow between the two readings.
        ["pgwake.tasks", "pgwake.attempts", "pgwake.failures", "pgwake.groups", "pgwake.schedules", "public.mine"].map(
            |view| {
                old.value::<Vec<String>>(&format!(
                    "SELECT array_agg((to_jsonb(v) - 'age')::text ORDER BY v::text) FROM {view} v"
                ))
            },
        )
    };
    let counts = "SELECT string_agg(concat_ws(' ', queue, job, done, failed, dead, run_histogram), '; ' ORDER BY queue, job) \
                  FROM pgwake.job_metrics(NULL, NULL)";
    let (before, counts_before) = (read(&mut old), old.value::<String>(counts));
    old.broker.migrate().unwrap();
    for (before, after) in before.iter().flatten().zip(read(&mut old).iter().flatten()) {
        let is_kept = old.client.query_one("SELECT $1::text::jsonb <@ $2::text::jsonb", &[before, after]).unwrap();
        assert!(is_kept.get::<_, bool>(0), "{before}\nbecame\n{after}");
    }
    assert_eq!(before.map(|rows| rows.len()), read(&mut old).map(|rows| rows.len()));
    assert_eq!(old.value::<String>(counts), counts_before);
}

#[test]
fn roles_that_were_granted_by_hand_keep_their_kinds() {
    for dump in [FORMAT_1, FORMAT_2] {
        let mut old = Old::idle(dump);
        let [producer, worker, operator] =
            ["producer", "worker", "operator"].map(|kind| format!("{}_{kind}", old.name));
        old.execute(&format!(
            "CREATE ROLE {producer} LOGIN; CREATE ROLE {worker} LOGIN; CREATE ROLE {operator} LOGIN;
             GRANT USAGE ON SCHEMA pgwake TO {producer}, {worker}, {operator};
             GRANT INSERT ON pgwake.work, pgwake.message TO {producer};
             GRANT SELECT, INSERT, UPDATE, DELETE ON pgwake.work, pgwake.message, pgwake.finished TO {worker};
             GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA pgwake TO {operator}"
        ));
        old.broker.migrate().unwrap();
        let [producer, worker, operator] = [producer, worker, operator].map(|role| log_in(&old.name, &role));

        let id = producer.queue("q").unwrap().enqueue(NewTask::new("x").dedup_key("x")).unwrap().id();
        assert_eq!(producer.task(id).unwrap_err().sqlstate(), Some("42501"));
        fetch(&worker.queue("q").unwrap()).ack().unwrap();
        assert_eq!(worker.queue("q").unwrap().pause().unwrap_err().sqlstate(), Some("42501"));
        tour(&operator);
    }
}

#[test]
fn a_printed_upgrade_leaves_the_settings_of_its_transaction() {
    let mut old = Old::idle(FORMAT_1);
    let settings = "SELECT array_agg(name || '=' || setting ORDER BY name) FROM pg_settings";
    old.execute(
        "BEGIN; SELECT set_config(name, '1h', true) FROM pg_settings WHERE name ~ '^(lock|transaction)_timeout'",
    );
    let before: Vec<String> = old.value(settings);
    old.execute(&old.broker.migration_sql());
    assert_eq!((old.format(), old.value(settings)), (3, before));
}

#[test]
fn an_upgrade_leaves_the_same_objects_as_an_installation() {
    let objects = "SELECT array_agg(pg_describe_object(classid, objid, 0) ORDER BY pg_describe_object(classid, objid, 0)) \
                   FROM pg_depend WHERE refobjid = 'pgwake'::regnamespace";
    let [installed, upgraded @ ..] =
        ["", FORMAT_1, FORMAT_2, FORMAT_3].map(|dump| Old::upgraded(dump).value::<Vec<String>>(objects));
    upgraded.iter().for_each(|upgraded| assert_eq!(*upgraded, installed));
}

#[test]
fn a_dump_of_format_1_opens_and_its_tasks_finish() {
    finish_tasks(Old::upgraded(FORMAT_1));
}

#[test]
fn a_dump_of_format_2_opens_with_its_group_limits_and_schedule() {
    check_features(Old::upgraded(FORMAT_2));
}

#[test]
fn a_dump_of_format_3_opens_with_its_steps_and_its_run() {
    let old = Old::upgraded(FORMAT_3);
    let run = old.broker.run("run-batch").unwrap().unwrap();
    assert_eq!((run.total, run.done, run.failed), (2, 1, 1));
    old.broker.resolve("payment/ch_17", "paid").unwrap();
    let task = fetch(&old.broker.queue("flows").unwrap());
    let charge = task.step_bytes("charge", |_| Err::<Vec<u8>, _>(std::io::Error::other("it ran again"))).unwrap();
    let paid = task.step_wait_bytes("paid", "payment/ch_17", NEVER).unwrap();
    assert_eq!((&*charge, paid.as_deref()), (&b"ch_17"[..], Some(&b"paid"[..])));
    check_features(old);
}

/// `migrate` leaves a schema of the current format as it is, so an edit of the SQL would never reach its users.
#[test]
fn the_sql_of_the_latest_format_is_as_it_was_released() {
    // A dump adds column aliases to a standard SQL body, so those are left out.
    let functions = r#"SELECT array_agg(proname || ' ' || md5(regexp_replace(pg_get_functiondef(oid), ' AS ("[^"]*"|\w+)', '', 'g'))
                                        ORDER BY oid::regprocedure::text)
                       FROM pg_proc WHERE prokind = 'f' AND pronamespace = 'pgwake'::regnamespace"#;
    let [installed, released] = ["", FORMAT_3].map(|dump| Old::upgraded(dump).value::<Vec<String>>(functions));
    assert_eq!(installed, released, "changing a released schema needs a new format");
}

/// Checks a dump's group, limits and schedule, and then its tasks.
fn check_features(old: Old) {
    let broker = &old.broker;
    let queue = broker.queue("features").unwrap();
    assert_eq!(queue.limits().unwrap(), pgwake::Limits::new().concurrency(5));
    assert_eq!(Vec::from_iter(broker.schedules().unwrap().iter().map(|schedule| schedule.name())), ["nightly"]);
    let member = fetch(&queue);
    assert_eq!(
        (member.job_name(), member.tenant(), member.header("trace")),
        (Some("resize"), Some("acme"), Some("t1"))
    );
    assert!(queue.fetch_blocking(Duration::ZERO).unwrap().is_none());
    member.ack().unwrap();
    assert_eq!(fetch(&queue).payload(), b"follower");
    finish_tasks(old);
}

/// Checks a dump's task in each state, and runs them all.
fn finish_tasks(Old { broker, mut client, .. }: Old) {
    let (plain, keyed) = (broker.queue("plain").unwrap(), broker.keyed_queue("keyed").unwrap());

    // Each payload is the name of its task's state. The times are far off, so the states hold.
    for state in State::ALL {
        let pages = [plain.list(*state, 9, None).unwrap(), keyed.list(*state, 9, None).unwrap()];
        for page in pages {
            assert_eq!(Vec::from_iter(page.tasks().iter().map(|task| task.payload())), [state.as_str().as_bytes()]);
        }
    }
    let done = plain.list(State::Done, 1, None).unwrap().tasks()[0].id();
    assert_eq!(broker.wait(done, Duration::ZERO).unwrap(), Some(Outcome::Done(b"result".into())));
    assert!(!plain.enqueue(NewTask::new("again").dedup_key("done")).unwrap().is_new());
    assert!(plain.info().unwrap().is_paused());

    plain.resume().unwrap();
    assert_eq!((plain.retry_dead().unwrap(), keyed.retry_dead().unwrap()), (1, 1));
    let time_passes =
        "CREATE OR REPLACE FUNCTION pgwake.clock() RETURNS timestamptz RETURN clock_timestamp() + interval '101 years'";
    client.batch_execute(time_passes).unwrap();
    let last = [
        Worker::builder(&plain).run_until_empty(|_| Ok(())).unwrap(),
        Worker::builder(&keyed).run_until_empty(|_| Ok(())).unwrap(),
    ];
    assert_eq!(last.map(|snapshot| snapshot.count(pgwake::Ending::Done)), [4, 4]);
}
