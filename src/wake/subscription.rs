//! A callback for one topic's notifications.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::registry::{Registry, Subscriber, Topic};

/// What the listener tells a subscriber.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Notice {
    /// A notification of the topic arrived.
    Notified,
    /// A task of the topic's queue has committed that was enqueued at this time, on the database's clock.
    CommittedLate(SystemTime),
    /// A worker, perhaps this one, has polled the topic's queue and found nothing. Its next work is due after this time.
    FoundEmpty(Option<Duration>),
    /// Whether notifications arrive from now on. The registry is locked during this call, so the callback
    /// must not subscribe or drop a subscription.
    Listening(bool),
    /// The broker was closed.
    Closed,
}

/// Passes each [`Notice`] to a callback, on the listener's thread. Dropping it unsubscribes.
pub(crate) struct Subscription {
    pub(super) registry: Arc<Registry>,
    pub(super) topic: Topic,
    pub(super) callback: Box<dyn Fn(Notice) + Send + Sync>,
}

impl Subscriber for Subscription {
    fn tell(&self, notice: Notice) {
        (self.callback)(notice);
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.registry.prune(&self.topic);
    }
}
