//! The one thread that writes while a worker runs.
//!
//! Being alone, it cannot tear a line. Being apart, it can block on a stalled reader while timeouts and
//! signals are still obeyed.

use std::fmt::Display;
use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::ProgressBar;
use pgwake::crossbeam_channel::{Receiver, Sender, bounded, unbounded};

use super::control::{Control, Phase};
use crate::{output, text};

/// Each job has at most one piece waiting, so only messages and events can pile up to this many.
const BACKLOG: usize = 20_000;

/// How long a worker that must stop waits for its last messages to be read.
const LAST_WORDS: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    Out,
    Error,
}

struct Piece {
    stream: Stream,
    bytes: Vec<u8>,
    /// Told whether the bytes were written.
    reply: Sender<bool>,
}

#[derive(Clone)]
pub struct Printer(Sender<Piece>);

impl Printer {
    /// Once standard output fails, the worker halts, so that no task is acked whose output went nowhere.
    pub fn start(bar: ProgressBar, control: Arc<Control>) -> Result<Self> {
        let (sender, pieces) = unbounded::<Piece>();
        let (out_is_terminal, error_is_terminal) = (io::stdout().is_terminal(), io::stderr().is_terminal());
        let print = move || {
            for Piece { stream, bytes, reply } in pieces {
                let is_terminal = if stream == Stream::Out { out_is_terminal } else { error_is_terminal };
                let written = match is_terminal {
                    true => bar.suspend(|| write(stream, text::lines(bytes).as_bytes())),
                    false => write(stream, &bytes),
                };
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
        let (reply, written) = bounded(1);
        drop(self.0.send(Piece { stream, bytes, reply }));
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
        let written = self.print(Stream::Error, Vec::new());
        while written.recv_timeout(LAST_WORDS).is_err_and(|error| error.is_timeout()) {
            if control.phase() >= Phase::Overdue {
                return;
            }
        }
    }

    /// Prints what the library logs: failed tasks, outages and the wake mode.
    pub fn take_log(&self, level: log::LevelFilter) {
        if log::set_logger(Box::leak(Box::new(self.clone()))).is_ok() {
            log::set_max_level(level);
        }
    }
}

/// Returns `false` if the reader of standard output has left.
fn write(stream: Stream, bytes: &[u8]) -> Result<bool> {
    match stream {
        Stream::Out => output::write(bytes).map(|()| !output::is_closed()),
        Stream::Error => {
            output::write_error(bytes);
            Ok(true)
        }
    }
}

impl log::Log for Printer {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        metadata.target().starts_with("pgwake")
    }

    fn log(&self, record: &log::Record<'_>) {
        if self.enabled(record.metadata()) {
            self.say(record.args());
        }
    }

    fn flush(&self) {}
}
