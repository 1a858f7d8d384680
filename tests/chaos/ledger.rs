//! What each process saw, in files that outlive it.

use std::fs::File;
use std::io::{BufReader, Read, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use rustix::time::{ClockId, clock_gettime};

use crate::plan::Number;

/// It divides a page, so SIGKILL can cut a write only between entries.
const ENTRY_BYTES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fact {
    /// A batch that starts with this task is about to be sent.
    Offered,
    /// Its enqueue returned `Ok`. The detail is its id.
    Confirmed,
    /// Its enqueue returned an error that says nothing was written.
    Refused,
    /// A handler did its work under a lease that was valid by its own clock. The detail is its id.
    Ran,
    /// The same, under a lease that had ended, as after SIGSTOP.
    RanLate,
    /// Its ack returned `Ok`.
    Acked,
    /// Cancelling it returned `true`.
    Cancelled,
    /// Cancelling it returned an error.
    MaybeCancelled,
    /// It was enqueued to a paused queue, which is about to be resumed.
    HeldUntilNow,
    /// Waiting for it returned. The detail is 1 if the outcome was the right one.
    Awaited,
    /// Dead tasks were retried. The detail is how many.
    Revived,
    /// A call returned well after its deadline. The detail is when it began.
    Overran,
    /// Its enqueue returned `Ok`, and it must run. Its id is not known, or is shared with versions that it replaced.
    Promised,
    /// Its enqueue returned `Ok`. The detail is the latest time at which it can expire.
    Expires,
    /// A handler held a valid lease from the time in the detail until now.
    Held,
    /// The broker has begun to listen.
    Listening,
}

const FACTS: [Fact; 16] = {
    use Fact::*;
    [
        Offered,
        Confirmed,
        Refused,
        Ran,
        RanLate,
        Acked,
        Cancelled,
        MaybeCancelled,
        HeldUntilNow,
        Awaited,
        Revived,
        Overran,
        Promised,
        Expires,
        Held,
        Listening,
    ]
};

#[derive(Clone, Copy)]
pub struct Entry {
    pub fact: Fact,
    pub number: Number,
    pub detail: u64,
    pub at: u64,
}

/// Nanoseconds on a clock that all processes share.
pub fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

pub fn nanos(span: Duration) -> u64 {
    span.as_nanos() as u64
}

impl Entry {
    pub fn new(fact: Fact, number: Number, detail: u64) -> Self {
        Self { fact, number, detail, at: now() }
    }
}

/// One participant's file. It is unbuffered, so what was noted survives the process.
pub struct Ledger(File);

impl Ledger {
    pub fn open(directory: &Path, participant: usize) -> Result<Self> {
        Ok(Self(File::options().create(true).append(true).open(directory.join(participant.to_string()))?))
    }

    pub fn note(&self, fact: Fact, number: Number, detail: u64) {
        self.note_all([Entry::new(fact, number, detail)]);
    }

    pub fn note_all(&self, entries: impl IntoIterator<Item = Entry>) {
        let words = entries.into_iter().flat_map(|entry| [entry.fact as u64, entry.number.0, entry.detail, entry.at]);
        (&self.0).write_all(&Vec::from_iter(words.flat_map(u64::to_le_bytes))).expect("cannot write the ledger");
    }
}

pub fn read(directory: &Path, participant: usize) -> Result<impl Iterator<Item = Entry>> {
    let mut file = BufReader::with_capacity(1 << 16, File::open(directory.join(participant.to_string()))?);
    Ok(std::iter::from_fn(move || {
        let mut bytes = [0; ENTRY_BYTES];
        file.read_exact(&mut bytes).ok()?;
        let word = |index: usize| u64::from_le_bytes(bytes.as_chunks().0[index]);
        Some(Entry { fact: FACTS[word(0) as usize], number: Number(word(1)), detail: word(2), at: word(3) })
    }))
}
