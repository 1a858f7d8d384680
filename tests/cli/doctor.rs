//! `doctor`, on servers that are well and unwell.

use crate::harness::{Cli, Ended, run};
use crate::support::proxy::Proxy;
use crate::support::server::{Server, give_to_server_user};

/// Each check as `name status`. Only problems have cures.
fn findings(ended: &Ended) -> Vec<String> {
    let finding = |check: serde_json::Value| {
        assert_eq!(check["cure"].is_null(), check["status"] == "ok", "{check}");
        format!("{} {}", check["check"].as_str().unwrap(), check["status"].as_str().unwrap())
    };
    ended.json().into_iter().map(finding).collect()
}

#[test]
fn a_working_server_passes_with_its_timings_and_needs_no_tls_on_loopback() {
    let cli = Cli::new();
    let ended = cli.run("doctor --json").exits(0);
    assert_eq!(findings(&ended), ["server ok", "tls ok", "schema ok", "notifications ok", "queues ok", "vacuum ok"]);
    assert!([0, 3].iter().all(|&index| ended.json()[index]["seconds"].as_f64() > Some(0.0)));
    let report = cli.ok("doctor");
    assert!(report.contains("they arrive in ") && report.contains("stays on this machine"));
}

#[test]
fn a_missing_schema_and_a_listener_on_another_database_get_their_cures() {
    let cli = Cli::unmigrated();
    let elsewhere = format!("{}?dbname=template1", cli.db.server.url());
    let ended = run(cli.command("doctor --json --listener-url").arg(elsewhere)).exits(1);
    assert_eq!(findings(&ended), ["server ok", "tls ok", "schema failed", "notifications failed"]);
    assert!(ended.json()[2]["cure"].as_str().unwrap().contains("pgwake migrate"));
    assert!(ended.json()[3]["cure"].as_str().unwrap().contains("--listener-url"));
}

#[test]
fn a_server_that_is_down_or_refuses_gets_its_cure() {
    let cli = Cli::new();
    let proxy = Proxy::start(cli.db.server.port());
    proxy.refuse();
    let url = cli.db.server.url();
    for (url, cure) in [
        (proxy.url(), "start the server"),
        (format!("{url}?dbname=missing"), "createdb"),
        (format!("{url}?user=stranger"), "the user's name"),
        (format!("{url}?sslmode=maybe"), "correct --database-url"),
    ] {
        let ended = run(cli.command("doctor --json").env("DATABASE_URL", url)).exits(1);
        assert_eq!(findings(&ended), ["server failed"]);
        assert!(ended.stdout.contains(cure), "{ended:?}");
    }
}

#[test]
fn tls_is_built_in_and_a_wrong_password_is_not_shown() {
    let (cli, server) = (Cli::unmigrated(), Server::start(&[]));
    let data = server.directory().join("data");
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost";
    let mut openssl = cli.program("openssl");
    run(openssl.args(request.split(' ')).args(["-keyout", "server.key", "-out", "server.crt"]).current_dir(&data))
        .exits(0);
    give_to_server_user(&data.join("server.key"));
    server.client().batch_execute("ALTER ROLE postgres PASSWORD 'right'").unwrap();
    std::fs::write(data.join("pg_hba.conf"), "hostssl all all 127.0.0.1/32 scram-sha-256").unwrap();
    server.configure(&["ssl = on"]);
    server.stop();
    server.boot();

    let with = |password: &str, command: &str| {
        run(cli.command(command).env("DATABASE_URL", format!("{}?sslmode=require&password={password}", server.url())))
    };
    with("right", "migrate").exits(0);
    let ended = with("right", "doctor --json").exits(0);
    assert_eq!(findings(&ended), ["server ok", "tls ok", "schema ok", "notifications ok", "queues ok", "vacuum ok"]);
    let refused = with("hunter2", "doctor").exits(1);
    assert!(refused.stdout.contains("correct the password") && !format!("{refused:?}").contains("hunter2"));
}

#[test]
fn a_renamed_schema_fails_with_its_old_name() {
    let cli = Cli::new();
    let (old, new) = (&cli.db.schema, format!("{}_renamed", cli.db.schema));
    cli.db.execute(&format!("ALTER SCHEMA {old} RENAME TO {new}"));
    cli.run(&format!("enqueue q x --schema {new}")).exits(1);
    let ended = cli.run(&format!("doctor --json --schema {new}")).exits(1);
    assert_eq!(findings(&ended), ["server ok", "tls ok", "schema failed", "notifications ok"]);
    assert!(ended.json()[2]["detail"].as_str().unwrap().contains(&format!("renamed from {old},")));
    cli.db.execute(&format!("ALTER SCHEMA {new} RENAME TO {old}"));
    cli.ok("doctor");
}

#[test]
fn work_that_is_paused_or_of_both_kinds_gets_a_warning() {
    let cli = Cli::new();
    for command in [
        "enqueue both a",
        "enqueue both b --key k",
        "enqueue held a --key k",
        "pause held",
        "pause idle",
        "enqueue fine a",
    ] {
        cli.ok(command);
    }
    let ended = cli.run("doctor --json").exits(0);
    assert_eq!(findings(&ended)[4..6], ["queues warning"; 2]);
    assert_eq!(ended.json()[4]["detail"], r#""both" holds both plain tasks and keyed messages"#);
    assert_eq!(ended.json()[5]["detail"], r#""held" is paused, and holds unfinished work"#);
}

#[test]
fn dead_rows_that_vacuum_does_not_remove_get_a_warning() {
    let cli = Cli::new();
    cli.db.execute("ALTER TABLE pgwake.work SET (autovacuum_enabled = off)");
    cli.db.queue().enqueue_many(vec!["x"; 12_000]).unwrap();
    cli.db.execute_in(&mut cli.db.client(), "DELETE FROM pgwake.work");
    crate::support::eventually("the dead rows are reported", || cli.db.broker.bloat_warning().unwrap().is_some());
    assert!(findings(&cli.run("doctor --json").exits(0)).contains(&"vacuum warning".into()));
}
