//! `pgwake limit`, and what `stats` and `show` say about limits.

use pgwake::{Limits, NewTask, TenantLimits};
use serde_json::{Value, json};

use crate::harness::Cli;
use crate::support::db::fetch;
use crate::support::{NEVER, ms};

fn objects(output: &str) -> Vec<Value> {
    output.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn limit_changes_only_what_it_names() {
    let cli = Cli::new();
    let queue = cli.db.queue();
    cli.ok("limit q --concurrency 5 --rate 20/s");
    cli.ok("limit q --tenant acme --weight 3");
    cli.ok("limit q --tenant acme --rate 500/Hour --pause");
    let shown = cli.ok("limit q --tenant-concurrency 2 --tenant-rate 3/250ms");
    let limits = Limits::new().concurrency(5).rate(20, ms(1000)).tenant_concurrency(2).tenant_rate(3, ms(250));
    assert_eq!(queue.limits().unwrap(), limits);
    assert_eq!(queue.tenant_settings("acme").unwrap().limits(), TenantLimits::new().weight(3).rate(500, NEVER));
    let lines = [
        "SCOPE        CONCURRENCY     RATE  WEIGHT  STATE",
        "queue                  5    20/1s       -  -",
        "each tenant            2  3/250ms       1  -",
        "tenant acme            -   500/1h       3  paused",
    ];
    assert_eq!(Vec::from_iter(shown.lines()), lines);

    let [own, acme] = &objects(&cli.ok("limit q --clear --concurrency 1 --json"))[..] else { panic!() };
    assert_eq!([&own["concurrency"], &own["rate"]], [&json!(1), &Value::Null]);
    assert_eq!(acme["rate"], json!({ "count": 500, "period_seconds": 3600.0 }));
    cli.ok("limit q --clear");
    cli.ok("limit q --tenant acme --clear --resume");
    assert_eq!([cli.db.count("queue"), cli.db.count("limit_override")], [0, 0]);
}

#[test]
fn a_bad_limit_is_a_usage_error_that_names_its_option() {
    let cli = Cli::new();
    let bad = [
        "--concurrency 0",
        "--concurrency -1",
        "--concurrency 1.5",
        "--rate 20",
        "--rate 0/1s",
        "--rate -5/1s",
        "--rate 5/0s",
        "--rate 5/-1s",
        "--rate 5/soon",
        "--tenant-rate 5/1ms",
        "--tenant-concurrency many",
        "--tenant-concurrency 1 --tenant a",
        "--weight 0 --tenant a",
    ];
    for options in bad {
        let stderr = cli.run(&format!("limit q {options}")).exits(2).stderr;
        assert!(stderr.contains(options.split(' ').next().unwrap()), "{options}: {stderr}");
    }
    assert!(cli.run("limit q --weight 2").exits(2).stderr.contains("--tenant"));
    assert_eq!([cli.db.count("queue"), cli.db.count("limit_override")], [0, 0]);
}

#[test]
fn stats_and_show_say_what_holds_work_back() {
    let cli = Cli::new();
    let queue = cli.db.queue().with_lease(NEVER);
    cli.ok("limit q --tenant-concurrency 1");
    let ids = [(); 3].map(|()| queue.enqueue(NewTask::new("x").tenant("acme\x1b[2J")).unwrap().id());
    assert!(!cli.ok("stats q").contains("held back"));
    let _running = fetch(&queue);

    let stats = cli.ok("stats q");
    assert!(stats.contains("q: held back by the tenant's concurrency limit"), "{stats}");
    assert!(stats.contains("TENANT") && stats.contains("acme") && !stats.contains('\x1b'), "{stats}");
    let object = &objects(&cli.ok("stats q --json"))[0];
    assert_eq!(object["held_back"], "tenant_concurrency");
    assert_eq!([&object["tenants"][0]["backlog"], &object["tenants"][0]["running"]], [2, 1]);

    cli.ok("limit q --clear --hold 1h");
    assert!(cli.ok(&format!("show {}", ids[1])).contains("the queue's hold, for "));
    assert_eq!(objects(&cli.ok(&format!("show {} --json", ids[1])))[0]["held_back"], "hold");
    let state = || cli.ok("limit q").lines().nth(1).unwrap().rsplit(' ').next().unwrap().to_owned();
    cli.ok("pause q");
    assert_eq!(state(), "paused");
    cli.run("resume q").exits(0).says("also on hold");
    assert_eq!(state(), "held");
    cli.ok("limit q --resume");
    assert_eq!(state(), "-");
    assert_eq!(objects(&cli.ok("stats --json"))[0]["held_back"], Value::Null);
}

#[test]
fn two_changes_at_the_same_time_both_take_effect() {
    let cli = Cli::new();
    let mut holder = cli.db.client();
    cli.db.execute_in(&mut holder, r#"BEGIN; SELECT pgwake.change_queue('q', '{"concurrency": 5}')"#);
    cli.db.execute_in(&mut holder, r#"SELECT pgwake.change_scope('q', 'acme', '{"weight": 3}')"#);
    let commands = ["limit q --rate 20/s", "limit q --tenant acme --concurrency 2"];
    let changes = commands.map(|command| crate::harness::start(&mut cli.command(command)));
    let pid: i32 = holder.query_one("SELECT pg_backend_pid()", &[]).unwrap().get(0);
    let blocked = format!("SELECT count(*) FROM pg_stat_activity WHERE {pid} = ANY (pg_blocking_pids(pid))");
    crate::support::eventually("both wait for the open change", || cli.db.value::<i64>(&blocked) == 2);
    holder.batch_execute("COMMIT").unwrap();
    changes.into_iter().for_each(|change| drop(change.finish().exits(0)));
    let queue = cli.db.queue();
    assert_eq!(queue.limits().unwrap(), Limits::new().concurrency(5).rate(20, ms(1000)));
    assert_eq!(queue.tenant_settings("acme").unwrap().limits(), TenantLimits::new().weight(3).concurrency(2));
}
