//! `enqueue`, from arguments and from files.

use std::io::Write;
use std::process::Stdio;
use std::time::{Duration, SystemTime};

use pgwake::{MAX_PAYLOAD_BYTES, NewTask, State};
use serde_json::json;

use crate::harness::{Cli, Terminal, run, start};
use crate::support::eventually;
use crate::support::proxy::{Fault, Proxy};

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

#[test]
fn each_payload_is_a_task_whose_id_is_printed() {
    let cli = Cli::new();
    let printed = cli.ok("enqueue q one two -- -3");
    let payloads = Vec::from_iter(printed.lines().map(|id| cli.task(id.parse().unwrap()).payload().to_vec()));
    assert_eq!(payloads, [&b"one"[..], b"two", b"-3"]);
}

#[test]
fn options_reach_the_tasks_of_arguments_and_of_files() {
    let cli = Cli::new();
    cli.write("file", "x");
    for source in ["x", "--file file"] {
        let task =
            cli.task(cli.enqueue(&format!("{source} --delay 5m --priority -2 --max-attempts 3 --key k --keep 1h")));
        assert_eq!(
            (task.state(), task.priority(), task.max_attempts(), task.key()),
            (State::Scheduled, -2, 3, Some("k"))
        );
        assert_eq!(task.due_at(), Some(task.created_at() + Duration::from_secs(300)));
    }
    assert_eq!(cli.db.count("tasks WHERE keep = '1 hour'"), 2);
}

#[test]
fn a_time_is_local_unless_it_has_an_offset() {
    let cli = Cli::new();
    let at = |time: &str| run(cli.command("enqueue q x --at").arg(time).env("TZ", "CET-1CEST,M3.5.0,M10.5.0/3"));
    for time in ["2100-01-01T00:00:00Z", "2099-12-31 19:00-05:00", "2100-01-01 01:00", "2100-01-01T02:00[+02:00]"] {
        let task = cli.task(at(time).exits(0).stdout.trim().parse().unwrap());
        assert_eq!(task.due_at(), Some(SystemTime::UNIX_EPOCH + Duration::from_secs(4_102_444_800)), "{time}");
    }
    at("2031-03-30 02:30").exits(2).says("add an offset");
    at("01/02/2031").exits(2).says("write a time such as");
}

#[test]
fn a_dedup_key_names_one_task_unless_it_holds_the_payload() {
    let cli = Cli::new();
    let id = cli.enqueue("a --dedup-key job-a");
    assert_eq!(cli.run("enqueue q other --dedup-key job-a --json").exits(0).json(), [json!({"id": id, "new": false})]);
    cli.write("file", "a\nb\nb\n");
    cli.run("enqueue q --file file --dedup-key job-{}").exits(0).says("skipped 2 tasks");
    cli.run("enqueue q c d --dedup-key one").exits(2).says("put {} in it");
    cli.write("file", format!("e\n{}", "f".repeat(256)));
    cli.run("enqueue q --file file --dedup-key {}").exits(1).says("line 2: the dedup key");
    assert_eq!(cli.payloads(), [b"a", b"b"]);
}

#[test]
fn files_as_editors_save_them_give_the_same_tasks() {
    let cli = Cli::new();
    let windows = "\u{feff}naïve 🦀\r\n two\r\n";
    for file in [
        "naïve 🦀\n two\n".into(),
        "naïve 🦀\n two".into(),
        "\n\nnaïve 🦀\r\n\r\n \t\n two\n\n".into(),
        "\u{feff}naïve 🦀\n\u{feff} two\n".into(),
        windows.into(),
        utf16(windows, u16::to_le_bytes),
        utf16(windows, u16::to_be_bytes),
    ] {
        cli.write("file", &file);
        let printed = run(cli.command("enqueue q --file -").stdin(std::fs::File::open(cli.path("file")).unwrap()));
        assert_eq!((printed.stdout.lines().count(), &*printed.stderr), (2, ""), "{file:?}");
        assert_eq!(cli.payloads(), ["naïve 🦀".as_bytes(), b" two"], "{file:?}");
        cli.db.queue().purge(State::Ready).unwrap();
    }
}

#[test]
fn trailing_spaces_are_kept_and_pointed_out() {
    let cli = Cli::new();
    cli.write("file", "a\n  \nb \r\nc \n");
    cli.run("enqueue q --file file").exits(0).says("first on line 3");
    assert_eq!(cli.payloads(), [&b"a"[..], b"b ", b"c "]);
}

#[test]
fn records_split_at_nul_keep_their_bytes() {
    let cli = Cli::new();
    cli.write("file", b"\xff\xfea\r\nb\0\0 \0last");
    cli.ok("enqueue q --file file -0");
    assert_eq!(cli.payloads(), [&b"\xff\xfea\r\nb"[..], b" ", b"last"]);
}

#[test]
fn a_bad_line_is_refused_by_its_number_and_nothing_is_enqueued() {
    let cli = Cli::new();
    let after_a_chunk = |line: &[u8]| ["x\n\n".repeat(5001).as_bytes(), line].concat();
    for (file, complaint) in [
        (after_a_chunk(b"caf\xe9\n"), "line 10003: it is not UTF-8"),
        (b"\xef\xbb\xbfok\ncaf\xe9".into(), "line 2: it is not UTF-8"),
        (utf16("no mark\n", u16::to_le_bytes), "line 1: it is not text"),
        ([utf16("\u{feff}ok\n", u16::to_le_bytes), vec![0, 0xd8]].concat(), "line 2: it is not valid UTF-16"),
        (b"old\rmac\r".into(), "line 1: it holds a carriage return"),
        ([&b"ok\n"[..], &vec![b'x'; MAX_PAYLOAD_BYTES + 100]].concat(), "line 2: it is over the limit of 64 MiB"),
    ] {
        cli.write("file", file);
        let ended = cli.run("enqueue q --file file").exits(1).says("nothing was enqueued").says(complaint);
        assert_eq!((&*ended.stdout, cli.db.count("tasks")), ("", 0));
    }
    cli.run("enqueue q --file missing").exits(1).says("cannot read missing");
}

#[test]
fn a_file_takes_little_memory_and_counts_only_once_it_has_ended() {
    let cli = Cli::new();
    let mut enqueue = start(cli.command("enqueue q --file -").stdin(Stdio::piped()));
    let (mut input, line) = (enqueue.child.stdin.take().unwrap(), "x".repeat(40_000) + "\n");
    (0..2000).for_each(|_| input.write_all(line.as_bytes()).unwrap());
    assert!(enqueue.peak_mebibytes() < 50);
    assert_eq!(cli.db.count("tasks"), 0);
    drop(input);
    assert_eq!((enqueue.finish().exits(0).stdout.lines().count(), cli.db.count("tasks")), (2000, 2000));
}

#[test]
fn a_terminal_gets_a_progress_bar() {
    let cli = Cli::new();
    cli.write("file", "a\nb\n");
    assert!(Terminal::start(cli.command("enqueue q --file file")).finish(0).contains("] 100%"));
}

#[test]
fn a_files_commit_waits_for_its_flush_whatever_the_default() {
    let cli = Cli::new();
    cli.db.execute(
        "ALTER TABLE pgwake.work ADD COLUMN settings text
         DEFAULT concat(current_setting('synchronous_commit'), ', ', current_setting('transaction_isolation'))",
    );
    cli.write("file", "x");
    let defaults = "-c synchronous_commit=off -c default_transaction_isolation=serializable";
    run(cli.command("enqueue q --file file").env("PGOPTIONS", defaults)).exits(0);
    assert_eq!(cli.db.value::<String>("SELECT settings FROM pgwake.work"), "on, read committed");
}

#[test]
fn a_job_headers_a_tenant_and_an_expiry_reach_the_tasks() {
    let cli = Cli::new();
    cli.write("file", "x");
    for source in ["x", "--file file", "x --key k"] {
        cli.enqueue(&format!("{source} --job mail --header a=b=c --header empty= --tenant acme --expires-in 1h"));
    }
    let wanted = r#"tasks WHERE job = 'mail' AND headers::jsonb = '{"a": "b=c", "empty": ""}' AND tenant = 'acme'
                    AND expires_at = created_at + '1 hour'"#;
    assert_eq!(cli.db.count(wanted), 3);
    cli.enqueue("x --expires-at 2100-01-01T00:00:00Z");
    assert_eq!(cli.db.count("tasks WHERE expires_at = '2100-01-01 00:00Z'"), 1);
}

#[test]
fn a_duplicate_can_replace_the_waiting_task() {
    let cli = Cli::new();
    let id = cli.enqueue("old --dedup-key d --delay 1h");
    let ended = cli.run("enqueue q new --dedup-key d --on-duplicate replace --delay 2d --max-delay 1d --json").exits(0);
    assert_eq!(ended.json(), [json!({"id": id, "new": false, "replaced": true})]);
    let task = cli.task(id);
    assert_eq!((task.payload(), task.due_at()), (&b"new"[..], Some(task.created_at() + Duration::from_secs(86_400))));
    cli.run("enqueue q newer --dedup-key d --on-duplicate Replace").exits(0).says("replaced 1 task");
}

#[test]
fn options_that_cannot_work_are_usage_errors() {
    let cli = Cli::new();
    for (options, complaint) in [
        ("--header s3cret", "NAME=VALUE"),
        ("--header =s3cret", "NAME=VALUE"),
        ("--on-duplicate replace", "--dedup-key"),
        ("--dedup-key d --on-duplicate keep --max-delay 1s", "needs --on-duplicate replace"),
        ("--dedup-key d --on-duplicate replace --key k", "cannot be combined"),
        ("--dedup-key d --on-duplicate replace --after-group 1", "cannot be combined"),
        ("--expires-in 1s --expires-at 2100-01-01T00:00:00Z", "cannot be used with"),
        ("--group first", "not a group id"),
    ] {
        assert!(!cli.run(&format!("enqueue q x {options}")).exits(2).says(complaint).stderr.contains("s3cret"));
    }
    assert_eq!(cli.db.count("tasks"), 0);
}

#[test]
fn an_input_with_no_tasks_says_so() {
    let cli = Cli::new();
    for (content, flags) in [("", ""), ("\u{feff}\r\n \n", "--json"), ("\0", "-0")] {
        cli.write("file", content);
        assert_eq!(cli.run(&format!("enqueue q -f file {flags}")).exits(0).says("file holds no tasks").stdout, "");
    }
    cli.run("enqueue q -f -").exits(0).says("standard input holds no tasks");
}

#[test]
fn json_whose_lines_are_not_its_items_is_refused() {
    let cli = Cli::new();
    for (name, content, complaint) in [
        ("file", "\u{feff}[\r\n  {\"a\": 1},\r\n\r\n  {\"a\": 2}\r\n]\r\n", "it is a JSON array"),
        ("file", "[\"a\",\n \"b\"]", "it is a JSON array"),
        ("file.json", "[1, 2]\n", "it is a JSON array"),
        ("file", "{\n  \"a\": 1\n}\n{\n  \"a\": 2\n}\n", "JSON that spans lines"),
    ] {
        cli.write(name, content);
        cli.run(&format!("enqueue q -f {name}")).exits(1).says("nothing was enqueued").says(complaint).says("jq -c");
    }
    assert_eq!(cli.db.count("tasks"), 0);
    for content in
        ["[1, 2]\n[3]\n", "{\"a\": 1}\n{\"a\": 2}", "[INFO] up\n[WARN] down", "[1] first\n[2] second", "[\nx"]
    {
        cli.write("file.json", content);
        let ended = cli.run("enqueue q -f file.json").exits(0);
        assert_eq!((ended.stdout.lines().count(), &*ended.stderr), (2, ""), "{content}");
    }
    cli.write("file", "[1, 2]");
    assert_eq!(cli.run("enqueue q -f file").exits(0).says("becomes one task").stdout.lines().count(), 1);
}

/// Waits until `count` sessions of this test wait for locks.
fn await_blocked(cli: &Cli, count: i64) {
    let name = &cli.db.schema;
    let sql = format!(
        "SELECT count(*) FROM pg_stat_activity WHERE application_name ^@ '{name} ' AND wait_event_type = 'Lock'"
    );
    eventually("the enqueues are blocked", || cli.db.value::<i64>(&sql) == count);
}

#[test]
fn two_files_with_the_same_dedup_keys_in_opposite_order_do_not_deadlock() {
    let cli = Cli::new();
    let lines = Vec::from_iter((0..5002).map(|n| format!("{n}\n")));
    cli.write("up", lines.concat());
    cli.write("down", String::from_iter(lines.iter().rev().map(String::as_str)));
    // The keys that both first chunks share are already taken, so each of those chunks can finish.
    let shared = (2..5000).map(|n| NewTask::new("x").dedup_key(n.to_string()));
    cli.db.queue().enqueue_many(shared).unwrap();
    let mut gate = cli.db.client();
    cli.db.execute_in(&mut gate, "BEGIN; LOCK pgwake.work IN SHARE MODE");
    // With this timeout the server would not end a deadlock, so a retry cannot hide one.
    let loads = ["up", "down"].map(|file| {
        let mut command = cli.command(&format!("enqueue q -f {file} --dedup-key {{}}"));
        start(command.env("PGAPPNAME", &cli.db.schema).env("PGOPTIONS", "-c deadlock_timeout=1h"))
    });
    await_blocked(&cli, 2);
    gate.batch_execute("COMMIT").unwrap();
    let [up, down] = loads.map(|load| load.finish().exits(0).stdout);
    assert!(up.lines().eq(down.lines().rev()));
    assert_eq!(cli.db.count("tasks"), 5002);
}

#[test]
fn two_bulk_enqueues_with_the_same_dedup_keys_in_opposite_order_do_not_deadlock() {
    let cli = Cli::new();
    let task = |key| NewTask::new("x").dedup_key(key);
    let broker = cli.db.builder_at(&format!("{}?application_name={}", cli.db.server.url(), cli.db.schema));
    let (broker, mut holder) = (broker.connect().unwrap(), cli.db.client());
    let mut gate = holder.transaction().unwrap();
    cli.db.queue().enqueue_in(&mut gate, task("m")).unwrap();
    let enqueue = |keys: [&'static str; 3]| {
        broker.queue("q").unwrap().enqueue_many_in(&mut broker.open_client().unwrap(), keys.map(task)).unwrap()
    };
    std::thread::scope(|scope| {
        scope.spawn(|| enqueue(["a", "m", "z"]));
        scope.spawn(|| enqueue(["z", "m", "a"]));
        await_blocked(&cli, 2);
        gate.rollback().unwrap();
    });
    assert_eq!(cli.db.count("tasks"), 3);
}

#[test]
fn a_file_that_loses_a_deadlock_is_sent_again_and_its_ids_are_printed_once() {
    let cli = Cli::new();
    cli.db.execute(
        "CREATE SEQUENCE pgwake.inserts;
         CREATE FUNCTION pgwake.lose() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             IF nextval('pgwake.inserts') = 2 THEN RAISE deadlock_detected; END IF; RETURN NULL; END $$;
         CREATE TRIGGER lose AFTER INSERT ON pgwake.work EXECUTE FUNCTION pgwake.lose()",
    );
    cli.write("file", "x\n".repeat(5001));
    assert_eq!((cli.ok("enqueue q -f file").lines().count(), cli.db.count("tasks")), (5001, 5001));
    assert_eq!(cli.db.value::<i64>("SELECT last_value FROM pgwake.inserts"), 4);
}

#[test]
fn no_transaction_is_open_while_the_input_is_awaited() {
    let cli = Cli::new();
    let mut command = cli.command("enqueue q -f -");
    command.env("PGAPPNAME", &cli.db.schema).env("PGOPTIONS", "-c idle_in_transaction_session_timeout=100ms");
    let mut enqueue = start(command.stdin(Stdio::piped()));
    let mut input = enqueue.child.stdin.take().unwrap();
    // This is more than a pipe holds, so the command is reading by the time that the write returns.
    input.write_all(("x".repeat(100_000) + "\n").repeat(30).as_bytes()).unwrap();
    let sql = format!("SELECT count(xact_start) FROM pg_stat_activity WHERE application_name ^@ '{} '", cli.db.schema);
    assert_eq!(cli.db.value::<i64>(&sql), 0);
    std::thread::sleep(Duration::from_millis(300));
    drop(input);
    assert_eq!(enqueue.finish().exits(0).stdout.lines().count(), 30);
}

#[test]
fn a_lost_connection_is_reported_with_one_outcome() {
    let cli = Cli::new();
    let proxy = Proxy::start(cli.db.server.port());
    cli.write("file", "x");
    let lose_reply_to = |text: &str| {
        proxy.trap(text, Fault::LoseReply);
        run(cli.command("enqueue q -f file").env("DATABASE_URL", proxy.url())).exits(1)
    };
    let before = lose_reply_to(".enqueue_").says("nothing was enqueued");
    assert!(!before.stderr.contains("commit") && cli.db.count("tasks") == 0, "{before:?}");
    let after = lose_reply_to("COMMIT\0").says("all of the tasks were enqueued or none");
    assert!(!after.stderr.contains("nothing") && cli.db.count("tasks") == 1, "{after:?}");
}
