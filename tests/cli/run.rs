//! `pgwake run` on a database that is named by its URL.

use std::io::Write;
use std::process::Stdio;

use rustix::process::Signal;

use crate::harness::{Cli, GATE, Terminal, run, start};
use crate::support::eventually;
use crate::support::proxy::Proxy;

fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines = Vec::from_iter(text.lines());
    lines.sort_unstable();
    lines
}

#[test]
fn each_job_starts_as_soon_as_its_input_arrives() {
    let cli = Cli::new();
    let mut running = start(cli.command("run -- echo got").stdin(Stdio::piped()));
    let mut input = running.child.stdin.take().unwrap();
    for line in ["a\n", "b\n"] {
        input.write_all(line.as_bytes()).unwrap();
        running.await_output(&format!("got {line}"));
    }
    drop(input);
    running.finish().exits(0).says("2 done");
    assert!(!cli.path(".pgwake").exists());
}

#[test]
fn a_failed_job_gets_one_attempt_is_named_and_runs_again_only_on_request() {
    let cli = Cli::new();
    let script = "echo $1 >> ran; [ $1 = good ] || [ -e fixed ] || exit 9";
    let attempt = |options| run(&mut cli.runner("good\nbad\n", options, script));
    attempt("").exits(3).says("1 done, 1 failed").says("  \"bad\": exit status 9").says("--retry-failed");
    attempt("").exits(3).says("0 done in").says("skipped 1 already").says("  \"bad\": exit status 9");
    assert_eq!(sorted_lines(&cli.await_file("ran")), ["bad", "good"]);
    attempt("--retry-failed --max-attempts 3 --retry-delay 0").exits(3).says("with 2 retries");
    cli.write("fixed", "");
    attempt("--retry-failed").exits(0).says("1 done");
    assert_eq!(sorted_lines(&cli.await_file("ran")), ["bad", "bad", "bad", "bad", "bad", "good"]);
}

#[test]
fn a_single_slot_claims_no_job_ahead_which_could_then_start_out_of_order() {
    let cli = Cli::new();
    let inputs = String::from_iter((1..=60).map(|number| format!("{number}\n")));
    let mut command = cli.runner(&inputs, "-j 1", &format!("[ $1 != 50 ] || {{ touch started; {GATE}; }}; echo $1"));
    let running = start(&mut command);
    cli.await_file("started");
    assert_eq!(cli.db.count("tasks WHERE convert_from(payload, 'UTF8')::int > 50 AND attempt = 0"), 10);
    cli.write("go", "");
    assert_eq!(running.finish().exits(0).stdout, inputs);
}

#[test]
fn a_halted_or_interrupted_run_resumes() {
    let cli = Cli::new();
    let script = format!("echo $1; [ $1 != bad ] || exit 1; [ $1 != slow ] || {{ touch started; {GATE}; }}");
    let command = |options: &str| cli.runner("a\nbad\nslow\nz\n", &format!("-j 1 {options}"), &script);
    assert_eq!(
        run(&mut command("--halt soon,fail=1")).exits(5).says("repeat the command to resume").stdout,
        "a\nbad\n"
    );
    let interrupted = start(&mut command("--grace 0"));
    cli.await_file("started");
    interrupted.signal(Signal::INT);
    assert_eq!(interrupted.finish().exits(5).says("1 interrupted").stdout, "a\nbad\n");
    cli.write("go", "");
    assert_eq!(run(&mut command("")).exits(3).says("skipped 1 ").stdout, "a\nbad\nslow\nz\n");
}

#[test]
fn after_a_kill_it_resumes_without_waiting_for_the_lease_or_spending_an_attempt() {
    let cli = Cli::new();
    let script = format!("[ $1 = quick ] || {{ touch started; {GATE}; }}; echo $1 $PGWAKE_ATTEMPT");
    let command = || cli.runner("quick\nslow\n", "-j 1 --lease 1h", &script);
    let killed = start(&mut command());
    let job_is_running = || cli.path("started").exists() && cli.db.count("tasks") == 1;
    eventually("only the slow job is left", job_is_running);
    killed.signal(Signal::KILL);
    let resumed = start(&mut command());
    cli.write("go", "");
    assert_eq!(resumed.finish().exits(0).says("skipped 1 ").stdout, "quick 1\nslow 1\n");
}

#[test]
fn inputs_that_arrive_during_an_outage_are_not_lost() {
    let cli = Cli::new();
    let proxy = Proxy::start(cli.db.server.port());
    let mut running = start(cli.command("run -- echo").env("DATABASE_URL", proxy.url()).stdin(Stdio::piped()));
    let mut input = running.child.stdin.take().unwrap();
    input.write_all(b"before\n").unwrap();
    running.await_output("before");
    eventually("the job is settled", || cli.db.count("tasks") == 0);
    proxy.refuse();
    input.write_all(b"during\n").unwrap();
    drop(input);
    running.await_message("waiting for the database");
    proxy.resume();
    assert_eq!(running.finish().exits(0).stdout, "before\nduring\n");
}

#[test]
fn placeholders_take_paths_apart_as_gnu_parallel_does() {
    let cli = Cli::new();
    let cases = [
        ["in/a.b.wav", "in/a.b", "a.b.wav", "in", "a.b"],
        ["a", "a", "a", ".", "a"],
        ["./a.x/b", "./a.x/b", "b", "./a.x", "b"],
        ["/a.x", "/a", "a.x", "/", "a"],
        ["a//b/", "a//b/", "", "a", ""],
        ["in/.rc", "in/", ".rc", "in", ""],
        ["{.}.x", "{.}", "{.}.x", ".", "{.}"],
    ];
    cli.write("inputs", cases.map(|case| case[0]).join("\n"));
    let printed = cli.ok("run -k --file inputs -- echo {}|{.}|{/}|{//}|{/.}");
    assert_eq!(Vec::from_iter(printed.lines()), cases.map(|case| case.join("|")));
}

#[test]
fn an_input_is_one_word_and_never_code_in_a_shells_script() {
    let cli = Cli::new();
    let input = b"a  b*; touch owned '$(touch owned)' \"`touch owned`\" \\\n\xff";
    cli.write("inputs", input);
    let script = r#"# it's a comment
        printf '<%s>' {} "{}" '{}' "$(printf %s {})" "$(printf %s '{/}')" > printed"#;
    for shell in ["sh -c", "nice bash -eo pipefail -c"] {
        run(cli.command(&format!("run -0 --file inputs -- {shell}")).arg(script)).exits(0);
        assert_eq!(std::fs::read(cli.path("printed")).unwrap(), [b"<", &input[..], b">"].concat().repeat(5));
    }
    for command in ["{}", "sh -c", "sh -c {}", "bash -c $(({}))", "fish -c x{}"] {
        cli.run(&format!("run -0 --file inputs -- {command}")).exits(2);
    }
    assert!(!cli.path("owned").exists());
}

#[test]
fn a_dry_run_creates_no_database_and_prints_what_a_shell_can_run() {
    let cli = Cli::new();
    cli.write("inputs", "it's.a\nb\nb\n");
    let dry_run = |words: &[&str]| {
        run(cli.command("run --dry-run --file inputs --").args(words).env_remove("DATABASE_URL")).exits(0).stdout
    };
    assert_eq!(dry_run(&["gzip"]), "gzip 'it'\\''s.a'\ngzip b\ngzip b\n");
    let script = dry_run(&["sh", "-c", "echo {.}"]);
    assert_eq!(run(cli.program("sh").args(["-c", &script])).exits(0).stdout, "it's\nb\nb\n");
    assert!(!cli.path(".pgwake").exists());
}

#[test]
fn a_job_reads_neither_the_inputs_nor_its_own_and_its_output_is_unchanged() {
    let cli = Cli::new();
    cli.write("inputs", "\u{feff}a\r\n\r\nb\r\n");
    let mut command = cli.command("run -j 1 -- sh -c");
    command.args(["cat; printf $1", "sh"]).stdin(std::fs::File::open(cli.path("inputs")).unwrap());
    assert_eq!(run(&mut command).exits(0).stdout, "ab");
}

#[test]
fn bad_input_is_refused_with_its_place() {
    let cli = Cli::new();
    cli.write("inputs", b"a\nb\xff\n");
    cli.run("run --file inputs -- true").exits(1).says("inputs: line 2");
    cli.write("inputs", ["a\n".repeat(5000).as_bytes(), b"\xff"].concat());
    let mut redirected = cli.command("run -- touch");
    run(redirected.stdin(std::fs::File::open(cli.path("inputs")).unwrap())).exits(1).says("line 5001");
    assert!(!cli.path("a").exists() && cli.db.broker.runs().unwrap().is_empty());
    cli.run("run --file missing -- true").exits(1).says("cannot read missing");
    run(&mut cli.runner(&"x".repeat(200_000), "", "true")).exits(3).says("the input is too long for an argument");
    Cli::unmigrated().run("run -- true").exits(1).says("migrate");
}

#[test]
fn a_terminal_shows_progress_with_an_estimate() {
    let cli = Cli::new();
    let terminal = Terminal::start(cli.runner("quick\nslow\nslower\n", "-j 1", &format!("[ $1 = quick ] || {GATE}")));
    terminal.await_text("1 done, 0 failed, 1 running, 2 left, ETA ");
    cli.write("go", "");
    assert!(terminal.finish(0).contains("pgwake: 3 done in "));
}

#[test]
fn a_rate_limits_the_starts_and_stays_with_the_run_until_it_is_fresh() {
    let cli = Cli::new();
    let command = |options: &str| cli.runner("a\nb\nc\n", &format!("-j 3 {options}"), "echo $1");
    let limited = start(&mut command("--rate 2/1h"));
    limited.await_output("a\n");
    limited.await_output("b\n");
    limited.signal(Signal::TERM);
    limited.finish().exits(5).says("2 done");

    let resumed = start(&mut command(""));
    resumed.await_message("limited to 2 jobs in 1h");
    eventually("the last job waits", || cli.db.count("tasks WHERE attempt = 0") == 1);
    drop(resumed);
    run(&mut command("--fresh")).exits(0).says("3 done");
}
