//! A task while a consumer holds it: what the holder sees, and the renewal of its lease.

mod claim;
mod deaths;
mod details;
mod journal;
#[cfg(feature = "json")]
mod json;
mod place;
mod poll_info;
mod progress;
mod receipt;
mod renew;
mod renewer;
mod state;
mod subject;

pub(crate) use claim::{AckTransaction, Handled, Staged};
pub use claim::{Batch, Claim, Task};
pub(crate) use deaths::{LAPSED, log_deaths};
pub(crate) use journal::{Entries, StoredStep};
pub(crate) use place::Place;
pub use poll_info::PollInfo;
pub use receipt::Receipt;
pub(crate) use state::Lease;
pub use state::Stop;
pub(crate) use subject::Subject;
