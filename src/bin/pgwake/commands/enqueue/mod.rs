//! `pgwake enqueue`.

mod load;
mod receipts;
mod spool;

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use pgwake::{Broker, Enqueued, NewTask};

use self::receipts::Receipts;
use self::spool::Spool;
use crate::database::{self, Database};
use crate::exit::Exit;
use crate::input::parse;
use crate::input::task_options::TaskOptions;
use crate::output::Format;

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
    #[command(flatten)]
    options: TaskOptions,
}

pub fn run(args: &Args, database: &Database, format: Format) -> Result<Exit> {
    args.options.check()?;
    let broker = database.open()?;
    let mut receipts = Receipts::new(format, args.options.replaces());
    if let Some(path) = &args.file {
        // Input from a pipe cannot be read twice, so a bad database is reported before any is consumed.
        let mut spool = Spool::read(path, args.null, &args.options, || database::check(&broker))?;
        load::load(&mut spool, &broker, &database.schema, &args.queue, &args.options, &mut receipts)?;
    } else {
        if args.payloads.len() > 1 {
            args.options.check_for_many()?;
        }
        let tasks = args.payloads.iter().map(|payload| args.options.task(payload.as_bytes().into()));
        receipts.add(&args.send(&broker, tasks.collect::<Result<_>>()?)?)?;
    }
    receipts.print().context("the tasks were enqueued, but their ids were not printed")?;
    Ok(Exit::Success)
}

impl Args {
    fn send(&self, broker: &Broker, tasks: Vec<NewTask>) -> pgwake::Result<Vec<Enqueued>> {
        match &self.options.key {
            Some(key) => broker.keyed_queue(&self.queue)?.enqueue_many(tasks.into_iter().map(|task| (key, task))),
            None => broker.queue(&self.queue)?.enqueue_many(tasks),
        }
    }
}
