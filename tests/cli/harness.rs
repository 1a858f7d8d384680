//! Runs the binary in a directory and a schema of its own, with files or a terminal for its output.

use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use parking_lot::Mutex;
use pgwake::TaskInfo;
use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{OpenptFlags, grantpt, ioctl_tiocgptpeer, openpt, unlockpt};
use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

use crate::support::db::Db;
use crate::support::eventually;

pub const BINARY: &str = env!("CARGO_BIN_EXE_pgwake");

/// A job that leaves a grandchild, writes that one's pid to the file `pid`, and outlasts any test.
pub const HANG: &str = "sleep 100 & echo $! > pid.tmp; mv pid.tmp pid; wait";

/// Shell code that waits for the file `go`, or for the end of the test.
pub const GATE: &str = r#"while [ ! -e go ] && [ -d "$HOME" ]; do sleep 0.02; done"#;

pub struct Cli {
    pub db: Db<'static>,
    directory: TempDir,
}

impl Cli {
    pub fn new() -> Self {
        Self { db: Db::new(), directory: TempDir::new().unwrap() }
    }

    pub fn unmigrated() -> Self {
        Self { db: Db::unmigrated(crate::support::server::Server::shared()), directory: TempDir::new().unwrap() }
    }

    /// Any program, in the test's environment and nothing of the developer's.
    pub fn program(&self, program: &str) -> Command {
        let path = format!("{}:{}", Path::new(BINARY).parent().unwrap().display(), std::env::var("PATH").unwrap());
        let mut command = Command::new(program);
        command.env_clear().envs([("PATH", &*path), ("TERM", "xterm"), ("TZ", "UTC0")]).env("HOME", self.path(""));
        command.env("DATABASE_URL", self.db.server.url()).env("PGWAKE_SCHEMA", &self.db.schema);
        command.current_dir(self.path("")).stdin(Stdio::null());
        command
    }

    /// `pgwake`, with arguments that are split at spaces.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = self.program(BINARY);
        command.args(arguments.split_whitespace());
        command
    }

    pub fn run(&self, arguments: &str) -> Ended {
        run(&mut self.command(arguments))
    }

    /// The standard output of a command that must succeed.
    #[track_caller]
    pub fn ok(&self, arguments: &str) -> String {
        self.run(arguments).exits(0).stdout
    }

    /// A worker on the queue `q` whose jobs run `script`, with the payload as `$1`.
    pub fn worker(&self, options: &str, script: &str) -> Command {
        let mut command = self.command(&format!("work q {options} -- sh -c"));
        command.args([script, "sh", "{}"]);
        command
    }

    /// `pgwake run` with `inputs` in a file, and jobs that run `script` with the input as `$1`.
    pub fn runner(&self, inputs: &str, options: &str, script: &str) -> Command {
        self.write("inputs", inputs);
        let mut command = self.command(&format!("run --file inputs {options} -- sh -c"));
        command.args([script, "sh"]);
        command
    }

    /// `command`, started by `wrapper`, whose words are split at spaces.
    pub fn wrapped(&self, wrapper: &str, command: &Command) -> Command {
        let mut words = wrapper.split(' ');
        let mut wrapped = self.program(words.next().unwrap());
        wrapped.args(words).arg(command.get_program()).args(command.get_args());
        wrapped
    }

    /// Enqueues one task to the queue `q`.
    #[track_caller]
    pub fn enqueue(&self, arguments: &str) -> i64 {
        self.ok(&format!("enqueue q {arguments}")).trim().parse().unwrap()
    }

    pub fn task(&self, id: i64) -> TaskInfo {
        self.db.broker.task(id.into()).unwrap().unwrap()
    }

    /// The payloads of all stored tasks, by id.
    pub fn payloads(&self) -> Vec<Vec<u8>> {
        self.db.value("SELECT ARRAY(SELECT payload FROM pgwake.tasks ORDER BY id)")
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), bytes).unwrap();
    }

    pub fn write_program(&self, name: &str, text: &str) {
        // Another test's child could inherit a descriptor that this process opened, and make the file busy.
        run(self.program("sh").args(["-c", r#"printf %s "$2" > "$1"; chmod +x "$1""#, "sh", name, text])).exits(0);
    }

    pub fn await_file(&self, name: &str) -> String {
        eventually(name, || self.path(name).exists());
        std::fs::read_to_string(self.path(name)).unwrap()
    }
}

/// `command` as a user would run it who has no database.
pub fn without_database(mut command: Command) -> Command {
    command.env_remove("DATABASE_URL").env_remove("PGWAKE_SCHEMA");
    command.envs(std::env::var_os("PG_BIN").map(|directory| ("PG_BIN", directory)));
    command
}

pub fn run(command: &mut Command) -> Ended {
    start(command).finish()
}

pub fn start(command: &mut Command) -> Running {
    start_with(command, |_| {})
}

/// `redirect` can send the output elsewhere than to the files that are read back.
pub fn start_with(command: &mut Command, redirect: impl FnOnce(&mut Command)) -> Running {
    let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
    redirect(command.stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap()));
    Running { child: command.spawn().unwrap(), stdout, stderr }
}

/// Dropping it kills the process.
pub struct Running {
    pub child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Running {
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    #[track_caller]
    pub fn await_output(&self, text: &str) {
        eventually(text, || read(&self.stdout).contains(text));
    }

    #[track_caller]
    pub fn await_message(&self, text: &str) {
        eventually(text, || read(&self.stderr).contains(text));
    }

    pub fn peak_mebibytes(&self) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with("VmHWM:")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() >> 10
    }

    #[track_caller]
    pub fn finish(mut self) -> Ended {
        eventually("the process exits", || self.child.try_wait().unwrap().is_some());
        Ended { code: self.child.wait().unwrap().code(), stdout: read(&self.stdout), stderr: read(&self.stderr) }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        drop((self.child.kill(), self.child.wait()));
    }
}

fn read(file: &NamedTempFile) -> String {
    String::from_utf8_lossy(&std::fs::read(file).unwrap()).into()
}

#[derive(Debug)]
pub struct Ended {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ended {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{self:?}");
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "no {text:?} in {self:?}");
        self
    }

    pub fn json(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

/// An orphan may stay a zombie, which counts as dead.
pub fn is_alive(pid: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{}/stat", pid.trim())).is_ok_and(|stat| !stat.contains(") Z "))
}

pub fn is_stopped(pid: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{}/stat", pid.trim())).is_ok_and(|stat| stat.contains(") T "))
}

/// The process ids of the children that any thread of `parent` has.
pub fn children_of(parent: impl ToString) -> Vec<String> {
    let is_child = |pid: &String| {
        let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
        stat.rsplit_once(") ").is_some_and(|(_, fields)| fields.split(' ').nth(1) == Some(&parent.to_string()))
    };
    let names = std::fs::read_dir("/proc").unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    names.filter(is_child).collect()
}

pub fn send(pid: &str, signal: Signal) {
    kill_process(Pid::from_raw(pid.trim().parse().unwrap()).unwrap(), signal).unwrap();
}

/// A process whose three streams are a pseudo-terminal.
pub struct Terminal {
    pub process: Running,
    keyboard: File,
    screen: Arc<Mutex<Vec<u8>>>,
    reader: std::thread::JoinHandle<()>,
}

impl Terminal {
    pub fn start(mut command: Command) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let keyboard = File::from(openpt(flags).unwrap());
        grantpt(&keyboard).and_then(|()| unlockpt(&keyboard)).unwrap();
        let end = || ioctl_tiocgptpeer(&keyboard, flags).unwrap();
        let process = start_with(&mut command, |command| _ = command.stdin(end()).stdout(end()).stderr(end()));
        let screen = Arc::new(Mutex::new(Vec::new()));
        let (mut source, sink, mut buffer) = (keyboard.try_clone().unwrap(), screen.clone(), [0; 4096]);
        let reader = std::thread::spawn(move || {
            while let Ok(length @ 1..) = source.read(&mut buffer) {
                sink.lock().extend_from_slice(&buffer[..length]);
            }
        });
        Self { process, keyboard, screen, reader }
    }

    #[track_caller]
    pub fn await_text(&self, text: &str) {
        eventually(text, || String::from_utf8_lossy(&self.screen.lock()).contains(text));
    }

    pub fn type_in(&mut self, text: &str) {
        self.keyboard.write_all(text.as_bytes()).unwrap();
    }

    /// All that it showed, once it has exited with `code`.
    #[track_caller]
    pub fn finish(self, code: i32) -> String {
        let ended = self.process.finish();
        self.reader.join().unwrap();
        let screen = String::from_utf8_lossy(&self.screen.lock()).into_owned();
        assert_eq!(ended.code, Some(code), "{screen}");
        screen
    }
}
