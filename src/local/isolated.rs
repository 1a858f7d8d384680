//! Brokers for tests, each with a schema of its own on one shared server.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crossbeam_channel::Receiver;
use parking_lot::Mutex;

use super::LocalServer;
use crate::broker::Broker;
use crate::error::{Error, Result};
use crate::thread::spawn;

/// It lasts until the process ends.
static SHARED: Mutex<Option<Shared>> = Mutex::new(None);

struct Shared {
    server: LocalServer,
    /// Installing a schema takes about 0.1 s, so a thread prepares the next broker while a test runs.
    spares: Receiver<Broker>,
}

pub(super) fn broker() -> Result<Broker> {
    let mut guard = SHARED.lock();
    let shared = match &mut *guard {
        Some(running) => running,
        none => none.insert(Shared::start()?),
    };
    let (spare, url) = (shared.spares.try_recv(), shared.server.url().to_owned());
    drop(guard);
    spare.or_else(|_| prepare(&url))
}

impl Shared {
    fn start() -> Result<Self> {
        let (server, (sender, spares)) = (LocalServer::temporary()?, crossbeam_channel::bounded(0));
        let url = server.url().to_owned();
        // An error ends the thread. Each caller then prepares its own broker, and so gets to see the error.
        spawn("spare", move || while prepare(&url).is_ok_and(|broker| sender.send(broker).is_ok()) {})?;
        Ok(Self { server, spares })
    }
}

fn prepare(server_url: &str) -> Result<Broker> {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    let number = COUNT.fetch_add(1, Relaxed);
    let url = format!("{server_url}?options=-csearch_path%3Dtest_{number}");
    let broker = Broker::builder(&url).schema(&format!("pgwake_{number}")).connect_lazy()?;
    broker.migrate()?;
    broker.open_client()?.batch_execute(&format!("CREATE SCHEMA test_{number}")).map_err(Error::from_driver)?;
    Ok(broker)
}
