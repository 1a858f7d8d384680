//! `pgwake schedule`.

use serde_json::json;

use crate::harness::{Cli, run, start};

#[test]
fn a_running_worker_ticks_a_schedule_that_is_set_later() {
    let cli = Cli::new();
    let worker = start(&mut cli.worker("", r#"echo "ran $1""#));
    cli.enqueue("first");
    worker.await_output("ran first");
    cli.run("schedule set s q tick --every 100ms --skip-while-unfinished").exits(0).says("next tick");
    worker.await_output("ran tick");
}

#[test]
fn a_schedule_is_set_listed_paused_run_and_removed() {
    let cli = Cli::new();
    cli.run("schedule list").exits(0).says("no schedules");
    let mut set = cli.command("schedule set yearly q report --zone asia/tokyo --priority 7 --missed ALL --cron");
    run(set.arg("0 9 1 jan *")).exits(0);
    let table = cli.ok("schedule list");
    assert!(table.contains("0 9 1 JAN * (Asia/Tokyo)") && table.contains("-01-01 00:00:00+00:00"), "{table}");

    cli.ok("schedule pause yearly");
    let id = cli.ok("schedule run yearly").trim().parse().unwrap();
    assert_eq!((cli.task(id).priority(), cli.payloads()), (7, vec![b"report".to_vec()]));
    let listed = &cli.run("schedule list --json").exits(0).json()[0];
    let fields = ["paused", "missed", "next_tick", "last_task"].map(|field| &listed[field]);
    assert_eq!(json!(fields), json!([true, "all", null, id]));

    cli.ok("schedule resume yearly");
    cli.db.execute("UPDATE pgwake.schedule SET next_tick = now() - interval '1 hour'");
    assert!(cli.ok("schedule list").contains("overdue: no worker"));
    cli.ok("schedule remove yearly");
    for command in ["pause", "resume", "run", "remove"] {
        cli.run(&format!("schedule {command} yearly")).exits(1).says("no schedule \"yearly\"");
    }
}

#[test]
fn a_bad_schedule_is_refused_with_its_cause() {
    let cli = Cli::new();
    for (options, code, cause) in [
        ("", 2, "--every"),
        ("--every 1h --cron @daily", 2, "cannot be used"),
        ("--every 1h --zone UTC", 2, "cannot be used"),
        ("--every 0", 2, "at least 1ms"),
        ("--every 1h --missed some", 2, "latest, all or skip"),
        ("--every 1h --at 2031-05-17T09:00Z", 1, "one moment"),
        ("--every 1h --group 1", 1, "outlasts a group"),
        ("--cron often", 1, "bad cron expression"),
        ("--cron @daily --zone Mars/Gale", 1, "Mars/Gale"),
    ] {
        cli.run(&format!("schedule set s q x {options}")).exits(code).says(cause);
    }
    assert_eq!(cli.db.count("schedules"), 0);
}
