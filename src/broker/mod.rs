//! The handles that everything else starts from: a broker, and its queues. The other folders add their methods.

mod builder;
mod context;
mod handle;
mod kind;
mod queue;
mod stats;

pub use builder::BrokerBuilder;
pub(crate) use context::Context;
pub use handle::Broker;
pub use kind::{Keyed, Kind, Plain};
pub(crate) use queue::ClaimOptions;
pub use queue::{KeyedQueue, Queue};
pub use stats::Stats;
