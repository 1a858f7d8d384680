//! Starts the notification thread, checks that notifications reach it, and replaces it when they do not.
//!
//! Every wait here has a deadline, so `Listening` cannot outlive its health check whatever the driver does.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, select};

use super::listener::{Listener, Report};
use super::registry::Registry;
use crate::backoff::Backoff;
use crate::db::{Deadline, Dialer, Pool, Retry, Urgency};
use crate::error::Error;
use crate::random::random_bits;
use crate::thread::spawn;
use crate::time::CENTURY;

/// How long LISTEN may take to answer, the probe to be sent, and then to arrive.
const HEALTH_CHECK_TIMEOUT: Duration = Duration::from_secs(3);

/// The longest pause is short, because after a failover a broker only polls until its listener is back.
const RECONNECT: Backoff = Backoff::exponential(Duration::from_millis(50), Duration::from_millis(1500)).jitter(0.5);

/// Probes are usually lost because of a transaction pooler, which will lose the next too, so retries are rare.
const RETRY_PROBE_LOST: Backoff = Backoff::exponential(Duration::from_secs(2), Duration::from_secs(60)).jitter(0.5);

pub(super) struct Monitor {
    pub registry: Arc<Registry>,
    pub dialer: Arc<Dialer>,
    pub pool: Arc<Pool>,
    pub check_every: Duration,
    /// Disconnects when the broker closes.
    pub stop: Receiver<()>,
}

/// Why a session ended.
enum Cause {
    Stopped,
    /// A new listener did not get its first probe.
    ProbeLost,
    Unresponsive,
    Failed(Error),
}

impl Monitor {
    pub fn run(self) {
        // One channel for all sessions, since each may leave its LISTEN on a pooler's connection.
        let probe_channel = format!("pgwake_probe_{:016x}", random_bits());
        let (mut failures, mut warned_of_lost_probe) = (0_u32, false);
        loop {
            let cause = self.session(&probe_channel, || {
                log::info!("listening for notifications");
                (failures, warned_of_lost_probe) = (0, false);
            });
            let (reason, backoff) = match &cause {
                Cause::Stopped => return,
                Cause::ProbeLost => (
                    "notifications do not arrive, as happens behind a transaction pooler or when the listener is \
                     on another database; set listener_url to a direct connection to the same database"
                        .into(),
                    RETRY_PROBE_LOST,
                ),
                Cause::Unresponsive => ("the listener's connection stopped answering".into(), RECONNECT),
                Cause::Failed(error) => (format!("the listener failed: {error}"), RECONNECT),
            };
            let probe_lost = matches!(cause, Cause::ProbeLost);
            if failures == 0 || (probe_lost && !warned_of_lost_probe) {
                log::warn!("polling for work, because {reason}");
            }
            warned_of_lost_probe |= probe_lost;
            self.registry.set_polling(reason);
            if self.stop.recv_timeout(backoff.delay(failures)).is_err_and(|error| error.is_disconnected()) {
                return;
            }
            failures = failures.saturating_add(1);
        }
    }

    fn session(&self, probe_channel: &str, on_listening: impl FnOnce()) -> Cause {
        let (sender, reports) = crossbeam_channel::bounded(1);
        let started = self.dialer.dial(" listener").and_then(|connection| {
            let listener = Listener {
                client: connection.client,
                registry: self.registry.clone(),
                session: self.registry.session(),
                probe_channel: probe_channel.into(),
                reports: sender,
            };
            spawn("listener", move || listener.run())
        });
        let thread = match started {
            Ok(thread) => thread,
            Err(error) => return Cause::Failed(error),
        };
        let Err(cause) = self.watch(&reports, probe_channel, on_listening);
        // The thread ends when it sees that its session is over, unless it is stuck in the driver.
        self.dialer.stuck.abandon(thread);
        cause
    }

    fn watch(
        &self,
        reports: &Receiver<Report>,
        probe_channel: &str,
        on_listening: impl FnOnce(),
    ) -> Result<std::convert::Infallible, Cause> {
        self.await_report(reports, HEALTH_CHECK_TIMEOUT)?.ok_or(Cause::Unresponsive)?;
        self.send_probe(probe_channel)?;
        self.await_report(reports, HEALTH_CHECK_TIMEOUT)?.ok_or(Cause::ProbeLost)?;
        on_listening();
        loop {
            // A probe that was sent twice is reported twice, and proves nothing about the next.
            while self.await_report(reports, self.check_every)?.is_some() {}
            self.send_probe(probe_channel)?;
            self.await_report(reports, HEALTH_CHECK_TIMEOUT)?.ok_or(Cause::Unresponsive)?;
        }
    }

    fn await_report(&self, reports: &Receiver<Report>, timeout: Duration) -> Result<Option<()>, Cause> {
        select! {
            recv(self.stop) -> _ => Err(Cause::Stopped),
            recv(reports) -> report => match report {
                Ok(Report::Ready | Report::Heard) => Ok(Some(())),
                Ok(Report::Failed(error)) => Err(Cause::Failed(error)),
                Err(_) if self.stop.try_recv().is_err_and(|error| error.is_disconnected()) => Err(Cause::Stopped),
                Err(_) => Err(Cause::Unresponsive),
            },
            default(timeout.min(CENTURY)) => Ok(None),
        }
    }

    /// The probe is sent from another connection, because even a pooler delivers what a connection sends to itself.
    fn send_probe(&self, channel: &str) -> Result<(), Cause> {
        let limit =
            Deadline { deadline: Instant::now() + HEALTH_CHECK_TIMEOUT, grace: Duration::ZERO, interrupt: None };
        let channel = channel.to_owned();
        let sent =
            self.pool.run(limit, Retry::Harmless, Urgency::Urgent, move |connection, _| connection.notify(&channel));
        sent.map_err(|error| Cause::Failed(error.context("cannot send it a probe")))
    }
}
