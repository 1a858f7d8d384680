//! Fetching and acking many tasks with one statement each.

use std::sync::Arc;
use std::time::Duration;

use crate::bounds::check_count;
use crate::broker::{Kind, Queue};
use crate::db::Deadline;
use crate::error::Result;
use crate::lease::Claim;
use crate::settle::SettleResult;

const MAX_FETCH: usize = 1000;

/// How many acks share a statement.
const ACKS_PER_STATEMENT: usize = 1000;

impl<K: Kind> Queue<K> {
    /// Claims up to `count` tasks or batches in one statement, sleeping for up to `timeout` until there is any.
    ///
    /// It does not wait for more once it has found some, and it stops early at 4 MiB of payloads. An empty
    /// result means what `Ok(None)` means for [`fetch_blocking`](Self::fetch_blocking).
    ///
    /// # Errors
    ///
    /// A `count` that is not between 1 and 1,000, or as for `fetch_blocking`.
    ///
    /// # Example
    ///
    /// ```no_run
    /// # let clicks = pgwake::Broker::connect("")?.queue("clicks")?;
    /// let tasks = clicks.fetch_many(500, std::time::Duration::from_secs(30))?;
    /// println!("{} clicks", tasks.len());
    /// for acked in clicks.ack_many(tasks) {
    ///     acked?;
    /// }
    /// # Ok::<(), pgwake::Error>(())
    /// ```
    pub fn fetch_many(&self, count: usize, timeout: Duration) -> Result<Vec<Claim<K>>> {
        check_count("count", count, MAX_FETCH).map_err(self.doing("fetching from"))?;
        self.fetch_up_to(count, timeout)
    }

    /// Acks many tasks or batches, a thousand in each statement. Returns for each, in order, what its
    /// [`ack`](Claim::ack) would have returned, so one lost lease does not affect the others.
    ///
    /// A claim that has a result or follow-ups, or that came from another broker, takes a statement of its own.
    #[must_use = "each ack can fail"]
    pub fn ack_many(&self, claims: impl IntoIterator<Item = Claim<K>>) -> Vec<Result<()>> {
        // The iterator may fetch or handle as it goes, and that time is not the server's.
        let (mut claims, mut results) = (Vec::from_iter(claims).into_iter().peekable(), Vec::new());
        let deadline = self.store().default_deadline();
        while claims.peek().is_some() {
            self.ack_chunk(deadline, claims.by_ref().take(ACKS_PER_STATEMENT).collect(), &mut results);
        }
        results
    }

    fn ack_chunk(&self, deadline: Deadline<'static>, claims: Vec<Claim<K>>, results: &mut Vec<Result<()>>) {
        let store = self.store();
        let can_share = |claim: &Claim<K>| {
            claim.queue.as_ref().is_some_and(|queue| std::ptr::eq(queue.store(), store))
                && claim.staged.lock().is_empty()
                && !claim.has_tried_own_ack()
                && !claim.journal.is_suspended()
        };
        let shared = Vec::from_iter(claims.iter().map(can_share));
        let acks = claims.iter().zip(&shared).filter(|(_, shared)| **shared).map(|(claim, _)| claim.take_ack().0);
        let acks = Arc::new(Vec::from_iter(acks));
        let settled = if acks.is_empty() { Ok(Vec::new()) } else { store.settle_all(deadline, &acks) };

        let mut acks = acks.iter().enumerate();
        results.extend(claims.into_iter().zip(shared).map(|(claim, shared)| {
            let Some((index, ack)) = shared.then(|| acks.next()).flatten() else { return claim.ack_by(|_| deadline) };
            let finish = |_: &_| match settled.as_ref().map_err(Clone::clone)?.get(index) {
                Some(SettleResult::Locked) | None => store.settle(deadline, ack.clone()),
                Some(&result) => Ok(result),
            };
            claim.apply("acking", SettleResult::Done, finish).map(drop)
        }));
    }
}
