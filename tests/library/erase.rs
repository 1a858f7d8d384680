//! Correcting and deleting tasks, and the warning about bloat.

use pgwake::{BulkAction, Correction, ErrorKind, Filter, NewTask, OnDuplicate, State};

use crate::support::db::{Db, fetch};
use crate::support::{NEVER, eventually};

/// The tables in which some row holds "secret", as text or as bytes.
fn tables_with_secrets(db: &Db) -> Vec<String> {
    let tables: Vec<String> =
        db.value(&format!("SELECT array_agg(tablename::text) FROM pg_tables WHERE schemaname = '{}'", db.schema));
    Vec::from_iter(
        tables.into_iter().filter(|table| db.count(&format!("{table} t WHERE t::text ~ 'secret|736563726574'")) > 0),
    )
}

#[test]
fn nothing_of_a_deleted_task_is_stored() {
    for by_filter in [false, true] {
        let db = Db::new();
        let (queue, alerts, group) = (db.queue(), db.broker.queue("alerts").unwrap(), db.broker.open_group().unwrap());
        let add = |key: &str, change: &dyn Fn(NewTask) -> NewTask| {
            let task =
                NewTask::new("secret").header("h", "secret").dedup_key(format!("secret {key}")).dedup_window(NEVER);
            queue.enqueue(change(task.group(group.id()))).unwrap().id()
        };
        let finish = || {
            let task = fetch(&queue);
            task.set_result("secret").unwrap();
            task.ack().unwrap();
        };
        let dead = add("dead", &|task| task.on_dead(alerts.envelope("x")));
        fetch(&queue).fail_permanently("secret").unwrap();
        let revived = add("revived", &|task| task.on_dead(alerts.envelope("x")));
        fetch(&queue).fail_permanently("secret").unwrap();
        let kept = add("kept", &|task| task.keep(NEVER));
        finish();
        let gone = add("gone", &|task| task);
        finish();
        assert!(db.broker.retry(revived).unwrap());
        assert_eq!(tables_with_secrets(&db).len(), 5);

        if by_filter {
            assert_eq!(db.broker.bulk(BulkAction::Purge, &Filter::new().queue("q")).run().unwrap(), 3);
        } else {
            assert_eq!([dead, revived, kept].map(|id| db.broker.delete(id).unwrap()), [true; 3]);
        }
        assert_eq!([gone, gone].map(|id| db.broker.delete(id).unwrap()), [true, false]);
        assert_eq!(tables_with_secrets(&db), [""; 0]);
        assert_eq!(alerts.info().unwrap().stats().backlog(), 2);
    }
}

#[test]
fn a_deleted_tasks_error_leaves_its_on_dead_task_also_after_a_replacement() {
    let db = Db::new();
    let (queue, task) = (db.queue(), NewTask::new("x").dedup_key("k"));
    let id = queue.enqueue(task.clone().on_dead(db.broker.queue("alerts").unwrap().envelope("x"))).unwrap().id();
    fetch(&queue).fail_permanently("secret").unwrap();
    assert!(db.broker.retry(id).unwrap());
    assert_eq!(queue.enqueue(task.on_duplicate(OnDuplicate::Replace)).unwrap().id(), id);
    assert!(db.broker.delete(id).unwrap());
    assert_eq!(tables_with_secrets(&db), [""; 0]);
}

#[test]
fn a_purge_names_the_running_tasks_that_it_left() {
    let db = Db::new();
    db.queue().enqueue_many(["a", "b", "c"]).unwrap();
    let first = fetch(&db.queue());
    let mut found = db.broker.bulk(BulkAction::Purge, &Filter::new()).dry_run();
    assert_eq!(found.run().unwrap(), 2);
    let (second, mut purge) = (fetch(&db.queue()), found.confirm());
    assert_eq!((purge.run().unwrap(), purge.skipped()), (1, 0));
    assert_eq!(purge.left_running(), [first.id(), second.id()]);
    assert_eq!(db.broker.delete(first.id()).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn running_everything_now_passes_over_a_task_that_waits_for_a_promise() {
    let db = Db::new();
    db.queue().enqueue("waits").unwrap();
    let handler = |task: &pgwake::Task| {
        let _: Option<u8> = task.step_wait("paid", "secret", NEVER)?;
        Ok(())
    };
    let worker = pgwake::Worker::builder(&db.queue()).start(handler).unwrap();
    eventually("it waits", || db.count("tasks WHERE state = 'scheduled'") == 1);
    worker.shutdown(crate::support::LONG).unwrap();
    db.queue().enqueue(NewTask::new("later").delay(NEVER)).unwrap();
    let mut run_now = db.broker.bulk(BulkAction::RunNow, &Filter::new());
    assert_eq!((run_now.run().unwrap(), run_now.skipped()), (1, 0));
    assert_eq!(db.queue().purge(State::Scheduled).unwrap(), 1);
    assert_eq!(tables_with_secrets(&db), [""; 0]);
}

#[test]
fn a_correction_keeps_the_id_and_history_or_changes_nothing() {
    let db = Db::new();
    let (queue, other) = (db.queue(), db.broker.queue("other").unwrap());
    let task = || NewTask::new("wrong").dedup_key("k").dedup_window(NEVER);
    let id = queue.enqueue(task()).unwrap().id();
    let retry = || db.broker.retry_with(id, Correction::new().payload("right").queue("other"));
    assert!(!retry().unwrap());
    fetch(&queue).fail_permanently("boom").unwrap();

    let rival = other.enqueue(task()).unwrap().id();
    assert!(retry().unwrap_err().to_string().contains("dedup key"));
    let unchanged = db.broker.task(id).unwrap().unwrap();
    assert_eq!((unchanged.queue(), unchanged.payload(), unchanged.state()), ("q", &b"wrong"[..], State::Dead));

    assert!(db.broker.delete(rival).unwrap() && retry().unwrap());
    let claimed = fetch(&other);
    assert_eq!((claimed.id(), claimed.payload()), (id, &b"right"[..]));
    assert_eq!(db.broker.task(id).unwrap().unwrap().attempts()[0].error(), "boom");
    assert!(queue.enqueue(task()).unwrap().is_new() && !other.enqueue(task()).unwrap().is_new());
}

#[test]
fn an_old_snapshot_and_a_stopped_vacuum_are_named() {
    // Other tests' transactions would be named too, so this one has a server of its own.
    let server = crate::support::server::Server::start(&[]);
    let db = Db::on(&server);
    assert_eq!(db.broker.bloat_warning().unwrap(), None);
    db.execute("ALTER TABLE pgwake.work SET (autovacuum_enabled = off)");
    db.queue().enqueue_many((0..12_000).map(|_| "x")).unwrap();
    // A backend reports its counts of dead rows when it ends, at the latest.
    db.execute_in(&mut db.client(), "DELETE FROM pgwake.work");
    let warns_of = |cause: &str| db.broker.bloat_warning().unwrap().is_some_and(|warning| warning.contains(cause));
    eventually("the setting is named", || warns_of("autovacuum is off"));

    let mut reader = db.client();
    reader.batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ").unwrap();
    let pid: i32 = reader.query_one("SELECT pg_backend_pid()", &[]).unwrap().get(0);
    db.move_clock("1 minute");
    assert!(warns_of(&format!("backend {pid} ")));
}

#[test]
fn a_confirmed_purge_spares_a_task_that_was_replaced_since_it_was_counted() {
    let db = Db::new();
    let version = |payload: &str| {
        NewTask::new(payload).header("h", "v").dedup_key("k").on_duplicate(pgwake::OnDuplicate::Replace)
    };
    db.queue().enqueue_many([version("junk"), NewTask::new("junk").header("h", "v")]).unwrap();
    let filter = Filter::new().queue("q").payload_contains("junk").header("h", "v");
    let mut found = db.broker.bulk(BulkAction::Purge, &filter).dry_run();
    assert_eq!(found.run().unwrap(), 2);
    db.queue().enqueue(version("precious")).unwrap();
    let mut purge = found.confirm();
    assert_eq!((purge.run().unwrap(), purge.skipped()), (1, 1));
    assert_eq!(fetch(&db.queue()).payload(), b"precious");
}

#[test]
fn a_tenants_name_goes_with_its_last_task() {
    let db = Db::new();
    let (queue, task) = (db.queue(), |tenant| NewTask::new("x").tenant(tenant));
    queue.set_limits(pgwake::Limits::new().tenant_concurrency(1)).unwrap();
    let dead = queue.enqueue(task("secret")).unwrap().id();
    fetch(&queue).fail_permanently("no").unwrap();
    let sent = queue.enqueue_many([task("secret").delay(NEVER), task("secret"), task("secret")]).unwrap();
    let message = db.keyed().enqueue("a", task("secret")).unwrap().id();
    assert!(db.broker.reschedule(sent[0].id(), pgwake::Reschedule::new().priority(5)).unwrap());
    queue.enqueue(task("other").delay(NEVER)).unwrap();

    assert!([dead, message, sent[0].id(), sent[1].id()].iter().all(|&id| db.broker.delete(id).unwrap()));
    // The task that is left must keep its turn.
    fetch(&queue).release(NEVER).unwrap();
    assert_eq!(db.broker.bulk(BulkAction::Purge, &Filter::new().tenant("secret")).run().unwrap(), 1);
    assert_eq!(tables_with_secrets(&db), [""; 0]);
}

#[test]
fn what_was_decided_about_a_dead_task_is_not_done_after_its_next_death() {
    let db = Db::new();
    let id = db.queue().enqueue("x").unwrap().id();
    let die = |error| fetch(&db.queue()).fail_permanently(error).unwrap();
    die("junk");
    let mut found = db.broker.bulk(BulkAction::Purge, &Filter::new().error_contains("junk")).dry_run();
    assert_eq!(found.run().unwrap(), 1);
    assert!(db.broker.retry(id).unwrap());
    die("precious");
    assert_eq!(found.confirm().run().unwrap(), 0);
}
