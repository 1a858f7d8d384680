//! The `graphile_worker` crate, with a local queue of 500 and batched completions.
//!
//! Without the local queue, it takes one job for each handler at each notification or poll.

use std::time::Duration;

use graphile_worker::{
    IntoTaskHandlerResult, JobSpec, LocalQueueConfig, TaskHandler, WorkerContext, WorkerOptions, WorkerUtils,
};
use peers::{Payload, Peer, Result};
use serde::{Deserialize, Serialize};

const BATCH_DELAY: Duration = Duration::from_millis(5);

#[derive(Clone, Deserialize, Serialize)]
struct Noop(Payload);

impl TaskHandler for Noop {
    const IDENTIFIER: &'static str = "noop";

    async fn run(self, _: WorkerContext) -> impl IntoTaskHandlerResult {
        peers::handle().await;
    }
}

fn options(url: &str) -> WorkerOptions {
    WorkerOptions::default().database_url(url).define_job::<Noop>()
}

#[derive(Clone)]
struct Graphile(WorkerUtils);

impl Peer for Graphile {
    async fn setup(url: &str) -> Result {
        options(url).init().await?;
        Ok(())
    }

    async fn work(url: &str, concurrency: usize) -> Result {
        let options = options(url)
            .concurrency(concurrency)
            .local_queue(LocalQueueConfig::default().with_size(500))
            .complete_job_batch_delay(BATCH_DELAY)
            .fail_job_batch_delay(BATCH_DELAY);
        Ok(options.init().await?.run().await?)
    }

    async fn producer(url: &str) -> Result<Self> {
        Ok(Self(options(url).init().await?.create_utils()))
    }

    async fn one(&self, payload: Payload) -> Result {
        self.0.add_job(Noop(payload), JobSpec::default()).await?;
        Ok(())
    }

    async fn many(&self, payloads: impl Iterator<Item = Payload>) -> Result {
        let spec = JobSpec::default();
        self.0.add_jobs(&Vec::from_iter(payloads.map(|payload| (Noop(payload), &spec)))).await?;
        Ok(())
    }
}

fn main() -> Result {
    peers::main::<Graphile>()
}
