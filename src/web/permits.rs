//! A counting semaphore.

use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};

/// Each message in the bounded channel stands for a permit that is in use.
pub(super) struct Permits(Sender<()>, Receiver<()>);

/// Dropping it gives it back.
pub(super) struct Permit(Receiver<()>);

impl Permits {
    pub fn new(count: usize) -> Self {
        let (sender, receiver) = crossbeam_channel::bounded(count);
        Self(sender, receiver)
    }

    pub fn acquire(&self, timeout: Duration) -> Option<Permit> {
        self.0.send_timeout((), timeout).ok().map(|()| Permit(self.1.clone()))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        _ = self.0.try_recv();
    }
}
