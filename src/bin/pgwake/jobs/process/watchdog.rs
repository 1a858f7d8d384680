//! A helper process that kills the running jobs if their worker dies, even by SIGKILL.
//!
//! The worker writes a line to the watchdog's standard input when a job starts and when it ends. The kernel closes
//! that pipe however the worker exits, and the watchdog then kills the jobs that have not ended.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::exit::Exit;

/// The watchdog's `argv[0]`. It leaves out "pgwake", so that killing the workers by name spares their watchdogs.
const NAME: &str = "job-watchdog";

/// The variable that marks a job's processes with the worker's process id and the job's number.
pub const MARKER: &str = "PGWAKE_WATCHDOG";

/// The watchdog sleeps this long between reads, so that short jobs don't each cost it a wake-up.
const READ_INTERVAL: Duration = Duration::from_millis(10);

/// What is known of a job.
#[derive(Clone, Copy)]
pub enum Status {
    /// The job is being spawned, so it may exist although its process id is not known yet.
    Starting,
    Running(Pid),
    Ended,
}

/// The worker's handle to its watchdog.
pub struct Watchdog(Child);

impl Watchdog {
    pub fn start() -> io::Result<Self> {
        let mut command = Command::new(super::launch::own_executable()?);
        // In a group of its own, it survives a signal to the worker's group.
        command.arg0(NAME).arg(std::process::id().to_string()).process_group(0).current_dir("/");
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().map(Self)
    }

    /// Fails if the watchdog has died.
    pub fn tell(&mut self, job: u64, status: Status) -> io::Result<()> {
        let line = match status {
            Status::Starting => format!("{job} 0\n"),
            Status::Running(group) => format!("{job} {}\n", group.as_raw_nonzero()),
            Status::Ended => format!("{job} ended\n"),
        };
        self.0.stdin.as_mut().ok_or(io::ErrorKind::BrokenPipe)?.write_all(line.as_bytes())
    }

    /// Collects the exit status of a watchdog that has died.
    pub fn reap(&mut self) {
        drop(self.0.try_wait());
    }
}

/// The value of [`MARKER`] for a job of this process.
pub fn marker(job: u64) -> String {
    format!("{}.{job}", std::process::id())
}

/// Does the watchdog's work if this process was started as one.
pub fn run_if_asked() -> Option<Exit> {
    let mut arguments = std::env::args_os();
    arguments.next().filter(|name| name == NAME)?;
    let worker = arguments.next()?.into_string().ok()?;
    // A service manager signals every process of the service, and the watchdog must outlast the worker's grace.
    for signal in [SIGHUP, SIGINT, SIGTERM] {
        drop(signal_hook::flag::register(signal, Arc::default()));
    }

    let jobs = read_until_closed();
    jobs.values().flatten().copied().for_each(kill_group);
    let starting = jobs.iter().filter(|(_, group)| group.is_none());
    let markers = Vec::from_iter(starting.map(|(job, _)| format!("{MARKER}={worker}.{job}")));
    // A process's environment is unreadable for a moment during its exec, hence the repeats.
    for _ in 0..if markers.is_empty() { 0 } else { 3 } {
        marked_processes(&markers).for_each(kill_group);
        std::thread::sleep(READ_INTERVAL * 3);
    }
    Some(Exit::Success)
}

/// Returns the jobs that had not ended when the worker did, each with its process group if that is known.
fn read_until_closed() -> HashMap<String, Option<Pid>> {
    let (mut input, mut line, mut jobs) =
        (BufReader::with_capacity(1 << 16, io::stdin()), String::new(), HashMap::new());
    while let Ok(1..) = input.read_line(&mut line) {
        let (job, status) = line.trim_end().split_once(' ').unwrap_or_default();
        match status.parse() {
            Ok(group @ 0..) => jobs.insert(job.to_owned(), Pid::from_raw(group)),
            _ => jobs.remove(job),
        };
        line.clear();
        if input.buffer().is_empty() {
            std::thread::sleep(READ_INTERVAL);
        }
    }
    jobs
}

/// The processes that have one of `markers` in their environment. It finds none on a system without `/proc`.
fn marked_processes(markers: &[String]) -> impl Iterator<Item = Pid> {
    std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(|entry| {
        let process = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let environment = std::fs::read(entry.path().join("environ")).ok()?;
        let is_marker = |variable: &[u8]| markers.iter().any(|marker| marker.as_bytes() == variable);
        environment.split(|&byte| byte == 0).any(is_marker).then_some(rustix::process::getpgid(Some(process)).ok()?)
    })
}

fn kill_group(group: Pid) {
    // The call fails when the group has no process left, which is the goal anyway.
    _ = kill_process_group(group, Signal::KILL);
}
