//! The arguments by which an enqueue creates groups.

use postgres::types::Type;

use crate::db::Params;
use crate::task::{Envelope, GroupRecord};
use crate::time::to_seconds;

/// The named arguments that describe new groups, which both `create_groups` and `enqueue_tasks` take.
pub(crate) fn record_arguments<'a>(params: &mut Params<'a>, records: &[&'a GroupRecord]) -> String {
    format!(
        "_new_groups => {}, _group_names => {}, _group_keeps => {}, _groups_closed => {}",
        params.add(Vec::from_iter(records.iter().map(|record| record.id.get())), Type::INT8_ARRAY),
        params.add(Vec::from_iter(records.iter().map(|record| record.name.as_deref())), Type::TEXT_ARRAY),
        params.add(Vec::from_iter(records.iter().map(|record| record.keep.map(to_seconds))), Type::FLOAT8_ARRAY),
        params.add(Vec::from_iter(records.iter().map(|record| record.is_closed)), Type::BOOL_ARRAY),
    )
}

/// The further arguments of `enqueue_tasks` for the groups that these tasks create. It is empty if there are none.
pub(super) fn new_group_arguments<'a>(params: &mut Params<'a>, tasks: &[&'a Envelope]) -> String {
    let records = Vec::from_iter(tasks.iter().filter_map(|envelope| envelope.task.options().new_group.as_deref()));
    if records.is_empty() { String::new() } else { format!(", {}", record_arguments(params, &records)) }
}
