//! Limits on how much of a queue runs, and fairness between its tenants. The database enforces both.

mod control;
mod held_back;
mod hold;
mod settings;
mod statement;
mod tenants;

pub use held_back::{HeldBack, HoldCause};
pub use settings::{Limits, Rate, TenantLimits};
pub use tenants::{TenantLoad, TenantSettings};
