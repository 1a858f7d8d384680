//! The tasks that a form names, and whether they are still as its confirmation showed them.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::params::Params;
use super::problem::Problem;
use crate::{TaskId, TaskInfo};

/// Each task is one statement, so a longer list belongs in a filter.
const MAX_IDS: usize = 200;

pub(super) fn task_ids(params: &Params) -> Result<Vec<TaskId>, Problem> {
    let ids: Vec<TaskId> = params.all("id").map(str::parse::<TaskId>).collect::<Result<_, _>>()?;
    if !(1..=MAX_IDS).contains(&ids.len()) {
        return Err(Problem::bad_request(format!("Select between 1 and {MAX_IDS} tasks.")));
    }
    Ok(ids)
}

/// Stands for a task as a confirmation saw it. It changes when the task finishes, is retried, or gets another payload.
pub(super) fn version(id: TaskId, task: Option<&TaskInfo>) -> String {
    let mut hasher = DefaultHasher::new();
    task.map(|task| (task.finished_at(), task.queue(), task.payload())).hash(&mut hasher);
    format!("{id}.{:x}", hasher.finish())
}

/// Whether the task is as its confirmation saw it. A script has seen nothing, and means the task as it is.
pub(super) fn is_as_seen(params: &Params, id: TaskId, task: Option<&TaskInfo>) -> bool {
    let version = version(id, task);
    params.get("version").is_none() || params.all("version").any(|seen| seen == version)
}
