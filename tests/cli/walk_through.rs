//! The manual's commands and SQL, as they stand there.

use rustix::process::Signal;

use crate::harness::{Cli, run, start, without_database};
use crate::support::db::fetch;

const BATCH_JOB: &str = include_str!("../../docs/batch-job.md");

fn blocks(page: &str, language: &str) -> String {
    page.split("```").filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

/// Runs a page's shell commands, and returns their output.
fn follow(cli: &Cli, page: &str) -> String {
    run(cli.program("bash").args(["-euo", "pipefail", "-c", &format!("PATH=.:$PATH\n{}", blocks(page, "sh"))]))
        .exits(0)
        .stdout
}

#[test]
fn the_batch_job_compresses_every_file_although_it_is_killed() {
    let cli = Cli::unmigrated();
    let mut shell = without_database(cli.program("bash"));
    let ended = run(shell.args(["-euo", "pipefail", "-c", &blocks(BATCH_JOB, "sh")])).exits(0);
    let ended = ended.says("Killed").says("\"logs/late.log\": exit status 2").says("cannot open logs/late.log");
    assert!(ended.stdout.starts_with("exit status 3\n") && ended.stdout.contains("compressone-"), "{ended:?}");
    for number in 1..=12 {
        let text = run(cli.program("gzip").args(["-dc", &format!("logs/app {number}.log.gz")])).exits(0).stdout;
        assert!(text == String::from_iter((number..=20_000).map(|line| format!("{line}\n"))), "file {number}");
    }
    assert!(cli.path("logs/late.log.gz").exists());
    assert!(ended.stdout.contains("mailing Ann at ann@example.com\n"), "{ended:?}");
    assert_eq!(ended.stdout.matches("training with rate 0.").count(), 4);
}

#[test]
fn the_units_command_works_and_stops_on_sigterm() {
    let cli = Cli::new();
    let unit = blocks(BATCH_JOB, "ini");
    let arguments = unit.lines().find_map(|line| line.strip_prefix("ExecStart=/usr/local/bin/pgwake ")).unwrap();
    let worker = start(&mut cli.command(&arguments.replace("/usr/local/bin/compress-one", "echo")));
    cli.ok("enqueue compress app.log");
    worker.await_output("app.log\n");
    worker.signal(Signal::TERM);
    worker.finish().exits(0).says("1 done");
}

#[test]
fn the_commands_page_serves_a_queue() {
    let cli = Cli::unmigrated();
    cli.write_program("convert", "#!/bin/sh\necho \"$@\"");
    assert!(follow(&cli, include_str!("../../docs/cli.md")).contains("b.png -resize 200 small/b.png\n"));
}

#[test]
fn the_groups_follower_runs_after_its_members() {
    let cli = Cli::new();
    std::fs::create_dir(cli.path("uploads")).unwrap();
    cli.write("uploads/north.csv", "");
    let worker = start(&mut cli.command("work imports reports -- echo {}"));
    follow(&cli, include_str!("../../docs/groups.md"));
    worker.await_output("uploads/north.csv\nsummary\n");
    worker.signal(Signal::TERM);
    worker.finish().exits(0);
}

#[test]
fn the_shell_job_uploads_once_although_it_is_retried() {
    let cli = Cli::new();
    cli.write_program("upload", "#!/bin/sh\necho \"$1\" >> uploads; echo \"https://example.com/$1\"");
    cli.write_program("announce", "#!/bin/sh\n[ \"$PGWAKE_ATTEMPT\" = 2 ] && echo \"$1\"");
    cli.enqueue("a.png");
    let script = blocks(include_str!("../../docs/steps.md"), "sh");
    assert_eq!(
        run(&mut cli.worker("--until-empty --retry-delay 0", &script)).exits(0).stdout,
        "https://example.com/a.png\n"
    );
    assert_eq!(cli.await_file("uploads").trim(), "a.png");
}

#[test]
fn the_operators_commands_schedule_upgrade_and_repair() {
    let cli = Cli::new();
    follow(&cli, include_str!("../../docs/schedules.md"));
    assert_eq!(cli.db.count("schedules WHERE name = 'nightly' AND zone = 'Europe/Berlin'"), 1);
    follow(&cli, include_str!("../../docs/operations.md"));

    cli.ok("enqueue emails ann@example.com");
    fetch(&cli.db.broker.queue("emails").unwrap()).fail_permanently("timed out after 30 s").unwrap();
    assert!(follow(&cli, include_str!("../../docs/monitoring.md")).contains("timed out after # s"));
    assert_eq!(cli.db.count("tasks WHERE state = 'ready' AND queue = 'emails'"), 1);
}

#[test]
fn the_sql_page_enqueues_and_claims() {
    let cli = Cli::new();
    let users = "CREATE TEMPORARY TABLE users AS SELECT 'bob@example.com' AS email;";
    cli.db.execute(&format!("{users}{}", blocks(include_str!("../../docs/sql.md"), "sql")));
    for task in ["attempt = 1 AND queue = 'emails'", "state = 'scheduled' AND job = 'welcome'", "key = 'order-17'"] {
        assert_eq!(cli.db.count(&format!("tasks WHERE {task}")), 1, "{task}");
    }
}
