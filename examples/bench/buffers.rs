//! What a claim reads once an open snapshot has kept two minutes of finished tasks from vacuum.

use std::thread;

use pgwake::{Ending, NewTask, Worker};

use crate::common::{self, broker};

/// The tasks a second of each case.
const RATE: f64 = 500.0;

const CASES: [&str; 3] = ["plain tasks", "three priorities", "50 tenants with three priorities"];

fn task(case: usize) -> NewTask {
    let task = NewTask::new(r#"{"id":123}"#);
    match case {
        0 => task,
        1 => task.priority(fastrand::i16(0..3)),
        _ => task.priority(fastrand::i16(0..3)).tenant(format!("tenant-{}", fastrand::usize(..50))),
    }
}

/// The cases run side by side, each in a schema of its own, because buffers are counted and not timed.
pub fn run() {
    let server = common::server();
    let (mut client, mut snapshot) = (server.client(), server.client());
    let queue = |case: usize| broker(&server.url(), &format!("case{case}")).queue("q").unwrap();
    let workers = [0, 1, 2].map(|case| Worker::builder(&queue(case)).threads(24).start(|_| Ok(())).unwrap());
    let producers = [0, 1, 2].map(queue);
    snapshot.batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").unwrap();

    let done = || workers.each_ref().map(|worker| worker.snapshot().count(Ending::Done) as f64);
    let window = common::scaled_seconds(10);
    let enqueue = |n: usize| _ = producers[n % 3].enqueue(task(n % 3)).unwrap();
    let (rate, (tasks, counts)) = common::with_producers(3.0 * RATE, enqueue, || {
        thread::sleep(common::scaled_seconds(120) - window / 2);
        client.batch_execute("SELECT pg_stat_statements_reset()").unwrap();
        let before = done();
        thread::sleep(window);
        let sql = "SELECT coalesce(sum(calls), 0)::float8, coalesce(sum(shared_blks_hit + shared_blks_read), 0)::float8
                   FROM pg_stat_statements WHERE query ~ ($1::text || '\"?[.]poll[(]')";
        let after = done();
        let counts = [0, 1, 2].map(|case| client.query_one(sql, &[&format!("case{case}")]).unwrap());
        ([0, 1, 2].map(|case| after[case] - before[case]), counts)
    });

    println!("the producers reached {:.0} tasks a second for each case", rate / 3.0);
    let [claims, buffers] = [0, 1].map(|column| counts.each_ref().map(|row| row.get::<_, f64>(column)));
    common::table(CASES, [0, 1, 2].map(|case| buffers[case] / claims[case]), "buffers/claim");
    common::table(CASES, [0, 1, 2].map(|case| buffers[case] / tasks[case]), "buffers/task");
    common::table(CASES, tasks.map(|tasks| tasks / window.as_secs_f64()), "tasks/s");
}
