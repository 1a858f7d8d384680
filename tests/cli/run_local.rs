//! `pgwake run` and `--local` with a private server.

use std::io::Write;
use std::process::Stdio;

use rustix::process::Signal;

use crate::harness::{Cli, GATE, run, send, start, without_database};
use crate::support::eventually;

fn is_server_running(cli: &Cli, directory: &str) -> bool {
    let files = run(cli.program("find").args([directory, "-name", "postmaster.pid"])).stdout;
    !files.is_empty()
}

#[test]
fn a_run_needs_no_database_shares_its_server_and_survives_a_kill() {
    let cli = Cli::new();
    let script = format!("[ $1 = quick ] || {{ touch started; {GATE}; }}; echo $1");
    let command = || without_database(cli.runner("quick\nslow\n", "-j 1", &script));
    let killed = start(&mut command());
    cli.await_file("started");
    // Here DATABASE_URL is set, and loses to the flag.
    eventually("another command sees the run", || {
        let stats = run(without_database(cli.command("--local .pgwake stats --json")).env("DATABASE_URL", "nonsense"));
        stats.exits(0).json()[0]["running"] == 1
    });
    killed.signal(Signal::KILL);
    eventually("the server stops", || !is_server_running(&cli, ".pgwake"));
    cli.write("go", "");
    assert_eq!(run(&mut command()).exits(0).says("skipped 1 ").stdout, "quick\nslow\n");
    assert!(!is_server_running(&cli, ".pgwake"));

    let bare = run(&mut without_database(cli.command("stats"))).exits(0).says("using the private server in .pgwake");
    assert!(bare.stdout.starts_with("QUEUE"), "{bare:?}");

    // The second run has another server, in the parent of the directory that has the first.
    for script in ["find . | pgwake run -- echo", "mkdir sub; mv .pgwake sub; find . | pgwake run -- /bin/echo"] {
        let listed =
            run(without_database(cli.program("sh")).args(["-c", script])).exits(0).says("left out the paths in");
        assert!(listed.stdout.contains("./inputs\n") && !listed.stdout.contains(".pgwake"), "{}", listed.stdout);
    }
}

#[test]
fn every_command_can_use_a_private_server_and_flags_beat_variables() {
    let cli = Cli::new();
    cli.write(".pg_service.conf", format!("[other]\nhostaddr=127.0.0.1\nport={}\n", cli.db.server.port()));
    let local = |arguments: &str| {
        let mut command = without_database(cli.command(arguments));
        command.env("PGWAKE_LOCAL", "my server").env("PGSSLMODE", "require").env("PGPORT", "1");
        command.env("PGSERVICE", "other").env("PGOPTIONS", "-c default_transaction_read_only=on");
        command
    };
    run(local("enqueue q private --max-attempts 1").env("DATABASE_URL", "nonsense")).exits(0);
    let named = format!("enqueue q named --schema {} --database-url {}", cli.db.schema, cli.db.server.url());
    run(local(&named).env_remove("PGSSLMODE").env_remove("PGOPTIONS")).exits(0);
    run(&mut local(&format!("--local x {named}"))).exits(2).says("not both");
    assert_eq!(cli.payloads(), [b"named"]);

    let ended = run(&mut local("work q --until-empty -- false")).exits(3);
    let hint = ended.stderr.split('`').nth(1).unwrap();
    assert!(run(without_database(cli.program("sh")).args(["-c", hint])).exits(0).stdout.contains("private"));
}

#[test]
fn missing_programs_are_explained_and_other_commands_start_no_server() {
    let cli = Cli::new();
    run(without_database(cli.command("run -- true")).env("PG_BIN", cli.path("none"))).exits(1).says("PG_BIN");
    drop(std::fs::remove_dir_all(cli.path(".pgwake")));
    run(without_database(cli.command("stats")).env("PGHOST", cli.path(""))).exits(1);
    run(without_database(cli.command("run -- true")).env("PGHOST", cli.path(""))).exits(1);
    for command in ["stats", "list", "purge --all --yes", "web", "doctor", "schedule list", "work q --dry-run -- true"]
    {
        cli.run(&format!("--local .pgwake {command}")).exits(1).says("there is no private server in");
    }
    assert!(!cli.path(".pgwake").exists());
}

#[test]
fn a_worker_starts_its_killed_server_again_and_stops_when_the_directory_is_deleted() {
    let cli = Cli::new();
    let local = |arguments: &str| without_database(cli.command(&format!("--local db {arguments}")));
    run(&mut local("enqueue q first")).exits(0);
    let worker = start(&mut local("work q -- echo {}"));
    worker.await_output("first");
    let postmaster = || {
        let text = std::fs::read_to_string(cli.path("db/cluster/data/postmaster.pid")).unwrap_or_default();
        text.lines().next().filter(|_| text.contains("ready")).map(String::from)
    };
    let killed = postmaster().unwrap();
    send(&killed, Signal::KILL);
    eventually("a new server runs", || postmaster().is_some_and(|pid| pid != killed));
    let revived = postmaster().unwrap();
    std::fs::rename(cli.path("db"), cli.path("trash")).unwrap();
    send(&revived, Signal::QUIT);
    worker.finish().exits(1).says("was removed or replaced");
    assert!(!cli.path("db").exists());
}

#[test]
fn an_interrupted_run_says_nothing_after_its_summary_while_its_server_stops() {
    let cli = Cli::new();
    let mut running = start(without_database(cli.command("run -- echo")).stdin(Stdio::piped()));
    running.child.stdin.as_mut().unwrap().write_all(b"first\n").unwrap();
    running.await_output("first\n");
    running.signal(Signal::INT);
    let ended = running.finish().exits(5);
    assert!(ended.stderr.ends_with("repeat the command to resume it\n"), "{ended:?}");
}
