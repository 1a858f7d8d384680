//! What the dashboard remembers between requests: unfinished searches, counted tasks, and the answers to forms.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use parking_lot::Mutex;

use super::params::Params;
use super::problem::Problem;
use crate::random::random_bits;

/// A count of a million tasks takes 8 MB, so few are kept.
const MAX_TICKETS: usize = 32;
const MAX_ANSWERS: usize = 1000;

/// Values that a later request takes with the field `ticket`. Each can be taken once, and the oldest are dropped.
pub(super) struct Tickets<T>(Mutex<VecDeque<(u64, String, T)>>);

impl<T> Default for Tickets<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Tickets<T> {
    /// `purpose` names the action and its filter, so that an edited URL cannot use the value for another.
    pub fn issue(&self, purpose: impl ToString, value: T) -> u64 {
        let (mut kept, ticket) = (self.0.lock(), random_bits());
        kept.truncate(MAX_TICKETS - 1);
        kept.push_front((ticket, purpose.to_string(), value));
        ticket
    }

    pub fn take(&self, purpose: impl ToString, params: &Params) -> Option<T> {
        let (ticket, purpose) = (params.get("ticket")?.parse::<u64>().ok()?, purpose.to_string());
        let mut kept = self.0.lock();
        let index = kept.iter().position(|entry| entry.0 == ticket && entry.1 == purpose)?;
        kept.remove(index).map(|(.., value)| value)
    }
}

/// A form's notice, once its action has succeeded. It is locked while the action runs.
type Answer = Arc<Mutex<Option<String>>>;

/// Makes a form act once, however often a double click or a reload sends it.
#[derive(Default)]
pub(super) struct Answers {
    hasher: RandomState,
    latest: Mutex<VecDeque<(u64, Answer)>>,
}

impl Answers {
    /// Runs `action`, unless the same form of the same page has run it. That is known from the field `once`.
    pub fn once(
        &self,
        route: &str,
        params: &Params,
        action: impl FnOnce() -> Result<String, Problem>,
    ) -> Result<String, Problem> {
        if params.get("once").is_none() {
            return action();
        }
        let answer = self.entry(self.hasher.hash_one((route, Vec::from_iter(params.iter()))));
        let mut answer = answer.lock();
        match &*answer {
            Some(notice) => Ok(notice.clone()),
            None => Ok(answer.insert(action()?).clone()),
        }
    }

    fn entry(&self, form: u64) -> Answer {
        let mut latest = self.latest.lock();
        if let Some((_, answer)) = latest.iter().find(|(other, _)| *other == form) {
            return answer.clone();
        }
        let answer = Answer::default();
        latest.truncate(MAX_ANSWERS - 1);
        latest.push_front((form, answer.clone()));
        answer
    }
}
