//! The disk that a burst takes, and how much of it is given back afterwards.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use pgwake::{Ending, Worker};

use crate::common::{self, MIB, broker, report, schema_bytes};
use crate::support::ms;

const PAYLOAD: [u8; 256] = [b'x'; 256];
const BATCH: usize = 100;

pub fn run() {
    let server = common::server();
    let (mut client, connect) = (server.client(), || broker(&server.url(), "s"));
    let worker = Worker::builder(&connect().queue("q").unwrap()).threads(24).start(|_| Ok(())).unwrap();
    let (producer, sent) = (connect().queue("q").unwrap(), AtomicU64::new(0));

    let enqueue = |_| _ = sent.fetch_add(producer.enqueue_many([&PAYLOAD[..]; BATCH]).unwrap().len() as u64, Relaxed);
    common::with_producers(f64::INFINITY, enqueue, || thread::sleep(common::scaled_seconds(40)));
    let sent = sent.into_inner();
    let backlog = sent - worker.snapshot().count(Ending::Done);
    while worker.snapshot().count(Ending::Done) < sent {
        thread::sleep(ms(10));
    }
    let peak = schema_bytes(&mut client, "s");
    // A vacuum during the burst lets later tasks reuse space, which lowers the figure.
    let sql = "SELECT autovacuum_count FROM pg_stat_user_tables WHERE relid = 's.work'::regclass";
    let vacuums: i64 = client.query_one(sql, &[]).unwrap().get(0);
    println!("{sent} tasks, of which {backlog} waited at the end; {vacuums} vacuums until they had drained");
    report("disk for a task, to its payload", peak / sent as f64, PAYLOAD.len() as f64, "bytes");
    report("tables and indexes at their peak", peak / MIB, peak / MIB, "MiB");

    // A claim of the drained queue also steps over its dead rows, and one of another queue can only wait for a lock.
    let prober = connect();
    let queues = ["q", "another"].map(|name| prober.queue(name).unwrap());
    let claim =
        |case: usize| common::seconds(|| assert!(queues[case].fetch_blocking(Duration::ZERO).unwrap().is_none()));
    // The first claim of a connection also plans its statements.
    claim(1);
    let (start, mut times) = (Instant::now(), [Vec::new(), Vec::new()]);
    for minute in 1..=5 {
        while start.elapsed() < common::scaled_seconds(60 * minute) {
            thread::sleep(ms(20));
            times.iter_mut().enumerate().for_each(|(case, times)| times.push(claim(case) * 1e3));
        }
        report(&format!("  after minute {minute}"), schema_bytes(&mut client, "s") / MIB, peak / MIB, "MiB");
    }
    for (queue, times) in ["the drained queue", "another queue"].into_iter().zip(times) {
        let longest = times.iter().copied().fold(0.0, f64::max);
        report(&format!("longest claim of {queue}, to its median"), longest, common::median(times), "ms");
    }
}
