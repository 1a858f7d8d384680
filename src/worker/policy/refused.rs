//! Settlements whose statement the server refused: a state machine with no I/O and no clock.
//!
//! One settlement can cause that, for example through a constraint or a damaged row. So a refused batch is halved until the
//! cause is alone, and its halves are sent apart from later settlements.

use std::collections::VecDeque;
use std::time::Instant;

use crate::backoff::Backoff;

pub(crate) struct Refused<T> {
    batches: VecDeque<Vec<T>>,
    pause: Backoff,
    /// How many batches have been refused since one of these was last accepted.
    refusals: u32,
    retry_at: Option<Instant>,
}

impl<T> Refused<T> {
    pub fn new(pause: Backoff) -> Self {
        Self { batches: VecDeque::new(), pause, refusals: 0, retry_at: None }
    }

    pub fn push(&mut self, mut batch: Vec<T>, now: Instant) {
        let half = batch.split_off(batch.len() / 2);
        self.batches.extend([batch, half].into_iter().filter(|half| !half.is_empty()));
        self.retry_at = Some(now + self.pause.delay(self.refusals));
        self.refusals = self.refusals.saturating_add(1);
    }

    /// When the next batch should be sent, if there is one.
    pub fn retry_at(&self) -> Option<Instant> {
        self.retry_at.filter(|_| !self.batches.is_empty())
    }

    pub fn pop(&mut self) -> Option<Vec<T>> {
        self.batches.pop_front()
    }

    /// The batch from [`pop`](Self::pop) was not refused again.
    pub fn accepted(&mut self) {
        self.refusals = 0;
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn one_cause_among_a_thousand_is_alone_after_twenty_statements() {
        for cause in [0, 333, 999] {
            let (mut refused, mut accepted) = (Refused::new(Backoff::fixed(SECOND)), 0);
            refused.push(Vec::from_iter(0..1000), Instant::now());
            for _ in 0..20 {
                match refused.pop().unwrap() {
                    batch if batch.contains(&cause) => refused.push(batch, Instant::now()),
                    batch => accepted += batch.len(),
                }
            }
            assert_eq!((accepted, refused.pop(), refused.retry_at()), (999, Some(vec![cause]), None));
        }
    }

    #[test]
    fn the_pause_grows_until_a_batch_is_accepted() {
        let (mut refused, now) = (Refused::new(Backoff::exponential(SECOND, SECOND * 60).jitter(0.0)), Instant::now());
        for pause in [1, 2, 4] {
            refused.push(vec![()], now);
            assert_eq!(refused.retry_at(), Some(now + SECOND * pause));
        }
        refused.accepted();
        refused.push(vec![()], now);
        assert_eq!(refused.retry_at(), Some(now + SECOND));
    }
}
