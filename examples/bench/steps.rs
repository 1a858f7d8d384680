//! What durable steps cost. The argument is the number of suspended tasks in the last part.

use std::thread;
use std::time::{Duration, Instant};

use pgwake::crossbeam_channel::{Receiver, unbounded};
use pgwake::{Broker, Task, Worker};

use crate::common::{self, broker, table};
use crate::support::db::await_listening;
use crate::support::server::Server;
use crate::support::{LONG, NEVER, ms};

pub fn run() {
    let server = &common::server();
    [1, 16].into_iter().for_each(|threads| cost(server, threads));
    restart(server);
    suspended(server, common::arguments().first().map_or(1_000_000, |count| count.parse().unwrap()));
}

/// The time of one step beside that of one enqueue. Each task has ten steps, of which the first also marks its task.
fn cost(server: &Server, threads: usize) {
    const TASKS: usize = 20;
    const STEPS: usize = 10;
    const ROUNDS: usize = 9;
    let (broker, mut client) = (broker(&server.url(), &format!("cost_{threads}")), server.client());
    let (flows, sink) = (broker.queue("flows").unwrap().with_lease(NEVER), broker.queue("sink").unwrap());
    let before = common::statements(&mut client, "postgres", ".store_steps(");
    let times = common::medians(ROUNDS, |is_step| {
        flows.enqueue_many((0..threads * TASKS).map(|_| "x")).unwrap();
        let tasks = flows.fetch_many(threads * TASKS, LONG).unwrap();
        let call = |task: &Task| match is_step {
            0 => _ = sink.enqueue([0; 32]).unwrap(),
            _ => _ = task.step_bytes("step", |_| anyhow::Ok(vec![0; 32])).unwrap(),
        };
        let work = |tasks: &[Task]| tasks.iter().for_each(|task| (0..STEPS).for_each(|_| call(task)));
        let seconds = common::seconds(|| {
            thread::scope(|scope| tasks.chunks(TASKS).for_each(|tasks| _ = scope.spawn(|| work(tasks))))
        });
        flows.ack_many(tasks).into_iter().for_each(Result::unwrap);
        seconds * 1e6 / (threads * TASKS * STEPS) as f64
    });
    table([&format!("an enqueue, {threads} threads"), &format!("a step, {threads} threads")], times, "µs");
    let statements = common::statements(&mut client, "postgres", ".store_steps(") - before;
    println!("  {:.1} steps shared a statement", (ROUNDS * threads * TASKS * STEPS) as f64 / statements);
}

/// An idle worker on the queue `q`, and the moments at which its handler starts. A task with a payload waits for that promise.
fn idle_worker(consumer: &Broker) -> (Worker, Receiver<Instant>) {
    let (started, starts) = unbounded();
    let worker = Worker::builder(&consumer.queue("q").unwrap()).start(move |task: &Task| {
        started.send(Instant::now())?;
        if !task.payload().is_empty() {
            task.step_wait_bytes("wait", std::str::from_utf8(task.payload())?, NEVER)?;
        }
        Ok(())
    });
    await_listening(consumer);
    (worker.unwrap(), starts)
}

/// The microseconds from the start of `cause` to that of the handler, once the worker has gone back to sleep.
fn pickup(starts: &Receiver<Instant>, cause: impl FnOnce()) -> f64 {
    thread::sleep(ms(20));
    let began = Instant::now();
    cause();
    (starts.recv_timeout(LONG).unwrap() - began).as_secs_f64() * 1e6
}

fn restart(server: &Server) {
    let producer = broker(&server.url(), "restart");
    let (queue, (_worker, starts)) = (producer.queue("q").unwrap(), idle_worker(&broker(&server.url(), "restart")));
    let times = common::medians(200, |is_resolve| {
        if is_resolve == 0 {
            return pickup(&starts, || _ = queue.enqueue("").unwrap());
        }
        let promise = fastrand::u64(..).to_string();
        pickup(&starts, || _ = queue.enqueue(promise.as_str()).unwrap());
        pickup(&starts, || assert!(producer.resolve(&promise, "").unwrap()))
    });
    table(["from an enqueue to its handler", "from a resolve to the handler's restart"], times, "µs");
}

/// Pickup and idle load in an empty queue, and in one that has `count` suspended tasks.
fn suspended(server: &Server, count: usize) {
    const IDLE: Duration = Duration::from_secs(30);
    let (schemas, mut client) = (["empty", "full"], server.client());
    let queues = schemas.map(|schema| broker(&server.url(), schema).queue("q").unwrap());
    common::fill(&queues[1], count, |_| "x".into());
    // These are the rows that suspensions leave, written in bulk.
    let suspend = r#"
        UPDATE "full".work SET is_timer = true, needs_finish = true, trail = '{"steps": true}',
            due_at = created_at + interval '3 days', scan_at = created_at + interval '3 days';
        INSERT INTO "full".step (task_id, name, occurrence, kind, promise, started_at, deadline, token)
        SELECT id, 'wait', 0, 'wait', id::text, created_at, due_at, 1 FROM "full".work"#;
    [suspend, "VACUUM ANALYZE", "CHECKPOINT"].into_iter().for_each(|sql| client.batch_execute(sql).unwrap());

    let workers = schemas.map(|schema| idle_worker(&broker(&server.url(), schema)));
    let times = common::medians(200, |case| pickup(&workers[case].1, || _ = queues[case].enqueue("").unwrap()));
    table(["pickup in an empty queue", &format!("pickup beside {count} suspended tasks")], times, "µs");

    thread::sleep(Duration::from_secs(2));
    client.batch_execute("SELECT pg_stat_statements_reset()").unwrap();
    thread::sleep(IDLE);
    let sql = "SELECT coalesce(sum(calls), 0)::float8, coalesce(sum(total_exec_time), 0) FROM pg_stat_statements
               WHERE toplevel AND strpos(query, '\"' || $1 || '\".') > 0";
    let loads = schemas.map(|schema| client.query_one(sql, &[&schema]).unwrap());
    let cases = ["30 idle seconds in an empty queue", "30 idle seconds beside the suspended tasks"];
    table(cases, loads.each_ref().map(|row| row.get(0)), "statements");
    table(cases, loads.each_ref().map(|row| row.get(1)), "ms");
}
