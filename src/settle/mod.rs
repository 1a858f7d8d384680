//! How a claim ends: with an ack, a failure or a release.

mod api;
mod partial;
mod partial_statement;
mod settlement;
mod statement;
mod transaction;

pub(crate) use partial_statement::PartialSettlement;
pub(crate) use settlement::{Action, SettleResult, Settlement};
pub(crate) use statement::Settler;
pub(crate) use transaction::ACK_AFTER_ROLLBACK;
