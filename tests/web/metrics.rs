//! `/metrics`, `/healthz` and the manual's alert rules.

use std::io::Write;
use std::process::Command;

use pgwake::{Dashboard, NewTask};

use crate::site::{HOSTILE, Site};
use crate::support::db::fetch;
use crate::support::eventually;
use crate::support::proxy::Proxy;
use crate::support::server::Server;

#[track_caller]
fn promtool(arguments: &[&str], input: &str) {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(input.as_bytes()).unwrap();
    let mut command = Command::new("promtool");
    let output = command.args(arguments).stdin(file.reopen().unwrap()).output();
    let output = output.expect("promtool is missing; ./dev test installs it");
    assert!(output.status.success(), "{}\n{input}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
}

fn documented_rules() -> &'static str {
    let manual = include_str!("../../docs/monitoring.md");
    manual.split("```yaml\n").find(|block| block.starts_with("groups:")).unwrap().split("```").next().unwrap()
}

#[test]
fn the_documented_alerts_fire_when_they_should() {
    let directory = tempfile::TempDir::new().unwrap();
    let tests = directory.path().join("tests.yml");
    std::fs::write(directory.path().join("rules.yml"), documented_rules()).unwrap();
    std::fs::write(&tests, include_str!("alerts.yml")).unwrap();
    promtool(&["test", "rules", tests.to_str().unwrap()], "");
}

#[test]
fn a_histogram_does_not_fall_when_an_idle_job_is_forgotten() {
    let site = Site::new();
    let finish = |job: &str| {
        site.db.queue().enqueue(NewTask::new("x").job_name(job)).unwrap();
        fetch(&site.db.queue()).ack().unwrap();
    };
    finish("idle");
    for count in 2..6 {
        site.db.move_clock("100 hours");
        finish("busy");
        eventually("the log is folded", || {
            site.db.execute("SELECT pgwake.fold_metrics('0')");
            site.db.count("metric_log") == 0
        });
        site.get("/metrics").has(&format!("pgwake_task_run_seconds_count{{queue=\"q\"}} {count}\n"));
    }
    site.get("/metrics").lacks("job_name=\"idle\"");
}

#[test]
fn metrics_are_right_and_pass_promtool() {
    let site = Site::new();
    site.dead(HOSTILE, NewTask::new("x").job_name(HOSTILE), "boom");
    let queue = site.db.queue();
    queue.enqueue_many(["a", "b", "a", "a", "a"].map(|job| NewTask::new("x").job_name(job))).unwrap();
    (0..3).for_each(|_| fetch(&queue).ack().unwrap());
    let reply = site.get("/metrics").is(200).has("pgwake_up 1\n").has("pgwake_queue_ready_tasks{queue=\"q\"} 2\n");
    let reply = reply.has("pgwake_tasks_done_total{queue=\"q\",job_name=\"a\"} 2\n");
    let reply = reply.has("pgwake_task_run_seconds_bucket{queue=\"q\",le=\"+Inf\"} 3\n");
    promtool(&["check", "metrics"], &reply.body);

    let rules = documented_rules();
    promtool(&["check", "rules", "/dev/stdin"], rules);
    for name in rules.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| word.starts_with("pgwake_")) {
        assert!(reply.body.contains(&format!("# TYPE {name} ")), "the rules use {name}");
    }
}

#[test]
fn the_number_of_series_is_bounded() {
    let site = Site::new();
    site.db.execute("SELECT pgwake.enqueue('queue ' || n, 'x') FROM generate_series(1, 1007) n");
    let reply = site.get("/metrics").has("pgwake_omitted_queues 7\n");
    assert_eq!(reply.body.matches("pgwake_queue_ready_tasks{").count(), 1000);
}

#[test]
fn an_outage_is_reported_and_then_over() {
    let proxy = Proxy::start(Server::shared().port());
    proxy.refuse();
    let site = Site::with(|db| Dashboard::builder(db.builder_at(&proxy.url())));
    site.get("/healthz").is(503).lacks("127.0.0.1");
    promtool(&["check", "metrics"], &site.get("/metrics").is(200).has("pgwake_up 0\n").body);
    site.get("/").is(503).has("The database is unreachable");
    proxy.resume();
    eventually("it is healthy", || site.get("/healthz").status == 200);
    site.get("/").is(200);
}
