//! The events that a worker reports.

use std::fmt;
use std::time::Duration;

use crate::error::Error;
use crate::lease::PollInfo;
use crate::task::TaskId;

/// What became of a task or batch that a worker claimed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Ending {
    /// It was acked.
    Done,
    /// It failed, and will be tried again.
    Retry,
    /// It failed, and is dead. If its last lease ran out, the worker whose claim finds that reports it.
    Dead,
    /// Its handler put it off.
    Snoozed,
    /// It was given back before it started.
    GivenBack,
    /// It was cancelled, replaced or claimed again.
    Lost,
    /// The server could not be told before the worker ended, so it may run again.
    Unconfirmed,
}

/// Something that happened in a worker, for [`on_event`](crate::WorkerBuilder::on_event).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A poll claimed work.
    #[non_exhaustive]
    Claimed {
        /// The queue's name.
        queue: &'a str,
        /// How many tasks or batches.
        count: usize,
        /// The first one's poll data.
        info: PollInfo,
    },
    /// A task or batch was settled.
    #[non_exhaustive]
    Ended {
        /// The queue's name.
        queue: &'a str,
        /// The task, the batch's first message, or the message at fault.
        id: TaskId,
        /// Its job name.
        job_name: Option<&'a str>,
        /// Its tenant.
        tenant: Option<&'a str>,
        /// Which attempt this was, from 1.
        attempt: u32,
        /// What became of it.
        ending: Ending,
        /// How long its handler ran, or zero for a lease that ran out.
        ran_for: Duration,
        /// Why it failed, if it did.
        error: Option<&'a str>,
    },
    /// One broker's scaler chose another number of pollers.
    #[non_exhaustive]
    Scaled {
        /// The new number.
        pollers: usize,
    },
    /// A statement failed. The worker carries on, unless the error is known to need a person.
    Error(&'a Error),
    /// A handler ignored its timeout, so its attempt is failed. See
    /// [`abandon_overruns`](crate::PoolBuilder::abandon_overruns).
    #[non_exhaustive]
    Overran {
        /// The queue's name.
        queue: &'a str,
        /// The task, or the first of the batch or bulk.
        id: TaskId,
        /// Its job name.
        job_name: Option<&'a str>,
        /// Its tenant.
        tenant: Option<&'a str>,
        /// Which attempt this was, from 1.
        attempt: u32,
        /// Whether a new thread has taken the handler's place.
        replaced: bool,
    },
    /// A queue has work that this worker cannot take. It is reported once, and again only if it has been away.
    #[non_exhaustive]
    Blocked {
        /// The queue's name.
        queue: &'a str,
        /// What is in the way.
        obstacle: Obstacle,
    },
}

/// Why a worker cannot take work that is waiting in one of its queues.
///
/// It displays as the rest of a sentence that begins with the queue's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Obstacle {
    /// The queue is [paused](crate::Queue::pause).
    Paused,
    /// The worker serves the plain queue, and the keyed queue of the same name has unfinished messages.
    KeyedMessages,
    /// The worker serves the keyed queue, and the plain queue of the same name has unfinished tasks.
    PlainTasks,
    /// Only followers are left, and they wait for a [retry](crate::Group::retry_dead) of a group's dead members.
    FailedGroup,
}

impl Obstacle {
    pub(super) const ALL: [Self; 4] = [Self::Paused, Self::KeyedMessages, Self::PlainTasks, Self::FailedGroup];
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Paused => "is paused, so its tasks wait until it is resumed",
            Self::KeyedMessages => "has messages with keys, which only a keyed worker takes",
            Self::PlainTasks => "has tasks without keys, which a keyed worker does not take",
            Self::FailedGroup => "has followers of a failed group, which wait until its dead members are retried",
        })
    }
}

/// How many claims have had each [`Ending`].
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Counts([u64; ENDINGS.len()]);

const ENDINGS: [Ending; 7] =
    [Ending::Done, Ending::Retry, Ending::Dead, Ending::Snoozed, Ending::GivenBack, Ending::Lost, Ending::Unconfirmed];

impl Counts {
    pub fn add(&mut self, ending: Ending) {
        self.0[Self::index(ending)] += 1;
    }

    pub fn get(&self, ending: Ending) -> u64 {
        self.0[Self::index(ending)]
    }

    /// The position in `ENDINGS`. The match is exhaustive, so a new ending does not compile until it is added.
    fn index(ending: Ending) -> usize {
        match ending {
            Ending::Done => 0,
            Ending::Retry => 1,
            Ending::Dead => 2,
            Ending::Snoozed => 3,
            Ending::GivenBack => 4,
            Ending::Lost => 5,
            Ending::Unconfirmed => 6,
        }
    }
}

impl fmt::Debug for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(ENDINGS.into_iter().zip(self.0)).finish()
    }
}
