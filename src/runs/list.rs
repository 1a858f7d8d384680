//! A process's list of inputs.

use postgres::Row;
use postgres::types::Type;

use super::calls::{argument, int8, query};
use super::session::{Role, Run};
use crate::db::column;
use crate::error::{Error, Result};

/// An input, as it is added to a list.
#[derive(Clone, Debug)]
pub struct NewInput<'a> {
    /// The payload of its task.
    pub bytes: &'a [u8],
    /// For each file that the input names, 8 bytes that stand for its name and 8 that change with it. A finished input
    /// runs again if one differs from the [stamp](super::EndedJob::stamp) of its job, unless it is the jobs' output.
    pub stamp: Option<Vec<u8>>,
}

/// What has become of an input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputState {
    /// No end of its job has been recorded.
    Pending,
    /// Its job has succeeded.
    Done,
    /// Its job has failed for good.
    Failed,
}

impl InputState {
    fn of(row: &Row) -> Result<Self> {
        Ok(match column(row, "state")? {
            "done" => Self::Done,
            "failed" => Self::Failed,
            _ => Self::Pending,
        })
    }
}

/// What [`Run::list`] found of an input.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Listed {
    /// Its number in the run, from 1.
    pub number: u64,
    /// It is `Pending` if its job will run.
    pub state: InputState,
    /// Whether it runs again because its files have changed.
    pub is_changed: bool,
}

/// A line of this process's list, as it stands now.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Line {
    /// Its input's number.
    pub number: u64,
    /// What has become of its input.
    pub state: InputState,
    /// Whether output of its job is stored.
    pub has_output: bool,
    /// Whether its job ended under a release that stored no output.
    pub is_output_lost: bool,
    /// The [place](super::Shown::place) where its output was last printed, or `None` if it has not been printed.
    pub shown_on: Option<i64>,
}

impl Run {
    /// Adds inputs to the end of this process's list, and enqueues those that must run. `is_last` ends the list.
    ///
    /// After an error, call it again with the same inputs.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if this process has only joined the run.
    pub fn list(&self, inputs: &[NewInput<'_>], is_last: bool) -> Result<Vec<Listed>> {
        let session = &self.0;
        if session.options.role == Role::Join {
            return Err(Error::invalid("a process that has joined a run has no list"));
        }
        let mut lines = session.lines.lock();
        let arguments = vec![
            int8(session.id),
            int8(*lines + 1),
            argument(Vec::from_iter(inputs.iter().map(|input| input.bytes.to_vec())), Type::BYTEA_ARRAY),
            argument(Vec::from_iter(inputs.iter().map(|input| input.stamp.clone())), Type::BYTEA_ARRAY),
            argument(session.options.retries_failed, Type::BOOL),
            session.max_attempts(),
            argument(is_last, Type::BOOL),
        ];
        let sql = "SELECT number, state, is_changed FROM pgwake.list_inputs($1, $2, $3, $4, $5, $6, $7)";
        let listed = |row| {
            Ok(Listed {
                number: column::<i64>(row, "number")?.unsigned_abs(),
                state: InputState::of(row)?,
                is_changed: column(row, "is_changed")?,
            })
        };
        let rows = query(session.store(), sql, arguments)?;
        *lines += rows.len() as i64;
        rows.iter().map(listed).collect()
    }

    /// Up to `count` lines of this process's list, after its first `skipped`.
    pub fn lines(&self, skipped: u64, count: u16) -> Result<Vec<Line>> {
        let arguments = vec![int8(self.0.id), int8(skipped.cast_signed()), argument(i32::from(count), Type::INT4)];
        let line = |row| {
            Ok(Line {
                number: column::<i64>(row, "number")?.unsigned_abs(),
                state: InputState::of(row)?,
                has_output: column(row, "has_output")?,
                is_output_lost: column(row, "is_output_lost")?,
                shown_on: column(row, "shown_on")?,
            })
        };
        query(self.0.store(), "SELECT * FROM pgwake.run_lines($1, $2, $3)", arguments)?.iter().map(line).collect()
    }
}
