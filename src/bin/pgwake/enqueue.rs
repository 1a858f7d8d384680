//! `pgwake enqueue`.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, IsTerminal, Seek, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, bail};
use indicatif::ProgressBar;
use pgwake::postgres::{IsolationLevel, Transaction};
use pgwake::{Broker, Enqueued, NewTask};
use serde_json::json;
use tempfile::SpooledTempFile;

use crate::database::{self, Database};
use crate::exit::{Exit, Usage};
use crate::output::{self, Format};
use crate::records::Records;
use crate::{parse, text, time};

/// One statement's share of a file: enough to hide the round trips, and little memory.
const CHUNK_TASKS: usize = 5000;
const CHUNK_BYTES: usize = 2 << 20;

/// Ids wait for the commit, beyond this many bytes in a temporary file.
const RECEIPT_BYTES: usize = 8 << 20;

/// An id that is printed must be of a task that is flushed, whatever the database's default.
const AWAIT_FLUSH: &str =
    "SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'";

#[derive(clap::Args)]
pub struct Args {
    /// The queue's name
    #[arg(value_parser = parse::name)]
    queue: String,
    /// One task for each
    #[arg(value_name = "PAYLOAD", required_unless_present = "file")]
    payloads: Vec<OsString>,
    /// One task for each line of this file; - is standard input
    #[arg(short, long, conflicts_with = "payloads")]
    file: Option<PathBuf>,
    /// Split the file at NUL, and take the bytes as they are
    #[arg(short = '0', long, requires = "file", conflicts_with = "payloads")]
    null: bool,
    /// Run no sooner than this long from now, such as 5m
    #[arg(long, value_name = "DURATION", value_parser = time::duration)]
    delay: Option<Duration>,
    /// Run no sooner than this time, such as 2031-05-17T09:00:00Z
    #[arg(long, value_name = "TIME", value_parser = time::moment, conflicts_with = "delay")]
    at: Option<SystemTime>,
    /// Higher runs first [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    priority: Option<i16>,
    /// Attempts before the task is dead [default: 10]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i32::MAX.into()))]
    max_attempts: Option<u32>,
    /// Skip the task if an unfinished one has this dedup key; {} stands for the payload
    #[arg(long, value_name = "KEY", value_parser = parse::name)]
    dedup_key: Option<String>,
    /// Add messages to this key, for `work --keyed` to run in order
    #[arg(long, value_parser = parse::name)]
    key: Option<String>,
    /// Keep the outcome for this long, for `wait`
    #[arg(long, value_name = "DURATION", value_parser = time::positive_duration)]
    keep: Option<Duration>,
}

pub fn run(args: &Args, database: &Database, format: Format) -> Result<Exit> {
    let mut receipts = Receipts::new(format);
    let broker = database.open()?;
    if let Some(path) = &args.file {
        args.send_file(path, &broker, &mut receipts)?;
    } else {
        let tasks = args.payloads.iter().zip(0..).map(|(payload, index)| args.task(payload.as_bytes().into(), index));
        receipts.add(&args.send(&broker, tasks.collect::<Result<_>>()?)?)?;
    }
    receipts.print().context("the tasks were enqueued, but their ids were not printed")?;
    Ok(Exit::Success)
}

impl Args {
    /// The task at `index` among those of this call.
    fn task(&self, payload: Vec<u8>, index: u64) -> Result<NewTask> {
        fn with<T>(task: NewTask, option: Option<T>, set: fn(NewTask, T) -> NewTask) -> NewTask {
            option.into_iter().fold(task, set)
        }
        let dedup_key = self.dedup_key.as_deref().map(|template| dedup_key(template, &payload, index)).transpose()?;
        let task = with(payload.into(), dedup_key, NewTask::dedup_key);
        let task = with(task, self.delay, NewTask::delay);
        let task = with(task, self.at, NewTask::run_at);
        let task = with(task, self.priority, NewTask::priority);
        let task = with(task, self.max_attempts, NewTask::max_attempts);
        Ok(with(task, self.keep, NewTask::keep))
    }

    fn send(&self, broker: &Broker, tasks: Vec<NewTask>) -> pgwake::Result<Vec<Enqueued>> {
        match &self.key {
            Some(key) => broker.keyed_queue(&self.queue)?.enqueue_many(tasks.into_iter().map(|task| (key, task))),
            None => broker.queue(&self.queue)?.enqueue_many(tasks),
        }
    }

    fn send_in(&self, broker: &Broker, tx: &mut Transaction<'_>, tasks: Vec<NewTask>) -> pgwake::Result<Vec<Enqueued>> {
        match &self.key {
            Some(key) => {
                broker.keyed_queue(&self.queue)?.enqueue_many_in(tx, tasks.into_iter().map(|task| (key, task)))
            }
            None => broker.queue(&self.queue)?.enqueue_many_in(tx, tasks),
        }
    }

    fn send_file(&self, path: &Path, broker: &Broker, receipts: &mut Receipts) -> Result<()> {
        let name = if path.as_os_str() == "-" { "standard input".into() } else { path.display().to_string() };
        let (mut records, bar) = self.open(path).with_context(|| format!("cannot read {name}"))?;
        database::check(broker)?;
        let mut client = broker.open_client()?;
        let mut transaction = client.build_transaction().isolation_level(IsolationLevel::ReadCommitted).start()?;
        transaction.batch_execute(AWAIT_FLUSH)?;
        let mut stream = || -> Result<()> {
            loop {
                let chunk = self.read_chunk(&mut records, receipts.total).with_context(|| name.clone())?;
                if chunk.is_empty() {
                    return Ok(());
                }
                receipts.add(&self.send_in(broker, &mut transaction, chunk)?)?;
                bar.set_message(text::tasks(receipts.total));
            }
        };
        stream().context("nothing was enqueued")?;
        bar.set_message(format!("committing {}", text::tasks(receipts.total)));
        transaction.commit().context("the commit was not confirmed, so all of the tasks were enqueued or none")?;
        bar.finish_and_clear();
        if let Some(line) = records.first_padded() {
            output::say(format_args!("{name}: spaces at the ends of lines were kept, first on line {line}"));
        }
        Ok(())
    }

    fn open(&self, path: &Path) -> Result<(Records, ProgressBar)> {
        let file =
            if path.as_os_str() == "-" { io::stdin().as_fd().try_clone_to_owned()?.into() } else { File::open(path)? };
        let metadata = file.metadata()?;
        let bar = if file.is_terminal() {
            ProgressBar::hidden()
        } else if metadata.is_file() {
            output::progress_bar("[{bar:30}] {percent}% {wide_msg}")?
        } else {
            output::progress_bar("{spinner} {bytes} {wide_msg}")?
        };
        bar.set_length(metadata.len());
        let input = bar.wrap_read(file);
        Ok((if self.null { Records::nul_separated(input) } else { Records::lines(input)? }, bar))
    }

    /// The next tasks, of which the first is at `index`.
    fn read_chunk(&self, records: &mut Records, index: u64) -> Result<Vec<NewTask>> {
        let (mut chunk, mut bytes) = (Vec::new(), 0);
        while chunk.len() < CHUNK_TASKS
            && bytes < CHUNK_BYTES
            && let Some(payload) = records.read()?
        {
            bytes += payload.len();
            chunk.push(self.task(payload, index + chunk.len() as u64).with_context(|| records.place())?);
        }
        Ok(chunk)
    }
}

fn dedup_key(template: &str, payload: &[u8], index: u64) -> Result<String> {
    if index > 0 && text::placeholder(template.as_bytes()).is_none() {
        bail!(Usage("with one --dedup-key, only the first task would be added; put {} in it to stand for the payload"));
    }
    let key = String::from_utf8(text::fill(template.as_bytes(), payload)).context("the dedup key is not text")?;
    parse::name(&key).map_err(|problem| anyhow!("the dedup key is refused: {problem}"))
}

/// The lines to print once the tasks are committed.
struct Receipts {
    format: Format,
    lines: BufWriter<SpooledTempFile>,
    total: u64,
    skipped: u64,
}

impl Receipts {
    fn new(format: Format) -> Self {
        Self { format, lines: BufWriter::new(SpooledTempFile::new(RECEIPT_BYTES)), total: 0, skipped: 0 }
    }

    fn add(&mut self, sent: &[Enqueued]) -> Result<()> {
        self.total += sent.len() as u64;
        self.skipped += sent.iter().filter(|task| !task.is_new()).count() as u64;
        let written = sent.iter().try_for_each(|task| match self.format {
            Format::Text => writeln!(self.lines, "{}", task.id()),
            Format::Json => writeln!(self.lines, "{}", json!({ "id": task.id().get(), "new": task.is_new() })),
        });
        written.and_then(|()| self.lines.flush()).context("cannot keep the ids in a temporary file; check TMPDIR")
    }

    fn print(mut self) -> Result<()> {
        self.lines.rewind()?;
        let mut lines = BufReader::new(self.lines.get_mut());
        while let piece @ [_, ..] = lines.fill_buf()? {
            output::write(piece)?;
            let length = piece.len();
            lines.consume(length);
        }
        if self.total == 0 {
            output::say("the file holds no tasks");
        } else if self.skipped > 0 && self.format == Format::Text {
            output::say(format_args!("skipped {} whose dedup key was taken", text::tasks(self.skipped)));
        }
        Ok(())
    }
}
