//! Runs statements on pooled connections, alone or in shared batches.

mod batcher;
mod reply;
mod run;
mod threads;

pub(crate) use batcher::{Batcher, Statement};
pub(crate) use threads::{Pool, Urgency};
