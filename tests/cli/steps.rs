//! Steps in shell jobs, `resolve`, and the steps in `show`.

use pgwake::{ErrorKind, State};

use crate::harness::{Cli, run};
use crate::support::NEVER;
use crate::support::db::fetch;

/// Each of its three steps fails once, which is more failures than two attempts allow unless they count in a row.
const FLOW: &str = r#"set -e
    for part in a b c; do
        out=$(pgwake step part -- sh -c 'echo $1 $PGWAKE_STEP_KEY >> calls; [ -e $1 ] || { touch $1; exit 7; }; echo made $1' sh $part)
        all="$all$out,"
    done
    echo "$all" > all"#;

#[test]
fn a_job_goes_on_from_the_step_that_failed() {
    for is_run in [false, true] {
        let cli = Cli::new();
        let mut command =
            if is_run { cli.runner("x\n", "--max-attempts 2", FLOW) } else { cli.worker("--until-empty", FLOW) };
        if !is_run {
            cli.enqueue("x --max-attempts 2");
        }
        // The job must find the worker's database although only flags name it.
        let flags = ["--database-url".into(), cli.db.server.url(), "--schema".into(), cli.db.schema.clone()];
        let words = Vec::from_iter(command.get_args().map(ToOwned::to_owned));
        command = cli.command("");
        command.args(flags).args(words).env_remove("DATABASE_URL").env_remove("PGWAKE_SCHEMA");
        let job = crate::harness::start(&mut command);
        crate::support::eventually("the job ends", || {
            cli.db.execute(
                "SELECT pgwake.reschedule_task(id, 0, NULL, NULL) FROM pgwake.tasks WHERE state = 'scheduled'",
            );
            cli.path("all").exists()
        });
        job.finish().exits(0);
        assert_eq!(cli.await_file("all").trim(), "made a,made b,made c,");
        let calls = cli.await_file("calls");
        let calls = Vec::from_iter(calls.lines());
        assert!(calls.len() == 6 && calls.chunks(2).all(|pair| pair[0] == pair[1]), "{calls:?}");
        assert_ne!(calls[0][2..], calls[2][2..]);
        assert_eq!([cli.db.count("step"), cli.db.count("step_call")], [0, 0]);
    }
}

#[test]
fn a_step_passes_on_its_status_and_is_refused_where_it_cannot_work() {
    let cli = Cli::new();
    cli.run("step a -- true").exits(2).says("must be in a job");
    cli.enqueue("x");
    let script = "pgwake step a -- sh -c 'exit 7'; s=$?; pgwake step b -- pgwake step c -- true; echo $s $? > plain";
    run(&mut cli.worker("--until-empty", script)).exits(0).says("not inside another step");
    cli.enqueue("x --key k");
    run(&mut cli.worker("--until-empty --keyed", "pgwake step a -- true; echo $? > keyed"))
        .exits(0)
        .says("without --keyed");
    assert_eq!([cli.await_file("plain").trim(), cli.await_file("keyed").trim()], ["7 2", "2"]);
}

#[test]
fn show_lists_the_steps_and_resolve_wakes_the_task() {
    let cli = Cli::new();
    let id = cli.enqueue("x");
    let task = fetch(&cli.db.queue());
    task.step_bytes("charge", |_| anyhow::Ok(b"ch_17\x1b[2J".into())).unwrap();
    assert_eq!(task.step_wait_bytes("paid", "payment/17", NEVER).unwrap_err().kind(), ErrorKind::Suspended);
    task.release(NEVER).unwrap();
    let sheet = cli.ok(&format!("show {id}"));
    assert!(sheet.contains("charge: finished") && sheet.contains("ch_17") && !sheet.contains('\x1b'), "{sheet}");
    assert!(sheet.contains("paid: waits for promise payment/17 until"), "{sheet}");
    cli.run(&format!("reschedule {id}")).exits(1).says("waits for a promise");

    cli.ok("resolve payment/17 -1");
    cli.run("resolve payment/17").exits(1).says("has a value already");
    let shown = cli.run(&format!("show {id} --json")).exits(0).json().remove(0);
    assert_eq!([&shown["state"], &shown["steps"][1]["value"]], ["ready", "-1"]);

    fetch(&cli.db.queue()).fail_permanently("no").unwrap();
    cli.ok(&format!("retry --from-top {id}"));
    assert_eq!((cli.task(id).state(), cli.db.count("step")), (State::Ready, 0));
}

#[test]
fn a_repeated_run_keeps_a_failed_jobs_steps_and_keys_unless_its_file_has_changed() {
    let cli = Cli::new();
    let script = "pgwake step a -- sh -c 'echo a >> calls' && pgwake step b -- sh -c 'echo $PGWAKE_STEP_KEY >> calls; [ -e go ]'";
    cli.write("file", "old");
    run(&mut cli.runner("file\n", "", script)).exits(3);
    run(&mut cli.runner("file\n", "--retry-failed", script)).exits(3);
    cli.write("file", "changed");
    cli.write("go", "");
    run(&mut cli.runner("file\n", "--retry-failed", script)).exits(0);
    let calls = cli.await_file("calls");
    let ["a", first, repeated, "a", fresh] = Vec::from_iter(calls.lines())[..] else { panic!("{calls}") };
    assert!(first == repeated && first != fresh, "{calls}");
    assert_eq!(cli.db.count("step"), 0);
}

#[test]
fn a_step_that_a_script_has_retried_does_not_succeed_twice() {
    let cli = Cli::new();
    let script = "until pgwake step flaky -- sh -c 'echo call >> calls; [ -e once ] || { touch once; exit 1; }'; do :; done; \
                  [ $PGWAKE_ATTEMPT = 1 ] && [ ! -e twice ] && { touch twice; exit 1; }; true";
    run(&mut cli.runner("x\n", "--max-attempts 2 --retry-delay 0", script)).exits(0);
    assert_eq!(cli.await_file("calls"), "call\ncall\n");
}
