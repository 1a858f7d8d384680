//! The process groups of the running jobs, which must stop and die together with the worker.

use std::collections::HashMap;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use rustix::process::{Pid, Signal, kill_process_group};
use signal_hook::consts::SIGSTOP;

use super::watchdog::{self, Status, Watchdog};

pub struct Groups {
    registry: Mutex<Registry>,
    /// Locked for writing while the worker is suspended.
    suspensions: RwLock<Suspensions>,
}

/// How often, and for how long in all, Ctrl-Z has suspended the worker.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Suspensions {
    pub count: u64,
    pub time: Duration,
}

struct Registry {
    watchdog: Watchdog,
    jobs: HashMap<u64, Status>,
    last_number: u64,
}

/// A job's place in the registry. Drop it before the job is reaped, while its process id cannot be reused.
pub struct Registration<'a> {
    groups: &'a Groups,
    number: u64,
}

impl Groups {
    pub fn new() -> io::Result<Self> {
        let registry = Registry { watchdog: Watchdog::start()?, jobs: HashMap::new(), last_number: 0 };
        Ok(Self { registry: Mutex::new(registry), suspensions: RwLock::default() })
    }

    /// Spawns `command` in a new process group. Also returns the suspensions that came before it.
    pub fn spawn(&self, command: &mut Command) -> io::Result<(Child, Registration<'_>, Suspensions)> {
        let suspensions = self.prevent_suspension();
        let registration = Registration { groups: self, number: self.registry.lock().add() };
        let child = command.process_group(0).env(watchdog::MARKER, watchdog::marker(registration.number)).spawn()?;
        self.registry.lock().set(registration.number, Status::Running(Pid::from_child(&child)));
        Ok((child, registration, *suspensions))
    }

    /// The worker is not suspended while the guard lives, so clocks that are read meanwhile agree with it.
    pub fn prevent_suspension(&self) -> RwLockReadGuard<'_, Suspensions> {
        self.suspensions.read()
    }

    /// Stops the jobs and then the worker, and returns when the worker is continued. Each job's own thread then
    /// continues the job, once it knows that no other worker has taken the task meanwhile.
    pub fn suspend(&self) {
        let (mut suspensions, began) = (self.suspensions.write(), Instant::now());
        for status in self.registry.lock().jobs.values() {
            if let Status::Running(group) = *status {
                _ = kill_process_group(group, Signal::STOP);
            }
        }
        drop(signal_hook::low_level::raise(SIGSTOP));
        suspensions.count += 1;
        suspensions.time += began.elapsed();
    }
}

impl Registry {
    fn add(&mut self) -> u64 {
        self.last_number += 1;
        self.set(self.last_number, Status::Starting);
        self.last_number
    }

    fn set(&mut self, number: u64, status: Status) {
        match status {
            Status::Ended => self.jobs.remove(&number),
            _ => self.jobs.insert(number, status),
        };
        // Somebody has killed the watchdog. If no other can be started now, the next call tries again.
        if self.watchdog.tell(number, status).is_err()
            && let Ok(replacement) = Watchdog::start()
        {
            std::mem::replace(&mut self.watchdog, replacement).reap();
            drop(self.jobs.iter().try_for_each(|(&number, &status)| self.watchdog.tell(number, status)));
        }
    }
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        self.groups.registry.lock().set(self.number, Status::Ended);
    }
}
