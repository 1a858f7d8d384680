//! The user's code that a worker runs, and the hook around it.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::bulk::BulkHandler;
use super::failure::Failure;
use crate::broker::{Kind, Plain};
use crate::error::Result;
use crate::lease::Claim;
use crate::task::Message;

/// What a [pool](crate::Worker::pool) runs for each task or batch of a queue.
///
/// Any `Fn(&Task) -> Result<(), Failure>` or `Fn(&Batch) -> Result<(), Failure>` is one. A closure must name
/// the type of its argument. [`Router`](crate::Router) and [`BulkHandler`] are handlers too.
pub trait Handler<K: Kind = Plain>: Send + Sync + 'static {
    /// Does the work. `Ok` acks it.
    ///
    /// # Errors
    ///
    /// A [`Failure`], which says whether and when the work is tried again.
    fn handle(&self, claim: &Claim<K>) -> Result<(), Failure>;

    /// Reports a mistake in how the handler was set up, before any task is claimed.
    #[doc(hidden)]
    fn check(&self, _: Private) -> Result<()> {
        Ok(())
    }

    /// Lets the worker recognise a bulk handler.
    #[doc(hidden)]
    fn as_bulk(&self, _: Private) -> Option<&BulkHandler<K>> {
        None
    }
}

/// Users cannot name this type, so they can neither call nor override the methods that take it.
#[derive(Debug)]
pub struct Private;

impl<K: Kind, F: Fn(&Claim<K>) -> Result<(), Failure> + Send + Sync + 'static> Handler<K> for F {
    fn handle(&self, claim: &Claim<K>) -> Result<(), Failure> {
        self(claim)
    }
}

/// One call of a handler, as the hook of [`around`](crate::PoolBuilder::around) sees it.
pub struct HandlerCall<'a> {
    pub(crate) queue: &'a str,
    pub(crate) messages: &'a [&'a Message],
    pub(crate) handler: &'a mut dyn FnMut() -> Result<(), Failure>,
}

pub(crate) type AroundHook = dyn Fn(HandlerCall<'_>) -> Result<(), Failure> + Send + Sync;

impl<'a> HandlerCall<'a> {
    /// The queue's name.
    pub fn queue(&self) -> &'a str {
        self.queue
    }

    /// What the handler is given: one task, the messages of a batch, or the tasks of a bulk. There is at
    /// least one.
    pub fn messages(&self) -> &'a [&'a Message] {
        self.messages
    }

    /// Runs the handler.
    ///
    /// # Errors
    ///
    /// The handler's failure. A panic has already been turned into one.
    pub fn run(self) -> Result<(), Failure> {
        catch_panic(self.handler)
    }
}

impl std::fmt::Debug for HandlerCall<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("HandlerCall").field("queue", &self.queue).finish_non_exhaustive()
    }
}

/// Runs user code, and turns its panic into a failure.
pub(crate) fn catch_panic(code: impl FnOnce() -> Result<(), Failure>) -> Result<(), Failure> {
    catch_unwind(AssertUnwindSafe(code)).unwrap_or_else(|panic| Err(Failure::from_panic(&*panic)))
}
