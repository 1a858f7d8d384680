//! `work --keep-order`: holds finished jobs' output on disk until every earlier task has finished.
//!
//! Task ids follow the order of the inputs. Only the database knows whether an earlier task is unfinished, since that
//! task may be waiting for a retry or running on another machine.
//!
//! A task is acked while its output waits, so SIGKILL loses that output. Putting off the ack would deadlock whenever the
//! earlier task needs the later one to end: as its child, as a member of its group, or for its slot under a limit.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use pgwake::{Broker, TaskId};

use super::capture::Stream;
use super::printer::{Part, Printer};

/// How often the database is asked while output is held.
const CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// A new temporary file is started at this size, so that the space of printed output is freed.
const FILE_BYTES: u64 = 64 << 20;

#[derive(Default)]
pub struct Order {
    file: Mutex<Option<Arc<File>>>,
    held: Mutex<BTreeMap<i64, Vec<(Stream, Section)>>>,
}

impl Order {
    /// Starts the thread that prints held output when its turn comes.
    pub fn start(broker: Broker, queues: Vec<String>, keyed: bool, printer: Printer) -> Result<Arc<Self>> {
        let order = Arc::new(Self::default());
        let shared = order.clone();
        let release = move || {
            let mut first = 0_i64;
            loop {
                std::thread::sleep(CHECK_INTERVAL);
                let Some(last) = shared.held.lock().last_key_value().map(|(&id, _)| id) else { continue };
                let ids = || first.into()..=last.into();
                let of_queue = |name: &String| match keyed {
                    true => broker.keyed_queue(name)?.first_unfinished(ids()),
                    false => broker.queue(name)?.first_unfinished(ids()),
                };
                // The worker itself reports an outage.
                let Ok(unfinished) = queues.iter().map(of_queue).collect::<pgwake::Result<Vec<_>>>() else {
                    std::thread::sleep(CHECK_INTERVAL * 10);
                    continue;
                };
                first = unfinished.into_iter().flatten().map(TaskId::get).min().unwrap_or(first.max(last + 1));
                shared.print_before(first, &printer);
            }
        };
        std::thread::Builder::new().name("order".into()).spawn(release).context("cannot start a thread")?;
        Ok(order)
    }

    /// Keeps the output of one attempt of task `id`.
    pub fn hold(&self, id: TaskId, parts: Vec<Part>) -> io::Result<()> {
        let (mut current, mut sections) = (self.file.lock(), Vec::new());
        for (stream, mut content) in parts {
            let file = current.take().map_or_else(|| tempfile::tempfile().map(Arc::new), Ok)?;
            let start = (&*file).stream_position()?;
            let end = start + io::copy(&mut content, &mut &*file)?;
            *current = Some(file.clone()).filter(|_| end < FILE_BYTES);
            sections.push((stream, Section { file, range: start..end }));
        }
        self.held.lock().entry(id.get()).or_default().extend(sections);
        Ok(())
    }

    /// Prints the held output of the tasks with ids under `limit`.
    pub fn print_before(&self, limit: i64, printer: &Printer) {
        // The lock is held until all is queued, so that two callers cannot interleave.
        let mut held = self.held.lock();
        let later = held.split_off(&limit);
        let due = std::mem::replace(&mut *held, later).into_values().flatten();
        let parts = Vec::from_iter(due.map(|(stream, section)| (stream, Box::new(section) as _)));
        if !parts.is_empty() {
            printer.print_parts(parts);
        }
    }
}

/// A range of a file that other threads append to.
struct Section {
    file: Arc<File>,
    range: Range<u64>,
}

impl Read for Section {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = (self.range.end - self.range.start).min(buffer.len() as u64) as usize;
        let length = self.file.read_at(&mut buffer[..wanted], self.range.start)?;
        self.range.start += length as u64;
        Ok(length)
    }
}
