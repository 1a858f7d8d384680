//! The `awa` crate, with its defaults. It enqueues batches by COPY.

use std::sync::Arc;

use awa::model::insert::params_with;
use awa::{Client, InsertOpts, JobArgs, JobResult, QueueConfig, QueueStorage};
use peers::{Payload, Peer, Result};
use serde::{Deserialize, Serialize};
use sqlx::PgPool;

#[derive(Deserialize, Serialize)]
struct Noop(Payload);

impl JobArgs for Noop {
    fn kind() -> &'static str {
        "noop"
    }
}

#[derive(Clone)]
struct Awa {
    pool: PgPool,
    storage: Arc<QueueStorage>,
}

impl Peer for Awa {
    async fn setup(url: &str) -> Result {
        let Self { pool, storage } = Self::producer(url).await?;
        awa::migrations::run(&pool).await?;
        // A worker turns on the current storage engine only if it starts before the first job arrives. Without this,
        // a workload that enqueues first would measure the legacy engine.
        Ok(storage.activate_backend(&pool).await?)
    }

    async fn work(url: &str, concurrency: usize) -> Result {
        let client = Client::builder(PgPool::connect(url).await?)
            .queue("default", QueueConfig { max_workers: concurrency.try_into()?, ..QueueConfig::default() })
            .register(|_: Noop, _| async {
                peers::handle().await;
                Ok(JobResult::Completed)
            })
            .build()?;
        client.start().await?;
        std::future::pending().await
    }

    async fn producer(url: &str) -> Result<Self> {
        Ok(Self { pool: PgPool::connect(url).await?, storage: Arc::new(QueueStorage::new(Default::default())?) })
    }

    async fn one(&self, payload: Payload) -> Result {
        awa::insert(&self.pool, &Noop(payload)).await?;
        Ok(())
    }

    async fn many(&self, payloads: impl Iterator<Item = Payload>) -> Result {
        let jobs = payloads.map(|payload| Ok(params_with(&Noop(payload), InsertOpts::default())?));
        self.storage.enqueue_params_copy(&self.pool, &jobs.collect::<Result<Vec<_>>>()?).await?;
        Ok(())
    }
}

fn main() -> Result {
    peers::main::<Awa>()
}
