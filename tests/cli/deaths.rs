//! What the command says of dead tasks, and of retries that it must refuse.

use pgwake::{NewTask, State};

use crate::harness::{Cli, run};
use crate::support::db::fetch;

#[test]
fn a_worker_names_a_task_whose_last_lease_ran_out_and_the_next_job_reads_why() {
    let cli = Cli::new();
    let queue = cli.db.queue();
    let id = queue.enqueue(NewTask::new("x").max_attempts(1).on_dead(queue.envelope("undo"))).unwrap().id();
    drop(fetch(&queue));
    cli.db.expire_leases();
    let ended = run(&mut cli.worker("--until-empty", r#"echo "$1 $PGWAKE_DEAD_TASK $PGWAKE_DEAD_ERROR""#));
    let ended = ended.exits(3).says("(attempt 1) is dead").says("1 done, 1 dead");
    assert!(ended.stdout.starts_with(&format!("undo {id} the lease ran out")), "{}", ended.stdout);
}

#[test]
fn a_refused_retry_says_why_and_fails() {
    let cli = Cli::new();
    let id = cli.enqueue("x --expires-in 1h");
    fetch(&cli.db.queue()).fail_permanently("no").unwrap();
    cli.db.move_clock("2 hours");
    cli.run(&format!("retry {id}")).exits(1).says("it has expired");
    cli.run("retry --queue q").exits(1).says("skipped 1 task");
    assert_eq!(cli.task(id).state(), State::Dead);
}

#[test]
fn messages_are_retried_oldest_first_so_that_a_running_worker_cannot_reorder_them() {
    let cli = Cli::new();
    let [first, second] = [(); 2].map(|()| cli.enqueue("x --key a --max-attempts 1"));
    run(&mut cli.worker("--keyed --until-empty", "false")).exits(3);
    let retried = cli.run(&format!("retry {second} {first} --json")).exits(0).json();
    assert_eq!([&retried[0]["id"], &retried[1]["id"]], [first, second]);
}
