//! What the dashboard remembers between requests: unfinished searches, counted tasks, and the answers to forms.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;

use super::params::Params;
use super::problem::Problem;
use super::status::Status;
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
///
/// A form's field `once` is the time at which its page was made. A form is refused if it may have had an answer that is
/// no longer known, because it is older than this process or than an answer that was dropped.
pub(super) struct Answers {
    hasher: RandomState,
    /// The time of the start in microseconds since 1970. Later times count from it, so that they never go back.
    start: (u64, Instant),
    kept: Mutex<Kept>,
}

struct Kept {
    /// The latest come first, each with its form's hash and time.
    answers: VecDeque<(u64, u64, Answer)>,
    forgotten_until: u64,
}

impl Answers {
    pub fn new() -> Self {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64;
        let kept = Mutex::new(Kept { answers: VecDeque::new(), forgotten_until: now });
        Self { hasher: RandomState::new(), start: (now + 1, Instant::now()), kept }
    }

    /// The field `once` for the forms of a page that is made now. Its random part tells pages of one moment apart.
    pub fn stamp(&self) -> String {
        format!("{}.{:x}", self.now(), random_bits())
    }

    /// Runs `action`, unless the same form of the same page has run it.
    pub fn once(
        &self,
        route: &str,
        params: &Params,
        action: impl FnOnce() -> Result<String, Problem>,
    ) -> Result<String, Problem> {
        let Some(stamp) = params.get("once") else { return action() };
        let made_at = stamp.split('.').next().and_then(|time| time.parse().ok()).unwrap_or(0);
        let answer =
            self.entry(self.hasher.hash_one((route, Vec::from_iter(params.iter()))), made_at).ok_or_else(|| {
                let detail = "The dashboard no longer knows whether it was sent before. Go back, and reload the page.";
                Problem::new(Status::Conflict, "That form is out of date", detail)
            })?;
        let mut answer = answer.lock();
        match &*answer {
            Some(notice) => Ok(notice.clone()),
            None => Ok(answer.insert(action()?).clone()),
        }
    }

    fn entry(&self, form: u64, made_at: u64) -> Option<Answer> {
        let mut kept = self.kept.lock();
        if let Some((.., answer)) = kept.answers.iter().find(|(other, ..)| *other == form) {
            return Some(answer.clone());
        } else if made_at <= kept.forgotten_until {
            return None;
        }
        if kept.answers.len() == MAX_ANSWERS
            && let Some((_, oldest, _)) = kept.answers.pop_back()
        {
            // A time in the future must not shut out the forms that are yet to be made.
            kept.forgotten_until = kept.forgotten_until.max(oldest.min(self.now()));
        }
        let answer = Answer::default();
        kept.answers.push_front((form, made_at, answer.clone()));
        Some(answer)
    }

    fn now(&self) -> u64 {
        self.start.0 + self.start.1.elapsed().as_micros() as u64
    }
}
