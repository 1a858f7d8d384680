//! The options that `work` and `run` share, tested through `work`.

use serde_json::{Value, json};

use crate::harness::{Cli, GATE, run, start};
use crate::support::eventually;

#[test]
fn work_has_every_placeholder_and_a_payload_is_never_code() {
    let cli = Cli::new();
    let id = cli.enqueue("a/b.c");
    let printed = cli.ok("work q --until-empty -- echo {} {.} {/} {//} {/.} {1} {#} {%}");
    assert_eq!(printed, format!("a/b.c a/b b.c a b a/b.c {id} 1\n"));
    cli.db.queue().enqueue("$(touch owned); touch owned").unwrap();
    let ended = run(cli.command("work q --until-empty -- sh -c").arg("echo {}")).exits(0);
    assert_eq!((&*ended.stdout, cli.path("owned").exists()), ("$(touch owned); touch owned\n", false));
}

#[test]
fn a_wrapper_that_drops_the_environment_does_not_drop_the_input() {
    let cli = Cli::new();
    for script in ["/bin/rm -r cache/{}", "/bin/rm -r cache/$1"] {
        ["cache/old", "cache/precious"].iter().for_each(|name| std::fs::create_dir_all(cli.path(name)).unwrap());
        cli.write("inputs", "old\n");
        run(cli.command("run --file inputs -- env -i /bin/sh -c").arg(script)).exits(0);
        assert_eq!((cli.path("cache/old").exists(), cli.path("cache/precious").exists()), (false, true), "{script}");
    }
}

#[test]
fn no_two_running_jobs_have_the_same_slot() {
    let cli = Cli::new();
    cli.db.queue().enqueue_many(["x"; 30]).unwrap();
    // Each job holds its slot's directory, and the first three wait until all three slots are in use.
    let script =
        "mkdir {%} && touch seen$PGWAKE_SLOT || exit; until [ -e seen1 -a -e seen2 -a -e seen3 ]; do sleep 0.02; done
                  rmdir {%}";
    run(&mut cli.worker("-j 3 --until-empty", script)).exits(0).says("30 done in");
    assert!(!cli.path("seen4").exists());
}

#[test]
fn a_parent_that_ignores_sigchld_does_not_hide_exit_statuses() {
    let cli = Cli::new();
    cli.ok("enqueue q 0 7 --max-attempts 1");
    let worker = cli.worker("--until-empty", "exit $1");
    run(&mut cli.wrapped("env --ignore-signal=CHLD", &worker)).exits(3).says("1 done, 1 dead").says("exit status 7");
}

#[test]
fn a_dry_run_prints_the_commands_and_claims_nothing() {
    let cli = Cli::new();
    cli.db.queue().enqueue_many(["plain", "it's $here"]).unwrap();
    assert_eq!(cli.ok("work q --dry-run -- touch {}"), "touch plain\ntouch 'it'\\''s $here'\n");
    assert_eq!(cli.db.count("tasks WHERE attempt = 0"), 2);
    assert!(!cli.path("plain").exists());
}

#[test]
fn a_tag_starts_every_line_of_both_streams() {
    let cli = Cli::new();
    for options in ["", "--group", "-k"] {
        cli.db.queue().enqueue("a\nb").unwrap();
        let mut worker = cli.worker(&format!("--until-empty --tag {options}"), r"printf '1\n\n2'; echo 3 >&2");
        assert_eq!(run(&mut worker).exits(0).says("a\\nb\t3\n").stdout, "a\\nb\t1\na\\nb\t\na\\nb\t2\n");
    }
}

#[test]
fn grouped_output_is_not_interleaved() {
    let cli = Cli::new();
    cli.ok("enqueue q a b");
    let script = format!("yes $1 | head -n 50000; touch $1; {GATE}; echo $1");
    let worker = start(&mut cli.worker("-j 2 --group --until-empty", &script));
    drop((cli.await_file("a"), cli.await_file("b")));
    cli.write("go", "");
    let (printed, [a, b]) = (worker.finish().exits(0).stdout, ["a\n", "b\n"].map(|line| line.repeat(50_001)));
    assert!(printed == a.clone() + &b || printed == b + &a);
}

#[test]
fn kept_order_waits_for_slow_and_retried_jobs_but_not_for_the_end() {
    let cli = Cli::new();
    cli.ok("enqueue q 1 2 3 4 5");
    let script = format!(
        "case $1$PGWAKE_ATTEMPT in 11) until [ -e 4 ]; do sleep 0.02; done;; 21) exit 1;; 51) {GATE};; esac
         printf $1; touch $1"
    );
    let worker = start(&mut cli.worker("-j 3 --keep-order --retry-delay 300ms --until-empty", &script));
    worker.await_output("1234");
    cli.write("go", "");
    assert_eq!(worker.finish().exits(0).stdout, "12345");
}

#[test]
fn halt_starts_no_job_after_the_last_allowed_failure() {
    let cli = Cli::new();
    cli.ok("enqueue q 0 1 0 1 0 --max-attempts 1");
    run(&mut cli.worker("--halt soon,fail=2", "exit $1"))
        .exits(5)
        .says("halting: 2 jobs failed")
        .says("2 done, 2 dead");
    assert_eq!(cli.db.count("tasks WHERE state = 'ready' AND attempt = 0"), 1);
}

#[test]
fn halt_lets_running_jobs_finish_unless_it_is_now() {
    for (halt, status, summary) in [("soon,fail=1", 3, "1 done, 1 dead"), ("now,fail=1", 5, "1 dead, 1 given back")] {
        let cli = Cli::new();
        cli.ok("enqueue q slow bad --max-attempts 1");
        let script =
            format!("touch $1; [ $1 = slow ] && {GATE} && exit; until [ -e slow ]; do sleep 0.02; done; false");
        let worker = start(&mut cli.worker(&format!("-j 2 --grace 0 --halt {halt}"), &script));
        eventually("one job fails", || cli.db.count("tasks WHERE state = 'dead'") == 1);
        if status == 3 {
            cli.write("go", "");
        }
        worker.finish().exits(status).says(summary);
    }
}

#[test]
fn an_exit_status_can_forbid_a_retry_and_others_wait_the_retry_delay() {
    let cli = Cli::new();
    let [refused, _] = ["65", "1"].map(|status| cli.enqueue(status));
    let _worker = start(&mut cli.worker("--no-retry-on 64,65 --retry-delay 2h", "exit $1"));
    eventually("the retry is put off", || {
        cli.db.count("tasks WHERE state = 'scheduled' AND due_at > now() + interval '119 minutes'") == 1
    });
    assert_eq!((cli.task(refused).state(), cli.task(refused).attempt()), (pgwake::State::Dead, 1));
}

#[test]
fn the_logs_keep_every_attempt_under_names_that_no_input_affects() {
    let cli = Cli::new();
    let id = cli.enqueue("../escape --max-attempts 2");
    let options = "--until-empty --retry-delay 0 --log-dir logs/all --joblog jobs";
    run(&mut cli.worker(options, "echo out $PGWAKE_ATTEMPT; echo error >&2; exit 7")).exits(3);
    cli.ok("retry --queue q");
    run(&mut cli.worker(options, "echo again")).exits(0);

    let records =
        Vec::from_iter(cli.await_file("jobs").lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    let field = |name: &str| Value::from_iter(records.iter().map(|record| record[name].clone()));
    assert_eq!(field("outcome"), json!(["failed", "failed", "done"]));
    assert_eq!(field("exit_status"), json!([7, 7, 0]));
    assert_eq!(field("input"), json!(["../escape", "../escape", "../escape"]));
    assert_eq!(field("stdout"), json!(["1", "2", "1-2"].map(|attempt| format!("logs/all/{id}.{attempt}.stdout"))));
    let read = |name: &str| Vec::from_iter(records.iter().map(|record| cli.await_file(record[name].as_str().unwrap())));
    assert_eq!(read("stdout"), ["out 1\n", "out 2\n", "again\n"]);
    assert_eq!(read("stderr"), ["error\n", "error\n", ""]);
    assert_eq!(std::fs::read_dir(cli.path("logs")).unwrap().count(), 1);
}

#[test]
fn a_log_that_cannot_be_written_stops_the_worker_and_spends_no_attempt() {
    let cli = Cli::new();
    cli.ok("enqueue q a b --max-attempts 1");
    run(&mut cli.worker("--joblog missing/jobs", "true")).exits(1).says("cannot open missing/jobs");
    run(&mut cli.worker("--log-dir logs", "rm -r logs")).exits(1).says("cannot write to logs").says("1 done");
    assert_eq!(cli.db.count("tasks WHERE state = 'ready' AND attempt = 0"), 1);
}
