//! Release 0.1.0's data, library, command and SQL calls on today's format.

use crate::harness::Database;
use crate::harness::Release::{New, Old};

/// Every column of release 0.1.0's view, for every task. The due time of a task that has a lease, live or ended, is
/// left out: format 2 shows the end of a lease that ran out, where format 1 showed the first due time.
const TASKS: &str = "
    SELECT array_agg(ROW(id, queue, key, state, attempt, max_attempts, priority, payload, result, last_error, dedup_key,
                         keep, created_at, finished_at,
                         CASE WHEN state <> 'running' AND queue !~ 'abandoned|exhausted' THEN due_at END)::text ORDER BY id)
    FROM pgwake.tasks";

#[test]
fn tasks_in_every_state_survive_the_migration_and_either_release_finishes_them() {
    for release in [Old, New] {
        let database = Database::new();
        let mut writer = database.start(Old, "write-states");
        writer.await_total("holding", 1);
        let states: i64 = database.value("SELECT count(DISTINCT (state, key IS NULL)) FROM pgwake.tasks");
        assert_eq!(states, 2 * 6);
        let before: Vec<String> = database.value(TASKS);
        database.migrate();
        assert_eq!(database.value::<Vec<String>>(TASKS), before);
        writer.finish();
        database.start(release, "check-states").finish();
    }
}

#[test]
fn claims_are_settled_by_calls_that_waited_for_the_migration() {
    let database = Database::new();
    let mut writer = database.start(Old, "write-states");
    writer.await_total("holding", 1);
    database.migrate_while_calls_wait(|| writer.proceed(), &[".settle("]);
    writer.finish();
    database.start(New, "check-states").finish();
}

#[test]
fn every_call_of_the_old_library_works_on_the_new_format_and_in_the_new_library() {
    let database = Database::new();
    database.start(Old, "every-call").finish();
    database.migrate();
    for release in [Old, New] {
        database.start(release, "every-call").finish();
    }
    let mut writer = database.start(Old, "write-states");
    writer.await_total("holding", 1);
    writer.finish();
    database.start(Old, "check-states").finish();
}

#[test]
fn the_old_command_works_on_the_new_format() {
    let database = Database::new();
    let run = |role: &str, arguments: &str| database.old_command(role, arguments);
    let kept = run("producer", "enqueue jobs hello --keep 1h --dedup-key {}").trim().to_owned();
    let listed = run("operator", "list jobs --json");
    database.migrate();
    run("producer", "migrate");
    assert_eq!(run("operator", "list jobs --json"), listed);
    assert_eq!(run("producer", "enqueue jobs hello --dedup-key {}").trim(), kept);
    run("worker", "work jobs --until-empty -- echo {}");
    assert_eq!(run("worker", &format!("wait {kept}")), "hello\n");

    run("producer", "enqueue jobs first second --key k");
    assert_eq!(run("worker", "work jobs --keyed --until-empty -- echo {}"), "first\nsecond\n");
    let later = run("producer", "enqueue jobs later --delay 1h").trim().to_owned();
    run("operator", "pause jobs");
    let stats = run("operator", "stats jobs --json");
    assert!(stats.contains(r#""scheduled":1"#) && stats.contains(r#""paused":true"#), "{stats}");
    run("operator", "resume jobs");
    run("operator", &format!("cancel {later}"));
    assert!(run("operator", &format!("show {later} --json")).contains(r#""state":"cancelled""#));
    assert!(run("operator", "retry --queue jobs --json").contains(r#""count":0"#));
    assert!(run("operator", "purge jobs --yes --json").contains(r#""count":2"#));
    run("operator", "doctor");
}

#[test]
fn old_sql_calls_and_the_objects_that_users_built_on_them_keep_working() {
    let database = Database::new();
    database.execute(
        "CREATE VIEW public.waiting AS SELECT * FROM pgwake.tasks WHERE state = 'ready';
         CREATE FUNCTION public.send(text) RETURNS bigint RETURN pgwake.enqueue('sql', $1, dedup_key => $1);
         CREATE FUNCTION public.send_bytes() RETURNS bigint RETURN pgwake.enqueue('keyed', 'bytes'::bytea, key => 'k');
         CREATE TABLE public.account (email text);
         CREATE FUNCTION public.welcome() RETURNS trigger LANGUAGE plpgsql
             AS 'BEGIN PERFORM pgwake.enqueue(''sql'', NEW.email); RETURN NULL; END';
         CREATE TRIGGER welcome AFTER INSERT ON public.account FOR EACH ROW EXECUTE FUNCTION public.welcome();
         GRANT INSERT ON public.account TO producer",
    );
    let mut producer = database.client("producer");
    // All eleven arguments by position, as a driver without named arguments passes them.
    let positional = "SELECT pgwake.enqueue('sql', $1::text, NULL, NULL, NULL, 0, 3, NULL, NULL, '1 hour', true)";
    let positional = producer.prepare(positional).unwrap();
    let mut enqueue_all = |round: &str| -> i64 {
        let calls = format!(
            "SELECT public.send('{round}'), public.send('{round}'), public.send_bytes();
             SELECT pgwake.enqueue('sql', 'literal'), pgwake.enqueue(payload => 'named', queue => 'sql', notify => false);
             INSERT INTO public.account VALUES ('ann@example.com')"
        );
        producer.batch_execute(&calls).unwrap();
        producer.query_one(&positional, &[&round]).unwrap().get(0)
    };
    let before = enqueue_all("before");
    database.migrate();
    let after = enqueue_all("after");
    assert_eq!(database.value::<i64>("SELECT count(*) FROM public.waiting"), 2 * 6);

    let cancel = "SELECT pgwake.cancel($1) AND pgwake.cancel($2)";
    assert!(database.client("operator").query_one(cancel, &[&before, &after]).unwrap().get::<_, bool>(0));
    let queue = database.builder("worker").connect().unwrap().queue("sql").unwrap();
    let last = pgwake::Worker::builder(&queue).run_until_empty(|_| Ok(())).unwrap();
    assert_eq!(last.count(pgwake::Ending::Done), 2 * 4);
}
