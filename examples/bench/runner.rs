//! `pgwake run` on its private server: its speed beside xargs and GNU parallel, its start, and its memory.

use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::common;

const JOBS: usize = 10_000;

fn directory() -> TempDir {
    let directory = TempDir::new().unwrap();
    // Root's server runs as another user, who must be able to enter.
    std::fs::set_permissions(&directory, PermissionsExt::from_mode(0o755)).unwrap();
    directory
}

fn command(program: &Path, arguments: &str, directory: &TempDir) -> Command {
    let mut command = Command::new(program);
    // Cargo's library path would slow the start of every job, and so flatter the ratios.
    command.env_clear().env("PATH", "/usr/bin:/bin").env("HOME", directory.path()).current_dir(directory);
    command.envs(std::env::var_os("PG_BIN").map(|path| ("PG_BIN", path))).args(arguments.split(' '));
    command
}

/// The time of `pgwake run` includes starting and stopping its server, in a directory that has been used before.
pub fn speed() {
    let (pgwake, directory) = (common::pgwake_binary().canonicalize().unwrap(), directory());
    let list = directory.path().join("jobs");
    std::fs::write(&list, String::from_iter((0..JOBS).map(|job| format!("{job}\n")))).unwrap();
    let time = |program: &Path, arguments: &str| {
        let mut command = command(program, arguments, &directory);
        command.stdin(File::open(&list).unwrap());
        common::seconds(|| {
            let output = command.output().unwrap_or_else(|error| panic!("cannot run {program:?}: {error}"));
            assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
        })
    };

    let jobs = std::thread::available_parallelism().unwrap();
    time(&pgwake, "--local .pgwake migrate");
    let [xargs, run] = common::medians(5, |case| match case {
        0 => time("xargs".as_ref(), &format!("-P {jobs} -n 1 true")),
        _ => time(&pgwake, &format!("run -j {jobs} -- true")),
    });
    // One round is enough for GNU parallel, which takes far longer than the others.
    let parallel = time("parallel".as_ref(), &format!("-j {jobs} --joblog log true"));
    println!("{JOBS} jobs of `true`, {jobs} at a time");
    common::table(["xargs -P", "pgwake run", "parallel --joblog"], [xargs, run, parallel], "s");
    assert!(run <= xargs * 1.25 && run <= parallel / 3.0, "the targets are 1.25 times xargs and a third of parallel");
}

/// The time from starting the command to its first job's output.
pub fn start() {
    let pgwake = common::pgwake_binary().canonicalize().unwrap();
    let mut current = directory();
    let [new, used] = common::medians(5, |case| {
        if case == 0 {
            current = directory();
        }
        std::fs::write(current.path().join("jobs"), format!("{case}\n")).unwrap();
        let (mut command, mut child) = (command(&pgwake, "run --file jobs -- echo", &current), None);
        let seconds = common::seconds(|| {
            let child = child.insert(command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap());
            assert_eq!(
                BufReader::new(child.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap(),
                case.to_string()
            );
        });
        assert!(child.unwrap().wait().unwrap().success());
        seconds
    });
    common::table(["first job in a new directory", "first job in a used directory"], [new, used], "s");
    assert!(new <= 2.0 && used <= 0.5, "the targets are 2 s and 0.5 s");
}

/// The peak memory of `pgwake run` by the time it has read its input, while jobs of `true` run. The server's memory
/// is bounded by its settings, and is not counted.
pub fn memory() {
    let (pgwake, directory) = (common::pgwake_binary().canonicalize().unwrap(), directory());
    let mut child = command(&pgwake, "run -- true", &directory).stdin(Stdio::piped()).spawn().unwrap();
    let mut input = BufWriter::new(child.stdin.take().unwrap());
    let peaks = [0..100_000, 100_000..1_000_000].map(|numbers| {
        numbers.for_each(|number| writeln!(input, "recordings/2031/session-{number}.wav").unwrap());
        input.flush().unwrap();
        let status = std::fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
        status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse::<f64>().unwrap() / 1024.0
    });
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    child.wait().unwrap();
    common::table(["100,000 inputs", "1,000,000 inputs"], peaks, "MiB");
    assert!(peaks[1] <= peaks[0] * 1.25, "the target is 1.25");
}
