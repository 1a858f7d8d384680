//! The standard output of a run that ends with 0 is that of an uninterrupted run.

use std::fs::File;
use std::process::Command;

use rustix::process::Signal;

use crate::harness::{Cli, Ended, GATE, Terminal, run, start, start_with};
use crate::run_record::{JOB, ran};
use crate::support::eventually;

fn recorded(cli: &Cli) -> u64 {
    cli.db.broker.runs().unwrap().iter().map(|run| run.done).sum()
}

/// Runs `command` as a shell does with `> sums`, or with `>> sums`. Returns the file's content too.
fn redirected(cli: &Cli, mut command: Command, appends: bool) -> (Ended, String) {
    let file = File::options().create(true).write(true).append(appends).truncate(!appends).open(cli.path("sums"));
    let ended = start_with(&mut command, |command| _ = command.stdout(file.unwrap())).finish();
    (ended, cli.await_file("sums"))
}

#[test]
fn a_resumed_run_prints_it_all_again_in_order_to_a_truncated_file_or_a_pipe() {
    for options in ["-j 1", "-j 1 --line-buffer", "-j 3 -k"] {
        let cli = Cli::new();
        let command = |more: &str| cli.runner("a\nbad\nb\nbad2\nc\n", &format!("{options} {more}"), JOB);
        let whole = "out a\nout bad\nout b\nout bad2\nout c\n";
        assert_eq!(redirected(&cli, command(""), false).1, whole);
        let piped = run(cli.program("sh").args(["-c", r#""$@" | cat"#, "sh", "pgwake"]).args(command("").get_args()));
        assert_eq!(piped.stdout, whole);
        cli.write("fixed", "");
        let (ended, sums) = redirected(&cli, command("--retry-failed"), false);
        ended.exits(0).says("2 done");
        assert_eq!(sums, whole, "{options}");
    }
}

#[test]
fn output_is_appended_once_unless_the_file_has_lost_it() {
    for options in ["-j 1", "-k"] {
        let cli = Cli::new();
        let sums =
            |inputs, appends| redirected(&cli, cli.runner(inputs, &format!("--name n {options}"), JOB), appends).1;
        assert_eq!(sums("a\n", false), "out a\n");
        assert_eq!(sums("a\nb\n", true), "out a\nout b\n");
        assert_eq!(sums("a\nb\nc\n", true), "out a\nout b\nout c\n");
        cli.write("sums", "");
        assert_eq!(sums("b\nc\n", true), "out b\nout c\n");
        assert_eq!(sums("a\nb\nc\n", true), "out b\nout c\nout a\n");
        std::fs::rename(cli.path("sums"), cli.path("sums.1")).unwrap();
        assert_eq!(sums("a\n", true), "out a\n");
        assert_eq!(ran(&cli), "a b c");
    }
}

#[test]
fn a_terminal_shows_only_what_no_terminal_has_shown() {
    let cli = Cli::new();
    let command = |inputs| cli.runner(inputs, "--name n", JOB);
    run(&mut command("a\n")).exits(0);
    let shown = |inputs| {
        let screen = Terminal::start(command(inputs)).finish(0);
        ["out a", "out b", "out c"].map(|line| screen.contains(line))
    };
    assert_eq!([shown("a\nb\n"), shown("a\nb\nc\n")], [[true, true, false], [false, false, true]]);
    assert_eq!(run(&mut command("a\nb\nc\n")).exits(0).stdout, "out a\nout b\nout c\n");
}

#[test]
fn a_kill_loses_no_output_that_was_waiting_for_its_turn() {
    let cli = Cli::new();
    let script = format!("[ $1 != slow ] || {GATE}; echo $1; echo note $1 >&2; echo $1 >> ran");
    let command = || cli.runner("slow\na\nb\n", "-j 2 -k", &script);
    let killed = start(&mut command());
    eventually("the later jobs are done", || recorded(&cli) == 2);
    killed.signal(Signal::KILL);
    assert_eq!(killed.finish().stdout, "");
    let resumed = start(&mut command());
    cli.write("go", "");
    assert_eq!(resumed.finish().exits(0).says("note slow\nnote a\nnote b\n").stdout, "slow\na\nb\n");
    assert!(ran(&cli).starts_with("a b slow"));
}

#[test]
fn long_binary_output_comes_back_unchanged_and_is_tagged_as_the_resume_asks() {
    let cli = Cli::new();
    let mut rng = fastrand::Rng::with_seed(1);
    let bytes = Vec::from_iter(std::iter::repeat_with(|| rng.u8(..)).take(2_500_000));
    cli.write("large", &bytes);
    cli.write("small", "one\ntwo");
    for _ in 0..2 {
        let mut command = cli.runner("large\nsmall\n", "-j 1 --name n", "cat $1");
        start_with(&mut command, |command| _ = command.stdout(File::create(cli.path("copy")).unwrap()))
            .finish()
            .exits(0);
        assert!(std::fs::read(cli.path("copy")).unwrap() == [&bytes[..], b"one\ntwo"].concat());
    }
    let tagged = run(&mut cli.runner("small\n", "--tag --name n", "cat $1")).exits(0).says("0 done");
    assert_eq!(tagged.stdout, "small\tone\nsmall\ttwo\n");
}

#[test]
fn a_failed_attempt_adds_nothing_to_the_results() {
    let cli = Cli::new();
    let script = "echo attempt $PGWAKE_ATTEMPT; [ $PGWAKE_ATTEMPT = 2 ]";
    let ended = run(&mut cli.runner("a\n", "--max-attempts 2 --retry-delay 0", script));
    assert_eq!(ended.exits(0).says("attempt 1\n").stdout, "attempt 2\n");
}

#[test]
fn a_run_whose_output_could_not_be_written_is_not_forgotten() {
    for options in ["", "-k"] {
        let cli = Cli::new();
        let command = || cli.runner("a\n", options, JOB);
        let full = File::options().write(true).open("/dev/full").unwrap();
        start_with(&mut command(), |command| _ = command.stdout(full)).finish().exits(1).says("standard output");
        assert_eq!((run(&mut command()).exits(0).stdout, ran(&cli)), ("out a\n".into(), "a".into()));
    }
}
