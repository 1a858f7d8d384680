//! Several processes in one run, and what becomes of the jobs of one that dies.

use std::process::Command;

use rustix::process::Signal;

use crate::harness::{Cli, GATE, run, start};
use crate::run_record::{JOB, ran};
use crate::support::eventually;

/// Each process with the same host name and process id, as in containers that use the host's network.
const CONTAINER: &str = "unshare --map-root-user --pid --fork --kill-child --mount-proc";

/// A process whose death the others cannot see.
const OTHER_MACHINE: &str = "unshare --map-root-user --net";

/// A process that notes in a file named `who` that it has started a job. The job for `slow` waits for the file `go`.
fn process(cli: &Cli, wrapper: &str, who: &str, inputs: &str, options: &str) -> Command {
    cli.write(&format!("{who}.list"), inputs.replace(' ', "\n"));
    let source = if options.contains("--join") { String::new() } else { format!("--file {who}.list") };
    let mut command = cli.command(&format!("run -j 1 {source} {options} -- sh -c"));
    command.args([&format!("echo $1 >> $WHO; [ $1 != slow ] || {GATE}; {JOB}"), "sh"]);
    let mut command = cli.wrapped(wrapper, &command);
    command.env("WHO", who);
    command
}

fn await_done(cli: &Cli, jobs: u64) {
    eventually("the jobs are done", || cli.db.broker.runs().unwrap().first().is_some_and(|run| run.done == jobs));
}

#[test]
fn a_live_process_keeps_its_job_and_each_process_prints_the_whole_output() {
    let cli = Cli::new();
    let first = start(&mut process(&cli, CONTAINER, "first", "slow a b", ""));
    cli.await_file("first");
    let second = start(&mut process(&cli, CONTAINER, "second", "slow a b", ""));
    second.await_output("out a\nout b\n");
    await_done(&cli, 2);
    run(&mut process(&cli, "env", "third", "a", "--fresh")).exits(1).says("another process is working");
    cli.write("go", "");
    assert_eq!(first.finish().exits(0).stdout, "out slow\nout a\nout b\n");
    assert_eq!(second.finish().exits(0).stdout, "out a\nout b\nout slow\n");
    assert_eq!([cli.await_file("first"), cli.await_file("second")], ["slow\n", "a\nb\n"]);
    assert!(cli.db.broker.runs().unwrap().is_empty());
}

#[test]
fn the_job_of_a_process_that_dies_is_taken_over_at_once() {
    for wrapper in ["env", CONTAINER] {
        let cli = Cli::new();
        let first = start(&mut process(&cli, wrapper, "first", "slow a", "--lease 1h"));
        cli.await_file("first");
        let second = start(&mut process(&cli, wrapper, "second", "slow a", "--lease 1h"));
        second.await_output("out a\n");
        first.signal(Signal::KILL);
        eventually("the job starts again", || cli.await_file("second") == "a\nslow\n");
        cli.write("go", "");
        assert_eq!(second.finish().exits(0).stdout, "out a\nout slow\n");
    }
}

#[test]
fn a_lease_of_another_machine_is_respected_its_lapse_is_no_failure_and_its_list_is_withdrawn() {
    let cli = Cli::new();
    let server = cli.db.server;
    let url = format!("host={} port={} user=postgres", server.directory().display(), server.port());
    let remote = start(process(&cli, OTHER_MACHINE, "remote", "slow wrong", "--lease 1h").env("DATABASE_URL", url));
    cli.await_file("remote");
    drop(remote);
    let local = start(&mut process(&cli, "env", "local", "slow a", ""));
    local.await_output("out a\n");
    assert_eq!(cli.db.count("tasks WHERE payload = 'slow' AND lease_until > now() + interval '30 minutes'"), 1);
    cli.db.expire_leases();
    // This wakes the worker, which expects the lease to last an hour.
    cli.db.broker.queue(&cli.db.broker.runs().unwrap()[0].name).unwrap().resume().unwrap();
    eventually("the job starts again", || cli.await_file("local") == "a\nslow\n");
    cli.write("go", "");
    local.finish().exits(0);
    // The other machine may still be alive, so the run stays. Yet what has succeeded starts afresh.
    run(&mut process(&cli, "env", "again", "slow a", "")).exits(0).says("2 done");
}

#[test]
fn processes_with_different_lists_each_answer_for_their_own() {
    let cli = Cli::new();
    let first = start(&mut process(&cli, "env", "first", "slow bad", ""));
    cli.await_file("first");
    assert_eq!(run(&mut process(&cli, "env", "second", "a", "")).exits(0).stdout, "out a\n");
    assert_eq!(run(&mut process(&cli, "env", "second", "a", "")).exits(0).says("1 done").stdout, "out a\n");
    cli.write("go", "");
    assert_eq!(first.finish().exits(3).stdout, "out slow\nout bad\n");
}

#[test]
fn the_list_of_an_interrupted_process_is_not_finished_by_another() {
    let cli = Cli::new();
    let first = start(&mut process(&cli, "env", "first", "slow a", ""));
    cli.await_file("first");
    let second = start(&mut process(&cli, "env", "second", "slow slow wrong", "--grace 0"));
    eventually("both are held up", || cli.db.count("tasks WHERE payload = 'slow' AND state = 'running'") == 2);
    eventually("all is listed", || cli.db.count("tasks WHERE payload = 'wrong'") == 1);
    second.signal(Signal::INT);
    second.finish().exits(5);
    eventually("its inputs are withdrawn", || cli.db.count("tasks") == 1);
    cli.write("go", "");
    assert_eq!(first.finish().exits(0).stdout, "out slow\nout a\n");
    assert_eq!(ran(&cli), "a slow");
}

#[test]
fn a_process_that_joins_reads_no_input_and_helps_with_the_rest() {
    let cli = Cli::new();
    let join = || process(&cli, "env", "helper", "", "--name n --join");
    run(&mut join()).exits(1).says("no run is named \"n\"");
    cli.run("run --join -- true").exits(2).says("--name");

    let first = start(&mut process(&cli, "env", "first", "slow a", "--name n"));
    cli.await_file("first");
    let helper = start(&mut join());
    helper.await_output("out a\n");
    cli.write("go", "");
    assert_eq!(helper.finish().exits(0).stdout, "out a\n");
    assert_eq!(first.finish().exits(0).stdout, "out slow\nout a\n");

    run(&mut process(&cli, "env", "first", "bad b withdrawn", "--name n --halt soon,fail=1")).exits(5);
    run(&mut process(&cli, "env", "first", "bad2 b c", "--name n --halt soon,fail=1")).exits(5);
    assert_eq!(run(&mut join()).exits(3).says("\"bad2\"").stdout, "out b\nout c\n");
}

/// `work` is a plain user of the library.
#[test]
fn a_restarted_worker_takes_over_from_its_dead_predecessor_and_from_no_live_one() {
    let cli = Cli::new();
    let [live, dead] = ["live", "dead"].map(|payload| cli.enqueue(payload));
    let worker = || cli.wrapped(CONTAINER, &cli.worker("--lease 1h", &format!("touch $1.$PGWAKE_ATTEMPT; {GATE}")));
    let _live_worker = start(&mut worker());
    cli.await_file("live.1");
    let killed = start(&mut worker());
    cli.await_file("dead.1");
    let inner = crate::harness::children_of(killed.child.id()).remove(0);
    drop(killed);
    eventually("the container is gone", || !crate::harness::is_alive(&inner));

    let _restarted = start(&mut worker());
    cli.await_file("dead.2");
    assert_eq!(
        [live, dead].map(|id| (cli.task(id).state(), cli.task(id).attempt())),
        [1, 2].map(|attempt| (pgwake::State::Running, attempt))
    );
}
