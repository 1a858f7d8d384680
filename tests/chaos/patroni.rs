//! Three PostgreSQL servers on loopback, managed by Patroni with etcd.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use pgwake::postgres::{Client, NoTls};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::support::ms;
use crate::support::server::{as_server_user, free_port, give_to_server_user, programs, url_at};

/// Runs a program until standard input closes, so also until this process is killed. It then kills the program, and
/// crashes the server that the program may have started.
const SUPERVISOR: &str = r#"trap '' INT TERM HUP; pg_ctl=$1; shift
"$@" >>log 2>&1 & echo $! >pid; cat; kill -9 $!
kill -CONT "$(head -n 1 data/postmaster.pid)"; "$pg_ctl" -D data -m immediate stop"#;

/// A node may need this long to rewind or to copy the leader's data.
const REPAIR_TIMEOUT: Duration = Duration::from_secs(120);

/// How far asynchronous standbys are behind when their leader is killed.
const LAG: Duration = Duration::from_secs(1);

pub struct Patroni {
    nodes: Vec<Node>,
    is_synchronous: bool,
    _etcd: Service,
    directory: TempDir,
}

struct Node {
    port: u16,
    api_port: u16,
    directory: PathBuf,
    service: Option<Service>,
    frozen: Vec<Pid>,
}

struct Service(Child);

impl Service {
    fn start(directory: &std::path::Path, arguments: &str) -> Result<Self> {
        let mut command = as_server_user("sh");
        command
            .args(["-c", SUPERVISOR, "supervisor"])
            .arg(programs().join("pg_ctl"))
            .args(arguments.split_whitespace());
        command.current_dir(directory).env_clear().env("PATH", "/usr/bin:/bin").env("HOME", directory);
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        Ok(Self(command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?))
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        // This closes its standard input first.
        drop(self.0.wait());
    }
}

impl Patroni {
    pub fn start(is_synchronous: bool) -> Result<Self> {
        for program in ["/usr/bin/patroni", "/usr/bin/etcd"] {
            ensure!(std::fs::exists(program)?, "{program} is missing; run ./dev cluster");
        }
        let root = tempfile::Builder::new().prefix("pgwake-cluster-").disable_cleanup(true).tempdir()?;
        println!("the cluster's logs are in {}, and stay there unless every check passes", root.path().display());
        let subdirectory = |name: &str| -> Result<PathBuf> {
            let path = root.path().join(name);
            std::fs::create_dir(&path)?;
            [root.path(), &path].into_iter().for_each(give_to_server_user);
            Ok(path)
        };
        let (etcd_port, peer) = (free_port(), format!("http://127.0.0.1:{}", free_port()));
        let etcd = format!(
            "etcd --data-dir etcd --enable-v2 --listen-client-urls http://127.0.0.1:{etcd_port} \
             --advertise-client-urls http://127.0.0.1:{etcd_port} --listen-peer-urls {peer} \
             --initial-advertise-peer-urls {peer} --initial-cluster default={peer}"
        );
        let etcd = Service::start(&subdirectory("etcd")?, &etcd)?;
        let mut nodes = Vec::new();
        for index in 0..3 {
            let directory = subdirectory(&format!("node{index}"))?;
            let node = Node { port: free_port(), api_port: free_port(), directory, service: None, frozen: Vec::new() };
            std::fs::write(node.directory.join("patroni.yml"), node.configuration(index, etcd_port, is_synchronous))?;
            nodes.push(node);
        }
        let mut cluster = Self { nodes, is_synchronous, _etcd: etcd, directory: root };
        cluster.repair()?;
        Ok(cluster)
    }

    /// Has the logs and the data deleted when the cluster stops.
    pub fn discard_logs(&mut self) {
        self.directory.disable_cleanup(false);
    }

    /// A URL with all three hosts.
    pub fn url(&self) -> String {
        let hosts = Vec::from_iter(self.nodes.iter().map(|node| format!("127.0.0.1:{}", node.port)));
        format!("postgres://postgres@{}/postgres?target_session_attrs=read-write", hosts.join(","))
    }

    pub fn leader(&self) -> Result<usize> {
        self.wait_for("a leader", || (0..3).find(|&index| self.nodes[index].is("primary")))
    }

    /// Asks Patroni for an orderly change of leader. The request returns only later, so a thread makes it.
    pub fn switch_over(&self, leader: usize) {
        let port = self.nodes[leader].api_port;
        std::thread::spawn(move || request(port, "POST /switchover", &format!(r#"{{"leader": "node{leader}"}}"#)));
    }

    /// Kills the leader's Patroni, and stops its server without a checkpoint.
    pub fn kill(&mut self, leader: usize) -> Result<()> {
        let node = &mut self.nodes[leader];
        // Standbys on loopback have no lag of their own, so asynchronous replication would lose nothing.
        if !self.is_synchronous {
            let mut client = node.client().context("the leader is down")?;
            for sender in client.query("SELECT pid FROM pg_stat_replication", &[])? {
                kill_process(Pid::from_raw(sender.get(0)).context("no process id")?, Signal::STOP)?;
            }
            std::thread::sleep(LAG);
        }
        node.service = None;
        Ok(())
    }

    /// Stops all processes of a node with SIGSTOP. Its sockets stay open, as those of a host that hangs.
    pub fn freeze(&mut self, index: usize) -> Result<()> {
        let node = &mut self.nodes[index];
        let read_pid = |file: &str| -> Result<Pid> {
            let text = std::fs::read_to_string(node.directory.join(file))?;
            Pid::from_raw(text.lines().next().unwrap_or_default().parse()?).context("no process id")
        };
        let (patroni, postmaster) = (read_pid("pid")?, read_pid("data/postmaster.pid")?);
        [patroni, postmaster].into_iter().try_for_each(|pid| kill_process(pid, Signal::STOP))?;
        let is_backend = |pid: &Pid| {
            let status = std::fs::read_to_string(format!("/proc/{}/status", pid.as_raw_nonzero())).unwrap_or_default();
            status.contains(&format!("\nPPid:\t{}\n", postmaster.as_raw_nonzero()))
        };
        let all = std::fs::read_dir("/proc")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        node.frozen = all.filter_map(Pid::from_raw).filter(is_backend).collect();
        // The postmaster is stopped and reaps nothing, so these ids cannot have passed to other processes.
        node.frozen.iter().for_each(|&pid| _ = kill_process(pid, Signal::STOP));
        node.frozen.extend([postmaster, patroni]);
        Ok(())
    }

    /// Returns once a node other than `old_leader` has committed a write.
    pub fn await_new_leader(&self, old_leader: usize) -> Result<()> {
        self.wait_for("a new leader", || {
            let mut others = (0..3).filter(|&index| index != old_leader).filter_map(|index| self.nodes[index].client());
            others.find_map(|mut client| client.batch_execute("CREATE TABLE probe (); DROP TABLE probe").ok())
        })
    }

    /// Thaws and restarts the nodes, and returns once two standbys follow one leader.
    pub fn repair(&mut self) -> Result<()> {
        for node in &mut self.nodes {
            node.frozen.drain(..).for_each(|pid| _ = kill_process(pid, Signal::CONT));
            if node.service.is_none() {
                node.service = Some(Service::start(&node.directory, "patroni patroni.yml")?);
            }
        }
        let count = |role: &str| self.nodes.iter().filter(|node| node.is(role)).count();
        let streaming = "SELECT count(*) = 2 FROM pg_stat_replication WHERE state = 'streaming'";
        self.wait_for("two standbys", || {
            let mut leader = self.nodes.iter().find(|node| node.is("primary"))?.client()?;
            let is_whole = leader.query_one(streaming, &[]).ok()?.get(0) && count("replica") == 2;
            (is_whole && (!self.is_synchronous || count("sync") == 1)).then_some(())
        })
    }

    fn wait_for<T>(&self, what: &str, mut attempt: impl FnMut() -> Option<T>) -> Result<T> {
        let start = Instant::now();
        while start.elapsed() < REPAIR_TIMEOUT {
            if let Some(value) = attempt() {
                return Ok(value);
            }
            std::thread::sleep(ms(100));
        }
        let logs = self.nodes.iter().map(|node| {
            let log = std::fs::read_to_string(node.directory.join("log")).unwrap_or_default();
            let lines = Vec::from_iter(log.lines());
            lines[lines.len().saturating_sub(15)..].join("\n")
        });
        anyhow::bail!("the cluster never had {what}:\n{}", Vec::from_iter(logs).join("\n\n"))
    }
}

impl Node {
    fn configuration(&self, index: usize, etcd_port: u16, is_synchronous: bool) -> String {
        let (Self { port, api_port, directory, .. }, programs) = (self, programs());
        // The leader's lease is as short as this version of Patroni allows, to keep each failover brief.
        // It uses etcd's version 2 API. On version 3, Patroni 3.0.2 renews the leader key without comparing it, so a
        // thawed leader may take the key back. That is the suspected cause of lost commits there, but is unproven.
        format!(
            "\
scope: pgwake
name: node{index}
restapi: {{listen: '127.0.0.1:{api_port}', connect_address: '127.0.0.1:{api_port}'}}
etcd: {{host: '127.0.0.1:{etcd_port}'}}
watchdog: {{mode: 'off'}}
bootstrap:
  initdb: [no-sync, no-locale, {{encoding: UTF8}}, {{auth: trust}}]
  dcs:
    ttl: 7
    loop_wait: 1
    retry_timeout: 3
    maximum_lag_on_failover: 1073741824
    synchronous_mode: {is_synchronous}
    synchronous_mode_strict: {is_synchronous}
    postgresql: {{use_pg_rewind: true, parameters: {{max_connections: 300}}}}
postgresql:
  listen: '127.0.0.1:{port}'
  connect_address: '127.0.0.1:{port}'
  data_dir: {data:?}
  bin_dir: {programs:?}
  remove_data_directory_on_rewind_failure: true
  remove_data_directory_on_diverged_timelines: true
  basebackup: {{checkpoint: fast}}
  authentication: {{superuser: {{username: postgres}}, replication: {{username: replicator}}}}
  parameters: {{unix_socket_directories: {directory:?}}}
",
            data = directory.join("data"),
        )
    }

    fn client(&self) -> Option<Client> {
        Client::connect(&url_at(self.port), NoTls).ok()
    }

    /// Asks the node's Patroni whether it has a role, such as `primary`, `replica` or `sync`.
    fn is(&self, role: &str) -> bool {
        request(self.api_port, &format!("GET /{role}"), "").is_ok_and(|reply| reply.split(' ').nth(1) == Some("200"))
    }
}

fn request(port: u16, line: &str, body: &str) -> Result<String> {
    let (mut stream, mut reply) = (TcpStream::connect(("127.0.0.1", port))?, String::new());
    stream.set_read_timeout(Some(Duration::from_secs(30)))?;
    write!(stream, "{line} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len())?;
    stream.read_to_string(&mut reply)?;
    Ok(reply)
}
