//! Counts the lines of every file under a directory, through a queue: `demo [DIRECTORY]`.
//!
//! This process enqueues the paths. Threads in another process sleep in `fetch_blocking`, count, and
//! ack with the result. It uses `DATABASE_URL` if that is set, and otherwise a throwaway server.

mod counter;

use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use pgwake::{Broker, LocalServer, NewTask, Outcome};
use signal_hook::consts::{SIGINT, SIGTERM};

/// This many files are sent one at a time, to measure pickup by sleeping threads. The rest go in bulk.
const PACED: usize = 200;

fn main() -> Result<()> {
    if let (Ok(url), Ok(schema)) = (std::env::var("DATABASE_URL"), std::env::var("DEMO_COUNTER_SCHEMA")) {
        return counter::run(&url, &schema);
    }
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, interrupted.clone())?;
    }
    let directory = std::env::args_os().nth(1).map_or_else(|| PathBuf::from("."), PathBuf::from);
    let mut files = Vec::new();
    find_files(&directory, &mut files, &interrupted).with_context(|| format!("reading {directory:?}"))?;

    let server;
    let url = match std::env::var("DATABASE_URL") {
        Ok(url) if !url.trim().is_empty() => url,
        _ => {
            server = LocalServer::temporary()?;
            server.url().to_owned()
        }
    };
    let schema = format!("pgwake_demo_{:08x}", fastrand::u32(..));
    let broker = Broker::builder(&url).schema(&schema).timeout(Duration::from_secs(5)).connect()?;
    broker.migrate()?;

    // The counter ends when its standard input closes, so it cannot outlive this process.
    let mut command = Command::new(std::env::current_exe()?);
    command.env("DATABASE_URL", &url).env("DEMO_COUNTER_SCHEMA", &schema).process_group(0);
    let mut counter = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut greeting = String::new();
    BufReader::new(counter.stdout.take().context("no pipe")?).read_line(&mut greeting)?;
    print!("{greeting}");

    let counted = count(&broker, &files, &interrupted);
    counter.wait()?;
    broker.open_client()?.batch_execute(&format!("DROP SCHEMA {schema} CASCADE"))?;
    counted
}

/// Like `find -type f`, without the `.git` and `target` directories.
fn find_files(directory: &Path, files: &mut Vec<PathBuf>, interrupted: &AtomicBool) -> Result<()> {
    for entry in directory.read_dir()? {
        ensure!(!interrupted.load(Relaxed), "interrupted");
        let entry = entry?;
        if entry.file_type()?.is_file() {
            files.push(entry.path());
        } else if entry.file_type()?.is_dir() && entry.file_name() != ".git" && entry.file_name() != "target" {
            let path = entry.path();
            find_files(&path, files, interrupted).with_context(|| format!("reading {path:?}"))?;
        }
    }
    Ok(())
}

fn count(broker: &Broker, files: &[PathBuf], interrupted: &AtomicBool) -> Result<()> {
    let queue = broker.queue("files")?;
    let task = |path: &PathBuf| NewTask::new(path.as_os_str().as_bytes()).keep(Duration::from_secs(3600));
    // The lines, and when the thread woke.
    let result = |id| loop {
        ensure!(!interrupted.load(Relaxed), "interrupted");
        match broker.wait(id, Duration::from_millis(200))? {
            Some(Outcome::Done(reply)) => {
                let (lines, woke) = std::str::from_utf8(&reply)?.split_once(' ').context("a bad reply")?;
                return Ok((lines.parse::<u64>()?, UNIX_EPOCH + Duration::from_micros(woke.parse()?)));
            }
            Some(Outcome::Dead(why)) => bail!("{why}"),
            Some(other) => bail!("task {id} ended as {other:?}"),
            None => {}
        }
    };

    let (paced, rest) = files.split_at(PACED.min(files.len()));
    let (mut total, mut pickups) = (0, Vec::new());
    for path in paced {
        let sent = SystemTime::now();
        let (lines, woke) = result(queue.enqueue(task(path))?.id())?;
        total += lines;
        pickups.push(woke.duration_since(sent).unwrap_or_default());
    }
    for chunk in rest.chunks(10_000) {
        for sent in queue.enqueue_many(chunk.iter().map(task))? {
            total += result(sent.id())?.0;
        }
    }

    println!("{total} lines in {} files (.git and target directories are left out)", files.len());
    pickups.sort();
    if let Some(slowest) = pickups.last() {
        let (median, count) = (pickups[pickups.len() / 2], pickups.len());
        println!("from enqueue to a sleeping thread: median {median:.2?}, slowest {slowest:.2?}, over {count} files");
    }
    Ok(())
}
