//! `--jobs`, `--load` and `--memfree`.

use pgwake::State;
use rustix::process::Signal;

use crate::harness::{Cli, GATE, run, start};
use crate::support::eventually;

#[test]
fn the_number_of_jobs_follows_its_file() {
    let cli = Cli::new();
    cli.ok("enqueue q a b c late late late");
    cli.write("count", "1\n");
    // Once the count is 1 again, a late job fails if another is running beside it.
    let script = format!("touch $1; {GATE}; [ $1 != late ] || {{ mkdir alone && sleep 0.05 && rmdir alone; }}");
    let worker = start(&mut cli.worker("-j count --until-empty", &script));
    cli.await_file("a");
    cli.write("count", "many\n");
    worker.await_message("--jobs stays at 1");
    assert!(!cli.path("b").exists());
    cli.write("count", "3\n");
    drop((cli.await_file("b"), cli.await_file("c")));
    cli.write("count", "1\n");
    worker.await_message("up to 1 job at a time");
    cli.write("go", "");
    worker.finish().exits(0).says("6 done in");
}

#[test]
fn too_little_memory_holds_back_every_start_and_claims_nothing() {
    let cli = Cli::new();
    let id = cli.enqueue("x");
    let held = start(&mut cli.worker("--memfree 1P", "touch ran"));
    held.await_message("of memory is available, and --memfree is 1.00 PiB");
    eventually("the worker is listed", || !cli.db.broker.workers().unwrap().is_empty());
    assert_eq!((cli.task(id).state(), cli.task(id).attempt(), cli.path("ran").exists()), (State::Ready, 0, false));
    held.signal(Signal::TERM);
    held.finish().exits(0);

    // Jobs are added one at a time, until all three run together.
    let script = "touch $1; until [ -e a -a -e b -a -e c ]; do sleep 0.02; done";
    run(&mut cli.runner("a\nb\nc\n", "-j 3 --memfree 1M --load 100000%", script)).exits(0).says("3 done");
}

#[test]
fn a_busy_machine_holds_back_starts() {
    let cli = Cli::new();
    let _busy = start(cli.program("sh").args(["-c", "while :; do :; done"]));
    let held = start(&mut cli.runner("a\n", "--load 0.5", "touch ran"));
    held.await_message("holding back jobs: the load is");
    eventually("the input is stored", || cli.db.count("tasks WHERE state = 'ready'") == 1);
    held.signal(Signal::TERM);
    held.finish().exits(5);
    assert!(!cli.path("ran").exists());
}
