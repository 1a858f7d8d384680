//! The `riverqueue` crate, with a fetch cooldown of `RIVER_COOLDOWN_MS` if that is set.
//!
//! It fetches and notifies at most once in each cooldown. So a short one suits its worker, and the default its producer.

use std::time::Duration;

use peers::{Payload, Peer, Result};
use riverqueue::migrate::PostgresMigrator;
use riverqueue::sqlx::PgPool;
use riverqueue::{Client, ClientBuilder, Job, JobArgs, QUEUE_DEFAULT, QueueConfig, WorkContext, WorkOutcome, Workers};
use serde::{Deserialize, Serialize};

#[derive(Clone, Deserialize, Serialize)]
struct Noop(Payload);

impl JobArgs for Noop {
    const KIND: &'static str = "noop";
}

async fn handle(_: WorkContext, _: Job<Noop>) -> Result<WorkOutcome> {
    peers::handle().await;
    Ok(WorkOutcome::Complete)
}

async fn builder(url: &str) -> Result<ClientBuilder> {
    let builder = Client::builder(PgPool::connect(url).await?);
    Ok(match std::env::var("RIVER_COOLDOWN_MS") {
        Ok(millis) => builder.fetch_cooldown(Duration::from_millis(millis.parse()?)),
        Err(_) => builder,
    })
}

#[derive(Clone)]
struct River(Client);

impl Peer for River {
    async fn setup(url: &str) -> Result {
        PostgresMigrator::new(PgPool::connect(url).await?).migrate_up().await?;
        Ok(())
    }

    async fn work(url: &str, concurrency: usize) -> Result {
        let mut workers = Workers::new();
        workers.add_fn(handle)?;
        let client =
            builder(url).await?.workers(workers).queue(QUEUE_DEFAULT, QueueConfig::new(concurrency)).build()?;
        Ok(client.start()?.wait().await?)
    }

    async fn producer(url: &str) -> Result<Self> {
        Ok(Self(builder(url).await?.build()?))
    }

    async fn one(&self, payload: Payload) -> Result {
        self.0.insert(Noop(payload)).await?;
        Ok(())
    }

    async fn many(&self, payloads: impl Iterator<Item = Payload>) -> Result {
        self.0.insert_many::<Noop, _>(payloads.map(Noop)).await?;
        Ok(())
    }
}

fn main() -> Result {
    peers::main::<River>()
}
