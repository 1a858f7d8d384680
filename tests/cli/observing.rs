//! The filter, grouped failures, a task's details, job statistics and the list of workers.

use pgwake::NewTask;
use serde_json::{Value, json};

use crate::harness::{Cli, Terminal, run, start};
use crate::support::db::fetch;
use crate::support::{NEVER, eventually};

/// Leaves three dead tasks in `q`, and a ready task of the tenant `acme` in `q` and in `other`.
fn filled() -> Cli {
    let cli = Cli::new();
    for (job, error) in [("mail", "timed out after 5 s"), ("mail", "timed out after 31 s"), ("sms", "\x1b[2Jfull")] {
        cli.db.queue().enqueue(NewTask::new(job).job_name(job)).unwrap();
        fetch(&cli.db.queue()).fail_permanently(error).unwrap();
    }
    for queue in ["q", "other"] {
        cli.db.broker.queue(queue).unwrap().enqueue(NewTask::new("x").tenant("acme")).unwrap();
    }
    cli
}

fn ids(tasks: Vec<Value>) -> Vec<i64> {
    tasks.iter().map(|task| task["id"].as_i64().unwrap()).collect()
}

#[test]
fn list_takes_the_filter_and_goes_on_from_a_cursor() {
    let cli = filled();
    for (options, expected) in [
        ("--tenant acme", vec![5, 4]),
        ("q --job mail --newest-first", vec![2, 1]),
        ("--queue q --error TIMED --since 1h", vec![1, 2]),
        ("--until 1h", vec![]),
    ] {
        assert_eq!(ids(cli.run(&format!("list {options} --json")).exits(0).json()), expected, "{options}");
    }
    assert!(cli.ok("list --tenant acme").starts_with("ID  QUEUE  STATE"));

    let (mut listed, mut after) = (Vec::new(), String::new());
    loop {
        let page = cli.run(&format!("list -n 2 --json{after}")).exits(0).json();
        let next = page.last().and_then(|task| task["next_cursor"].as_str().map(str::to_owned));
        listed.extend(ids(page));
        let Some(next) = next else { break };
        after = format!(" --after {next}");
    }
    assert_eq!(listed, [5, 4, 1, 2, 3]);
    cli.run("list -n 1").exits(0).says("go on with --after ready:");
    cli.run("list --after nonsense").exits(2).says("not a cursor");
    cli.run("list --since yesterday").exits(2).says("a duration such as 2h");
}

#[test]
fn a_group_of_failures_can_be_retried_by_its_pattern() {
    let cli = filled();
    let table = cli.ok("list --by-error");
    assert!(table.contains("timed out after # s") && !table.contains('\x1b'), "{table}");
    let largest = cli.run("list q --by-error -n 1 --json").json().remove(0);
    assert_eq!((&largest["count"], &largest["jobs"], &largest["example_id"]), (&json!(2), &json!(["mail"]), &json!(2)));

    let retry = |options| run(cli.command(options).args(["--error-pattern", largest["pattern"].as_str().unwrap()]));
    retry("retry --dry-run").exits(0).says("would retry 2 tasks of all queues");
    assert_eq!(cli.db.count("tasks WHERE state = 'dead'"), 3);
    assert_eq!(retry("retry --json").exits(0).json(), [json!({"queue": null, "count": 2})]);
    assert_eq!(cli.db.count("tasks WHERE state = 'dead'"), 1);
}

#[test]
fn cancel_and_purge_need_a_selection_and_consent() {
    let cli = filled();
    for command in
        ["retry", "cancel", "purge --yes", "purge --state dead --yes", "cancel 4 --tenant acme", "cancel 4 --dry-run"]
    {
        cli.run(command).exits(2);
    }
    cli.run("cancel --tenant acme").exits(2).says("--yes");
    cli.run("purge --all --dry-run").exits(0).says("would delete 5 tasks");
    let mut terminal = Terminal::start(cli.command("cancel --tenant acme --state ready"));
    terminal.await_text("found 2 tasks");
    terminal.await_text("Cancel the matching ready tasks of all queues? [y/N]");
    terminal.type_in("y\n");
    terminal.finish(0);
    assert_eq!(cli.db.count("tasks WHERE state = 'cancelled'"), 2);
    cli.run("purge q --job sms --yes").exits(0).says("deleted 1 task of queue \"q\"");
    assert_eq!(cli.db.count("tasks"), 4);
}

#[test]
fn show_gives_the_holder_the_history_and_the_reason() {
    let cli = Cli::new();
    let id = cli.db.queue().enqueue(NewTask::new("x").job_name("mail").header("trace", "7")).unwrap().id();
    assert!(cli.ok(&format!("show {id}")).contains("reason      no worker is known to serve its queue\n"));
    fetch(&cli.db.queue()).fail("refused").unwrap();
    let running = fetch(&cli.db.queue());
    running.extend(NEVER).unwrap();

    let task = cli.run(&format!("show {id} --json")).json().remove(0);
    assert_eq!((&task["job"], &task["headers"]), (&json!("mail"), &json!({"trace": "7"})));
    assert_eq!((&task["attempts"][0]["error"], &task["attempts"][0]["worker"]), (&json!("refused"), &task["worker"]));
    let times = ["due_at", "started_at", "lease_until"].map(|field| task[field].as_str().unwrap());
    assert!(times.is_sorted() && times[1] != times[2], "{times:?}");
    let sheet = cli.ok(&format!("show {id}"));
    assert!(
        ["lease ends  ", "history     attempt 1 ended ", "headers     trace: 7\n"]
            .iter()
            .all(|part| sheet.contains(part)),
        "{sheet}"
    );
    for command in ["list q --state running", "list --longest-running"] {
        assert!(cli.ok(command).contains(task["worker"].as_str().unwrap()));
    }
}

#[test]
fn stats_counts_each_job() {
    let cli = filled();
    fetch(&cli.db.queue()).ack().unwrap();
    let jobs = cli.run("stats q --jobs --last 2h --json").exits(0).json();
    let counts = jobs.iter().map(|job| json!([job["job"], job["done"], job["dead"], job["run"]["count"]]));
    assert_eq!(Value::from_iter(counts), json!([[null, 1, 0, 1], ["mail", 0, 2, 2], ["sms", 0, 1, 1]]));
    assert_eq!(cli.ok("stats --jobs").lines().count(), 4);
    cli.run("stats --jobs --last 8d").exits(1).says("7 days");
}

#[test]
fn workers_lists_a_running_worker_until_it_exits() {
    let cli = Cli::new();
    let worker = start(&mut cli.worker("-j 2 --label v7", "true"));
    eventually("it is listed", || cli.db.count("workers WHERE wake_mode = 'listening'") == 1);
    let [listed] = &cli.run("workers --json").exits(0).json()[..] else { panic!("one worker was expected") };
    let fields = ["label", "queues", "threads", "alive"].map(|field| listed[field].clone());
    assert_eq!(fields, [json!("v7"), json!(["q"]), json!(2), json!(true)]);
    assert!(cli.ok("workers").contains("v7      0/2  listening"));
    worker.signal(rustix::process::Signal::TERM);
    worker.finish().exits(0);
    assert_eq!(cli.db.count("workers"), 0);
}
