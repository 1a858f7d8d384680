//! The commands of `docs/batch-job.md`, as they stand there.

use rustix::process::Signal;

use crate::harness::{Cli, run, start, without_database};

const PAGE: &str = include_str!("../../docs/batch-job.md");

fn blocks(language: &str) -> String {
    PAGE.split("```").filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

#[test]
fn the_batch_job_compresses_every_file_although_it_is_killed() {
    let cli = Cli::unmigrated();
    let mut shell = without_database(cli.program("bash"));
    let ended = run(shell.args(["-euo", "pipefail", "-c", &blocks("sh")])).exits(0);
    let ended = ended.says("Killed").says("\"logs/late.log\": exit status 2").says("cannot open logs/late.log");
    assert!(ended.stdout.starts_with("exit status 3\n") && ended.stdout.contains("compressone-"), "{ended:?}");
    for number in 1..=12 {
        let text = run(cli.program("gzip").args(["-dc", &format!("logs/app {number}.log.gz")])).exits(0).stdout;
        assert!(text == String::from_iter((number..=20_000).map(|line| format!("{line}\n"))), "file {number}");
    }
    assert!(cli.path("logs/late.log.gz").exists());
}

#[test]
fn the_units_command_works_and_stops_on_sigterm() {
    let cli = Cli::new();
    let unit = blocks("ini");
    let arguments = unit.lines().find_map(|line| line.strip_prefix("ExecStart=/usr/local/bin/pgwake ")).unwrap();
    let worker = start(&mut cli.command(&arguments.replace("/usr/local/bin/compress-one", "echo")));
    cli.ok("enqueue compress app.log");
    worker.await_output("app.log\n");
    worker.signal(Signal::TERM);
    worker.finish().exits(0).says("1 done");
}
