//! `pgwake web`.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::site::{BEARER, TOKEN, send};
use crate::support::db::Db;

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        drop((self.0.kill(), self.0.wait()));
    }
}

/// Returns the process, and the address and the path of the link that it printed.
fn start(db: &Db, token: &str, options: &[&str]) -> (Running, std::net::SocketAddr, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pgwake"));
    command
        .env_clear()
        .env("DATABASE_URL", db.server.url())
        .env("PGWAKE_SCHEMA", &db.schema)
        .env("PGWAKE_WEB_TOKEN", token);
    let mut web =
        Running(command.args(["web", "--listen", "127.0.0.1:0"]).args(options).stdout(Stdio::piped()).spawn().unwrap());
    let link = BufReader::new(web.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let (address, path) = link.strip_prefix("http://").unwrap().split_once('/').unwrap();
    (web, address.parse().unwrap(), format!("/{path}"))
}

#[test]
fn it_prints_a_link_that_signs_in_and_stops_on_a_signal() {
    let (mut web, address, path) = start(&Db::new(), "", &[]);
    send(address, "GET", "/", "", "").is(401);
    send(address, "GET", &path, "", "").is(303);
    kill_process(Pid::from_child(&web.0), Signal::TERM).unwrap();
    assert!(web.0.wait().unwrap().success());
}

#[test]
fn a_chosen_token_is_accepted_and_not_printed() {
    let (_web, address, path) = start(&Db::new(), TOKEN, &["--read-only"]);
    assert_eq!(path, "/");
    send(address, "GET", "/metrics", BEARER, "").is(200).has("pgwake_up 1");
    send(address, "POST", "/pause?queue=q", BEARER, "").is(403);
}
