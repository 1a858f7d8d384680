//! A PgBouncer in front of a throwaway server.

use std::net::TcpStream;
use std::process::{Child, Stdio};

use tempfile::TempDir;

use super::server::{Server, as_server_user, free_port, give_to_server_user, url_at};

/// Stops PgBouncer once standard input closes, so also if this process is killed.
const SUPERVISOR: &str = r#"PATH="$PATH:/usr/sbin"; pgbouncer pgbouncer.ini 2>log & cat; kill -9 $!; wait"#;

pub struct PgBouncer {
    port: u16,
    supervisor: Child,
    _directory: TempDir,
}

impl PgBouncer {
    /// `mode` is its `pool_mode`, and `size` the most connections that it makes to the server.
    pub fn start(server: &Server, mode: &str, size: usize) -> Self {
        let (directory, port) = (tempfile::tempdir().unwrap(), free_port());
        give_to_server_user(directory.path());
        let settings = format!(
            "[databases]\n* = host=127.0.0.1 port={} user=postgres\n\
             [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n\
             pool_mode = {mode}\ndefault_pool_size = {size}\nmax_client_conn = 200\n",
            server.port()
        );
        std::fs::write(directory.path().join("pgbouncer.ini"), settings).unwrap();
        let mut supervisor = as_server_user("sh");
        supervisor.args(["-c", SUPERVISOR]).current_dir(&directory).stdin(Stdio::piped()).stdout(Stdio::null());
        let supervisor = supervisor.spawn().unwrap();
        super::eventually("PgBouncer starts", || {
            let log = std::fs::read_to_string(directory.path().join("log")).unwrap_or_default();
            assert!(!log.contains("not found") && !log.contains("FATAL"), "is PgBouncer installed? {log}");
            TcpStream::connect(("127.0.0.1", port)).is_ok()
        });
        Self { port, supervisor, _directory: directory }
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn url(&self) -> String {
        url_at(self.port)
    }
}

impl Drop for PgBouncer {
    fn drop(&mut self) {
        // This closes its standard input first.
        drop(self.supervisor.wait());
    }
}
