//! Finding, correcting and deleting single tasks.

use pgwake::State;

use crate::harness::{Cli, Terminal, run};
use crate::support::NEVER;
use crate::support::db::fetch;

#[test]
fn the_answer_applies_to_the_tasks_that_were_counted() {
    let cli = Cli::new();
    let other = cli.enqueue("soon-to-fail");
    let held = fetch(&cli.db.queue());
    cli.ok("enqueue q a b --delay 1h");
    let mut terminal = Terminal::start(cli.command("purge q --state scheduled"));
    terminal.await_text("[y/N]");
    held.release(NEVER).unwrap();
    terminal.type_in("y\n");
    assert!(terminal.finish(0).contains("deleted 2 tasks"));
    assert_eq!(cli.task(other).state(), State::Scheduled);
}

#[test]
fn a_failed_job_is_found_read_corrected_and_deleted() {
    let cli = Cli::new();
    let id = cli.enqueue("order-4711 --max-attempts 1 --header shop=a=b --dedup-key o-4711");
    run(&mut cli.worker("--until-empty", "echo said-out; echo said-err >&2; exit 7"));
    assert_eq!(cli.task(id).last_error().unwrap().lines().last(), Some("standard output: said-out"));
    assert!(cli.ok(&format!("show {id}")).contains("said-err"));
    let other = cli.enqueue("order-4712 --header shop=a");
    for filter in ["--payload-contains 4711", "--header shop=a=b", "--dedup-key o-4711"] {
        let found = cli.run(&format!("list --json {filter}")).exits(0).json();
        assert_eq!(Vec::from_iter(found.iter().map(|task| task["id"].as_i64())), [Some(id)]);
    }

    cli.run("retry --all --payload x").exits(2);
    cli.ok(&format!("retry {id} --payload fixed --to other"));
    let running = fetch(&cli.db.broker.queue("other").unwrap());
    assert_eq!((running.id().get(), running.payload()), (id, &b"fixed"[..]));
    cli.run("purge other --yes").exits(0).says(&format!("delete them: {id}"));
    cli.run(&format!("delete {id} {other}")).exits(1).says(&format!("task {id}: it is running"));
    assert_eq!(cli.db.count("tasks"), 1);
}

#[test]
fn a_retry_by_filter_and_its_dry_run_say_why_a_task_stays_dead() {
    let cli = Cli::new();
    let id = cli.enqueue("x --dedup-key k");
    fetch(&cli.db.queue()).fail_permanently("no").unwrap();
    let reason = format!("task {id}: its dedup key now belongs to task {}", cli.enqueue("x --dedup-key k"));
    cli.run("retry --all --dry-run").exits(0).says("would retry 0 tasks").says(&reason);
    cli.run("retry --all").exits(1).says(&reason);

    cli.db.execute(&format!(
        "INSERT INTO pgwake.step (task_id, name, occurrence, kind, started_at) VALUES ({id}, 's', 1, 'run', now())"
    ));
    cli.ok(&format!("retry {id} --from-top --payload fixed --to other"));
    assert_eq!((cli.task(id).queue(), cli.task(id).payload(), cli.db.count("step")), ("other", &b"fixed"[..], 0));
}

#[test]
fn a_dry_run_counts_the_followers_that_would_be_cancelled() {
    let cli = Cli::new();
    let group = cli.db.broker.open_group().unwrap().id();
    cli.db.queue().enqueue(pgwake::NewTask::new("x").group(group)).unwrap();
    let follower = |needs_success| pgwake::NewTask::new("x").after_group(group).require_success(needs_success);
    cli.db.broker.queue("next").unwrap().enqueue_many([true, true, false].map(follower)).unwrap();
    cli.run("purge q --dry-run").exits(0).says("cancels 2 tasks");
}
