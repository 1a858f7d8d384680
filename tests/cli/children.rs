//! Children that misbehave, and readers that do.

use std::io::Read;
use std::process::Stdio;

use pgwake::State;
use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{Cli, GATE, HANG, Terminal, children_of, is_alive, run, start, start_with};
use crate::support::{LONG, eventually};

#[test]
fn endless_output_does_not_grow_the_worker() {
    let cli = Cli::new();
    let (unkept, kept) = (cli.enqueue("x"), cli.enqueue("x --keep 1h"));
    let script = "head -c 70000000 /dev/zero; yes | head -c 60000000 >&2";
    let discard = |command: &mut std::process::Command| _ = command.stdout(Stdio::null()).stderr(Stdio::null());
    let worker = start_with(&mut cli.worker("", script), discard);
    // This is thousands of pipefuls, and on a busy machine each waits for a turn on a core.
    assert!(cli.db.broker.wait(kept.into(), LONG * 10).unwrap().is_some());
    eventually("the other job ends", || cli.db.broker.task(unkept.into()).unwrap().is_none());
    assert!(worker.peak_mebibytes() < 50);
    assert_eq!(cli.task(kept).state(), State::Dead);
    assert!(cli.task(kept).last_error().unwrap().contains("over the limit of 64 MiB"));
}

#[test]
fn a_large_input_may_be_ignored_or_echoed() {
    let cli = Cli::new();
    let payload = "0123456789\n".repeat(100_000);
    for (command, output) in [("true", ""), ("sleep 0.1", ""), ("cat", &payload)] {
        cli.db.queue().enqueue(&payload).unwrap();
        assert!(cli.ok(&format!("work q --until-empty -- {command}")) == output, "{command}");
    }
}

#[test]
fn a_grandchild_on_the_pipes_does_not_hold_up_the_job() {
    let cli = Cli::new();
    let id = cli.enqueue("x --keep 1h");
    run(&mut cli.worker("--until-empty", "sleep 100 & echo $! > pid; yes >&2 & echo result")).exits(0);
    assert_eq!(cli.task(id).result(), Some(&b"result\n"[..]));
    let grandchild = cli.await_file("pid");
    assert!(is_alive(&grandchild));
    kill_process(Pid::from_raw(grandchild.trim().parse().unwrap()).unwrap(), Signal::KILL).unwrap();
}

#[test]
fn parallel_jobs_lines_are_not_torn() {
    let cli = Cli::new();
    cli.ok("enqueue q a b");
    let script = format!("printf $1; printf $1 >&2; touch $1; {GATE}; printf \"$1\\n$1$1\"; echo $1 >&2");
    let worker = start(&mut cli.worker("-j 2 --until-empty", &script));
    drop((cli.await_file("a"), cli.await_file("b")));
    cli.write("go", "");
    let ended = worker.finish().exits(0).says("aa\n").says("bb\n");
    let mut lines = Vec::from_iter(ended.stdout.lines());
    lines.sort();
    assert_eq!(lines, ["aa", "aa", "bb", "bb"]);
}

#[test]
fn a_timeout_ends_the_whole_group_even_if_it_ignores_sigterm() {
    let cli = Cli::new();
    let id = cli.enqueue("x --max-attempts 1");
    run(&mut cli.worker("--timeout 2s --until-empty", &format!("trap '' TERM; echo stuck >&2; {HANG}"))).exits(3);
    assert_eq!(cli.task(id).last_error(), Some("timed out after 2s: stuck"));
    let grandchild = cli.await_file("pid");
    eventually("the grandchild dies", || !is_alive(&grandchild));
}

#[test]
fn a_cancel_ends_the_whole_group_and_lets_it_clean_up() {
    let cli = Cli::new();
    let id = cli.enqueue("x");
    let worker = start(&mut cli.worker("--until-empty", &format!("trap 'touch cleaned; exit 0' TERM; {HANG}")));
    let grandchild = cli.await_file("pid");
    cli.ok(&format!("cancel {id}"));
    worker.finish().exits(0).says("0 done, 1 lost");
    eventually("the grandchild dies", || !is_alive(&grandchild));
    assert!(cli.path("cleaned").exists());
}

#[test]
fn a_lost_lease_ends_the_whole_group() {
    let cli = Cli::new();
    cli.enqueue("x");
    let proxy = crate::support::proxy::Proxy::start(cli.db.server.port());
    let _worker = start(cli.worker("--lease 2s", HANG).env("DATABASE_URL", proxy.url()));
    let grandchild = cli.await_file("pid");
    proxy.refuse();
    eventually("the grandchild dies", || !is_alive(&grandchild));
}

#[test]
fn a_reader_that_stalls_defeats_neither_a_timeout_nor_a_signal() {
    let cli = Cli::new();
    let id = cli.enqueue("x --max-attempts 1");
    let mut command = cli.command("work q --timeout 300ms --grace 0 -- yes");
    let worker = start_with(&mut command, |command| _ = command.stdout(Stdio::piped()));
    eventually("the job times out", || cli.task(id).state() == State::Dead);
    worker.signal(Signal::TERM);
    worker.finish().exits(0);
}

#[test]
fn a_reader_that_leaves_stops_the_worker_quietly_and_loses_no_task() {
    let cli = Cli::new();
    let id = cli.enqueue("x");
    let mut worker = start_with(&mut cli.command("work q -- yes"), |command| _ = command.stdout(Stdio::piped()));
    worker.child.stdout.take().unwrap().read_exact(&mut [0; 2]).unwrap();
    assert_eq!(worker.finish().exits(0).stderr.replace("pgwake: listening for notifications\n", ""), "");
    assert_eq!((cli.task(id).state(), cli.task(id).attempt()), (State::Ready, 0));
}

#[test]
fn a_task_whose_output_cannot_be_written_is_given_back() {
    let cli = Cli::new();
    let id = cli.enqueue("x");
    let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
    let worker = start_with(&mut cli.command("work q -- cat"), |command| _ = command.stdout(full));
    worker.finish().exits(1).says("cannot write to standard output");
    assert_eq!((cli.task(id).state(), cli.task(id).attempt()), (State::Ready, 0));
}

#[test]
fn a_job_that_uses_the_terminal_fails_instead_of_hanging() {
    for script in ["read line < /dev/tty", "cat /dev/tty | cat", "stty -echo < /dev/tty"] {
        let cli = Cli::new();
        let id = cli.enqueue("x --max-attempts 1");
        Terminal::start(cli.wrapped("setsid --ctty", &cli.worker("--until-empty", script))).finish(3);
        assert!(cli.task(id).last_error().unwrap().contains("tried to use the terminal"), "{script}");
    }
}

#[test]
fn as_process_1_it_reaps_orphans_and_obeys_signals() {
    let cli = Cli::new();
    cli.ok("enqueue q a b c --max-attempts 1");
    let worker = cli.worker("--timeout 200ms", "sleep 100 | cat");
    let container = start(&mut cli.wrapped("unshare --map-root-user --pid --kill-child --mount-proc", &worker));
    eventually("the jobs time out", || cli.db.count("tasks WHERE state = 'dead'") == 3);
    let first = children_of(container.child.id()).remove(0);
    eventually("no zombie is left", || children_of(&first).iter().all(|child| is_alive(child)));
    crate::harness::send(&first, Signal::TERM);
    container.finish().exits(0).says("3 dead");
}
