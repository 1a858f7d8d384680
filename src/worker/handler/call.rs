//! The user's code that a worker runs, and the hook around it.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::failure::Failure;
use crate::broker::{Kind, Plain};
use crate::error::Result;
use crate::lease::Claim;
use crate::task::Message;

/// What a [`Worker`](crate::Worker) runs for each task or batch of a queue.
///
/// Any `Fn(&Task) -> Result<(), Failure>` or `Fn(&Batch) -> Result<(), Failure>` is one. A closure must name
/// the type of its argument. A [`Router`](crate::Router) is one too.
pub trait Handler<K: Kind = Plain>: Send + Sync + 'static {
    /// Does the work. `Ok` acks it.
    ///
    /// # Errors
    ///
    /// A [`Failure`], which says whether and when the work is tried again.
    fn handle(&self, claim: &Claim<K>) -> Result<(), Failure>;

    /// Reports a mistake in how the handler was set up. A worker calls it before it claims anything. A handler that
    /// wraps another should pass the call on.
    ///
    /// # Errors
    ///
    /// The mistake, such as a job that a [`Router`](crate::Router) has two routes for.
    fn check(&self) -> Result<()> {
        Ok(())
    }
}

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
