//! Growing delays, for polls and retries.

use std::time::Duration;

use crate::bounds::check_span;
use crate::error::{Error, Result};
use crate::random::noise;
use crate::time::from_seconds;

/// A series of delays: `next = min(current × multiplier, max)`, each shortened by a little jitter.
///
/// Its values are checked where it is put to use, and a bad one is an
/// [`InvalidInput`](crate::ErrorKind::InvalidInput) error there.
///
/// # Example
///
/// ```
/// use std::time::Duration;
/// use pgwake::Backoff;
///
/// let backoff = Backoff::default().jitter(0.0);
/// let delays = (0..6).map(|step| backoff.delay(step).as_millis());
/// assert!(delays.eq([200, 400, 800, 1600, 2000, 2000]));
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Backoff {
    base: Duration,
    max: Duration,
    multiplier: f64,
    jitter: f64,
}

impl Backoff {
    /// Delays that grow from `base`, at least 1 ms, to `max`. A `max` of zero keeps them at `base`.
    pub const fn exponential(base: Duration, max: Duration) -> Self {
        Self { base, max, multiplier: 2.0, jitter: 0.1 }
    }

    /// The same delay every time, with no jitter. It must be at least 1 ms.
    pub const fn fixed(delay: Duration) -> Self {
        Self::exponential(delay, Duration::ZERO).jitter(0.0)
    }

    /// By how much each delay exceeds the last. At least 1; the default is 2.
    #[must_use]
    pub const fn multiplier(mut self, multiplier: f64) -> Self {
        self.multiplier = multiplier;
        self
    }

    /// The largest fraction by which a delay is shortened at random, from 0 to 1. The default is 0.1.
    #[must_use]
    pub const fn jitter(mut self, jitter: f64) -> Self {
        self.jitter = jitter;
        self
    }

    /// The delay at `step`, counted from 0, with fresh jitter.
    pub fn delay(&self, step: u32) -> Duration {
        self.delay_with(step, noise())
    }

    /// The delay at `step`, given a random number from 0 to 1.
    pub(crate) fn delay_with(&self, step: u32, noise: f64) -> Duration {
        let max = if self.max.is_zero() { self.base } else { self.max };
        let grown = self.base.as_secs_f64() * self.multiplier.powf(f64::from(step));
        from_seconds(grown.min(max.as_secs_f64()) * (1.0 - self.jitter * noise))
    }

    pub(crate) fn check(&self, field: &str) -> Result<()> {
        let Self { base, max, multiplier, jitter } = *self;
        check_span(&format!("the base of {field}"), base)?;
        let problem = if !max.is_zero() && max < base {
            format!("the max of {field} must be zero or at least its base of {base:?}, not {max:?}")
        } else if !(1.0..=f64::MAX).contains(&multiplier) {
            format!("the multiplier of {field} must be a finite number of at least 1, not {multiplier}")
        } else if !(0.0..=1.0).contains(&jitter) {
            format!("the jitter of {field} must be between 0 and 1, not {jitter}")
        } else {
            return Ok(());
        };
        Err(Error::invalid(problem))
    }
}

/// The default for polling: from 200 ms to 2 s.
impl Default for Backoff {
    fn default() -> Self {
        Self::exponential(Duration::from_millis(200), Duration::from_secs(2))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::CENTURY;

    const fn ms(n: u64) -> Duration {
        Duration::from_millis(n)
    }

    #[test]
    fn a_max_of_zero_keeps_the_base() {
        let backoff = Backoff::exponential(ms(300), Duration::ZERO).jitter(0.0);
        assert_eq!([backoff.delay(0), backoff.delay(9)], [ms(300); 2]);
        assert_eq!(Backoff::fixed(ms(70)).delay(5), ms(70));
    }

    #[test]
    fn the_multiplier_sets_the_growth() {
        assert_eq!(Backoff::exponential(ms(100), ms(5000)).multiplier(3.0).delay_with(2, 0.0), ms(900));
    }

    #[test]
    fn jitter_only_shortens_and_spreads() {
        let backoff = Backoff::fixed(ms(1000)).jitter(0.25);
        assert_eq!([0.0, 0.5, 1.0].map(|noise| backoff.delay_with(0, noise)), [ms(1000), ms(875), ms(750)]);
        let delays: Vec<_> = (0..200).map(|_| backoff.delay(0)).collect();
        assert!(delays.iter().all(|delay| (ms(750)..=ms(1000)).contains(delay)));
        assert!(delays.iter().any(|&delay| delay < ms(850)) && delays.iter().any(|&delay| delay > ms(900)));
    }

    #[test]
    fn extreme_values_do_not_overflow() {
        assert_eq!(Backoff::exponential(ms(1), Duration::MAX).multiplier(f64::MAX).delay(u32::MAX), CENTURY);
        assert_eq!(Backoff::fixed(Duration::MAX).delay(1), CENTURY);
    }

    #[test]
    fn bad_values_are_refused_by_name() {
        let good = Backoff::default();
        for (bad, word) in [
            (good.multiplier(0.99), "multiplier"),
            (good.multiplier(f64::NAN), "multiplier"),
            (good.multiplier(f64::INFINITY), "multiplier"),
            (good.jitter(-0.1), "jitter"),
            (good.jitter(f64::NAN), "jitter"),
            (Backoff::fixed(Duration::ZERO), "base"),
            (Backoff::exponential(ms(2), ms(1)), "max"),
        ] {
            assert!(bad.check("poll_backoff").unwrap_err().to_string().contains(&format!("{word} of poll_backoff")));
        }
        Backoff::exponential(ms(1), ms(1)).multiplier(1.0).jitter(1.0).check("").unwrap();
        Backoff::fixed(ms(1)).check("").unwrap();
    }
}
