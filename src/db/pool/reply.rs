//! Passes one statement's reply from a connection thread to the caller that waits for it.

use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use super::threads::GROW_AFTER;
use crate::db::retry::{CHECK_INTERVAL, Deadline};
use crate::error::{Error, ErrorKind, Result};

pub(super) struct ReplySlot<T> {
    stage: Mutex<Stage<T>>,
    answered: Condvar,
}

enum Stage<T> {
    Waiting,
    Sent,
    Answered(Result<T>),
    GivenUp,
}

impl<T> ReplySlot<T> {
    pub fn new() -> Self {
        Self { stage: Mutex::new(Stage::Waiting), answered: Condvar::new() }
    }

    /// Notes that the statement is about to be sent. Returns `false` if the caller has given up, in which
    /// case the statement must not be sent.
    pub fn mark_sent(&self) -> bool {
        let mut stage = self.stage.lock();
        let wanted = matches!(*stage, Stage::Waiting);
        if wanted {
            *stage = Stage::Sent;
        }
        wanted
    }

    /// Delivers the reply. If the caller has given up, a successful reply is returned so that it can be undone.
    pub fn answer(&self, reply: Result<T>) -> Option<T> {
        let mut stage = self.stage.lock();
        if matches!(*stage, Stage::GivenUp) {
            return reply.ok();
        }
        *stage = Stage::Answered(reply);
        drop(stage);
        self.answered.notify_one();
        None
    }

    /// Waits for the reply, and gives up at `until` or on an interrupt. `on_delay` is called at growing
    /// intervals while the reply is outstanding.
    pub fn wait(&self, deadline: Deadline<'_>, until: Instant, mut on_delay: impl FnMut()) -> Result<T> {
        let unanswered = |stage: &mut Stage<T>| !matches!(stage, Stage::Answered(_));
        let mut check_after = GROW_AFTER;
        let last = loop {
            let mut stage = self.stage.lock();
            self.answered.wait_while_until(&mut stage, unanswered, until.min(Instant::now() + check_after));
            if !unanswered(&mut stage) || Instant::now() >= until || deadline.check_interrupt().is_err() {
                break std::mem::replace(&mut *stage, Stage::GivenUp);
            }
            drop(stage);
            on_delay();
            check_after = CHECK_INTERVAL.min(check_after * 2);
        };
        let timeout = match last {
            Stage::Answered(reply) => return reply,
            Stage::Sent => Error::new(ErrorKind::Timeout, "the server did not answer in time").in_doubt(),
            _ => Error::new(ErrorKind::Timeout, "no connection to the server was ready in time"),
        };
        deadline.check_interrupt().and(Err(timeout))
    }
}
