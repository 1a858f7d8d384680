//! Stopping, suspending and killing a worker.

use std::os::unix::process::CommandExt;

use rustix::process::{Pid, Signal, kill_process_group};

use crate::harness::{Cli, GATE, HANG, children_of, is_alive, is_stopped, run, send, start};
use crate::support::eventually;

#[test]
fn the_first_signal_lets_running_jobs_finish_and_starts_no_other() {
    for (signal, options, status) in [(Signal::INT, "--until-empty", 5), (Signal::TERM, "", 0)] {
        let cli = Cli::new();
        cli.ok("enqueue q first second");
        let worker = start(&mut cli.worker(options, &format!("touch $1; {GATE}; sleep 0.2")));
        cli.await_file("first");
        worker.signal(signal);
        worker.await_message("stopping");
        cli.write("go", "");
        worker.finish().exits(status).says("1 done");
        assert_eq!(cli.payloads(), [b"second"]);
        assert_eq!(cli.db.count("tasks WHERE state = 'ready' AND attempt = 0"), 1);
    }
}

#[test]
fn the_second_signal_stops_at_once_and_gives_the_tasks_back() {
    let cli = Cli::new();
    cli.enqueue("x --max-attempts 1");
    let worker = start(&mut cli.worker("--grace 1h", &format!("trap '' TERM; {HANG}")));
    let grandchild = cli.await_file("pid");
    worker.signal(Signal::INT);
    worker.await_message("signal again");
    assert!(is_alive(&grandchild));
    worker.signal(Signal::INT);
    worker.finish().exits(0).says("1 given back");
    eventually("the grandchild dies", || !is_alive(&grandchild));
    assert_eq!(cli.db.count("tasks WHERE state = 'ready' AND attempt = 0"), 1);
}

#[test]
fn the_end_of_the_grace_gives_the_tasks_back() {
    let cli = Cli::new();
    cli.enqueue("x --key k");
    let worker = start(&mut cli.worker("--keyed --grace 100ms", HANG));
    let grandchild = cli.await_file("pid");
    worker.signal(Signal::TERM);
    worker.finish().exits(0).says("1 given back");
    eventually("the grandchild dies", || !is_alive(&grandchild));
    assert_eq!(cli.db.count("tasks WHERE state = 'ready' AND attempt = 0"), 1);
}

#[test]
fn a_killed_workers_task_returns_when_its_lease_ends() {
    let cli = Cli::new();
    cli.enqueue("x");
    let worker = start(&mut cli.worker("--lease 1s", &format!("touch started; {GATE}")));
    cli.await_file("started");
    worker.signal(Signal::KILL);
    let printed = run(&mut cli.worker("--until-empty", "echo $1 $((PGWAKE_ATTEMPT > 1))")).exits(0).stdout;
    assert_eq!(printed, "x 1\n");
}

/// Resets the signals that the test's own parent may have ignored.
const DEFAULT_SIGNALS: &str = "env --default-signal";

#[test]
fn the_two_signals_that_timeout_sends_leave_the_grace_intact() {
    let cli = Cli::new();
    cli.enqueue("x");
    // The job repeats the signal after a moment, so that the kernel cannot merge the two.
    let script = format!(
        "exec perl -e 'for (1, 2) {{ kill TERM, getppid; select $x, $x, $x, 0.005 }} exec @ARGV' sh -c '{GATE}'"
    );
    let worker = start(&mut cli.worker("", &script));
    worker.await_message("stopping");
    cli.write("go", "");
    worker.finish().exits(0).says("1 done");
}

#[test]
fn jobs_end_with_a_worker_that_is_killed() {
    for signal in [Signal::KILL, Signal::USR1] {
        let cli = Cli::new();
        cli.enqueue("x");
        let worker = start(cli.worker("", &format!("trap '' TERM; {HANG}")).process_group(0));
        let grandchild = cli.await_file("pid");
        kill_process_group(Pid::from_child(&worker.child), signal).unwrap();
        eventually("the grandchild dies", || !is_alive(&grandchild));
    }
}

#[test]
fn a_job_ends_even_if_its_worker_dies_while_starting_it() {
    for _ in 0..5 {
        let cli = Cli::new();
        cli.enqueue("x");
        let mut worker = cli.worker("", "echo $$ > pid; kill -KILL $PPID; exec sleep 100");
        assert_eq!(run(&mut worker).code, None);
        let job = cli.await_file("pid");
        eventually("the job dies", || !is_alive(&job));
    }
}

#[test]
fn a_watchdog_that_was_killed_is_replaced() {
    let cli = Cli::new();
    let worker = start(&mut cli.worker("", HANG));
    worker.await_message("listening");
    let watchdog = children_of(worker.child.id()).remove(0);
    send(&watchdog, Signal::KILL);
    eventually("the watchdog dies", || !is_alive(&watchdog));
    cli.enqueue("x");
    let grandchild = cli.await_file("pid");
    worker.signal(Signal::KILL);
    eventually("the grandchild dies", || !is_alive(&grandchild));
}

#[test]
fn a_hangup_or_a_quit_ends_the_jobs_and_gives_their_tasks_back() {
    for signal in [Signal::HUP, Signal::QUIT] {
        let cli = Cli::new();
        cli.enqueue("x --max-attempts 1");
        let worker = start(&mut cli.wrapped(DEFAULT_SIGNALS, &cli.worker("--grace 1h --until-empty", HANG)));
        let grandchild = cli.await_file("pid");
        worker.signal(signal);
        worker.finish().exits(5).says("1 given back");
        eventually("the grandchild dies", || !is_alive(&grandchild));
        assert_eq!(cli.db.count("tasks WHERE state = 'ready' AND attempt = 0"), 1);
    }
}

#[test]
fn under_nohup_a_hangup_changes_nothing() {
    let cli = Cli::new();
    cli.ok("enqueue q a b");
    run(&mut cli.wrapped("nohup", &cli.worker("--until-empty", "kill -HUP $PPID $$; sleep 0.1")))
        .exits(0)
        .says("2 done");
}

#[test]
fn a_job_that_is_signalled_together_with_its_worker_spends_no_attempt() {
    let cli = Cli::new();
    cli.enqueue("x --max-attempts 1");
    run(&mut cli.worker("", "kill -TERM $PPID $$")).exits(0).says("1 given back");
    assert_eq!(cli.db.count("tasks WHERE state = 'ready' AND attempt = 0"), 1);
}

#[test]
fn a_suspended_job_goes_on_afterwards_although_its_lease_and_timeout_have_passed() {
    let cli = Cli::new();
    cli.enqueue("x --max-attempts 1");
    let script = format!("echo $$ > pid.tmp; mv pid.tmp pid; kill -TSTP $PPID; {GATE}");
    let worker =
        start(&mut cli.wrapped(DEFAULT_SIGNALS, &cli.worker("--lease 2s --timeout 2s --until-empty", &script)));
    let job = cli.await_file("pid");
    eventually("the job stops", || is_stopped(&job) || children_of(job.trim()).iter().any(|child| is_stopped(child)));
    eventually("the lease ends", || cli.db.count("tasks WHERE state = 'ready'") == 1);
    std::thread::sleep(crate::support::ms(200));
    cli.write("go", "");
    worker.signal(Signal::CONT);
    worker.finish().exits(0).says("1 done");
}

#[test]
fn a_suspended_job_never_goes_on_once_another_worker_has_its_key() {
    let cli = Cli::new();
    cli.enqueue("x --key k");
    let script = format!("trap 'touch resumed' TERM CONT; {HANG}");
    let worker = start(&mut cli.wrapped(DEFAULT_SIGNALS, &cli.worker("--keyed --lease 1s --until-empty", &script)));
    let grandchild = cli.await_file("pid");
    worker.signal(Signal::TSTP);
    eventually("the job stops", || is_stopped(&grandchild));
    run(&mut cli.worker("--keyed --until-empty", "true")).exits(0).says("1 done");
    assert!(is_stopped(&grandchild));
    worker.signal(Signal::CONT);
    worker.finish().exits(0).says("1 lost");
    eventually("the grandchild dies", || !is_alive(&grandchild));
    assert!(!cli.path("resumed").exists());
}
