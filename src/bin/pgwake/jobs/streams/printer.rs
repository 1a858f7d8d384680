//! The one thread that writes while a worker runs.
//!
//! With a single writer, jobs cannot tear each other's lines. That thread alone blocks on a stalled reader, so
//! timeouts and signals are still obeyed.

use std::fmt::Display;
use std::io::{self, IsTerminal, Read};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::ProgressBar;
use pgwake::crossbeam_channel::{Receiver, Sender, bounded, unbounded};

use super::capture::{Lines, Stream};
use crate::jobs::control::{Control, Phase};
use crate::output::{self, text};

/// Each job has at most one piece waiting, so only messages and events can pile up to this many.
const BACKLOG: usize = 20_000;

/// How long a worker that must stop waits for its last messages to be read.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// Output for one of the worker's streams, which may be too large for memory.
pub type Part = (Stream, Box<dyn Read + Send>);

/// Parts that are printed with nothing between them.
struct Piece {
    parts: Vec<Part>,
    /// Receives whether all was written.
    reply: Sender<bool>,
}

#[derive(Clone)]
pub struct Printer(Sender<Piece>);

impl Printer {
    /// Once standard output fails, the worker halts, so that no task is acked whose output went nowhere.
    pub fn start(bar: ProgressBar, control: Arc<Control>) -> Result<Self> {
        let (sender, pieces) = unbounded::<Piece>();
        let is_terminal = [io::stdout().is_terminal(), io::stderr().is_terminal()];
        let print = move || {
            let mut buffer = vec![0; 64 << 10];
            for Piece { parts, reply } in pieces {
                let written = parts.into_iter().try_for_each(|(stream, content)| match is_terminal[stream as usize] {
                    true => bar.suspend(|| copy_escaped(content, stream, &mut buffer)),
                    false => copy(content, &mut buffer, |bytes| write(stream, bytes)),
                });
                let written = written.map(|()| !output::is_closed());
                let written = written.map_err(|error| control.fail(error)).unwrap_or(false);
                if !written {
                    control.halt();
                }
                _ = reply.send(written);
            }
        };
        std::thread::Builder::new().name("printer".into()).spawn(print).context("cannot start a thread")?;
        Ok(Self(sender))
    }

    /// Queues `bytes`. The channel tells whether they were written.
    pub fn print(&self, stream: Stream, bytes: Vec<u8>) -> Receiver<bool> {
        self.print_parts(vec![(stream, Box::new(io::Cursor::new(bytes)))])
    }

    pub fn print_parts(&self, parts: Vec<Part>) -> Receiver<bool> {
        let (reply, written) = bounded(1);
        drop(self.0.send(Piece { parts, reply }));
        written
    }

    /// Never blocks, and so drops the message if the reader is far behind.
    pub fn say(&self, message: impl Display) {
        if !self.is_clogged() {
            self.print(Stream::Error, output::message_line(message).into());
        }
    }

    pub fn is_clogged(&self) -> bool {
        self.0.len() > BACKLOG
    }

    /// Waits for all that is queued; after the grace period, only briefly.
    pub fn flush(&self, control: &Control) {
        let written = self.print_parts(Vec::new());
        while written.recv_timeout(FLUSH_TIMEOUT).is_err_and(|error| error.is_timeout()) {
            if control.phase() >= Phase::Overdue {
                return;
            }
        }
    }

    /// Prints what the library logs, such as outages and the wake mode, if `is_wanted` accepts its target.
    pub fn take_log(&self, level: log::LevelFilter, is_wanted: fn(&str) -> bool) {
        if log::set_logger(Box::leak(Box::new(Logger { printer: self.clone(), is_wanted }))).is_ok() {
            log::set_max_level(level);
        }
    }
}

fn copy(mut content: impl Read, buffer: &mut [u8], mut write: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    while let length @ 1.. = content.read(buffer).context("cannot read a job's output from a temporary file")? {
        write(&buffer[..length])?;
    }
    Ok(())
}

/// Escapes whole lines, so that no character is cut in two. Ends the last, which the progress bar would overwrite.
fn copy_escaped(content: impl Read, stream: Stream, buffer: &mut [u8]) -> Result<()> {
    let mut lines = Lines::default();
    copy(content, buffer, |bytes| write(stream, text::lines(lines.push(bytes)).as_bytes()))?;
    write(stream, text::lines(lines.finish()).as_bytes())
}

fn write(stream: Stream, bytes: &[u8]) -> Result<()> {
    match stream {
        Stream::Out => output::write(bytes)?,
        Stream::Error => output::write_error(bytes),
    }
    Ok(())
}

struct Logger {
    printer: Printer,
    is_wanted: fn(&str) -> bool,
}

impl log::Log for Logger {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        metadata.target().starts_with("pgwake") && (self.is_wanted)(metadata.target())
    }

    fn log(&self, record: &log::Record<'_>) {
        if self.enabled(record.metadata()) {
            self.printer.say(record.args());
        }
    }

    fn flush(&self) {}
}
