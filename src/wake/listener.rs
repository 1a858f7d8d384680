//! The notification thread: one connection that does nothing but listen.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::Sender;
use fallible_iterator::FallibleIterator;
use postgres::Client;

use super::registry::Registry;
use crate::db::quote_identifier;
use crate::error::{Error, ErrorKind, Result};

/// How often the thread sees whether channels were added, or its session was ended.
const TICK: Duration = Duration::from_millis(50);

pub(super) enum Report {
    /// It is listening on the probe's channel.
    Ready,
    /// The probe arrived, and the wanted channels are in place.
    Heard,
    Failed(Error),
}

pub(super) struct Listener {
    pub client: Client,
    pub registry: Arc<Registry>,
    pub session: u64,
    pub probe_channel: String,
    pub reports: Sender<Report>,
}

impl Listener {
    pub fn run(mut self) {
        if let Err(error) = self.listen() {
            self.report(Report::Failed(error));
        }
    }

    fn listen(&mut self) -> Result<()> {
        self.execute(&format!("LISTEN {}", self.probe_channel))?;
        self.report(Report::Ready);
        let mut listened = None;
        while self.registry.session() == self.session {
            let heard = self.pump()?;
            // Real channels are listened on only after the probe has arrived. Behind a pooler, their LISTEN
            // would stay on a server connection that other clients use.
            if heard && listened.is_none() {
                self.execute("SET idle_session_timeout = 0")?;
                listened = Some(BTreeSet::new());
            }
            if let Some(listened) = &mut listened {
                self.follow_subscriptions(listened)?;
            }
            if heard {
                self.report(Report::Heard);
            }
        }
        if listened.is_none() {
            self.execute(&format!("UNLISTEN {}", self.probe_channel))?;
        }
        Ok(())
    }

    /// Delivers notifications for one tick, or until the probe comes. Returns whether it did.
    fn pump(&mut self) -> Result<bool> {
        // The iterator restarts its timer at each notification, so a flood needs this deadline.
        let end = Instant::now() + TICK;
        let mut notifications = self.client.notifications();
        let mut incoming = notifications.timeout_iter(TICK);
        while let Some(notification) = incoming.next().map_err(Error::from_driver)? {
            if notification.channel() == self.probe_channel {
                return Ok(true);
            }
            self.registry.deliver(notification.channel(), notification.payload());
            if Instant::now() >= end {
                return Ok(false);
            }
        }
        drop(incoming);
        drop(notifications);
        if self.client.is_closed() { Err(Error::new(ErrorKind::Unavailable, "connection closed")) } else { Ok(false) }
    }

    fn follow_subscriptions(&mut self, listened: &mut BTreeSet<String>) -> Result<()> {
        let wanted = self.registry.wanted_channels();
        if wanted != *listened {
            let new = wanted.difference(listened).map(|channel| format!("LISTEN {};", quote_identifier(channel)));
            let old = listened.difference(&wanted).map(|channel| format!("UNLISTEN {};", quote_identifier(channel)));
            self.execute(&new.chain(old).collect::<String>())?;
            listened.clone_from(&wanted);
            self.registry.set_listening(self.session, wanted);
        }
        Ok(())
    }

    fn execute(&mut self, sql: &str) -> Result<()> {
        self.client.batch_execute(sql).map_err(Error::from_driver)
    }

    fn report(&self, report: Report) {
        // The monitor is gone once it has ended the session.
        drop(self.reports.send(report));
    }
}
