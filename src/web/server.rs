//! Accepts connections, and gives each a thread for its one request.
//!
//! The blocking server crates put no deadline on a slow request or no bound on their threads, so this is built on
//! the standard library's listener.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;

use super::http::{self, Request, Response};
use super::status::Status;
use crate::Result;
use crate::thread::spawn;

/// A browser opens six. The bound leaves most of a process's usual 1,024 file descriptors to its other work.
const MAX_CONNECTIONS: usize = 64;

/// Accepting fails when the process has run out of file descriptors, and trying again at once would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub(super) type Handler = Arc<dyn Fn(&Request) -> Response + Send + Sync>;

/// Dropping it closes the port and every connection.
pub(super) struct Server {
    address: SocketAddr,
    connections: Arc<Connections>,
    acceptor: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Connections {
    is_stopping: AtomicBool,
    /// By order of arrival.
    open: Mutex<BTreeMap<u64, Connection>>,
}

struct Connection {
    stream: Arc<TcpStream>,
    /// False while the connection's progress depends only on its client.
    is_handling: bool,
}

/// A connection's entry among the open ones, which is removed however its thread ends.
struct Slot {
    connections: Arc<Connections>,
    id: u64,
}

impl Server {
    pub fn start(listener: TcpListener, address: SocketAddr, handler: Handler) -> Result<Self> {
        let connections = Arc::new(Connections::default());
        let shared = connections.clone();
        let acceptor = spawn("web", move || accept(&listener, &shared, &handler))?;
        Ok(Self { address, connections, acceptor: Some(acceptor) })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The address, with loopback in place of "all interfaces".
    pub fn reachable_address(&self) -> SocketAddr {
        match self.address {
            SocketAddr::V4(all) if all.ip().is_unspecified() => (Ipv4Addr::LOCALHOST, all.port()).into(),
            SocketAddr::V6(all) if all.ip().is_unspecified() => (Ipv6Addr::LOCALHOST, all.port()).into(),
            address => address,
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.connections.is_stopping.store(true, SeqCst);
        // Only a connection ends a blocked `accept`.
        if TcpStream::connect_timeout(&self.reachable_address(), Duration::from_secs(1)).is_ok() {
            drop(self.acceptor.take().map(JoinHandle::join));
        }
        self.connections.open.lock().values().for_each(|connection| drop(connection.stream.shutdown(Shutdown::Both)));
    }
}

fn accept(listener: &TcpListener, connections: &Arc<Connections>, handler: &Handler) {
    for (id, stream) in (0..).zip(listener.incoming()) {
        if connections.is_stopping.load(SeqCst) {
            return;
        }
        let Ok(stream) = stream.map(Arc::new) else {
            std::thread::sleep(ACCEPT_PAUSE);
            continue;
        };
        let Some(slot) = connections.admit(id, &stream) else {
            // The reply fits in the socket's empty buffer, so this does not block.
            drop(Response::text(Status::Unavailable, "too many connections").write(&stream));
            continue;
        };
        let handler = handler.clone();
        if let Err(error) = spawn("web-request", move || serve(&stream, &slot, &handler)) {
            log::warn!("the dashboard dropped a connection: {error}");
        }
    }
}

fn serve(stream: &TcpStream, slot: &Slot, handler: &Handler) {
    match http::read_request(stream) {
        Ok(None) => {}
        Ok(Some(request)) if slot.set_handling(true) => {
            let response = handler(&request);
            slot.set_handling(false);
            drop(response.for_method(request.method).write(stream));
        }
        Ok(Some(_)) => {}
        Err(refusal) => {
            drop(refusal.write(stream));
            http::discard_input(stream);
        }
    }
}

impl Connections {
    /// Makes room by closing the oldest connection that waits for its client, so that slow clients cannot lock
    /// others out.
    fn admit(self: &Arc<Self>, id: u64, stream: &Arc<TcpStream>) -> Option<Slot> {
        let mut open = self.open.lock();
        if open.len() >= MAX_CONNECTIONS {
            let oldest = *open.iter().find(|(_, connection)| !connection.is_handling)?.0;
            drop(open.remove(&oldest)?.stream.shutdown(Shutdown::Both));
        }
        open.insert(id, Connection { stream: stream.clone(), is_handling: false });
        Some(Slot { connections: self.clone(), id })
    }
}

impl Slot {
    /// Returns `false` if the connection was closed to make room.
    fn set_handling(&self, is_handling: bool) -> bool {
        self.connections.open.lock().get_mut(&self.id).map(|connection| connection.is_handling = is_handling).is_some()
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.connections.open.lock().remove(&self.id);
    }
}
