//! What the queues should hold, in the simplest terms. Time passes only when the test says so.

use std::collections::BTreeMap;

use super::limits::Rules;

pub const MAX_BATCH: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Scheduled,
    Ready,
    Running,
    /// Its lease has run out, and no claim has noticed.
    Lapsed,
    Dead,
    Cancelled,
    Done,
}

#[derive(Clone, Debug)]
pub struct Item {
    pub key: Option<String>,
    /// This is empty for none.
    pub tenant: &'static str,
    pub priority: i16,
    pub max_attempts: u32,
    pub dedup_key: Option<String>,
    pub kept: bool,
    pub attempt: u32,
    pub phase: Phase,
    /// The claim that has it, or had it last if that has lapsed.
    pub claim: Option<usize>,
    /// Its place in its key: those handed back, then by when they came due.
    pub place: (bool, i64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Settle {
    Ack,
    Fail,
    Bury,
    Release { delayed: bool },
}

#[derive(Default)]
pub struct Oracle {
    pub items: BTreeMap<i64, Item>,
    /// For plain and for keyed.
    pub paused: [bool; 2],
    pub rules: [Rules; 2],
    /// Keys whose holder had a message cancelled, and has not let go.
    pub revoked: BTreeMap<String, usize>,
    clock: i64,
}

impl Item {
    pub fn is_unfinished(&self) -> bool {
        !matches!(self.phase, Phase::Dead | Phase::Cancelled | Phase::Done)
    }

    fn is_due(&self) -> bool {
        matches!(self.phase, Phase::Ready | Phase::Lapsed)
    }

    pub fn is_spent(&self) -> bool {
        self.phase == Phase::Lapsed && self.attempt >= self.max_attempts
    }

    fn can_travel(&self) -> bool {
        self.attempt == 0 && self.max_attempts > 1
    }
}

impl Oracle {
    /// The next place at the end of a key. Timers come after everything that is due.
    pub fn next_place(&mut self, delayed: bool) -> (bool, i64) {
        self.clock += 1;
        (true, self.clock + if delayed { 1 << 32 } else { 0 })
    }

    pub fn holder_of(&self, new: &Item) -> Option<i64> {
        let has_it = |item: &Item| {
            item.is_unfinished()
                && new.dedup_key.is_some()
                && (item.key.is_some(), item.tenant, &item.dedup_key) == (new.key.is_some(), new.tenant, &new.dedup_key)
        };
        self.items.iter().find(|(_, item)| has_it(item)).map(|(&id, _)| id)
    }

    /// Every claim that a fetch may make.
    pub fn claimable(&self, keyed: bool) -> Vec<Vec<i64>> {
        let live = || {
            self.items
                .iter()
                .filter(|(_, item)| item.is_unfinished() && !item.is_spent() && item.key.is_some() == keyed)
                .filter(|(_, item)| self.may_start(keyed, item.tenant))
        };
        if self.paused[usize::from(keyed)] {
            return Vec::new();
        }
        if !keyed {
            let top = live().filter(|(_, item)| item.is_due()).map(|(_, item)| item.priority).max();
            return live()
                .filter(|(_, item)| item.is_due() && Some(item.priority) == top)
                .map(|(&id, _)| vec![id])
                .collect();
        }
        let mut keys = BTreeMap::<_, Vec<_>>::new();
        live().for_each(|(&id, item)| keys.entry(item.key.clone().unwrap()).or_default().push((id, item)));
        keys.retain(|key, messages| {
            !self.revoked.contains_key(key) && messages.iter().all(|(_, item)| item.phase != Phase::Running)
        });
        let batch = |mut messages: Vec<(i64, &Item)>| {
            messages.sort_by_key(|(_, item)| (item.place.0 && item.phase != Phase::Lapsed, item.place.1));
            let together = messages.iter().take_while(|(_, item)| item.can_travel()).count().clamp(1, MAX_BATCH);
            Vec::from_iter(messages.iter().take(together).take_while(|(_, item)| item.is_due()).map(|&(id, _)| id))
        };
        keys.into_values().map(batch).filter(|ids| !ids.is_empty()).collect()
    }

    pub fn claim(&mut self, ids: &[i64], claim: usize) {
        let key = self.items[&ids[0]].key.clone();
        for (id, item) in &mut self.items {
            if key.is_some() && item.key == key && item.phase == Phase::Lapsed {
                (item.phase, item.claim, item.place.0) = (Phase::Ready, None, false);
            }
            if ids.contains(id) {
                (item.phase, item.claim, item.attempt) = (Phase::Running, Some(claim), item.attempt + 1);
            }
        }
    }

    /// A look may bury any task that is spent. `is_dead` says which ones it did.
    pub fn notice_burials(&mut self, is_dead: impl Fn(i64) -> bool) {
        for (_, item) in self.items.iter_mut().filter(|(id, item)| item.is_spent() && is_dead(**id)) {
            (item.phase, item.claim) = (Phase::Dead, None);
        }
    }

    pub fn holds(&self, claim: usize) -> bool {
        self.items.values().any(|item| item.claim == Some(claim))
    }

    pub fn settle(&mut self, claim: usize, how: Settle) {
        self.revoked.retain(|_, holder| *holder != claim);
        let alone = self.items.values().filter(|item| item.claim == Some(claim)).count() == 1;
        for item in self.items.values_mut().filter(|item| item.claim == Some(claim)) {
            (item.claim, item.place.0) = (None, false);
            item.attempt -= u32::from(matches!(how, Settle::Release { .. }));
            item.phase = match how {
                Settle::Ack => Phase::Done,
                Settle::Bury if alone => Phase::Dead,
                Settle::Fail if item.attempt >= item.max_attempts => Phase::Dead,
                Settle::Fail | Settle::Release { delayed: true } => Phase::Scheduled,
                _ => Phase::Ready,
            };
        }
        self.items.retain(|_, item| item.kept || item.phase != Phase::Done);
    }

    pub fn extend(&mut self, claim: usize) {
        self.items.values_mut().filter(|item| item.claim == Some(claim)).for_each(|item| item.phase = Phase::Running);
    }

    pub fn cancel(&mut self, id: i64) -> bool {
        let Some(item) = self.items.get_mut(&id).filter(|item| item.is_unfinished()) else { return false };
        let (was_running, claim, key) = (item.phase == Phase::Running, item.claim.take(), item.key.clone());
        item.phase = Phase::Cancelled;
        if let (Some(claim), Some(key)) = (claim, key) {
            self.settle(claim, Settle::Release { delayed: false });
            self.revoked.extend(was_running.then_some((key, claim)));
        }
        true
    }

    /// `None` means that the retry is refused.
    pub fn retry(&mut self, id: i64) -> Option<bool> {
        let Some(item) = self.items.get(&id).filter(|item| item.phase == Phase::Dead).cloned() else {
            return Some(false);
        };
        if self.holder_of(&item).is_some() {
            return None;
        }
        // A retried message comes before all that have had an attempt since, and with other retried ones by its id.
        self.items.insert(id, Item { phase: Phase::Ready, attempt: 0, place: (false, id - (1 << 32)), ..item });
        Some(true)
    }

    /// Every lease and every delay ends.
    pub fn pass_time(&mut self) {
        self.revoked.clear();
        let mut timers = Vec::from_iter(self.items.values_mut().filter(|item| item.place.1 >= 1 << 32));
        timers.sort_by_key(|item| item.place);
        for item in timers {
            self.clock += 1;
            item.place.1 = self.clock;
        }
        for item in self.items.values_mut() {
            match item.phase {
                Phase::Scheduled => item.phase = Phase::Ready,
                Phase::Running => item.phase = Phase::Lapsed,
                _ => {}
            }
        }
    }

    /// As the view shows it: id, state and attempt.
    pub fn view(&self) -> Vec<(i64, String, u32)> {
        let state = |item: &Item| {
            format!("{:?}", if item.phase == Phase::Lapsed { Phase::Ready } else { item.phase }).to_lowercase()
        };
        self.items.iter().map(|(&id, item)| (id, state(item), item.attempt)).collect()
    }
}
