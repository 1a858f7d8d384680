//! Release 0.1.0's workers obey the rules that came after them, because the database enforces those.

use std::time::{Duration, Instant};

use pgwake::{Limits, NewTask, Queue, State};

use crate::harness::Database;
use crate::harness::Release::Old;
use crate::support::{NEVER, eventually, ms};

/// A migrated database, and the queue that the action `drain` empties.
fn migrated() -> (Database, Queue) {
    let database = Database::new();
    database.migrate();
    let queue = database.builder("operator").connect().unwrap().queue("plain-rules").unwrap();
    (database, queue)
}

#[test]
fn an_old_worker_obeys_limits() {
    let (database, queue) = migrated();
    let most_at_once = |limits: Limits, tenant: fn(NewTask) -> NewTask| {
        queue.set_limits(limits).unwrap();
        queue.enqueue_many((0..24).map(|_| tenant(NewTask::new("x")))).unwrap();
        let report = database.start(Old, "drain").finish();
        assert_eq!(report.values("ran").len(), 24);
        report.max("at_once")
    };
    assert!(most_at_once(Limits::new(), |task| task) > 2);
    assert!(most_at_once(Limits::new().concurrency(2), |task| task) <= 2);
    assert_eq!(most_at_once(Limits::new().tenant_concurrency(1), |task| task.tenant("acme")), 1);

    // The third eight tasks cannot start before two periods have passed.
    let start = Instant::now();
    most_at_once(Limits::new().rate(8, Duration::from_secs(1)), |task| task);
    assert!(start.elapsed() >= Duration::from_secs(2));
}

#[test]
fn an_old_worker_never_starts_an_expired_task_and_cancels_it() {
    let (database, queue) = migrated();
    let expired = queue.enqueue(NewTask::new("expired").priority(1).expires_in(ms(1))).unwrap().id();
    let live = queue.enqueue(NewTask::new("live").expires_in(NEVER)).unwrap().id();
    eventually("it expires", || database.value("SELECT min(expires_at) < now() FROM pgwake.tasks"));
    assert_eq!(database.start(Old, "drain").finish().values("ran"), [live.get()]);
    let cancelled = queue.list(State::Cancelled, 10, None).unwrap();
    let found = Vec::from_iter(cancelled.tasks().iter().map(|task| (task.id(), task.last_error())));
    assert_eq!(found, [(expired, Some("expired"))]);
}
