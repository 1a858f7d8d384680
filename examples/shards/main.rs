//! Spreads tenants over independent servers, and serves them all from one pool of threads.
//!
//! It starts two servers of its own. A service would read their names and URLs from its configuration.

mod shards;

use anyhow::Result;
use pgwake::{Broker, LocalServer, NewTask, Task, Worker};

use crate::shards::Shards;

fn main() -> Result<()> {
    let servers = [("east", LocalServer::temporary()?), ("west", LocalServer::temporary()?)];
    let mut brokers = Vec::new();
    for (name, server) in &servers {
        let broker = Broker::connect(server.url())?;
        broker.migrate()?;
        brokers.push((*name, broker));
    }
    let reports = Shards::new(brokers.iter().map(|(name, broker)| (*name, broker)), "reports")?;

    for tenant in ["acme", "globex", "initech", "umbrella", "hooli", "wonka"] {
        reports.queue_for(tenant).enqueue(NewTask::new("the monthly report").tenant(tenant))?;
    }

    let mut pool = Worker::pool().threads(4);
    for (&(server, _), queue) in brokers.iter().zip(reports.queues()) {
        pool = pool.queue(queue, move |task: &Task| {
            println!("{server} has the report of {}", task.tenant().unwrap_or_default());
            Ok(())
        });
    }
    pool.run_until_empty()?;
    Ok(())
}
