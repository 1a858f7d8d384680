//! The consuming process.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use pgwake::{Broker, ErrorKind, Queue, WakeMode};

const THREADS: usize = 4;

pub fn run(url: &str, schema: &str) -> Result<()> {
    let broker = Broker::builder(url).schema(schema).connect()?;
    let queue = broker.queue("files")?.with_renewal(true);
    for _ in 0..THREADS {
        let queue = queue.clone();
        std::thread::spawn(move || match serve(&queue) {
            Err(error) if error.kind() != ErrorKind::Closed => eprintln!("{error}"),
            _ => {}
        });
    }
    for _ in (0..400).take_while(|_| broker.wake_mode() == WakeMode::Polling) {
        std::thread::sleep(Duration::from_millis(10));
    }
    let mode = broker.polling_reason().map_or("listening".into(), |reason| format!("polling, because {reason}"));
    println!("{THREADS} threads in process {} are asleep in fetch_blocking ({mode})", std::process::id());

    std::io::copy(&mut std::io::stdin(), &mut std::io::sink())?;
    broker.close();
    Ok(())
}

fn serve(queue: &Queue) -> pgwake::Result<()> {
    while let Some(task) = queue.fetch_blocking(Duration::MAX)? {
        let woke = UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
        let path = OsStr::from_bytes(task.payload()).to_owned();
        match count_lines(&path) {
            Ok(lines) => task.set_result(format!("{lines} {woke}")).and_then(|()| task.ack())?,
            Err(error) => _ = task.fail_permanently(format_args!("{path:?}: {error}"))?,
        }
    }
    Ok(())
}

/// As `wc -l` counts them.
fn count_lines(path: &OsStr) -> std::io::Result<usize> {
    let (mut file, mut lines) = (BufReader::new(File::open(path)?), 0);
    loop {
        let chunk = file.fill_buf()?;
        if chunk.is_empty() {
            return Ok(lines);
        }
        lines += chunk.iter().filter(|&&byte| byte == b'\n').count();
        let length = chunk.len();
        file.consume(length);
    }
}
