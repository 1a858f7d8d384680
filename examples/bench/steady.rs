//! Ten minutes of eight producers that enqueue one task a call as fast as they can, and one worker.

use std::thread;
use std::time::Duration;

use pgwake::{Ending, Worker};

use crate::common::{self, broker};
use crate::support::server::Server;

pub fn with_vacuum() {
    run(&common::server());
}

pub fn with_old_snapshot() {
    let server = &common::server();
    let mut client = server.client();
    client.batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").unwrap();
    run(server);
}

fn run(server: &Server) {
    let (queue, mut client) = (broker(&server.url(), "s").queue("q").unwrap(), server.client());
    let worker =
        Worker::builder(&broker(&server.url(), "s").queue("q").unwrap()).threads(24).start(|_| Ok(())).unwrap();
    let enqueue = |_| _ = queue.enqueue(r#"{"id":123}"#).unwrap();
    common::with_producers(f64::INFINITY, enqueue, || {
        println!("  minute  tasks/s  tables and indexes (MiB)");
        let mut before = 0;
        for minute in 1..=10 {
            thread::sleep(Duration::from_secs(60));
            let done = worker.snapshot().count(Ending::Done);
            let mib = common::schema_bytes(&mut client, "s") / common::MIB;
            println!("  {minute:>6}  {:>7}  {mib:.0}", (done - std::mem::replace(&mut before, done)) / 60);
        }
    });
}
