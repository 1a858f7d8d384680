//! `LocalServer`, with real processes that are killed at the worst moments.

use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use pgwake::postgres::{Client, NoTls};
use pgwake::{Broker, LocalServer, Queue};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tempfile::TempDir;

use crate::support::eventually;
use crate::support::server::{as_server_user, give_to_server_user, programs};

const DIRECTORY: &str = "PGWAKE_TEST_LOCAL_DIRECTORY";

fn queue(url: &str) -> Queue {
    let broker = Broker::connect(url).unwrap();
    broker.migrate().unwrap();
    broker.queue("q").unwrap()
}

fn show(url: &str, setting: &str) -> String {
    Client::connect(url, NoTls).unwrap().query_one(&format!("SHOW {setting}"), &[]).unwrap().get(0)
}

fn private_directory() -> TempDir {
    tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o700)).tempdir().unwrap()
}

fn pid_file(directory: &Path) -> PathBuf {
    directory.join("cluster/data/postmaster.pid")
}

fn postmaster(directory: &Path) -> Pid {
    let text = std::fs::read_to_string(pid_file(directory)).unwrap();
    Pid::from_raw(text.lines().next().unwrap().parse().unwrap()).unwrap()
}

/// Kills every process that has one of the directory's locks open, and waits until they are gone.
#[cfg(target_os = "linux")]
fn kill_holders(directory: &Path, locks: &[&str]) {
    let locks = Vec::from_iter(locks.iter().map(|lock| directory.join(lock)));
    eventually("the processes end", || {
        // The scripts keep their lock on descriptor 5, and this test's own process runs none of them.
        let holders = std::fs::read_dir("/proc").unwrap().flatten().filter(|process| {
            let is_this_program = process.path().join("exe").read_link().ok() == std::env::current_exe().ok();
            !is_this_program && process.path().join("fd/5").read_link().is_ok_and(|file| locks.contains(&file))
        });
        let pids = holders.filter_map(|process| Pid::from_raw(process.file_name().to_str()?.parse().ok()?));
        pids.inspect(|&pid| _ = kill_process(pid, Signal::KILL)).count() == 0
    });
}

/// Another process that uses a server until its standard input closes.
struct User(Child);

impl User {
    fn spawn(directory: &Path, prepare: impl FnOnce(&mut Command)) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        prepare(&mut command);
        command.args(["--exact", "local::another_process", "--ignored", "--nocapture"]).env(DIRECTORY, directory);
        Self(command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap())
    }

    /// Returns the URL, or the text of the error.
    fn started(&mut self) -> String {
        let mut lines = BufReader::new(self.0.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
        lines.find_map(|line| Some(line.split_once("started: ")?.1.to_owned())).unwrap()
    }

    fn signal_group(mut self, signal: Signal) {
        kill_process_group(Pid::from_child(&self.0), signal).unwrap();
        self.0.wait().unwrap();
    }
}

impl Drop for User {
    fn drop(&mut self) {
        // This closes its standard input first.
        self.0.wait().unwrap();
    }
}

#[test]
#[ignore = "the other tests run this as a process"]
fn another_process() {
    let Some(directory) = std::env::var_os(DIRECTORY) else { return };
    let server = if directory.is_empty() { LocalServer::temporary() } else { LocalServer::start(directory) };
    println!("started: {}", server.as_ref().map_or_else(ToString::to_string, |server| server.url().into()));
    std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
}

#[test]
fn a_temporary_server_is_durable_and_private_and_is_deleted_after_a_kill() {
    let mut user = User::spawn("".as_ref(), |command| _ = command.env("TMPDIR", "/no such directory"));
    let url = user.started();
    let settings = ["fsync", "synchronous_commit", "full_page_writes", "listen_addresses"].map(|name| show(&url, name));
    assert_eq!(settings, ["on", "on", "on", ""]);
    let directory = PathBuf::from(show(&url, "unix_socket_directories"));
    assert_eq!(directory.metadata().unwrap().mode() & 0o777, 0o700);
    assert_eq!(directory.join(".s.PGSQL.5432").metadata().unwrap().mode() & 0o077, 0);
    user.signal_group(Signal::KILL);
    eventually("the directory is deleted", || !directory.exists());
}

#[test]
fn processes_share_a_kept_server_until_the_last_is_gone() {
    // Under root, the server's account may not enter this parent.
    let parent = private_directory();
    let directory = parent.path().join("a 'long' \"path\" with $spaces, é\n".repeat(5)).join("x".repeat(200));
    let mut users = [0; 3].map(|_| User::spawn(&directory, |_| {}));
    let [url, second, third] = users.each_mut().map(User::started);
    assert_eq!([&second, &third], [&url; 2]);
    queue(&url).enqueue("kept").unwrap();

    let (first_pid, [a, b, last]) = (postmaster(&directory), users);
    a.signal_group(Signal::INT);
    b.signal_group(Signal::KILL);
    drop(LocalServer::start(&directory).unwrap());
    assert_eq!((queue(&url).describe().unwrap().backlog(), postmaster(&directory)), (1, first_pid));
    last.signal_group(Signal::KILL);
    eventually("the server stops", || !pid_file(&directory).exists());

    // Each of these starts meets a supervisor that is just stopping the server.
    for _ in 0..3 {
        let mut user = User::spawn(&directory, |_| {});
        assert_eq!(queue(&user.started()).describe().unwrap().backlog(), 1);
        user.signal_group(Signal::KILL);
    }
    let server = LocalServer::start(&directory).unwrap();
    let runtime = PathBuf::from(show(server.url(), "unix_socket_directories"));
    drop(server);
    assert!(!pid_file(&directory).exists() && !runtime.exists());
}

#[cfg(target_os = "linux")]
#[test]
fn a_kept_server_recovers_whichever_of_its_processes_are_killed() {
    let parent = private_directory();
    let directory = parent.path();
    let mut user = User::spawn(directory, |_| {});
    eventually("initdb is under way", || directory.join("cluster/data.new/global/pg_control").exists());
    kill_process(Pid::from_child(&user.0), Signal::STOP).unwrap();
    kill_holders(directory, &["supervisor.lock", "server.lock"]);
    user.signal_group(Signal::KILL);

    // A power cut ends every process, empties the temporary directory, and may leave an empty file of process ids.
    user = User::spawn(directory, |_| {});
    queue(&user.started()).enqueue("committed").unwrap();
    kill_holders(directory, &["supervisor.lock", "server.lock"]);
    user.signal_group(Signal::KILL);
    std::fs::remove_dir_all(std::fs::read_to_string(directory.join("runtime")).unwrap().lines().next().unwrap())
        .unwrap();
    std::fs::write(pid_file(directory), "").unwrap();
    let first = LocalServer::start(directory).unwrap();
    let queue = queue(first.url());
    assert_eq!(queue.describe().unwrap().backlog(), 1);

    kill_process(postmaster(directory), Signal::KILL).unwrap();
    eventually("the server is down", || Client::connect(first.url(), NoTls).is_err());
    let second = LocalServer::start(directory).unwrap();
    assert_eq!((second.url(), queue.describe().unwrap().backlog()), (first.url(), 1));

    let pid = postmaster(directory);
    kill_holders(directory, &["supervisor.lock"]);
    drop((LocalServer::start(directory).unwrap(), second));
    assert_eq!((postmaster(directory), queue.describe().unwrap().backlog()), (pid, 1));
    drop(first);
    assert!(!pid_file(directory).exists());
}

#[test]
fn a_user_other_than_root_runs_the_server_as_itself() {
    let directory = private_directory();
    // The build directory may be closed to that user.
    let program = directory.path().join("tests");
    let original = std::env::current_exe().unwrap();
    if std::fs::hard_link(&original, &program).is_err() {
        assert!(Command::new("cp").arg(&original).arg(&program).status().unwrap().success());
    }
    give_to_server_user(directory.path());
    let mut user = User::spawn(directory.path(), |command| *command = as_server_user(&program));
    queue(&user.started()).enqueue("x").unwrap();
    assert_eq!(pid_file(directory.path()).metadata().unwrap().uid(), directory.path().metadata().unwrap().uid());
    if rustix::process::geteuid().is_root() {
        let error = LocalServer::start(directory.path()).unwrap_err().to_string();
        assert!(error.contains("belongs to user 65534; run as that user"), "{error}");
    }
}

#[test]
fn each_failure_to_start_names_its_cure() {
    let parent = tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o755)).tempdir().unwrap();
    let failure = |name: &str, variable: &str, value: &Path| {
        User::spawn(&parent.path().join(name), |command| _ = command.env(variable, value)).started()
    };
    let error = failure("missing", "PG_BIN", parent.path());
    assert!(error.contains("lacks initdb") && error.contains("apt install postgresql"), "{error}");
    std::fs::create_dir(parent.path().join("project")).unwrap();
    std::fs::write(parent.path().join("project/server.log"), "mine").unwrap();
    assert!(failure("project", "PG_BIN", &programs()).contains("choose a new directory"));

    let data = parent.path().join("old/cluster/data");
    std::fs::create_dir_all(&data).unwrap();
    std::fs::write(data.join("PG_VERSION"), "12\n").unwrap();
    let error = failure("old", "PG_BIN", &programs());
    assert!(error.contains("written by PostgreSQL 12") && error.contains("install version 12"), "{error}");
    assert!(data.join("PG_VERSION").exists());

    // Filling a real disk needs a mount, so this initdb only reports what the real one does then.
    let script = "echo 'initdb: error: could not write file: No space left on device' >&2; exit 1";
    let write = r#"printf '#!/bin/sh\n%s\n' "$2" >initdb && chmod 755 initdb && ln -s "$1/pg_ctl" "$1/postgres" ."#;
    let mut shell = Command::new("sh");
    shell.args(["-c", write, "sh"]).arg(programs()).arg(script).current_dir(&parent);
    assert!(shell.status().unwrap().success());
    let error = failure("full", "PG_BIN", parent.path());
    assert!(error.contains("the disk is full; free"), "{error}");

    let error = LocalServer::start(parent.path().join("initdb")).unwrap_err().to_string();
    assert!(error.contains("initdb") && error.contains("File exists"), "{error}");
}

#[test]
fn isolated_brokers_share_neither_tasks_nor_tables() {
    let brokers = [0; 2].map(|_| LocalServer::isolated_broker().unwrap());
    for broker in &brokers {
        let (queue, mut client) = (broker.queue("q").unwrap(), broker.open_client().unwrap());
        client.batch_execute("CREATE TABLE account (email text); CREATE TABLE tasks (id int)").unwrap();
        queue.enqueue_in(&mut client, "x").unwrap();
        assert_eq!(queue.describe().unwrap().backlog(), 1);
    }
}

fn shell(directory: &Path, script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).current_dir(directory).status().unwrap().success(), "{script}");
}

fn payloads(server: &LocalServer) -> Vec<String> {
    let rows = Client::connect(server.url(), NoTls).unwrap().query("SELECT payload FROM pgwake.tasks ORDER BY id", &[]);
    rows.unwrap().iter().map(|row| String::from_utf8(row.get(0)).unwrap()).collect()
}

#[test]
fn a_broker_keeps_its_server_running_until_it_is_dropped() {
    let directory = private_directory();
    let broker = LocalServer::start(&directory).unwrap().broker().unwrap();
    broker.queue("q").unwrap().enqueue("x").unwrap();
    drop(broker);
    eventually("the server stops", || !pid_file(directory.path()).exists());
}

#[test]
fn a_copy_of_a_live_directory_is_a_server_of_its_own_and_a_moved_one_is_the_same() {
    let parent = private_directory();
    let start = |name: &str| LocalServer::start(parent.path().join(name)).unwrap();
    let original = start("a");
    queue(original.url()).enqueue("both").unwrap();
    shell(parent.path(), "cp -a a b; mv a moved");
    let copy = start("b");
    queue(start("moved").url()).enqueue("original").unwrap();
    assert_eq!((payloads(&original), payloads(&copy)), (vec!["both".into(), "original".into()], vec!["both".into()]));
    drop(copy);
    assert_eq!(start("moved").url(), original.url());
}

#[test]
fn a_stopped_server_survives_what_tools_do_to_a_folder() {
    let parent = private_directory();
    let start = |name: &str| LocalServer::start(parent.path().join(name)).unwrap();
    let mut expected = Vec::new();
    for damage in [
        "true",
        "find a -empty -delete",
        "chmod -R a+rwx a; touch a/cluster/data/pg_tblspc/.DS_Store",
        "chmod -R a-w a/cluster/data",
        "cp -r a copy; rm -r a; mv copy a",
        "cp -al a linked",
    ] {
        shell(parent.path(), damage);
        let server = start("a");
        queue(server.url()).enqueue(damage).unwrap();
        Client::connect(server.url(), NoTls).unwrap().batch_execute("VACUUM").unwrap();
        expected.push(damage);
        assert_eq!(payloads(&server), expected);
    }
    expected.pop();
    assert_eq!(payloads(&start("linked")), expected);

    shell(parent.path(), "rm a/cluster/data/pg_wal/0*");
    let error = LocalServer::start(parent.path().join("a")).unwrap_err().to_string();
    assert!(error.contains("delete it to start again"), "{error}");
}

#[cfg(target_os = "linux")]
#[test]
fn a_running_server_that_has_lost_its_socket_or_its_locks_is_left_alone_and_the_cure_is_named() {
    let directory = private_directory();
    for (damage, cause) in [
        (r#"rm "$(head -n 1 runtime)"/.s.PGSQL.5432"#, "its socket is out of reach"),
        (r#"rm -r "$(head -n 1 runtime)""#, "its socket is out of reach"),
        ("rm *.lock", "its lock files were removed"),
    ] {
        let server = LocalServer::start(&directory).unwrap();
        let mut client = Client::connect(server.url(), NoTls).unwrap();
        shell(directory.path(), damage);
        let error = LocalServer::start(&directory).unwrap_err().to_string();
        assert!(error.contains(cause) && error.contains("try again"), "{error}");
        client.batch_execute("SELECT 1").unwrap();
    }
    queue(LocalServer::start(&directory).unwrap().url()).enqueue("x").unwrap();
}
