//! Enqueues tasks on a calendar and at an interval.
//!
//! `cargo run --features local,cron --example cron`

use std::time::Duration;

use pgwake::{Broker, LocalServer, Schedule};

fn main() -> pgwake::Result<()> {
    // A real service passes the URL of its own database instead.
    let server = LocalServer::temporary()?;
    let broker = Broker::connect(server.url())?;
    broker.migrate()?;
    let chores = broker.queue("chores")?;

    // Every process of a service may declare the same schedules, and each tick is still enqueued once.
    // A schedule runs until its handle is dropped.
    let (queue, weekdays_at_nine) = (chores.clone(), Schedule::cron("0 9 * * MON-FRI", "Europe/Berlin")?);
    let _report = broker.schedule("report", weekdays_at_nine, move |_| Ok(queue.envelope("send the report")))?;

    let (queue, each_second) = (chores.clone(), Schedule::every(Duration::from_secs(1)));
    let _sweep = broker.schedule("sweep", each_second, move |_| Ok(queue.envelope("sweep the cache")))?;

    for _ in 0..2 {
        if let Some(task) = chores.fetch_blocking(Duration::MAX)? {
            println!("time to {}", String::from_utf8_lossy(task.payload()));
            task.ack()?;
        }
    }
    Ok(())
}
