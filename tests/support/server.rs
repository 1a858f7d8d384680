//! A PostgreSQL server in a temporary directory, with its default durability.
//!
//! `PG_BIN` names the directory of its programs. The default is the newest that is installed.

use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, OnceLock};

use pgwake::postgres::{Client, NoTls};

/// Stops the server and deletes its directory once standard input closes, so also if this process is killed.
const SUPERVISOR: &str = r#"trap '' INT TERM HUP; cat; "$1/pg_ctl" -D "$2/data" -m immediate stop; rm -rf "$2""#;

const SHARED_SERVERS: usize = 6;

/// How many threads use each shared server.
static USERS: Mutex<[usize; SHARED_SERVERS]> = Mutex::new([0; SHARED_SERVERS]);

/// One thread's use of the shared server with this index.
struct Share(usize);

impl Share {
    fn take() -> Self {
        let mut users = USERS.lock().unwrap();
        let index = (0..SHARED_SERVERS).min_by_key(|&index| users[index]).unwrap();
        users[index] += 1;
        Self(index)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        USERS.lock().unwrap()[self.0] -= 1;
    }
}

pub struct Server {
    directory: PathBuf,
    port: u16,
    supervisor: Child,
}

impl Server {
    /// A server for tests that don't disturb it. Each call on one thread gives the same.
    ///
    /// Creating a schema discards the cached plans of every session in the database. So tests that run at the same
    /// time get different servers, as far as there are enough.
    pub fn shared() -> &'static Self {
        static SHARED: [OnceLock<Server>; SHARED_SERVERS] = [const { OnceLock::new() }; SHARED_SERVERS];
        thread_local!(static SHARE: Share = Share::take());
        SHARED[SHARE.with(|share| share.0)]
            .get_or_init(|| Self::start(&["max_connections = 400", "max_prepared_transactions = 4"]))
    }

    /// Starts a new server, with these lines added to its configuration.
    pub fn start(settings: &[&str]) -> Self {
        let mut server = Self::prepare();
        server
            .run("initdb", &["-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]);
        server.first_boot(settings);
        server
    }

    /// Starts a streaming standby of this server.
    pub fn standby(&self) -> Self {
        let mut standby = Self::prepare();
        standby.run("pg_basebackup", &["-D", "data", "-d", &self.url(), "-R", "-c", "fast", "--no-sync"]);
        standby.first_boot(&[]);
        standby
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// Holds the Unix socket, the log, and `data`.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    pub fn url(&self) -> String {
        url_at(self.port)
    }

    pub fn client(&self) -> Client {
        Client::connect(&self.url(), NoTls).unwrap()
    }

    /// Adds lines to the configuration. They take effect at the next `boot` or `reload`.
    pub fn configure(&self, settings: &[&str]) {
        let path = self.directory.join("data/postgresql.conf");
        std::fs::write(&path, format!("{}\n{}\n", std::fs::read_to_string(&path).unwrap(), settings.join("\n")))
            .unwrap();
    }

    /// Puts rules ahead of those that trust everyone. They take effect at the next `boot` or `reload`.
    pub fn authenticate(&self, rules: &[&str]) {
        let path = self.directory.join("data/pg_hba.conf");
        std::fs::write(&path, format!("{}\n{}", rules.join("\n"), std::fs::read_to_string(&path).unwrap())).unwrap();
    }

    pub fn restart(&self) {
        self.stop();
        self.boot();
    }

    pub fn boot(&self) {
        // The port may be in use for a moment, as the source of someone's connection.
        super::eventually("the server starts", || self.try_boot());
    }

    pub fn stop(&self) {
        self.run("pg_ctl", &["-D", "data", "-m", "fast", "stop"]);
    }

    /// Stops without a checkpoint, so that the next `boot` must recover from the log.
    pub fn crash(&self) {
        self.run("pg_ctl", &["-D", "data", "-m", "immediate", "stop"]);
    }

    pub fn reload(&self) {
        self.run("pg_ctl", &["-D", "data", "reload"]);
    }

    pub fn promote(&self) {
        self.run("pg_ctl", &["-D", "data", "promote"]);
    }

    fn prepare() -> Self {
        let directory = tempfile::Builder::new().prefix("pgwake-").tempdir().unwrap().keep();
        give_to_server_user(&directory);
        let mut supervisor = as_server_user("sh");
        supervisor
            .args(["-c", SUPERVISOR, "supervisor"])
            .arg(programs())
            .arg(&directory)
            .current_dir("/")
            .process_group(0);
        let supervisor = supervisor.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        Self { directory, port: 0, supervisor }
    }

    fn first_boot(&mut self, settings: &[&str]) {
        let socket = format!("unix_socket_directories = '{}'", self.directory.display());
        self.configure(&[&["listen_addresses = '127.0.0.1'", &socket], settings].concat());
        for _ in 0..3 {
            self.port = free_port();
            self.configure(&[&format!("port = {}", self.port)]);
            if self.try_boot() {
                return;
            }
        }
        panic!(
            "the server did not start:\n{}",
            std::fs::read_to_string(self.directory.join("log")).unwrap_or_default()
        );
    }

    fn try_boot(&self) -> bool {
        self.command("pg_ctl").args(["-D", "data", "-l", "log", "start"]).output().unwrap().status.success()
    }

    fn command(&self, program: &str) -> Command {
        let mut command = as_server_user(programs().join(program));
        command.current_dir(&self.directory).env_clear().env("PATH", "/usr/bin:/bin").stdin(Stdio::null());
        command
    }

    fn run(&self, program: &str, arguments: &[&str]) {
        let output = self.command(program).args(arguments).output().unwrap();
        assert!(output.status.success(), "{program} {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // This closes its standard input first.
        drop(self.supervisor.wait());
    }
}

pub fn url_at(port: u16) -> String {
    format!("postgres://postgres@127.0.0.1:{port}/postgres")
}

/// A port that is free now. It is below the range from which the system assigns them, so nothing
/// takes it by chance while its server is down.
pub fn free_port() -> u16 {
    std::iter::repeat_with(|| fastrand::u16(10_000..32_000))
        .find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        .unwrap()
}

/// The directory of PostgreSQL's programs.
pub fn programs() -> PathBuf {
    let debian = (14..40).rev().map(|version| PathBuf::from(format!("/usr/lib/postgresql/{version}/bin")));
    let on_path = std::env::var_os("PATH").unwrap_or_default();
    let found = || debian.chain(std::env::split_paths(&on_path)).find(|directory| directory.join("initdb").exists());
    std::env::var_os("PG_BIN")
        .map(PathBuf::from)
        .or_else(found)
        .expect("PostgreSQL is not installed; run ./dev test, or set PG_BIN")
}

/// PostgreSQL and PgBouncer refuse to run as root, so root runs them as `nobody`.
fn server_user() -> Option<u32> {
    rustix::process::geteuid().is_root().then_some(65534)
}

pub fn as_server_user(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(program);
    if let Some(id) = server_user() {
        command.uid(id).gid(id);
    }
    command
}

pub fn give_to_server_user(path: &Path) {
    std::os::unix::fs::chown(path, server_user(), server_user()).unwrap();
}
