//! How many pollers to run: a state machine with no I/O and no clock.

use std::time::{Duration, Instant};

use crate::bounds::check_count;
use crate::broker::Stats;
use crate::error::{Error, Result};
use crate::lease::PollInfo;

/// If a poller waited this long for a task to arrive, there are more pollers than needed.
const LONG_WAIT: Duration = Duration::from_secs(1);

/// Tasks that have been ready this long come from an ageing backlog.
const AGEING: Duration = Duration::from_millis(100);

/// Throughput is compared over windows of at least this long, and of this many polls' latency.
const WINDOW: Duration = Duration::from_millis(50);
const WINDOW_POLLS: u32 = 4;

/// A backlog is large if it would take this many seconds to clear.
const LARGE_SECONDS: f64 = 1.0;

/// From this ratio of enqueues to claims on, the backlog counts as growing.
const OUTRUN: f64 = 1.2;

/// More pollers help if they raise throughput by this share of what their number promised.
const HELPED: f64 = 0.2;

/// No other number of pollers is tried for this long after a failed trial, a reached bound or an overload.
const HOLD: Duration = Duration::from_secs(2);

/// One overload fails every poll in flight, and should halve their number only once.
const ONE_OVERLOAD: Duration = Duration::from_millis(250);

/// The bounds on a number of pollers. The default is from 1 to 8.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pollers {
    min: usize,
    initial: usize,
    max: usize,
}

impl Pollers {
    /// From `min`, at least 1, to `max`, at most 1,000. It starts at `min`.
    pub const fn between(min: usize, max: usize) -> Self {
        Self { min, initial: min, max }
    }

    /// Always this many.
    pub const fn fixed(count: usize) -> Self {
        Self::between(count, count)
    }

    /// The number to start with.
    #[must_use]
    pub const fn initial(self, initial: usize) -> Self {
        Self { initial, ..self }
    }
}

impl Default for Pollers {
    fn default() -> Self {
        Self::between(1, 8)
    }
}

/// Chooses a number of pollers from what their polls report. A [`Worker`](crate::Worker) has one built in.
///
/// - Up by one while tasks come from an ageing backlog; doubled if that is large or adds outrun dispatches.
/// - Not while handlers are the bottleneck. Growth that did not raise throughput is undone, and tried
///   again later. Growth that did is tested against half as many every few seconds, as it may have been luck.
/// - Down by one for each empty poll, and each sync match that waited over a second. Halved on overload.
///
/// It does no I/O and reads no clock: every report brings the time.
///
/// # Example
///
/// ```no_run
/// use std::time::{Duration, Instant};
/// use pgwake::{Pollers, Scaler};
/// # let queue = pgwake::Broker::connect("")?.queue("emails")?;
///
/// let mut scaler = Scaler::new(Pollers::between(1, 16))?;
/// match queue.fetch_blocking(Duration::from_secs(2)) {
///     Ok(Some(task)) => scaler.on_fetch(Instant::now(), &task.poll_info(), 1),
///     Ok(None) => scaler.on_empty(Instant::now()),
///     Err(_) => scaler.on_overload(Instant::now()),
/// }
/// println!("run {} pollers", scaler.target());
/// # Ok::<(), pgwake::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Scaler {
    bounds: Pollers,
    target: usize,
    min_latency: Option<Duration>,
    stats: Option<Stats>,
    window: Option<Window>,
    /// How things stood before the last change, until it has been judged.
    trial: Option<Sample>,
    /// Whether the next trial is of fewer pollers. Without such trials, noise in a long drain would only ever add more.
    thinning: bool,
    hold_until: Option<Instant>,
    halved_at: Option<Instant>,
}

#[derive(Clone, Copy, Debug)]
struct Sample {
    pollers: usize,
    rate: f64,
}

impl Sample {
    /// The larger number of pollers if it helps, or else the smaller.
    fn best(self, other: Self) -> usize {
        let (few, many) = if self.pollers < other.pollers { (self, other) } else { (other, self) };
        let promised = many.pollers as f64 / few.pollers as f64 - 1.0;
        if many.rate < few.rate * (1.0 + HELPED * promised) { few.pollers } else { many.pollers }
    }
}

#[derive(Clone, Copy, Debug)]
struct Window {
    began: Instant,
    tasks: usize,
    handlers_busy: bool,
    /// Pollers are opening their connections or ending their last polls, so this window says nothing of them.
    warming_up: bool,
}

impl Scaler {
    /// A scaler at the initial number.
    ///
    /// # Errors
    ///
    /// Bounds that are out of order, or not between 1 and 1,000.
    pub fn new(bounds: Pollers) -> Result<Self> {
        let Pollers { min, initial, max } = bounds;
        check_count("the most pollers", max, 1000)?;
        check_count("the fewest pollers", min, max)?;
        if !(min..=max).contains(&initial) {
            return Err(Error::invalid(format!("the initial pollers must be between {min} and {max}, not {initial}")));
        }
        let (min_latency, stats, window, trial, thinning, hold_until, halved_at) = Default::default();
        Ok(Self { bounds, target: initial, min_latency, stats, window, trial, thinning, hold_until, halved_at })
    }

    /// How many pollers should run now.
    pub fn target(&self) -> usize {
        self.target
    }

    /// The shortest time that a poll has taken when it did not have to wait: about one claim's round trip.
    pub fn min_poll_latency(&self) -> Option<Duration> {
        self.min_latency
    }

    /// A poll claimed `count` tasks or batches.
    pub fn on_fetch(&mut self, now: Instant, info: &PollInfo, count: usize) {
        self.stats = info.stats.or(self.stats);
        if !info.sync_match {
            self.min_latency = Some(self.min_latency.map_or(info.waited, |least| least.min(info.waited)));
        }
        if info.sync_match && info.waited > LONG_WAIT {
            self.shrink_to(self.target - 1);
        } else if info.sync_match || info.queue_time < AGEING {
            (self.window, self.trial) = (None, None);
        } else {
            self.measure(now, count);
        }
    }

    /// A poll timed out with nothing.
    pub fn on_empty(&mut self, _now: Instant) {
        self.shrink_to(self.target - 1);
    }

    /// A poller had to wait for a free handler.
    pub fn on_handlers_busy(&mut self, _now: Instant) {
        if let Some(window) = &mut self.window {
            window.handlers_busy = true;
        }
    }

    /// A poll failed with [`Overloaded`](crate::ErrorKind::Overloaded) or timed out at the server.
    pub fn on_overload(&mut self, now: Instant) {
        if self.halved_at.is_none_or(|at| now >= at + ONE_OVERLOAD) {
            self.halved_at = Some(now);
            self.shrink_to(self.target / 2);
        }
        self.hold_until = Some(now + HOLD);
    }

    /// Statistics from elsewhere, for when polls have claimed none.
    pub fn on_stats(&mut self, _now: Instant, stats: Stats) {
        self.stats = Some(stats);
    }

    fn shrink_to(&mut self, target: usize) {
        (self.target, self.window, self.trial, self.thinning) = (target.max(self.bounds.min), None, None, false);
    }

    fn measure(&mut self, now: Instant, count: usize) {
        let fresh = Window { began: now, tasks: 0, handlers_busy: false, warming_up: false };
        let Some(window) = &mut self.window else { return self.window = Some(fresh) };
        window.tasks = window.tasks.saturating_add(count);
        let length = now.saturating_duration_since(window.began);
        if length >= WINDOW.max(self.min_latency.unwrap_or_default().saturating_mul(WINDOW_POLLS)) {
            let Window { tasks, handlers_busy, warming_up, .. } = *window;
            if !warming_up {
                self.decide(now, tasks as f64 / length.as_secs_f64(), handlers_busy);
            }
            self.window = Some(Window { warming_up: !warming_up && self.trial.is_some(), ..fresh });
        }
    }

    fn decide(&mut self, now: Instant, rate: f64, handlers_busy: bool) {
        let sample = Sample { pollers: self.target, rate };
        if let Some(before) = self.trial.take().filter(|before| before.best(sample) != self.target) {
            self.target = before.pollers;
            self.turn(now);
        }
        if self.hold_until.is_some_and(|until| now < until) {
            return;
        }
        let next = self.next_to_try(rate).clamp(self.bounds.min, self.bounds.max);
        if next == self.target {
            self.turn(now);
        } else if self.thinning || !handlers_busy {
            (self.trial, self.target) = (Some(sample), next);
        }
    }

    fn next_to_try(&self, rate: f64) -> usize {
        let urgent = |stats: Stats| {
            stats.backlog as f64 >= rate * LARGE_SECONDS || stats.add_rate > stats.dispatch_rate * OUTRUN
        };
        if self.thinning {
            self.target.div_ceil(2)
        } else if self.stats.is_some_and(urgent) {
            self.target * 2
        } else {
            self.target + 1
        }
    }

    /// Rests, and then tries the other direction.
    fn turn(&mut self, now: Instant) {
        self.thinning = !self.thinning && self.target > self.bounds.min;
        self.hold_until = Some(now + HOLD);
    }
}

#[cfg(test)]
mod tests;
