//! Who is subscribed to what, and which channels are being listened on.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::waiters::Waiters;
use crate::backoff::Backoff;

/// How waiting threads learn of new work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WakeMode {
    /// A notification from another connection was recently seen to arrive.
    Listening,
    /// They poll with backoff. [`Broker::polling_reason`](crate::Broker::polling_reason) says why.
    Polling,
}

/// The notifications that concern one set of waiters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Topic {
    pub channel: String,
    /// `None` matches every payload.
    pub payload: Option<String>,
}

pub(super) struct Registry(Mutex<State>);

struct State {
    channels: HashMap<String, Channel>,
    /// Listened on even with no subscriber, so that a new one need not wait for its LISTEN.
    standing: String,
    listened: BTreeSet<String>,
    /// Counts the listener's connections. One that was given up on must change nothing.
    session: u64,
    polling_reason: Option<String>,
    closed: bool,
}

#[derive(Default)]
struct Channel {
    any_payload: Vec<Subscriber>,
    by_payload: HashMap<String, Vec<Subscriber>>,
}

struct Subscriber {
    waiters: Weak<Waiters>,
    /// Set if others who want the same topic and backoff may join these waiters.
    shared_for: Option<Backoff>,
}

impl Registry {
    pub fn new(standing: String, polling_reason: &str) -> Arc<Self> {
        Arc::new(Self(Mutex::new(State {
            channels: HashMap::new(),
            standing,
            listened: BTreeSet::new(),
            session: 0,
            polling_reason: Some(polling_reason.into()),
            closed: false,
        })))
    }

    pub fn subscribe(
        self: &Arc<Self>,
        topic: Topic,
        backoff: Backoff,
        safety_poll: Duration,
        shared: bool,
    ) -> Arc<Waiters> {
        let mut state = self.0.lock();
        let (listening, closed) = (state.listened.contains(&topic.channel), state.closed);
        let channel = state.channels.entry(topic.channel.clone()).or_default();
        let subscribers = match &topic.payload {
            Some(payload) => channel.by_payload.entry(payload.clone()).or_default(),
            None => &mut channel.any_payload,
        };
        let shared_for = shared.then_some(backoff);
        let mut alike = subscribers.iter().filter(|subscriber| shared && subscriber.shared_for == shared_for);
        if let Some(waiters) = alike.find_map(|subscriber| subscriber.waiters.upgrade()) {
            return waiters;
        }
        let waiters = Arc::new(Waiters::new(self.clone(), topic, backoff, safety_poll));
        waiters.set_listening(listening);
        if closed {
            waiters.close();
        }
        subscribers.push(Subscriber { waiters: Arc::downgrade(&waiters), shared_for });
        waiters
    }

    /// Forgets a topic's dropped subscribers.
    pub fn prune(&self, topic: &Topic) {
        let mut state = self.0.lock();
        let Some(channel) = state.channels.get_mut(&topic.channel) else { return };
        let is_live = |subscriber: &Subscriber| subscriber.waiters.strong_count() > 0;
        match &topic.payload {
            None => channel.any_payload.retain(is_live),
            Some(payload) => {
                let mut subscribers = channel.by_payload.remove(payload).unwrap_or_default();
                subscribers.retain(is_live);
                if !subscribers.is_empty() {
                    channel.by_payload.insert(payload.clone(), subscribers);
                }
            }
        }
        if channel.any_payload.is_empty() && channel.by_payload.is_empty() {
            state.channels.remove(&topic.channel);
        }
    }

    pub fn deliver(&self, channel: &str, payload: &str) {
        let state = self.0.lock();
        let Some(channel) = state.channels.get(channel) else { return };
        let waiters = live(channel.by_payload.get(payload).into_iter().flatten().chain(&channel.any_payload));
        // Dropping the last reference to waiters takes the lock.
        drop(state);
        waiters.iter().for_each(|waiters| waiters.notify());
    }

    pub fn wanted_channels(&self) -> BTreeSet<String> {
        let state = self.0.lock();
        state.channels.keys().chain([&state.standing]).cloned().collect()
    }

    pub fn session(&self) -> u64 {
        self.0.lock().session
    }

    /// The listener of `session` has these channels in place.
    pub fn set_listening(&self, session: u64, channels: BTreeSet<String>) {
        self.update(|state| {
            if state.session == session && !state.closed {
                (state.listened, state.polling_reason) = (channels, None);
            }
        });
    }

    /// Ends the listener's session.
    pub fn set_polling(&self, reason: String) {
        self.update(|state| {
            if !state.closed {
                state.end_session(reason);
            }
        });
    }

    pub fn close(&self) {
        self.update(|state| {
            state.end_session("the broker is closed".into());
            state.closed = true;
        });
    }

    pub fn polling_reason(&self) -> Option<String> {
        self.0.lock().polling_reason.clone()
    }

    /// Makes a change, and tells all waiters where they now stand.
    fn update(&self, change: impl FnOnce(&mut State)) {
        // Declared first, so that it is dropped after the lock is released.
        let mut told = Vec::new();
        let mut state = self.0.lock();
        change(&mut state);
        for (name, channel) in &state.channels {
            for waiters in live(channel.by_payload.values().flatten().chain(&channel.any_payload)) {
                if state.closed {
                    waiters.close();
                } else {
                    waiters.set_listening(state.listened.contains(name));
                }
                told.push(waiters);
            }
        }
    }
}

impl State {
    fn end_session(&mut self, reason: String) {
        self.session += 1;
        self.listened.clear();
        self.polling_reason = Some(reason);
    }
}

fn live<'a>(subscribers: impl Iterator<Item = &'a Subscriber>) -> Vec<Arc<Waiters>> {
    subscribers.filter_map(|subscriber| subscriber.waiters.upgrade()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn subscribe(registry: &Arc<Registry>, payload: Option<&str>) -> Arc<Waiters> {
        let topic = Topic { channel: "outbox".into(), payload: payload.map(String::from) };
        registry.subscribe(topic, Backoff::default(), Duration::MAX, false)
    }

    #[test]
    fn a_channel_is_wanted_until_its_last_subscriber_goes() {
        for payload in [None, Some("a")] {
            let registry = Registry::new("standing".into(), "");
            let [first, second] = [0; 2].map(|_| subscribe(&registry, payload));
            drop(first);
            registry.deliver("outbox", "a");
            assert_eq!((second.notifications(), registry.wanted_channels().len()), (1, 2));
            drop(second);
            assert_eq!(registry.wanted_channels(), ["standing".into()].into());
        }
    }

    #[test]
    fn a_listener_that_was_given_up_on_changes_nothing() {
        let registry = Registry::new("standing".into(), "");
        let old = registry.session();
        registry.set_polling("it stalled".into());
        registry.set_listening(old, registry.wanted_channels());
        assert_eq!(registry.polling_reason().unwrap(), "it stalled");
        registry.set_listening(registry.session(), registry.wanted_channels());
        assert_eq!(registry.polling_reason(), None);
    }
}
