//! One broker's notifications. It hands out subscriptions, and starts the listener when it is first needed.

use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::Sender;
use parking_lot::Mutex;

use super::monitor::Monitor;
use super::registry::{Registry, Topic};
use super::subscription::{Notice, Subscription};
use super::waiters::Waiters;
use crate::backoff::Backoff;
use crate::db::{Dialer, Pool};
use crate::thread::spawn;

pub(crate) struct NotifierOptions {
    /// Listened on from the start.
    pub channel: String,
    /// `None` never listens.
    pub dialer: Option<Arc<Dialer>>,
    pub pool: Arc<Pool>,
    pub check_every: Duration,
    pub safety_poll: Duration,
}

/// Dropping it closes it.
pub(crate) struct Notifier {
    options: NotifierOptions,
    registry: Arc<Registry>,
    phase: Mutex<Phase>,
}

enum Phase {
    Unstarted,
    Running { _stop: Sender<()> },
    Closed,
}

impl Notifier {
    pub fn new(options: NotifierOptions) -> Self {
        let reason = if options.dialer.is_some() { "the listener is starting" } else { "listening is turned off" };
        Self { registry: Registry::new(options.channel.clone(), reason), options, phase: Mutex::new(Phase::Unstarted) }
    }

    /// The waiters that everyone with this topic and backoff joins.
    pub fn shared(&self, topic: Topic, backoff: Backoff) -> Arc<Waiters> {
        self.registry.subscribe(topic, backoff, self.options.safety_poll, true)
    }

    /// Waiters that get every notification of the topic for themselves, and may be closed alone.
    pub fn private(&self, topic: Topic, backoff: Backoff) -> Arc<Waiters> {
        self.registry.subscribe(topic, backoff, self.options.safety_poll, false)
    }

    /// Passes the topic's notices to `callback` for as long as the subscription lives. It is told at once
    /// whether the topic is being listened on.
    pub fn subscribe(&self, topic: Topic, callback: impl Fn(Notice) + Send + Sync + 'static) -> Arc<Subscription> {
        self.registry.subscribe_callback(topic, Box::new(callback))
    }

    pub fn safety_poll(&self) -> Duration {
        self.options.safety_poll
    }

    /// Starts the listener unless it is running. Processes that only produce never call this.
    pub fn start(&self) {
        let mut phase = self.phase.lock();
        let (Phase::Unstarted, Some(dialer)) = (&*phase, &self.options.dialer) else { return };
        let (sender, stop) = crossbeam_channel::bounded(0);
        let monitor = Monitor {
            registry: self.registry.clone(),
            dialer: dialer.clone(),
            pool: self.options.pool.clone(),
            check_every: self.options.check_every,
            stop,
        };
        match spawn("monitor", move || monitor.run()) {
            Ok(_) => *phase = Phase::Running { _stop: sender },
            Err(error) => self.registry.set_polling(error.to_string()),
        }
    }

    /// `None` while listening.
    pub fn polling_reason(&self) -> Option<String> {
        self.start();
        self.registry.polling_reason()
    }

    pub fn close(&self) {
        *self.phase.lock() = Phase::Closed;
        self.registry.close();
    }
}

impl Drop for Notifier {
    fn drop(&mut self) {
        self.close();
    }
}
