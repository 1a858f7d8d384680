//! Stopping a worker.

use rustix::process::Signal;

use crate::harness::{Cli, GATE, HANG, is_alive, run, start};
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
