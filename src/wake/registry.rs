//! Who is subscribed to what, and which channels are being listened on.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Weak};
use std::time::{Duration, UNIX_EPOCH};

use parking_lot::{Mutex, MutexGuard};

use super::subscription::{Notice, Subscription};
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

impl Topic {
    /// The payload that reaches this topic's subscribers as [`Notice::FoundEmpty`].
    pub fn found_empty(&self, next_due: Option<Duration>) -> String {
        let millis = next_due.map_or_else(String::new, |time| (time.as_millis() + 1).to_string());
        format!("empty:{millis}:{}", self.payload.as_deref().unwrap_or_default())
    }
}

/// Reads a payload of the form `KIND:NUMBER:TOPIC`, which says more about a queue than that it has work.
fn read_detailed(payload: &str) -> Option<(&str, Notice)> {
    let (kind, rest) = payload.split_once(':')?;
    let (number, topic) = rest.split_once(':')?;
    let notice = match (kind, number.parse().ok()) {
        ("empty", millis) => Notice::FoundEmpty(millis.map(Duration::from_millis)),
        ("late", Some(seconds)) => Notice::CommittedLate(UNIX_EPOCH.checked_add(Duration::from_secs(seconds))?),
        _ => return None,
    };
    Some((topic, notice))
}

pub(super) struct Registry(Mutex<State>);

struct State {
    channels: HashMap<String, Channel>,
    /// Listened on even with no subscriber, so that a new one need not wait for its LISTEN.
    standing: String,
    listened: BTreeSet<String>,
    /// Counts the listener's connections, so that a late report from an abandoned one can be ignored.
    session: u64,
    polling_reason: Option<String>,
    closed: bool,
}

#[derive(Default)]
struct Channel {
    any_payload: Vec<Entry>,
    by_payload: HashMap<String, Vec<Entry>>,
}

/// Receives the notices of one topic. It must call [`Registry::prune`] when it is dropped.
pub(super) trait Subscriber: Send + Sync {
    fn tell(&self, notice: Notice);
}

struct Entry {
    subscriber: Weak<dyn Subscriber>,
    /// Set if the subscriber is a set of waiters that others with the same backoff may join.
    shared: Option<(Backoff, Weak<Waiters>)>,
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
        let joinable = state.entries(&topic).iter().filter_map(|entry| entry.shared.as_ref());
        if let Some(waiters) =
            joinable.filter(|(other, _)| shared && *other == backoff).find_map(|(_, weak)| weak.upgrade())
        {
            return waiters;
        }
        let waiters = Arc::new(Waiters::new(self.clone(), topic.clone(), backoff, safety_poll));
        Self::register(state, &topic, &waiters, shared.then(|| (backoff, Arc::downgrade(&waiters))));
        waiters
    }

    pub fn subscribe_callback(
        self: &Arc<Self>,
        topic: Topic,
        callback: Box<dyn Fn(Notice) + Send + Sync>,
    ) -> Arc<Subscription> {
        let subscription = Arc::new(Subscription { registry: self.clone(), topic, callback });
        Self::register(self.0.lock(), &subscription.topic, &subscription, None);
        subscription
    }

    fn register<S: Subscriber + 'static>(
        mut state: MutexGuard<'_, State>,
        topic: &Topic,
        subscriber: &Arc<S>,
        shared: Option<(Backoff, Weak<Waiters>)>,
    ) {
        state.entries(topic).push(Entry { subscriber: Arc::<S>::downgrade(subscriber), shared });
        subscriber.tell(Notice::Listening(state.listened.contains(&topic.channel)));
        if state.closed {
            drop(state);
            subscriber.tell(Notice::Closed);
        }
    }

    /// Forgets a topic's dropped subscribers.
    pub fn prune(&self, topic: &Topic) {
        let mut state = self.0.lock();
        let Some(channel) = state.channels.get_mut(&topic.channel) else { return };
        let is_live = |entry: &Entry| entry.subscriber.strong_count() > 0;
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
        let detailed = read_detailed(payload).filter(|_| channel == state.standing);
        let (payload, notice) = detailed.unwrap_or((payload, Notice::Notified));
        let Some(channel) = state.channels.get(channel) else { return };
        let subscribers = live(channel.by_payload.get(payload).into_iter().flatten().chain(&channel.any_payload));
        // Dropping the last reference to a subscriber takes the lock.
        drop(state);
        subscribers.iter().for_each(|subscriber| subscriber.tell(notice));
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

    /// Makes a change, and tells all subscribers whether their topics are now being listened on.
    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut told = Vec::new();
        let mut state = self.0.lock();
        change(&mut state);
        let closed = state.closed;
        for (name, channel) in &state.channels {
            for subscriber in live(channel.by_payload.values().flatten().chain(&channel.any_payload)) {
                if !closed {
                    // The lock is held, so that two changes reach each subscriber in the right order.
                    subscriber.tell(Notice::Listening(state.listened.contains(name)));
                }
                told.push(subscriber);
            }
        }
        // Closing or dropping a subscriber may unsubscribe it, which takes the lock.
        drop(state);
        told.iter().filter(|_| closed).for_each(|subscriber| subscriber.tell(Notice::Closed));
    }
}

impl State {
    fn entries(&mut self, topic: &Topic) -> &mut Vec<Entry> {
        let channel = self.channels.entry(topic.channel.clone()).or_default();
        match &topic.payload {
            Some(payload) => channel.by_payload.entry(payload.clone()).or_default(),
            None => &mut channel.any_payload,
        }
    }

    fn end_session(&mut self, reason: String) {
        self.session += 1;
        self.listened.clear();
        self.polling_reason = Some(reason);
    }
}

fn live<'a>(entries: impl Iterator<Item = &'a Entry>) -> Vec<Arc<dyn Subscriber>> {
    entries.filter_map(|entry| entry.subscriber.upgrade()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_channel_is_wanted_until_its_last_subscriber_goes() {
        for payload in [None, Some("a")] {
            let registry = Registry::new("standing".into(), "");
            let (told, notices) = crossbeam_channel::unbounded();
            let topic = Topic { channel: "outbox".into(), payload: payload.map(String::from) };
            let first = registry.subscribe(topic.clone(), Backoff::default(), Duration::MAX, false);
            let second = registry.subscribe_callback(topic, Box::new(move |notice| told.send(notice).unwrap()));
            drop(first);
            registry.deliver("outbox", "a");
            assert_eq!(Vec::from_iter(notices.try_iter()), [Notice::Listening(false), Notice::Notified]);
            assert_eq!(registry.wanted_channels().len(), 2);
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
