//! How many jobs may run just now: `--jobs`, `--load` and `--memfree`.
//!
//! The limit is the number of the worker's threads, so a worker that is held back claims nothing, and leaves the
//! tasks to other machines.

mod machine;

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use indicatif::HumanBytes;
use pgwake::Worker;

use super::options::count;
use super::options::throttle::ThrottleOptions;
use super::runner::Runner;
use crate::output::text;

const INTERVAL: Duration = Duration::from_millis(200);

/// A machine that hovers around a limit would otherwise fill the terminal with messages.
const REPEAT_AFTER: Duration = Duration::from_secs(60);

/// Gives `worker`, which has started idle, its threads, and keeps adjusting them until the runner stops.
pub fn start(runner: &Arc<Runner>, worker: &Worker, jobs: usize) -> Result<()> {
    let mut throttle = Throttle { runner: runner.clone(), worker: worker.clone(), jobs, allowed: 0, said: Vec::new() };
    throttle.adjust()?;
    let ThrottleOptions { jobs, load, memfree } = &runner.options.throttle;
    if load.is_some() || memfree.is_some() || jobs.as_ref().is_some_and(|jobs| jobs.file.is_some()) {
        std::thread::Builder::new()
            .name("throttle".into())
            .spawn(|| throttle.run())
            .context("cannot start a thread")?;
    }
    Ok(())
}

struct Throttle {
    runner: Arc<Runner>,
    worker: Worker,
    jobs: usize,
    allowed: usize,
    /// The option that each recent message was about, and when it was printed.
    said: Vec<(&'static str, Instant)>,
}

impl Throttle {
    fn run(mut self) {
        let mut pause = INTERVAL;
        while !self.runner.control.stops_within(pause) {
            let began = Instant::now();
            self.adjust().unwrap_or_else(|error| self.runner.control.fail(error));
            // On a machine with very many threads, counting them must not become a load of its own.
            pause = INTERVAL.max(began.elapsed() * 10).min(INTERVAL * 10);
        }
    }

    fn adjust(&mut self) -> Result<()> {
        let runner = self.runner.clone();
        let options = &runner.options.throttle;
        if let Some(file) = options.jobs.as_ref().and_then(|jobs| jobs.file.as_deref()) {
            self.follow(file);
        }
        let (busy, mut allowed) = (self.worker.snapshot().busy(), self.jobs);
        if let Some(most) = options.load {
            let load = machine::load("/proc".as_ref()).context("--load cannot read the machine's load")?;
            allowed = allowed.min(allowed_by_load(load, most, busy));
            if allowed <= busy && busy < self.jobs {
                self.say("--load", format!("holding back jobs: the load is {load}, and --load is {most}"));
            }
        }
        if let Some(least) = options.memfree {
            let free = machine::available_memory("/".as_ref()).context("--memfree cannot read the machine's memory")?;
            // A job takes its memory only after it has started, so the jobs are added one at a time.
            allowed = if free < least { 0 } else { allowed.min(self.allowed.max(busy + 1)) };
            if free < least {
                let (free, least) = (HumanBytes(free), HumanBytes(least));
                self.say(
                    "--memfree",
                    format!("holding back jobs: {free} of memory is available, and --memfree is {least}"),
                );
            }
        }
        if std::mem::replace(&mut self.allowed, allowed) != allowed {
            self.worker.set_threads(allowed)?;
        }
        Ok(())
    }

    fn follow(&mut self, file: &Path) {
        match count::read(file) {
            Ok(Some(jobs)) if jobs != self.jobs => {
                self.jobs = jobs;
                self.runner.printer.say(format_args!("now running up to {} at a time", text::jobs(jobs as u64)));
            }
            // A file is empty for a moment while it is being written.
            Ok(_) => {}
            Err(error) => self.say("--jobs", format!("--jobs stays at {}: {}: {error}", self.jobs, file.display())),
        }
    }

    fn say(&mut self, option: &'static str, message: String) {
        self.said.retain(|(_, at)| at.elapsed() < REPEAT_AFTER);
        if self.said.iter().all(|(earlier, _)| *earlier != option) {
            self.said.push((option, Instant::now()));
            self.runner.control.unless_ended(|| self.runner.printer.say(message));
        }
    }
}

/// Each new job is expected to add one busy thread. At the limit itself, a job that ends may still be replaced.
fn allowed_by_load(load: usize, most: f64, busy: usize) -> usize {
    let room = most - load as f64;
    if room < 0.0 { 0 } else { busy.saturating_add(room.ceil() as usize) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jobs_start_only_while_the_load_leaves_room() {
        let allowed = [(0, 0), (3, 1), (4, 2), (4, 0), (5, 2)].map(|(load, busy)| allowed_by_load(load, 4.0, busy));
        assert_eq!(allowed, [4, 2, 2, 0, 0]);
    }
}
