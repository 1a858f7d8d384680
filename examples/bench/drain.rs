//! A worker's time and memory for each task. The worker is a separate process, so that only its memory is counted.

use std::process::Command;

use pgwake::{Ending, NewTask, Worker};

use crate::common::{self, broker, fill, report};
use crate::support::server::Server;
use crate::support::{NEVER, ms};

/// Prints the microseconds for each task, and the peak memory.
fn child(url: &str, schema: &str, count: u64) {
    let queue = broker(url, schema).queue("q").unwrap();
    let seconds = common::seconds(|| {
        let worker = Worker::builder(&queue).threads(24).start(|_| Ok(())).unwrap();
        while worker.snapshot().count(Ending::Done) < count {
            std::thread::sleep(ms(5));
        }
    });
    println!("{} {}", seconds * 1e6 / count as f64, common::peak_mib(std::process::id()));
}

fn drain(server: &Server, schema: &str, count: usize) -> (f64, f64) {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output = command.args(["backlog", "--child", &server.url(), schema, &count.to_string()]).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    let (micros, mib) = text.trim().split_once(' ').expect("the worker failed");
    (micros.parse().unwrap(), mib.parse().unwrap())
}

pub fn backlog() {
    if let [flag, url, schema, count] = &common::arguments()[..]
        && flag == "--child"
    {
        return child(url, schema, count.parse().unwrap());
    }
    let server = &common::server();
    let cases = [
        ("a backlog of 50,000", 50_000),
        ("a backlog of 500,000", 500_000),
        ("50,000, and a million scheduled for later", 50_000),
        ("50,000, and a million dead", 50_000),
        ("50,000, and 1,000 other queues of 100", 50_000),
    ];
    let brokers = std::array::from_fn::<_, 5, _>(|index| broker(&server.url(), &format!("s{index}")));
    let queues = brokers.each_ref().map(|broker| broker.queue("q").unwrap());
    fill(&queues[2], 1_000_000, |_| NewTask::new("later").delay(NEVER));
    let dead =
        "INSERT INTO s3.finished (id, created_at, finished_at, attempt, max_attempts, priority, state, queue, payload)
                SELECT nextval('s3.task_id'), now(), now(), 1, 1, 0, 'dead', 'q', 'x' FROM generate_series(1, 1000000)";
    server.client().batch_execute(dead).unwrap();
    (0..1000).for_each(|n| fill(&brokers[4].queue(&n.to_string()).unwrap(), 100, |_| "x".into()));

    // Without this, autovacuum's first pass over these rows would fall into the measurements.
    server.client().batch_execute("VACUUM ANALYZE").unwrap();

    let mut memory = [0.0_f64; 5];
    let times: [f64; 5] = common::medians(3, |index| {
        fill(&queues[index], cases[index].1, |n| format!(r#"{{"id":{n}}}"#).into());
        // Without this, the writing of one case's rows would fall into the time of another's.
        server.client().batch_execute("CHECKPOINT").unwrap();
        let (micros, mib) = drain(server, &format!("s{index}"), cases[index].1);
        memory[index] = memory[index].max(mib);
        micros
    });
    for (figures, unit) in [(times, "µs a task"), (memory, "MiB")] {
        cases.iter().zip(figures).for_each(|((what, _), figure)| report(what, figure, figures[0], unit));
    }
}

/// A long drain's peak memory beside a short one's.
pub fn memory() {
    let server = &common::server();
    let queue = broker(&server.url(), "s").queue("q").unwrap();
    let peak = |count| {
        fill(&queue, count, |n| format!(r#"{{"id":{n}}}"#).into());
        drain(server, "s", count).1
    };
    let [short, long] = [50_000, 4_000_000].map(common::scaled);
    let peaks = [common::median([short; 3].map(peak)), peak(long)];
    common::table([&format!("after {short} tasks"), &format!("after {long}")], peaks, "MiB");
}

pub fn payloads() {
    let server = &common::server();
    let mut payload = vec![0; 1 << 20];
    fastrand::fill(&mut payload);
    let queue = broker(&server.url(), "s").queue("q").unwrap();
    let memory = [200, 1000].map(|count| {
        (0..count / 100).for_each(|_| fill(&queue, 100, |_| NewTask::new(&payload)));
        drain(server, "s", count).1
    });
    report("24 threads, 200 tasks of 1 MiB", memory[0], memory[0], "MiB");
    report("24 threads, 1,000 tasks of 1 MiB", memory[1], memory[0], "MiB");
}
