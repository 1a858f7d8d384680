//! Prints the output of every job on this process's list exactly once, whichever process ran the job, and when.
//!
//! Most jobs print their own output when they end. For the rest, a cursor walks down the list and prints from the
//! run's record: for jobs of earlier or other processes and, with `--keep-order`, for all. So a resumed run prints what
//! an uninterrupted one would, and a kill loses nothing that was waiting for its turn.

use std::collections::VecDeque;
use std::io::{Read, Seek, SeekFrom, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use pgwake::runs::{InputState, JobResult, Line, Run, Shown};
use tempfile::SpooledTempFile;

use super::destination::Destination;
use super::number_set::NumberSet;
use super::{feeder, outage};
use crate::jobs::control::Phase;
use crate::jobs::runner::Runner;
use crate::jobs::streams::capture::{Stream, Tagger, Transcript};
use crate::jobs::streams::printer::Part;
use crate::jobs::streams::relay::CANNOT_SPOOL;
use crate::output::Format;

/// How often the record is read for output whose turn has come.
const ORDERED_INTERVAL: Duration = Duration::from_millis(50);

/// How often it is read when only other processes' output can be waiting.
const INTERVAL: Duration = Duration::from_millis(250);

/// The lines of one statement. Each may bring 64 KiB of output.
const PAGE: u16 = 200;

pub struct Delivery {
    run: Run,
    destination: Destination,
    printed: Mutex<Printed>,
    cursor: Mutex<Cursor>,
}

/// The inputs whose output this process has printed. An operator may retry a failed job, which then prints again.
#[derive(Default)]
struct Printed {
    done: NumberSet,
    failed: NumberSet,
    has_failures_output: bool,
}

impl Printed {
    fn of(&mut self, state: InputState) -> &mut NumberSet {
        if state == InputState::Failed { &mut self.failed } else { &mut self.done }
    }
}

#[derive(Default)]
struct Cursor {
    /// How many lines lie behind it.
    passed: u64,
    /// The next lines, as they were last read.
    ahead: VecDeque<Line>,
    /// How many of the passed lines were done by a release that stored no output.
    lost: u64,
}

/// What the cursor does at a line whose job has not ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AtGap {
    Stop,
    Skip,
}

impl Delivery {
    pub fn new(run: &Run, format: Format) -> Result<Arc<Self>> {
        let destination = Destination::of_stdout(format).context("cannot examine standard output")?;
        if let Some(kept) = destination.kept_content()?.filter(|_| run.is_resumed()) {
            run.mark_truncated(kept)?;
        }
        Ok(Arc::new(Self { run: run.clone(), destination, printed: Mutex::default(), cursor: Mutex::default() }))
    }

    /// Starts the thread that moves the cursor.
    pub fn follow_list(self: &Arc<Self>, runner: &Arc<Runner>) -> Result<()> {
        let (delivery, interval) = (self.clone(), if runner.options.keep_order { ORDERED_INTERVAL } else { INTERVAL });
        feeder::spawn("delivery", runner, move |runner| {
            while !runner.control.stops_within(interval) {
                let mut cursor = delivery.cursor.lock();
                cursor.ahead.clear();
                match delivery.advance(&mut cursor, runner, AtGap::Stop) {
                    // The worker itself reports an outage.
                    Err(error) if outage::is_outage(&error) => {}
                    advanced => advanced?,
                }
            }
            Ok(())
        })
    }

    /// Prints the earlier processes' output that comes before a job that is about to start. With one job at a time,
    /// a resumed run then prints in the same order as an uninterrupted one.
    pub fn catch_up(&self, runner: &Runner) {
        if self.run.is_resumed() {
            // The cursor's own thread meets the same error, and deals with it.
            drop(self.advance(&mut self.cursor.lock(), runner, AtGap::Stop));
        }
    }

    /// Whether the cursor has passed this many lines, so that all their jobs have ended.
    pub fn has_passed(&self, lines: u64) -> bool {
        self.cursor.try_lock().is_some_and(|cursor| cursor.passed >= lines)
    }

    /// Prints what is left once no job runs here. Returns how many jobs' output was never stored.
    pub fn finish(&self, runner: &Runner, at_gap: AtGap) -> Result<u64> {
        let mut cursor = self.cursor.lock();
        cursor.ahead.clear();
        if !self.printed.lock().failed.is_empty() {
            *cursor = Cursor::default();
        }
        self.advance(&mut cursor, runner, at_gap).map(|()| cursor.lost)
    }

    /// Prints the output of a job that has ended here, unless this process has printed some for its input. Returns
    /// where it went, if it got there.
    pub fn print_once(&self, runner: &Runner, job: Ended<'_>, mut streams: Streams) -> Result<Option<Shown>> {
        for (_, content) in streams.iter_mut().filter(|(stream, _)| matches!(stream, Stream::Out)) {
            self.printed.lock().has_failures_output |=
                job.state == InputState::Failed && content.seek(SeekFrom::End(0))? > 0;
        }
        let is_first = self.printed.lock().of(job.state).insert(job.number);
        Ok((is_first && print(runner, job.input, streams)?).then(|| self.destination.mark()))
    }

    /// Whether standard output has something that a failed job wrote.
    pub fn has_printed_a_failure(&self) -> bool {
        self.printed.lock().has_failures_output
    }

    fn advance(&self, cursor: &mut Cursor, runner: &Runner, at_gap: AtGap) -> Result<()> {
        while runner.control.phase() < Phase::Overdue {
            if cursor.ahead.is_empty() {
                cursor.ahead = self.run.lines(cursor.passed, PAGE)?.into();
            }
            let mut printed = self.printed.lock();
            // A job that has printed here may not be in the record yet.
            let has_ended = |line: &&Line| {
                line.state != InputState::Pending
                    || printed.done.contains(line.number)
                    || printed.failed.contains(line.number)
            };
            let lines = Vec::from_iter(
                cursor.ahead.iter().take_while(|line| at_gap == AtGap::Skip || has_ended(line)).copied(),
            );
            let is_due = |line: &&Line| {
                line.state != InputState::Pending
                    && line.has_output
                    && !self.destination.holds(line.shown_on)
                    && !printed.of(line.state).contains(line.number)
            };
            let due = Vec::from_iter(lines.iter().filter(is_due).copied());
            drop(printed);
            if lines.is_empty() {
                break;
            }
            self.replay(runner, &due)?;
            cursor.ahead.drain(..lines.len());
            cursor.passed += lines.len() as u64;
            cursor.lost += lines.iter().filter(|line| line.is_output_lost).count() as u64;
        }
        Ok(())
    }

    fn replay(&self, runner: &Runner, lines: &[Line]) -> Result<()> {
        if lines.is_empty() {
            return Ok(());
        }
        let (results, mut shown) =
            (self.run.results(&Vec::from_iter(lines.iter().map(|line| line.number)))?, Vec::new());
        for (line, result) in lines.iter().zip(&results).take_while(|_| runner.control.phase() < Phase::Overdue) {
            let [stdout, stderr] = download(result)?;
            // Standard error is for the moment, so it is never printed twice.
            let streams =
                [(Stream::Out, stdout)].into_iter().chain(line.shown_on.is_none().then_some((Stream::Error, stderr)));
            let job = Ended { number: line.number, state: line.state, input: result.input() };
            shown.extend(self.print_once(runner, job, streams.collect())?.map(|_| line.number));
        }
        Ok(self.run.mark_shown(&shown, self.destination.mark())?)
    }
}

/// A job that has succeeded or failed for good.
#[derive(Clone, Copy)]
pub struct Ended<'a> {
    pub number: u64,
    pub state: InputState,
    pub input: &'a [u8],
}

/// Output as a job wrote it, each with the stream to print it on.
pub type Streams = Vec<(Stream, SpooledTempFile)>;

/// Reads all of a job's output before any is printed, so that an outage cannot cut it in two.
fn download(result: &JobResult) -> Result<[SpooledTempFile; 2]> {
    let transcript = Transcript::new(false);
    for part in result.output() {
        let part = part?;
        let pushed = transcript.push(Stream::Out, &part.stdout).and(transcript.push(Stream::Error, &part.stderr));
        pushed.context(CANNOT_SPOOL)?;
    }
    Ok(transcript.into_streams())
}

/// Prints a job's output in one piece, and waits for that, which slows the run to the pace of its reader. Returns
/// whether all was written. If not, the runner has failed, lost its reader or run out of grace.
pub fn print(runner: &Runner, input: &[u8], streams: Streams) -> Result<bool> {
    let mut parts = Vec::<Part>::new();
    for (stream, mut content) in streams {
        if content.seek(SeekFrom::End(0))? > 0 {
            content.rewind()?;
            let content = if runner.options.tag {
                tagged(content, &runner.template.columns.label(input)).context(CANNOT_SPOOL)?
            } else {
                content
            };
            // With `--json`, standard output is reserved for the events.
            parts.push((if runner.format == Format::Json { Stream::Error } else { stream }, Box::new(content)));
        }
    }
    if parts.is_empty() {
        return Ok(true);
    }
    let written = runner.printer.print_parts(parts);
    loop {
        match written.recv_timeout(ORDERED_INTERVAL) {
            Err(error) if error.is_timeout() && runner.control.phase() < Phase::Overdue => {}
            reply => return Ok(reply == Ok(true)),
        }
    }
}

fn tagged(mut content: SpooledTempFile, tag: &[u8]) -> std::io::Result<SpooledTempFile> {
    let (mut tagger, mut tagged, mut buffer) = (Tagger::new(tag), SpooledTempFile::new(64 << 10), [0; 4096]);
    while let length @ 1.. = content.read(&mut buffer)? {
        tagged.write_all(&tagger.push(&buffer[..length]))?;
    }
    tagged.write_all(if tagger.is_inside_line() { b"\n" } else { b"" })?;
    tagged.rewind().map(|()| tagged)
}
