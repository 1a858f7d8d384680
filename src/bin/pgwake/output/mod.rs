//! Data goes to standard output, and messages to standard error.

pub mod table;
pub mod text;

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::Value;

static CLOSED: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Text,
    Json,
}

impl Format {
    /// Tells what a command did: a message for people, or an object for programs.
    pub fn confirm(self, message: impl Display, object: &Value) -> Result<()> {
        match self {
            Self::Text => say(message),
            Self::Json => json(object)?,
        }
        Ok(())
    }
}

/// Writes to standard output. A reader that has left is no error; see [`is_closed`].
pub fn write(bytes: impl AsRef<[u8]>) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes.as_ref()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => CLOSED.store(true, Relaxed),
        written => written.context("cannot write to standard output")?,
    }
    Ok(())
}

/// Whether the reader of standard output has left, so that more output is pointless.
pub fn is_closed() -> bool {
    CLOSED.load(Relaxed)
}

pub fn json(object: &Value) -> Result<()> {
    write(text::json_line(object))
}

/// Writes to standard error, whose failure there is nowhere to report.
pub fn write_error(bytes: impl AsRef<[u8]>) {
    drop(io::stderr().write_all(bytes.as_ref()));
}

pub fn say(message: impl Display) {
    write_error(message_line(message));
}

/// Whatever the message quotes, it stays one harmless line.
pub fn message_line(message: impl Display) -> String {
    format!("pgwake: {}\n", text::line(message.to_string()))
}

/// A bar on standard error if that is a terminal, and otherwise a hidden one. It is erased when dropped.
pub fn progress_bar(template: &str) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template(template)?.progress_chars("=> ");
    Ok(ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear))
}
