//! Groups: tasks that are counted together, so that other tasks can wait for all of them.

mod create;
mod handle;
mod info;
mod new_group;
mod statement;

pub use handle::Group;
pub use info::{GroupInfo, GroupState};
pub use new_group::NewGroup;
pub(crate) use statement::create_statement;

use crate::error::Error;

impl Error {
    pub(crate) fn unknown_group() -> Self {
        Self::invalid("it does not exist: the id is wrong, or the group finished and was cleaned up")
    }
}
