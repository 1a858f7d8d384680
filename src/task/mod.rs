//! Tasks on their way in and out, and the names of what becomes of them.

mod envelope;
mod headers;
mod hook;
mod id;
mod message;
mod new_task;
mod on_dead;
mod options;
mod outgoing;
mod state;

use std::fmt;

pub use envelope::Enqueued;
pub(crate) use headers::Headers;
pub use headers::{MAX_HEADER_BYTES, MAX_HEADERS};
pub(crate) use hook::EnqueueHook;
pub use id::{GroupId, TaskId};
pub(crate) use message::Details;
pub use message::{Message, Progress};
pub use outgoing::{Envelope, NewTask, OnDuplicate};
pub(crate) use outgoing::{Expiry, GroupRecord};
pub use state::{Failed, State};

/// Users' bytes. `Debug` shows only their number, since they may be large or private.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Payload(pub Vec<u8>);

impl fmt::Debug for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<{} bytes>", self.0.len())
    }
}
