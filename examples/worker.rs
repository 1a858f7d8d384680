//! Runs tasks on a few threads, and retries one that fails.
//!
//! `cargo run --features local --example worker`

use std::time::Duration;

use pgwake::{Backoff, Broker, Ending, LocalServer, Task, Worker};

fn main() -> pgwake::Result<()> {
    // A real service passes the URL of its own database instead.
    let server = LocalServer::temporary()?;
    let broker = Broker::connect(server.url())?;
    broker.migrate()?;

    let emails = broker.queue("emails")?.with_retry_backoff(Backoff::fixed(Duration::from_millis(100)));
    emails.enqueue_many(["ann@example.com", "bob@example.com", "cy@example.com"])?;

    // A service calls `start` in place of `run_until_empty`, and `shutdown` when it is told to stop.
    let totals = Worker::builder(&emails).threads(4).run_until_empty(|task: &Task| {
        let address = std::str::from_utf8(task.payload())?;
        if address.starts_with("bob") && task.attempt() == 1 {
            // Returning an error schedules a retry. Returning `Ok` acks the task.
            return Err(std::io::Error::other("the mail server is busy").into());
        }
        println!("mailed {address} on attempt {}", task.attempt());
        Ok(())
    })?;
    println!("{} done", totals.count(Ending::Done));
    Ok(())
}
