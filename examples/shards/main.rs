//! Spreads tenants over independent servers, and serves them all from one pool of threads.
//!
//! It starts two servers of its own. A service would read their names and URLs from its configuration.
//!
//! Each server enforces its own limits, so a queue's limit of 10 on three servers allows 30. A follow-up must stay on
//! its task's server. To reach another, enqueue there before the ack, with a dedup key and window.
//!
//! # Adding a server
//!
//! 1. Migrate it, and give it the grants, limits and tenant settings of the others.
//! 2. Add its queues to the workers, by a deploy or with `Worker::add_queue`.
//! 3. Add its name to the producers' list.
//!
//! Tasks do not move, so a tenant that now hashes to the new server has tasks on two until the old ones finish. Its
//! limits, key order and dedup keys then hold on each server separately. To keep the limits and the order, call
//! `pause_tenant` on the new server before step 3, switch the tenant's producers together, and call `resume_tenant`
//! once the old server has no unfinished task of that tenant. A pause does not prevent duplicates.
//!
//! # Retiring a server
//!
//! 1. Give the other servers its tenants' settings and its schedules.
//! 2. Remove its name from the producers' list. Its tenants move as above.
//! 3. Wait until `SELECT queue, state, count(*) FROM pgwake.tasks GROUP BY 1, 2` shows nothing that you need. A backlog
//!    of zero is not enough: delayed tasks, followers of open groups, dead tasks and kept outcomes may be left. A task
//!    that always enqueues its own follow-up must be made to enqueue on the new server.
//! 4. Remove its queues from the workers, and only then shut it down.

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
