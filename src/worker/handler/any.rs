//! Lets a worker take a handler of single tasks and a bulk handler through the same calls.

use super::bulk::{BulkHandler, MAX_BULK_SIZE};
use super::call::Handler;
use super::failure::Failure;
use crate::bounds::check_count;
use crate::broker::{Keyed, Kind, Plain};
use crate::error::Result;
use crate::lease::Claim;

/// Anything that a worker can run: a [`Handler`] or a [`BulkHandler`]. To write your own, implement `Handler`.
///
/// A wrapper cannot turn a bulk handler into one that gets a single task:
///
/// ```compile_fail,E0599
/// use pgwake::{BulkHandler, Handler, Task};
///
/// let bulk = BulkHandler::new(500, std::time::Duration::ZERO, |_: &[Task], _| Ok(()));
/// let wrapper = move |task: &Task| bulk.handle(task);
/// ```
#[diagnostic::on_unimplemented(
    note = "a closure must name the type of its argument: `|task: &Task|` or `|batch: &Batch|`"
)]
pub trait AnyHandler<K: Kind = Plain>: Sealed<K> {}

impl<K: Kind, H: Sealed<K>> AnyHandler<K> for H {}

/// Users cannot name this trait, so they cannot implement it.
pub trait Sealed<K: Kind>: Send + Sync + 'static {
    fn form(&self) -> Form<'_, K>;
}

#[expect(missing_debug_implementations, reason = "users cannot name it")]
pub enum Form<'a, K: Kind> {
    Single(&'a dyn Handler<K>),
    Bulk(&'a BulkHandler<K>),
}

impl<K: Kind, H: Handler<K>> Sealed<K> for H {
    fn form(&self) -> Form<'_, K> {
        Form::Single(self)
    }
}

// One implementation for every `K` would overlap with the one above, as the compiler cannot see that `Kind` is sealed.
impl Sealed<Plain> for BulkHandler<Plain> {
    fn form(&self) -> Form<'_, Plain> {
        Form::Bulk(self)
    }
}

impl Sealed<Keyed> for BulkHandler<Keyed> {
    fn form(&self) -> Form<'_, Keyed> {
        Form::Bulk(self)
    }
}

impl<K: Kind> Form<'_, K> {
    pub(crate) fn check(&self) -> Result<()> {
        match self {
            Self::Single(handler) => handler.check(),
            Self::Bulk(bulk) => check_count("size", bulk.size, MAX_BULK_SIZE),
        }
    }

    pub(crate) fn handle_one(&self, claim: &Claim<K>) -> Result<(), Failure> {
        match self {
            Self::Single(handler) => handler.handle(claim),
            Self::Bulk(bulk) => bulk.handle_one(claim),
        }
    }
}
