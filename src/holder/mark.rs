//! A mark by which other processes of the same machine can tell for certain that this one has died.
//!
//! A host name and a process id prove nothing, because containers may share both. Nor does the end of a database
//! session, which a live process survives. So a process that claims binds a socket name in Linux's abstract
//! namespace, and never uses the socket. The name is freed only when the process dies, or has dropped every broker
//! that has claimed, and so every task.
//!
//! Only processes in the same network namespace of the same running kernel see that name. A mark therefore holds 24
//! bits of a hash of that place, and 8 bits that tell processes with the same `host:pid` apart. It is the upper half
//! of every lease's token.

use std::sync::atomic::{AtomicI32, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

use crate::host::process_name;
use crate::random::random_bits;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Mark(pub i32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Liveness {
    Alive,
    Dead,
    /// The process is on another machine, or in a container with a network of its own.
    Unknown,
}

/// The mark that this process had last.
static OWN: AtomicI32 = AtomicI32::new(0);

/// Keeps this process's mark alive.
pub(super) struct Presence {
    pub mark: Mark,
    _name: Option<system::Name>,
}

impl Presence {
    /// Where the system offers no proof the mark is random, so that nobody will recognise its place.
    pub fn shared() -> Arc<Self> {
        static SHARED: Mutex<Weak<Presence>> = Mutex::new(Weak::new());
        let mut shared = SHARED.lock();
        shared.upgrade().unwrap_or_else(|| {
            let new = Arc::new(Self::bind().unwrap_or(Self { mark: Mark(random_bits() as i32), _name: None }));
            OWN.store(new.mark.0, Relaxed);
            *shared = Arc::downgrade(&new);
            new
        })
    }

    /// It starts at the same mark each time, so that a new broker does not take an earlier one's leases for dead.
    fn bind() -> Option<Self> {
        static FIRST: OnceLock<u8> = OnceLock::new();
        let (place, first) = (place_of(process_name())?, *FIRST.get_or_init(|| random_bits() as u8));
        (0..=u8::MAX).map(|step| Mark(place | i32::from(first.wrapping_add(step)))).find_map(|mark| {
            system::take_name(&mark.socket_name(process_name())).ok().map(|name| Self { mark, _name: Some(name) })
        })
    }
}

/// The token of a new claim, by a store that has taken its [mark](crate::store::Store::mark).
///
/// Its lower half counts on from a random start. So a claim that a crash of the server undid is not mistaken for a
/// later one, whether this process or another makes that.
pub(crate) fn new_token() -> i64 {
    static COUNT: OnceLock<AtomicU32> = OnceLock::new();
    let count = COUNT.get_or_init(|| AtomicU32::new(random_bits() as u32)).fetch_add(1, Relaxed);
    i64::from(OWN.load(Relaxed)) << 32 | i64::from(count)
}

impl Mark {
    /// What is certain about the process that is named `holder` and has this mark.
    pub fn liveness(self, holder: &str) -> Liveness {
        if place_of(holder) != Some(self.0 & !0xff) {
            return Liveness::Unknown;
        }
        match system::take_name(&self.socket_name(holder)) {
            Ok(_) => Liveness::Dead,
            Err(error) if error.kind() == std::io::ErrorKind::AddrInUse => Liveness::Alive,
            Err(_) => Liveness::Unknown,
        }
    }

    fn socket_name(self, holder: &str) -> String {
        format!("pgwake-{:016x}-{:08x}", hash(holder), self.0)
    }
}

/// The upper 24 bits of the mark that a process named `holder` has if it runs in this place.
fn place_of(holder: &str) -> Option<i32> {
    static PLACE: OnceLock<Option<String>> = OnceLock::new();
    let place = PLACE.get_or_init(system::place).as_ref()?;
    Some((hash(&format!("{holder} {place} pgwake")) >> 32) as i32 & !0xff)
}

/// FNV-1a. The standard library's hash may differ between two programs that share a queue.
fn hash(text: &str) -> u64 {
    text.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

#[cfg(target_os = "linux")]
mod system {
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixDatagram};

    pub type Name = UnixDatagram;

    pub fn take_name(name: &str) -> std::io::Result<Name> {
        let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
        socket.shutdown(std::net::Shutdown::Both).map(|()| socket)
    }

    pub fn place() -> Option<String> {
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        Some(format!("{boot} {}", std::fs::read_link("/proc/self/ns/net").ok()?.display()))
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    pub type Name = ();

    pub fn take_name(_: &str) -> std::io::Result<Name> {
        Err(std::io::ErrorKind::Unsupported.into())
    }

    pub fn place() -> Option<String> {
        None
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_process_with_the_same_name_is_dead_only_once_its_own_socket_is_closed() {
        let own = Presence::shared();
        let twin = Mark(own.mark.0 ^ 1);
        let name = system::take_name(&twin.socket_name(process_name())).unwrap();
        assert_eq!(twin.liveness(process_name()), Liveness::Alive);
        drop(name);
        assert_eq!([twin, own.mark].map(|mark| mark.liveness(process_name())), [Liveness::Dead, Liveness::Alive]);
    }

    #[test]
    fn nothing_is_known_of_a_process_with_the_same_name_in_another_place() {
        assert_eq!(Mark(Presence::shared().mark.0 ^ 0x100).liveness(process_name()), Liveness::Unknown);
    }
}
