//! A task's options as the SQL function `enqueue_many` takes them. `options.sql` reads them.

use crate::db::JsonObject;
use crate::task::{Envelope, Expiry, GroupRecord, OnDuplicate};

/// The options that are set, for a statement that sends its tasks to `queue` unless they name another.
pub(crate) fn options_of(envelope: &Envelope, queue: &str) -> JsonObject {
    let (task, more) = (&envelope.task, envelope.task.options());
    let headers = more.headers.iter().fold(JsonObject::default(), |all, (name, value)| all.text(name, Some(value)));
    let options = match more.expiry {
        Some(Expiry::In(time)) => JsonObject::default().seconds("expires_in", Some(time)),
        Some(Expiry::At(moment)) => JsonObject::default().moment("expires_at", Some(moment)),
        None => JsonObject::default(),
    };
    options
        .text("queue", Some(envelope.queue()).filter(|&own| own != queue))
        .text("key", envelope.key())
        .text("job", envelope.job_name())
        .text("tenant", envelope.tenant())
        .value("priority", task.priority)
        .value("max_attempts", task.max_attempts.map(|attempts| attempts.min(i32::MAX.unsigned_abs())))
        .value("notify", task.silent.then_some(false))
        .seconds("delay", task.delay)
        .moment("run_at", task.run_at)
        .seconds("keep", task.keep)
        .value("headers", Some(headers).filter(|headers| !headers.is_empty()))
        .text("dedup_key", envelope.dedup_key())
        .seconds("dedup_window", task.dedup_window)
        .text("on_duplicate", (more.on_duplicate == OnDuplicate::Replace).then_some("replace"))
        .seconds("max_delay", more.max_delay)
        .value("group_id", more.group)
        .value("after_group", more.after_group)
        .value("require_success", more.require_success)
        .value("new_group", more.new_group.as_deref().map(new_group))
        .value("on_dead", envelope.on_dead().map(on_dead))
}

/// The task is described whole. No queue has the empty name, so its own is always among its options.
fn on_dead(envelope: &Envelope) -> JsonObject {
    let digits = envelope.payload().iter().flat_map(|byte| [byte >> 4, byte & 15]);
    let payload = String::from_iter(digits.filter_map(|digit| char::from_digit(digit.into(), 16)));
    options_of(envelope, "").text("payload", Some(&payload))
}

fn new_group(record: &GroupRecord) -> JsonObject {
    let group = JsonObject::default().value("id", Some(record.id)).value("closed", Some(record.is_closed));
    group.text("name", record.name.as_deref()).seconds("keep", record.keep)
}
