//! `enqueue`, from arguments and from files.

use std::io::Write;
use std::process::Stdio;
use std::time::{Duration, SystemTime};

use pgwake::{MAX_PAYLOAD_BYTES, State};
use serde_json::json;

use crate::harness::{Cli, Terminal, run, start};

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
fn a_file_streams_and_counts_only_once_it_has_ended() {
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
