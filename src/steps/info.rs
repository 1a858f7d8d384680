//! What operators see of a task's steps, and do with them.

use std::time::SystemTime;

use postgres::Row;
use postgres::types::Type;

use crate::broker::Broker;
use crate::db::{Param, Retry, column};
use crate::error::{Error, Result};
use crate::task::{Payload, TaskId};

/// A listing has at most this much of each value.
const PREVIEW_BYTES: i32 = 4 << 10;

/// What a step does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum StepKind {
    /// It ran a closure or a command.
    Run,
    /// It sleeps.
    Sleep,
    /// It waits for a promise.
    Wait,
    /// It started a task or a group.
    Spawn,
    /// It waits for a task or a group that an earlier step started.
    Join,
}

impl StepKind {
    /// Its name in lower case.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Run => "run",
            Self::Sleep => "sleep",
            Self::Wait => "wait",
            Self::Spawn => "spawn",
            Self::Join => "join",
        }
    }

    fn parse(word: &str) -> Result<Self> {
        let all = [Self::Run, Self::Sleep, Self::Wait, Self::Spawn, Self::Join];
        all.into_iter().find(|kind| kind.as_str() == word).ok_or_else(|| Error::unexpected(word))
    }
}

/// A stored step, as [`Broker::steps`] read it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StepInfo {
    name: String,
    occurrence: u32,
    kind: StepKind,
    started_at: SystemTime,
    finished_at: Option<SystemTime>,
    deadline: Option<SystemTime>,
    promise: Option<String>,
    value: Option<Payload>,
    value_size: usize,
}

impl StepInfo {
    /// The name that the handler gave it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// How many steps of the same name the handler called before it.
    pub fn occurrence(&self) -> u32 {
        self.occurrence
    }

    /// What it does.
    pub fn kind(&self) -> StepKind {
        self.kind
    }

    /// When it began to wait, or the run that succeeded began.
    pub fn started_at(&self) -> SystemTime {
        self.started_at
    }

    /// When it finished, unless it still waits.
    pub fn finished_at(&self) -> Option<SystemTime> {
        self.finished_at
    }

    /// When a sleep ends, or a wait times out.
    pub fn deadline(&self) -> Option<SystemTime> {
        self.deadline
    }

    /// The promise of a wait.
    pub fn promise(&self) -> Option<&str> {
        self.promise.as_deref()
    }

    /// The first 4 KiB of its value. A sleep has none, and neither has a wait that is unfinished or timed out.
    pub fn value(&self) -> Option<&[u8]> {
        self.value.as_ref().map(|value| &*value.0)
    }

    /// The size of the whole value, in bytes.
    pub fn value_size(&self) -> usize {
        self.value_size
    }

    fn from_row(row: &Row) -> Result<Self> {
        Ok(Self {
            name: column(row, "name")?,
            occurrence: column::<i32>(row, "occurrence")?.unsigned_abs(),
            kind: StepKind::parse(column(row, "kind")?)?,
            started_at: column(row, "started_at")?,
            finished_at: column(row, "finished_at")?,
            deadline: column(row, "deadline")?,
            promise: column(row, "promise")?,
            value: column::<Option<_>>(row, "value")?.map(Payload),
            value_size: column::<Option<i32>>(row, "value_size")?.unwrap_or(0).unsigned_abs() as usize,
        })
    }
}

impl Broker {
    /// A task's stored steps, in the order in which they began. They are deleted with their task.
    pub fn steps(&self, id: TaskId) -> Result<Vec<StepInfo>> {
        let store = self.store();
        let steps = store.call(store.default_deadline(), Retry::Harmless, move |schema, connection| {
            let params: [Param<'_>; 2] = [(&id.get(), Type::INT8), (&PREVIEW_BYTES, Type::INT4)];
            schema
                .query(connection, "SELECT * FROM pgwake.list_steps($1, $2)", &params)?
                .iter()
                .map(StepInfo::from_row)
                .collect()
        });
        steps.map_err(|error| error.context(format_args!("reading the steps of task {id}")))
    }
}
