//! The commands that look at queues and repair them.

use pgwake::{NewTask, State};
use serde_json::json;

use crate::harness::{Cli, Terminal, run, start, without_database};
use crate::support::db::{fetch, is_empty};
use crate::support::proxy::Proxy;

fn dead_task(cli: &Cli) -> i64 {
    let id = cli.enqueue("doomed --priority 9");
    fetch(&cli.db.queue()).fail_permanently("first line\nsecond line").unwrap();
    id
}

fn words(line: &str) -> String {
    Vec::from_iter(line.split_whitespace()).join(" ")
}

#[test]
fn stop_old_names_only_the_tasks_that_outlast_its_wait() {
    for (lease, wait, is_cut_off) in [("1 day", "0s", true), ("2 s", "1h", false)] {
        let cli = Cli::unmigrated();
        let server = pgwake::LocalServer::start(cli.path("old")).unwrap();
        let mut old = postgres::Client::connect(server.url(), postgres::NoTls).unwrap();
        old.batch_execute(include_str!("../formats/format_2.sql")).unwrap();
        let shorten = format!("UPDATE pgwake.work SET lease_until = now() + '{lease}' WHERE token IS NOT NULL");
        old.batch_execute(&shorten).unwrap();
        let command = cli.command(&format!("migrate --stop-old --wait {wait} --local old --schema pgwake"));
        let said = run(&mut without_database(command)).exits(0).says("has been migrated").stderr;
        let named = said.split_once("will run again when their leases end: ").and_then(|(_, ids)| ids.lines().next());
        assert_eq!(named, is_cut_off.then_some("4, 13"), "{said}");
    }
}

#[test]
fn migrate_installs_the_schema() {
    let cli = Cli::unmigrated();
    for command in ["enqueue q x", "enqueue q --file -", "work q -- true", "stats"] {
        cli.run(command).exits(1).says("pgwake migrate");
    }
    assert_eq!(cli.run("migrate").exits(0).says("has been migrated").stdout, "");
    assert!(!cli.run("migrate").exits(0).says("up to date").stderr.contains("migrated"));
    assert_eq!(cli.run("migrate --json").exits(0).json(), [json!({"schema": cli.db.schema})]);
    cli.enqueue("x");
}

#[test]
fn the_printed_migration_needs_no_server_and_works() {
    let cli = Cli::unmigrated();
    let proxy = Proxy::start(cli.db.server.port());
    let sql = run(cli.command("migrate --print").env("DATABASE_URL", proxy.url())).exits(0).stdout;
    assert_eq!(proxy.accepted(), 0);
    cli.db.client().batch_execute(&sql).unwrap();
    cli.enqueue("x");
}

#[test]
fn stats_has_a_row_for_each_queue() {
    let cli = Cli::new();
    dead_task(&cli);
    cli.ok("enqueue q a b c d");
    cli.ok("enqueue q e f --delay 1h");
    let _running = fetch(&cli.db.queue());
    cli.ok("pause idle");
    let table = Vec::from_iter(cli.ok("stats").lines().map(words));
    assert_eq!(
        table[..2],
        ["QUEUE BACKLOG AGE IN/S OUT/S RUNNING SCHEDULED DEAD PAUSED", "idle 0 - 0.0 0.0 0 0 0 yes"]
    );
    assert!(table[2].starts_with("q 3 ") && table[2].ends_with(" 1 2 1 no"), "{table:?}");

    let [row] = &cli.run("stats q --json").json()[..] else { panic!("one row was expected") };
    assert_eq!(["backlog", "running", "scheduled", "dead"].map(|field| row[field].as_u64().unwrap()), [3, 1, 2, 1]);
    assert!(["backlog_age_seconds", "add_rate", "dispatch_rate"].iter().all(|field| row[field].as_f64() > Some(0.0)));
    assert_eq!((&row["queue"], &row["paused"], row["time"].is_string()), (&json!("q"), &json!(false), true));
}

#[test]
fn a_watch_redraws_and_outlives_an_outage() {
    let cli = Cli::new();
    let proxy = Proxy::start(cli.db.server.port());
    let terminal = Terminal::start(cli.command("stats --watch"));
    let piped = start(cli.command("stats q --watch --json").env("DATABASE_URL", proxy.url()));
    terminal.await_text("\x1b[H\x1b[J");
    piped.await_output(r#""backlog":0"#);
    proxy.refuse();
    piped.await_message("describing");
    cli.ok("enqueue newcomer x");
    cli.enqueue("x");
    proxy.resume();
    terminal.await_text("newcomer");
    piped.await_output(r#""backlog":1"#);
}

#[test]
fn list_pages_through_the_chosen_states() {
    let cli = Cli::new();
    let dead = dead_task(&cli);
    cli.db.queue().enqueue_many((0..1100).map(|number| number.to_string())).unwrap();
    assert_eq!(cli.ok("list q").lines().count(), 1102);
    assert_eq!(cli.run("list q --state ready,scheduled --json").json().len(), 1100);
    assert_eq!(cli.run("list q --limit 3 --json").json().len(), 3);
    let row = format!(r"{dead} dead 1/10 - doomed first line\nsecond line");
    let table = Vec::from_iter(cli.ok("list q --state dead").lines().map(words));
    assert_eq!(table, ["ID STATE ATTEMPTS KEY PAYLOAD LAST ERROR", &row]);
}

#[test]
fn json_has_whole_payloads_as_text_or_hex() {
    let cli = Cli::new();
    let long = "€".repeat(3000);
    cli.db.queue().enqueue_many([NewTask::new(&long), NewTask::new([0xff, 0x01])]).unwrap();
    let tasks = cli.run("list q --json").json();
    let payloads = Vec::from_iter(tasks.iter().map(|task| (task["payload"].as_str(), task["payload_hex"].as_str())));
    assert_eq!(payloads, [(Some(&*long), None), (None, Some("ff01"))]);
}

#[test]
fn show_prints_one_task_in_full() {
    let cli = Cli::new();
    let id = dead_task(&cli);
    let sheet = cli.ok(&format!("show {id}"));
    assert!(sheet.ends_with("payload     doomed\nlast error  first line\n            second line\n"), "{sheet}");
    let mut task = cli.run(&format!("show {id} --json")).json().remove(0);
    for field in ["created_at", "finished_at"] {
        task[field].take().as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    }
    assert_eq!(task["attempts"].take()[0]["error"], "first line\nsecond line");
    let expected = json!({
        "id": id, "queue": "q", "key": null, "state": "dead", "attempt": 1, "max_attempts": 10, "priority": 9,
        "payload": "doomed", "payload_hex": null, "result": null, "result_hex": null,
        "last_error": "first line\nsecond line", "created_at": null, "due_at": null, "finished_at": null,
        "job": null, "headers": {}, "held_back": null, "tenant": null, "dedup_key": null, "expires_at": null, "group_id": null,
        "after_group": null, "worker": null, "started_at": null, "lease_until": null, "progress_count": null,
        "progress_note": null, "wait_reason": null, "attempts": null, "steps": [],
    });
    assert_eq!(task, expected);
    cli.run("show 999").exits(1).says("there is no task 999");
}

#[test]
fn retry_and_cancel_do_what_they_can_and_name_the_rest() {
    let cli = Cli::new();
    let [one, two, three] = [(); 3].map(|()| dead_task(&cli));
    cli.run(&format!("retry 999 {one}")).exits(1).says("task 999 is unknown or not dead");
    assert_eq!([one, two].map(|id| cli.task(id).state()), [State::Ready, State::Dead]);
    assert_eq!(cli.run("retry --queue q --json").exits(0).json(), [json!({"queue": "q", "count": 2})]);
    let printed = cli.run(&format!("cancel {two} 999 --json")).exits(1).json();
    assert_eq!(printed, [json!({"id": two, "cancelled": true}), json!({"id": 999, "cancelled": false})]);
    assert_eq!([two, three].map(|id| cli.task(id).state()), [State::Cancelled, State::Ready]);
}

#[test]
fn a_taken_dedup_key_does_not_keep_retry_from_the_other_tasks() {
    let cli = Cli::new();
    let (queue, task) = (cli.db.queue(), || pgwake::NewTask::new("x").dedup_key("same"));
    let blocked = queue.enqueue(task()).unwrap().id().get();
    fetch(&queue).fail_permanently("no").unwrap();
    let other = dead_task(&cli);
    queue.enqueue(task()).unwrap();
    cli.run(&format!("retry {blocked} {other}")).exits(1).says("dedup key");
    assert_eq!([blocked, other].map(|id| cli.task(id).state()), [State::Dead, State::Ready]);
}

#[test]
fn a_paused_queue_hands_out_nothing_until_it_is_resumed() {
    let cli = Cli::new();
    cli.enqueue("x");
    assert_eq!(cli.run("pause q --json").exits(0).json(), [json!({"queue": "q", "paused": true})]);
    assert!(is_empty(&cli.db.queue()));
    cli.ok("resume q");
    assert!(!is_empty(&cli.db.queue()));
}

#[test]
fn purge_asks_first_or_takes_yes() {
    let cli = Cli::new();
    dead_task(&cli);
    cli.ok("enqueue q running ready");
    cli.ok("enqueue q scheduled --delay 1h");
    cli.ok("enqueue other spared");
    let _running = fetch(&cli.db.queue());
    cli.run("purge q").exits(2).says("--yes");
    for (answer, status, left) in [("\n", 1, 5), ("y\n", 0, 4)] {
        let mut terminal = Terminal::start(cli.command("purge q --state dead"));
        terminal.await_text("Delete the dead tasks of queue \"q\" for good? [y/N]");
        terminal.type_in(answer);
        terminal.finish(status);
        assert_eq!(cli.db.count("tasks"), left);
    }
    cli.run("purge q --yes").exits(0).says("deleted 2 tasks");
    assert_eq!(cli.payloads(), [&b"running"[..], b"spared"]);
}

#[test]
fn reschedule_changes_waiting_tasks_and_names_the_others() {
    let cli = Cli::new();
    let id = cli.enqueue("x --delay 1h");
    assert_eq!(cli.run(&format!("reschedule {id} --priority -3 --json")).exits(0).json()[0]["rescheduled"], true);
    assert!(is_empty(&cli.db.queue()));
    cli.run(&format!("reschedule 999 {id}")).exits(1).says("task 999 is running, finished or unknown");
    assert_eq!(cli.db.count("tasks WHERE state = 'ready' AND priority = -3"), 1);
}
