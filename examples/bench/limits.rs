//! What limits and tenants cost, and how fully a limit is used.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use pgwake::{Ending, Limits, NewTask, Queue, Task, Worker};

use crate::common::{self, broker, fill};
use crate::support::ms;
use crate::support::server::Server;

const SECOND: Duration = Duration::from_secs(1);

pub fn run() {
    common::run_parts(&[
        ("drain", drain),
        ("tenants", tenants),
        ("mix", mix),
        ("blocked", blocked),
        ("buffers", buffers),
        ("newcomer", newcomer),
        ("slots", slots),
        ("rate", rate),
    ]);
}

/// A task of one of `tenants`, in an order that has nothing to do with their names.
fn task(n: usize, tenants: usize) -> NewTask {
    let task = NewTask::new(format!(r#"{{"id":{n}}}"#));
    if tenants == 0 { task } else { task.tenant(format!("tenant-{}", n * 7919 % tenants)) }
}

fn drain(server: &Server) {
    let tasks = common::scaled(100_000);
    let roomy = Limits::new().concurrency(10_000).rate(1_000_000, SECOND);
    let cases = [
        ("drain with no limits and no tenants", Limits::new(), 0),
        ("under limits that are never reached", roomy, 0),
        ("over 10 tenants", Limits::new(), 10),
        ("over 1,000 tenants", Limits::new(), 1000),
        ("over 100,000 tenants", Limits::new(), 100_000),
        ("over 1,000 tenants, each with a limit never reached", Limits::new().tenant_concurrency(100), 1000),
    ];
    let rates: [f64; 6] = common::medians(3, |case| {
        let (_, limits, tenants) = cases[case];
        let queue = broker(&server.url(), "s").queue("q").unwrap();
        queue.set_limits(limits).unwrap();
        fill(&queue, tasks, |n| task(n, tenants));
        server.client().batch_execute("CHECKPOINT").unwrap();
        let start = Instant::now();
        let worker = Worker::builder(&queue).threads(24).start(|_| Ok(())).unwrap();
        while worker.snapshot().count(Ending::Done) < tasks as u64 {
            std::thread::sleep(ms(5));
        }
        let rate = tasks as f64 / start.elapsed().as_secs_f64();
        drop(worker);
        common::drop_schema(&mut server.client(), "s");
        rate
    });
    common::table(cases.map(|case| case.0), rates, "tasks/s");
}

/// Drains 10,000 tenants with 8 threads and handlers of 1 ms, under limits for each tenant.
fn tenants(server: &Server) {
    let tasks = common::scaled(20_000);
    let cases = [
        ("10,000 tenants with no limit", Limits::new()),
        ("with a rate of 100/1s for each", Limits::new().tenant_rate(100, SECOND)),
        ("with a concurrency of 1 for each", Limits::new().tenant_concurrency(1)),
    ];
    let rates: [f64; 3] = common::medians(3, |case| {
        let queue = broker(&server.url(), "s").queue("q").unwrap();
        queue.set_limits(cases[case].1).unwrap();
        fill(&queue, tasks, |n| task(n, 10_000));
        let handler = |_: &Task| {
            std::thread::sleep(ms(1));
            Ok(())
        };
        let seconds = common::seconds(|| drop(Worker::builder(&queue).threads(8).run_until_empty(handler).unwrap()));
        common::drop_schema(&mut server.client(), "s");
        tasks as f64 / seconds
    });
    common::table(cases.map(|case| case.0), rates, "tasks/s");
}

/// Drains what a service might enqueue, with 64 threads and handlers of 5 ms.
fn mix(server: &Server) {
    let tasks = common::scaled(30_000);
    let mixed = |n: usize| {
        NewTask::new(format!("{n:1024}"))
            .job_name(["email", "invoice", "report", "webhook"][n % 4])
            .header("traceparent", format!("00-{n:032x}-{n:016x}-01"))
            .tenant(format!("tenant-{}", fastrand::usize(..200)))
            .priority(fastrand::i16(0..3))
    };
    let rates: [f64; 2] = common::medians(3, |case| {
        let (queue, is_mixed) = (broker(&server.url(), "s").queue("q").unwrap(), case == 1);
        if is_mixed {
            queue.set_limits(Limits::new().tenant_concurrency(4)).unwrap();
        }
        fill(&queue, tasks, |n| if is_mixed { mixed(n) } else { task(n, 0) });
        server.client().batch_execute("CHECKPOINT").unwrap();
        let handler = move |_: &Task| {
            std::thread::sleep(ms(5));
            if is_mixed && fastrand::usize(..20) == 0 { Err(std::io::Error::other("refused").into()) } else { Ok(()) }
        };
        let start = Instant::now();
        let worker = Worker::builder(&queue).threads(64).start(handler).unwrap();
        // Failed attempts count too, because waiting for the last retry would measure only its backoff.
        while [Ending::Done, Ending::Retry].map(|ending| worker.snapshot().count(ending)).iter().sum::<u64>()
            < tasks as u64
        {
            std::thread::sleep(ms(5));
        }
        let rate = tasks as f64 / start.elapsed().as_secs_f64();
        drop(worker);
        common::drop_schema(&mut server.client(), "s");
        rate
    });
    common::table(["plain tasks", "a service's mix"], rates, "attempts/s");
}

/// A queue whose tenants have two tasks each, and may start one an hour.
fn slow_tenants(server: &Server, schema: &str, tenants: usize) -> Queue {
    let queue = broker(&server.url(), schema).queue("q").unwrap();
    queue.set_limits(Limits::new().tenant_rate(1, 3600 * SECOND)).unwrap();
    fill(&queue, 2 * tenants, |n| task(n, tenants));
    queue
}

/// The same once every tenant has spent its rate.
fn blocked_tenants(server: &Server, tenants: usize) -> Queue {
    let queue = slow_tenants(server, &format!("blocked{tenants}"), tenants);
    let worker = Worker::builder(&queue).threads(24).start(|_| Ok(())).unwrap();
    while worker.snapshot().count(Ending::Done) < tenants as u64 {
        std::thread::sleep(ms(5));
    }
    drop(worker);
    // The claim that finds a tenant blocked puts it off, which happens once for each.
    assert!(queue.fetch_blocking(10 * SECOND).unwrap().is_none());
    queue
}

/// The time of a fetch for a free tenant, beside tenants that have work and have spent their rate.
fn blocked(server: &Server) {
    let queues = [0, 10_000, 100_000].map(|tenants| blocked_tenants(server, common::scaled(tenants)));
    let mut newcomers = 0;
    let times: [f64; 3] = common::medians(100, |case| {
        newcomers += 1;
        let pickup = || {
            queues[case].enqueue(NewTask::new("x").tenant(format!("new-{newcomers}"))).unwrap();
            queues[case].fetch_blocking(60 * SECOND).unwrap().unwrap()
        };
        let start = Instant::now();
        let task = pickup();
        let time = start.elapsed();
        task.ack().unwrap();
        time.as_secs_f64() * 1e6
    });
    common::table(["a pickup with no tenant blocked", "beside 10,000", "beside 100,000"], times, "µs");
}

/// The buffers that a claim of one task reads among 100 tenants and among 100,000, free or blocked.
fn buffers(server: &Server) {
    let sizes = [100, 100_000].map(common::scaled);
    let free = sizes.map(|tenants| slow_tenants(server, &format!("free{tenants}"), tenants));
    let blocked = sizes.map(|tenants| blocked_tenants(server, tenants));
    let (mut client, mut newcomers) = (server.client(), 0);
    let sql =
        "SELECT sum(shared_blks_hit + shared_blks_read)::float8 FROM pg_stat_statements WHERE query ~ '[.]poll[(]'";
    for (queues, cases) in [(free, ["100 free tenants", "100,000"]), (blocked, ["100 blocked tenants", "100,000"])] {
        let buffers: [f64; 2] = common::medians(50, |case| {
            newcomers += 1;
            queues[case].enqueue(NewTask::new("x").tenant(format!("new-{newcomers}"))).unwrap();
            client.batch_execute("SELECT pg_stat_statements_reset()").unwrap();
            queues[case].fetch_blocking(60 * SECOND).unwrap().unwrap().ack().unwrap();
            client.query_one(sql, &[]).unwrap().get(0)
        });
        common::table(cases, buffers, "buffers");
    }
}

/// The time of one fetch: with no tenants, among small tenants, and for a new tenant behind a million tasks.
fn newcomer(server: &Server) {
    let queues = ["plain", "small", "big"].map(|schema| broker(&server.url(), schema).queue("q").unwrap());
    fill(&queues[0], 1000, |n| task(n, 0));
    fill(&queues[1], 1000, |n| task(n, 10));
    fill(&queues[2], 1_000_000, |n| task(n, 1));
    server.client().batch_execute("VACUUM ANALYZE").and_then(|()| server.client().batch_execute("CHECKPOINT")).unwrap();

    let mut newcomers = 0;
    let times: [f64; 3] = common::medians(300, |case| {
        let queue = &queues[case];
        newcomers += 1;
        let name = format!("new-{newcomers}");
        queue.enqueue(if case == 0 { task(0, 0) } else { NewTask::new("x").tenant(&name) }).unwrap();
        let mut fetched = None;
        let seconds = common::seconds(|| fetched = queue.fetch_blocking(Duration::ZERO).unwrap());
        let fetched = fetched.unwrap();
        if case == 2 {
            assert_eq!(fetched.tenant(), Some(&*name), "the newcomer has the next turn");
            queue.fetch_blocking(Duration::ZERO).unwrap().unwrap().ack().unwrap();
        }
        fetched.ack().unwrap();
        seconds * 1e6
    });
    common::table(["a fetch with no tenants", "among small tenants", "of a new tenant behind a million"], times, "µs");
}

/// Starts workers on brokers of their own, which share nothing, as if each were a process.
fn workers(
    server: &Server,
    schema: &str,
    count: usize,
    handler: impl Fn() + Clone + Send + Sync + 'static,
) -> (Queue, Vec<Worker>) {
    let queue = || broker(&server.url(), schema).queue("q").unwrap();
    let start = |_| {
        let handler = handler.clone();
        let handle = move |_: &Task| {
            handler();
            Ok(())
        };
        Worker::builder(&queue()).threads(8).start(handle).unwrap()
    };
    (queue(), (0..count).map(start).collect())
}

/// How much `counter` grows each second, over `time`.
fn growth(counter: &AtomicU64, time: Duration) -> f64 {
    let before = counter.load(Relaxed);
    let seconds = common::seconds(|| std::thread::sleep(time));
    (counter.load(Relaxed) - before) as f64 / seconds
}

fn slots(server: &Server) {
    let busy_micros = Arc::new(AtomicU64::new(0));
    let counter = busy_micros.clone();
    let job = move || _ = counter.fetch_add((common::seconds(|| std::thread::sleep(ms(20))) * 1e6) as u64, Relaxed);
    let (queue, _workers) = workers(server, "s", 4, job);
    queue.set_limits(Limits::new().concurrency(8)).unwrap();
    fill(&queue, 10_000, |n| task(n, 0));
    std::thread::sleep(SECOND);
    common::report("a limit of 8, jobs of 20 ms, 4 workers", growth(&busy_micros, 5 * SECOND) / 1e6, 8.0, "slots busy");
}

fn rate(server: &Server) {
    let cases = [(20, 20, SECOND), (20, 1, ms(50)), (1, 1, ms(10)), (1, 50, ms(10)), (4, 1000, SECOND)];
    for (case, (processes, count, period)) in cases.into_iter().enumerate() {
        let starts = Arc::new(AtomicU64::new(0));
        let counter = starts.clone();
        let (queue, _workers) =
            workers(server, &format!("s{case}"), processes, move || _ = counter.fetch_add(1, Relaxed));
        queue.set_limits(Limits::new().rate(count, period)).unwrap();
        fill(&queue, 60_000, |n| task(n, 0));
        std::thread::sleep(SECOND * 3 / 2);

        // Starts come in bursts, so the time is a whole number of seconds with the rate's margin.
        let time = SECOND.mul_f64(6.0 * 1.04);
        let mut client = server.client();
        let before = common::statements(&mut client, "postgres", "");
        let achieved = growth(&starts, time);
        let statements = (common::statements(&mut client, "postgres", "") - before) / time.as_secs_f64();
        let what = format!("{count} in {period:?}, {processes} workers");
        common::report(&what, achieved, f64::from(count) / period.as_secs_f64(), "starts/s");
        common::report("  and their statements", statements, achieved, "a second");
    }
}
