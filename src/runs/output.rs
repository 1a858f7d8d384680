//! Stores what jobs wrote, and reads it back, a part at a time.

use std::fmt;
use std::io::Read;
use std::sync::Arc;

use postgres::Row;
use postgres::types::Type;

use super::calls::{argument, int8, query};
use super::ended::{OutputPart, StoredOutput};
use super::session::Run;
use crate::db::column;
use crate::error::{Error, ErrorKind, Result};
use crate::random::random_bits;
use crate::store::Store;

/// This much of each stream is stored with the job's record, and so costs no statement of its own.
const FIRST_PART_BYTES: u64 = 32 << 10;

const PART_BYTES: u64 = 1 << 20;

/// A job that has ended, as it was recorded.
pub struct JobResult {
    store: Arc<Store>,
    run: i64,
    number: u64,
    input: Vec<u8>,
    error: Option<String>,
    output: StoredOutput,
}

impl Run {
    /// Reads a job's two streams to their ends, and sends what is too long to go with its record.
    pub fn store_output(&self, stdout: &mut dyn Read, stderr: &mut dyn Read) -> Result<StoredOutput> {
        let mut read = |limit| {
            let mut part = OutputPart::default();
            let read = (&mut *stdout).take(limit).read_to_end(&mut part.stdout);
            let read = read.and_then(|_| (&mut *stderr).take(limit).read_to_end(&mut part.stderr));
            read.map(|_| part)
                .map_err(|error| Error::caused_by(ErrorKind::InvalidInput, error).context("reading output"))
        };
        let mut output = StoredOutput { first: read(FIRST_PART_BYTES)?, id: None, parts: 0 };
        loop {
            let OutputPart { stdout, stderr } = read(PART_BYTES)?;
            if stdout.is_empty() && stderr.is_empty() {
                return Ok(output);
            }
            output.parts += 1;
            let arguments = vec![
                int8(self.0.run),
                int8(*output.id.get_or_insert_with(|| random_bits().cast_signed())),
                argument(output.parts, Type::INT4),
                argument(stdout, Type::BYTEA),
                argument(stderr, Type::BYTEA),
            ];
            let sql = "INSERT INTO pgwake.run_output SELECT $1, $2, $3, $4, $5 \
                       FROM pgwake.run WHERE id = $1 AND name IS NOT NULL ON CONFLICT DO NOTHING";
            query(self.0.store(), sql, arguments)?;
        }
    }

    /// The recorded jobs of these inputs, in the same order. Each holds up to 64 KiB of its output.
    pub fn results(&self, numbers: &[u64]) -> Result<Vec<JobResult>> {
        let numbers = argument(Vec::from_iter(numbers.iter().map(|number| number.cast_signed())), Type::INT8_ARRAY);
        let sql = "SELECT i.* FROM pg_catalog.unnest($2) WITH ORDINALITY n (number, position), LATERAL \
                   (SELECT * FROM pgwake.run_input WHERE run = $1 AND number = n.number OFFSET 0) i ORDER BY position";
        let store = self.0.store();
        query(store, sql, vec![int8(self.0.run), numbers])?.iter().map(|row| JobResult::new(store, row)).collect()
    }
}

impl OutputPart {
    fn of(row: &Row) -> Result<Self> {
        let stream = |name| column::<Option<Vec<u8>>>(row, name).map(Option::unwrap_or_default);
        Ok(Self { stdout: stream("stdout")?, stderr: stream("stderr")? })
    }
}

impl JobResult {
    pub(super) fn new(store: &Arc<Store>, row: &Row) -> Result<Self> {
        Ok(Self {
            store: store.clone(),
            run: column(row, "run")?,
            number: column::<i64>(row, "number")?.unsigned_abs(),
            input: column::<Option<Vec<u8>>>(row, "input")?.unwrap_or_default(),
            error: column::<Option<&[u8]>>(row, "error")?.map(|error| String::from_utf8_lossy(error).into()),
            output: StoredOutput {
                first: OutputPart::of(row)?,
                id: column(row, "output")?,
                parts: column(row, "parts")?,
            },
        })
    }

    /// Its input's number.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// Its input.
    pub fn input(&self) -> &[u8] {
        &self.input
    }

    /// Why it failed, if it did.
    pub fn error(&self) -> Option<&str> {
        self.error.as_deref()
    }

    /// Its output. Each part after the first is read from the database when it is asked for.
    pub fn output(&self) -> impl Iterator<Item = Result<OutputPart>> {
        let read = |part| {
            let arguments = vec![int8(self.run), argument(self.output.id, Type::INT8), argument(part, Type::INT4)];
            let sql = "SELECT stdout, stderr FROM pgwake.run_output WHERE run = $1 AND id = $2 AND part = $3";
            let is_gone = || Error::new(ErrorKind::Conflict, "the job has run again, or its run was forgotten");
            OutputPart::of(query(&self.store, sql, arguments)?.first().ok_or_else(is_gone)?)
        };
        std::iter::once(Ok(self.output.first.clone())).chain((1..=self.output.parts).map(read))
    }

    /// The last 32 KiB of each of its streams, where a failure is usually explained.
    pub fn output_end(&self) -> Result<OutputPart> {
        // The last part of a stream may be short, so the one before it is needed too.
        let sql = "SELECT pg_catalog.substr(bytes, pg_catalog.length(bytes) - $4 + 1) \
                   FROM pgwake.run_output, LATERAL (SELECT CASE WHEN $3 THEN stdout ELSE stderr END AS bytes) stream \
                   WHERE run = $1 AND id = $2 AND pg_catalog.length(bytes) > 0 ORDER BY part DESC LIMIT 2";
        let end = |is_stdout: bool, first: &[u8]| {
            let mut bytes = first.to_vec();
            if let Some(id) = self.output.id {
                let size = argument(FIRST_PART_BYTES as i32, Type::INT4);
                let rows =
                    query(&self.store, sql, vec![int8(self.run), int8(id), argument(is_stdout, Type::BOOL), size])?;
                for row in rows.iter().rev() {
                    bytes.extend(column::<&[u8]>(row, 0)?);
                }
            }
            Ok::<_, Error>(bytes.split_off(bytes.len().saturating_sub(FIRST_PART_BYTES as usize)))
        };
        let OutputPart { stdout, stderr } = &self.output.first;
        Ok(OutputPart { stdout: end(true, stdout)?, stderr: end(false, stderr)? })
    }
}

/// Leaves out the input and the output, which may be large or private.
impl fmt::Debug for JobResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JobResult").field("number", &self.number).finish_non_exhaustive()
    }
}
