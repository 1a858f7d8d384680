//! What a claim knows of its task's steps. The folder `steps` fills it in, and settling reads it.

use std::collections::HashMap;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::ThreadId;

use parking_lot::{Mutex, MutexGuard};

use crate::error::{Error, Result};

/// It allocates nothing until the handler calls a step.
#[derive(Default)]
pub(crate) struct Journal {
    is_in_bulk: AtomicBool,
    entries: OnceLock<Box<Mutex<Entries>>>,
}

#[derive(Default)]
pub(crate) struct Entries {
    /// The steps of earlier attempts that this one has yet to reach, by name and occurrence. `None` until they are read.
    pub stored: Option<HashMap<(String, i32), StoredStep>>,
    /// How often this attempt has called each name.
    pub calls: HashMap<String, i32>,
    /// The number of this attempt's calls, and the size of their values.
    pub steps: usize,
    pub bytes: usize,
    /// The ids of the tasks and of the groups that the steps so far have started.
    pub child_tasks: Vec<i64>,
    pub child_groups: Vec<i64>,
    /// The threads that are inside a step's closure.
    pub running: Vec<ThreadId>,
    pub has_advanced: bool,
    pub is_suspended: bool,
    /// The promises of a detached task.
    pub promises: HashMap<String, Vec<u8>>,
}

pub(crate) struct StoredStep {
    pub kind: String,
    pub is_finished: bool,
    pub value: Option<Vec<u8>>,
    pub child: Option<i64>,
}

impl Journal {
    pub fn lock(&self) -> MutexGuard<'_, Entries> {
        self.entries.get_or_init(Box::default).lock()
    }

    fn says(&self, question: impl FnOnce(&Entries) -> bool) -> bool {
        self.entries.get().is_some_and(|entries| question(&entries.lock()))
    }

    pub fn is_suspended(&self) -> bool {
        self.says(|entries| entries.is_suspended)
    }

    /// Whether this attempt has stored a step, which starts the count of attempts again.
    pub fn has_advanced(&self) -> bool {
        self.says(|entries| entries.has_advanced)
    }

    pub fn mark_in_bulk(&self) {
        self.is_in_bulk.store(true, Relaxed);
    }

    pub fn is_in_bulk(&self) -> bool {
        self.is_in_bulk.load(Relaxed)
    }

    /// Refuses what would be lost when a later attempt skips the closure that this thread is in.
    pub fn check_outside_step(&self) -> Result<()> {
        match self.says(|entries| entries.running.contains(&std::thread::current().id())) {
            true => Err(Error::invalid(
                "a step's closure cannot call a step, ack, or set a result or follow-up, since later attempts skip it",
            )),
            false => Ok(()),
        }
    }
}
