//! A loopback proxy that can delay, stall and cut connections, and lose one request or reply.
//!
//! It refuses TLS, so that it can read the statements that pass.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

/// What happens to a statement.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// The link breaks before the server gets it.
    LoseRequest,
    /// The link breaks after the server has answered it.
    LoseReply,
    /// The server runs it, and the link then stalls until `resume`.
    StallReply,
    /// The server runs it, and its reply comes this much later.
    SlowReply(Duration),
}

/// Dropping it cuts its connections.
pub struct Proxy {
    port: u16,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    resumed: Condvar,
}

#[derive(Default)]
struct State {
    links: Vec<Arc<Link>>,
    delay: Duration,
    stall_new: bool,
    refuse: bool,
    closed: bool,
    traps: Vec<(String, Fault)>,
    statements: Option<Vec<String>>,
    accepted: usize,
}

struct Link {
    client: TcpStream,
    server: TcpStream,
    is_listener: AtomicBool,
    /// Logins and requests that the server has not yet ended with ReadyForQuery.
    unanswered: AtomicUsize,
    stalled: AtomicBool,
    on_reply: Mutex<Option<Fault>>,
}

impl Proxy {
    pub fn start(server_port: u16) -> Self {
        let socket = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { port: socket.local_addr().unwrap().port(), shared: Arc::default() };
        let shared = proxy.shared.clone();
        std::thread::spawn(move || {
            for client in socket.incoming().flatten().take_while(|_| !shared.state.lock().closed) {
                drop(shared.accept(client, server_port));
            }
        });
        proxy
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn url(&self) -> String {
        super::server::url_at(self.port)
    }

    /// Adds this much to each round trip.
    pub fn delay(&self, round_trip: Duration) {
        self.shared.state.lock().delay = round_trip / 2;
    }

    /// Open and new connections pass nothing until `resume`.
    pub fn stall(&self) {
        self.shared.state.lock().stall_new = true;
        self.stall_open();
    }

    /// Open connections pass nothing until `resume`. New ones work.
    pub fn stall_open(&self) {
        self.shared.state.lock().links.iter().for_each(|link| link.stalled.store(true, SeqCst));
    }

    /// The same, for only those that have sent LISTEN.
    pub fn stall_listeners(&self) {
        self.shared
            .state
            .lock()
            .links
            .iter()
            .for_each(|link| _ = link.stalled.fetch_or(link.is_listener.load(SeqCst), SeqCst));
    }

    /// Closes the open connections.
    pub fn cut(&self) {
        self.shared.state.lock().links.drain(..).for_each(|link| link.close());
        self.shared.resumed.notify_all();
    }

    /// Closes the open connections, and new ones until `resume`.
    pub fn refuse(&self) {
        self.shared.state.lock().refuse = true;
        self.cut();
    }

    pub fn resume(&self) {
        let mut state = self.shared.state.lock();
        (state.stall_new, state.refuse) = (false, false);
        state.links.iter().for_each(|link| link.stalled.store(false, SeqCst));
        self.shared.resumed.notify_all();
    }

    /// The next statement whose text contains `text` meets `fault`.
    pub fn trap(&self, text: &str, fault: Fault) {
        self.shared.state.lock().traps.push((text.into(), fault));
    }

    pub fn clear_traps(&self) {
        self.shared.state.lock().traps.clear();
    }

    /// Whether every trap has met its statement.
    pub fn traps_sprung(&self) -> bool {
        self.shared.state.lock().traps.is_empty()
    }

    /// Starts recording statements, and forgets those recorded so far.
    pub fn record(&self) {
        self.shared.state.lock().statements = Some(Vec::new());
    }

    /// The recorded statements, the oldest first.
    pub fn statements(&self) -> Vec<String> {
        self.shared.state.lock().statements.clone().expect("call record first")
    }

    /// How many recorded statements contain `text`.
    pub fn count(&self, text: &str) -> usize {
        let state = self.shared.state.lock();
        state.statements.as_ref().expect("call record first").iter().filter(|sql| sql.contains(text)).count()
    }

    /// Waits until every login and statement has been answered, and no statement has followed for a moment.
    ///
    /// A thread that gets no processor for that moment can still send one. See `await_asleep` for proof.
    pub fn await_quiet(&self) {
        let answered = || self.shared.state.lock().links.iter().all(|link| link.unanswered.load(SeqCst) == 0);
        super::eventually("the link goes quiet", || {
            let before = self.count("");
            answered() && {
                std::thread::sleep(super::ms(30));
                answered() && self.count("") == before
            }
        });
    }

    pub fn open_connections(&self) -> usize {
        self.shared.state.lock().links.len()
    }

    /// Connections that were made or refused since the start.
    pub fn accepted(&self) -> usize {
        self.shared.state.lock().accepted
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.state.lock().closed = true;
        self.refuse();
        self.resume();
        drop(TcpStream::connect(("127.0.0.1", self.port)));
    }
}

impl Link {
    fn close(&self) {
        self.stalled.store(false, SeqCst);
        drop((self.client.shutdown(Shutdown::Both), self.server.shutdown(Shutdown::Both)));
    }
}

impl Shared {
    fn accept(self: &Arc<Self>, client: TcpStream, server_port: u16) -> std::io::Result<()> {
        let mut state = self.state.lock();
        state.accepted += 1;
        if state.refuse {
            return Ok(());
        }
        let server = TcpStream::connect(("127.0.0.1", server_port))?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let link = Arc::new(Link {
            client,
            server,
            is_listener: false.into(),
            unanswered: 1.into(),
            stalled: state.stall_new.into(),
            on_reply: None.into(),
        });
        state.links.push(link.clone());
        for relay in [Self::relay_requests, Self::relay_replies] {
            let (shared, link) = (self.clone(), link.clone());
            std::thread::spawn(move || {
                let (sender, arrivals) = crossbeam_channel::bounded(1024);
                std::thread::scope(|scope| {
                    scope.spawn(|| {
                        shared.forward(&link, arrivals);
                        shared.state.lock().links.retain(|other| !Arc::ptr_eq(other, &link));
                        link.close();
                        shared.resumed.notify_all();
                    });
                    drop(relay(&shared, &link, &move |to, bytes| sender.send((Instant::now(), to, bytes)).is_ok()));
                });
            });
        }
        Ok(())
    }

    /// Writes what was read, each piece after the delay. A stall also holds back the end of the stream.
    fn forward(&self, link: &Link, arrivals: crossbeam_channel::Receiver<(Instant, To, Vec<u8>)>) {
        loop {
            let next = arrivals.recv();
            let mut state = self.state.lock();
            self.resumed.wait_while(&mut state, |_| link.stalled.load(SeqCst));
            let delay = state.delay;
            drop(state);
            let Ok((arrived, to, bytes)) = next else { return };
            std::thread::sleep((arrived + delay).saturating_duration_since(Instant::now()));
            let mut stream = if to == To::Server { &link.server } else { &link.client };
            if stream.write_all(&bytes).is_err() {
                return;
            }
        }
    }

    fn relay_requests(&self, link: &Link, send: &dyn Fn(To, Vec<u8>) -> bool) -> std::io::Result<()> {
        const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 4, 210, 22, 47];

        let mut reader = std::io::BufReader::new(&link.client);
        let mut startup = read_message(&mut reader, 0)?;
        if startup == SSL_REQUEST {
            send(To::Client, b"N".to_vec());
            startup = read_message(&mut reader, 0)?;
        }
        let mut pending = startup;
        let mut prepared = std::collections::HashMap::new();
        loop {
            if reader.buffer().is_empty() && !send(To::Server, std::mem::take(&mut pending)) {
                return Ok(());
            }
            let message = read_message(&mut reader, 1)?;
            if matches!(message[0], b'S' | b'Q') {
                link.unanswered.fetch_add(1, SeqCst);
            }
            // A named statement counts each time that it is bound, and not when it is prepared.
            let mut fields =
                message[5..].split(|&byte| byte == 0).map(|field| String::from_utf8_lossy(field).into_owned());
            let statement = match (message[0], fields.next().unwrap_or_default(), fields.next().unwrap_or_default()) {
                (b'Q', sql, _) => Some(sql),
                (b'P', name, sql) if name.is_empty() => Some(sql),
                (b'P', name, sql) => prepared.insert(name, sql).and(None),
                (b'B', _, name) => prepared.get(&name).cloned(),
                _ => None,
            };
            if let Some(sql) = statement {
                match self.note_statement(link, sql) {
                    Some(Fault::LoseRequest) => return Ok(()),
                    fault => *link.on_reply.lock() = fault,
                }
            }
            pending.extend(message);
        }
    }

    fn note_statement(&self, link: &Link, sql: String) -> Option<Fault> {
        link.is_listener.fetch_or(sql.starts_with("LISTEN"), SeqCst);
        let mut state = self.state.lock();
        // A trap that ends in NUL matches only the end of a statement.
        let terminated = format!("{sql}\0");
        let fault =
            state.traps.iter().position(|(text, _)| terminated.contains(text)).map(|index| state.traps.remove(index).1);
        if let Some(statements) = &mut state.statements {
            statements.push(sql);
        }
        fault
    }

    fn relay_replies(&self, link: &Link, send: &dyn Fn(To, Vec<u8>) -> bool) -> std::io::Result<()> {
        let mut reader = std::io::BufReader::with_capacity(1 << 16, &link.server);
        let mut pending = Vec::new();
        loop {
            let message = read_message(&mut reader, 1)?;
            let fault = link.on_reply.lock().take();
            match fault {
                Some(Fault::LoseReply) => return Ok(()),
                Some(Fault::SlowReply(delay)) => std::thread::sleep(delay),
                Some(_) => link.stalled.store(true, SeqCst),
                None => {}
            }
            if message[0] == b'Z' {
                link.unanswered.fetch_sub(1, SeqCst);
            }
            pending.extend(message);
            if reader.buffer().is_empty() && !send(To::Client, std::mem::take(&mut pending)) {
                return Ok(());
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum To {
    Client,
    Server,
}

/// Reads a message whose length follows a tag of `tag_bytes`.
fn read_message(reader: &mut impl Read, tag_bytes: usize) -> std::io::Result<Vec<u8>> {
    let mut message = vec![0; tag_bytes + 4];
    reader.read_exact(&mut message)?;
    let length = u32::from_be_bytes(message[tag_bytes..].try_into().unwrap()) as usize;
    message.resize(tag_bytes + length.max(4), 0);
    reader.read_exact(&mut message[tag_bytes + 4..])?;
    Ok(message)
}
