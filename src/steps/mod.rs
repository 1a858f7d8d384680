//! Durable steps: a handler stores what it has done, so that its next attempt goes on from there.
//!
//! A handler always runs from the top. Each step is known by its name and by how often the attempt has called that name,
//! and one that is stored returns its value without running.

mod call;
mod children;
mod delegated;
mod info;
#[cfg(feature = "json")]
mod json;
mod promise;
mod run;
mod statement;
mod wait;

pub use call::{MAX_STEP_BYTES, MAX_STEPS};
pub use children::GroupOutcome;
pub use info::{StepInfo, StepKind};
