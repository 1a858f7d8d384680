//! Enqueues a spooled file in one transaction, a chunk at a time.

use std::error::Error;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use indicatif::ProgressBar;
use pgwake::postgres::Client;
use pgwake::postgres::error::Severity;
use pgwake::postgres::types::Type;
use pgwake::{Backoff, Broker, ErrorKind, NewTask};

use super::receipts::Receipts;
use super::spool::Spool;
use crate::input::task_options::TaskOptions;
use crate::output::{self, text};

/// A chunk is large enough to hide its round trip, and small enough to take little memory.
const CHUNK_TASKS: usize = 5000;
const CHUNK_BYTES: usize = 2 << 20;

/// How often the transaction is tried when the server rolls it back to end a deadlock.
const TRIES: u32 = 5;
const RETRY: Backoff = Backoff::exponential(Duration::from_millis(100), Duration::from_secs(2)).jitter(0.5);

/// The transaction is idle only while a chunk is read from the spool, which a very short server timeout
/// must not interrupt. A printed id must be that of a flushed task, whatever the database's default.
const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '60s'; \
    SELECT pg_catalog.set_config('synchronous_commit', 'on', true) \
    WHERE pg_catalog.current_setting('synchronous_commit') = 'off'";

/// Each statement takes its dedup keys in sorted order, but the chunks come in the file's order. Two files
/// with the same keys could therefore deadlock, so those for one queue are loaded one after the other.
const LOCK_QUEUE: &str = "SELECT pg_catalog.pg_advisory_xact_lock(pg_catalog.hashtextextended($1, 0))";

pub fn load(
    spool: &mut Spool,
    broker: &Broker,
    schema: &str,
    queue: &str,
    options: &TaskOptions,
    receipts: &mut Receipts,
) -> Result<()> {
    if spool.count() == 0 {
        return Ok(());
    }
    let bar = output::progress_bar("[{bar:30}] {percent}% {wide_msg}")?;
    bar.set_length(spool.count());
    let load = Load { broker, schema, queue, options, bar };
    let mut tries = 1;
    let mut client = loop {
        receipts.clear();
        match load.send_all(spool, receipts) {
            Err(error) if is_deadlock(&error) && tries < TRIES => std::thread::sleep(RETRY.delay(tries - 1)),
            sent => break sent.context("nothing was enqueued")?,
        }
        tries += 1;
    };
    load.bar.set_message(format!("committing {}", text::tasks(spool.count())));
    client.batch_execute("COMMIT").map_err(|error| {
        // The server answers with an ERROR only when it has rolled back. After any other failure it may have committed.
        let outcome = match error.as_db_error().and_then(|error| error.parsed_severity()) {
            Some(Severity::Error) => "nothing was enqueued",
            _ => "the commit was not confirmed, so all of the tasks were enqueued or none",
        };
        anyhow!(error).context(outcome)
    })
}

struct Load<'a> {
    broker: &'a Broker,
    schema: &'a str,
    queue: &'a str,
    options: &'a TaskOptions,
    bar: ProgressBar,
}

impl Load<'_> {
    /// Sends every task, and returns the connection with its transaction still open. On an error the
    /// connection is closed, which rolls the transaction back.
    fn send_all(&self, spool: &mut Spool, receipts: &mut Receipts) -> Result<Client> {
        let mut client = self.broker.open_client()?;
        client.batch_execute(BEGIN)?;
        if self.options.has_dedup_key() {
            self.bar.set_message("waiting for other files for this queue");
            let lock = format!("pgwake file {:?} {:?}", self.schema, self.queue);
            client.query_typed(LOCK_QUEUE, &[(&lock, Type::TEXT)])?;
        }
        self.bar.set_position(0);
        self.bar.set_message("enqueueing");
        let mut payloads = spool.payloads()?.peekable();
        while payloads.peek().is_some() {
            let (mut chunk, mut bytes) = (Vec::new(), 0);
            while chunk.len() < CHUNK_TASKS
                && bytes < CHUNK_BYTES
                && let Some(payload) = payloads.next().transpose()?
            {
                bytes += payload.len() + self.options.header_bytes();
                chunk.push(self.options.task(payload)?);
            }
            let sent = self.send(&mut client, chunk).map_err(without_doubt)?;
            receipts.add(&sent)?;
            self.bar.inc(sent.len() as u64);
        }
        Ok(client)
    }

    fn send(&self, client: &mut Client, tasks: Vec<NewTask>) -> pgwake::Result<Vec<pgwake::Enqueued>> {
        match &self.options.key {
            Some(key) => {
                self.broker.keyed_queue(self.queue)?.enqueue_many_in(client, tasks.into_iter().map(|task| (key, task)))
            }
            None => self.broker.queue(self.queue)?.enqueue_many_in(client, tasks),
        }
    }
}

/// The library cannot tell that a transaction is open, so after a lost connection it says that the statement
/// may have committed. Here it cannot have, so only the cause is kept.
fn without_doubt(error: pgwake::Error) -> anyhow::Error {
    match error.source().filter(|_| error.kind() == ErrorKind::OutcomeUnknown) {
        Some(cause) => anyhow!("the connection was lost: {}", pgwake::with_causes(cause)),
        None => error.into(),
    }
}

fn is_deadlock(error: &anyhow::Error) -> bool {
    let driver = error.chain().find_map(|cause| cause.downcast_ref::<pgwake::postgres::Error>());
    driver.and_then(|error| error.code()).is_some_and(|code| code.code() == "40P01")
}
