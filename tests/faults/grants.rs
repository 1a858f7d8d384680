//! The grants in the manual let each role do its job, and not the next role's.

use pgwake::{Backoff, Broker, Failed, NewTask, OnDuplicate, Outcome, Schedule, State};

use crate::support::db::{Db, fetch};
use crate::support::server::Server;
use crate::support::tour::tour;
use crate::support::{LONG, NEVER, ms};

const MANUAL: &str = include_str!("../../docs/operations.md");

/// The manual's statements for a role, made to fit this test's schema.
fn grants(db: &Db, role: &str) -> Vec<String> {
    let lines =
        MANUAL.lines().filter(|line| line.ends_with(&format!(" {role};")) || line.ends_with(&format!("'{role}');")));
    let fit = |line: &str| {
        let line = db.sql(line).replace("SCHEMA pgwake", &format!("SCHEMA {}", db.schema));
        let name = format!("{}_{role}", db.schema);
        line.replace(&format!(" {role};"), &format!(" {name}")).replace(&format!("'app_{role}'"), &format!("'{name}'"))
    };
    lines.map(fit).collect()
}

fn log_in(db: &Db, role: &str) -> Broker {
    db.execute(&format!("CREATE ROLE {}_{role} LOGIN", db.schema));
    grants(db, role).iter().for_each(|grant| db.execute(grant));
    db.builder_at(&format!("{}?user={}_{role}", db.server.url(), db.schema)).connect().unwrap()
}

/// A schema that the manual's unprivileged owner has migrated.
fn installed() -> (Db<'static>, Broker) {
    let db = Db::unmigrated(Server::shared());
    let owner = log_in(&db, "migrator");
    owner.migrate().unwrap();
    (db, owner)
}

#[track_caller]
fn denied<T: std::fmt::Debug>(result: pgwake::Result<T>) {
    assert_eq!(result.unwrap_err().sqlstate(), Some("42501"));
}

#[test]
fn the_schemas_owner_needs_no_other_right() {
    let (_db, owner) = installed();
    tour(&owner);
}

#[test]
fn a_producer_can_enqueue_and_cannot_read_or_take_tasks() {
    let (db, _) = installed();
    let producer = log_in(&db, "producer");
    producer.migrate().unwrap();
    let (queue, keyed) = (producer.queue("q").unwrap(), producer.keyed_queue("k").unwrap());
    let once = NewTask::new("a").dedup_key("a").dedup_window(ms(1));
    let id = queue.enqueue(once.clone()).unwrap().id();
    assert!(!queue.enqueue(once.clone()).unwrap().is_new());
    keyed.enqueue_in(&mut producer.open_client().unwrap(), "key", "b").unwrap();
    denied(queue.fetch_blocking(LONG));
    denied(producer.task(id));
    denied(producer.cancel(id));
    denied(queue.pause());
    assert!(queue.enqueue(NewTask::new("b").dedup_key("a").on_duplicate(OnDuplicate::Replace)).unwrap().has_replaced());

    db.execute("UPDATE pgwake.dedup SET forget_at = now(), window_end = now()");
    assert!(queue.enqueue(once).unwrap().is_new());
    let _periodic = producer.schedule("s", Schedule::every(ms(100)), move |_| Ok(queue.envelope("tick"))).unwrap();
    crate::support::eventually("it ticks", || db.count("tasks WHERE payload = 'tick'") > 0);
}

#[test]
fn a_worker_can_settle_in_every_way_and_cannot_pause() {
    let (db, _) = installed();
    let worker = log_in(&db, "worker");
    let queue = worker.queue("q").unwrap().with_retry_backoff(Backoff::fixed(ms(1)));
    let keyed = worker.keyed_queue("k").unwrap().with_retry_backoff(Backoff::fixed(ms(1)));
    db.queue().set_keep_dead(Some(NEVER)).unwrap();
    let id = db.queue().enqueue(NewTask::new("a").keep(NEVER).dedup_key("a").dedup_window(NEVER)).unwrap().id();
    assert_eq!(queue.describe().unwrap().backlog(), 1);
    assert_eq!(fetch(&queue).fail("once").unwrap(), Failed::Retry);
    let task = fetch(&queue);
    task.extend(NEVER).unwrap();
    task.ack_with([keyed.envelope("key", NewTask::new("b").dedup_key("b"))]).unwrap();
    assert_eq!(worker.wait(id, LONG).unwrap(), Some(Outcome::Done(Vec::new())));
    assert_eq!(fetch(&keyed).fail("once").unwrap(), Failed::Retry);
    assert_eq!(fetch(&keyed).fail_permanently("twice").unwrap(), Failed::Dead);
    let last = pgwake::Worker::builder(&queue).run_until_empty(|_| Ok(())).unwrap();
    assert_eq!(last.unsettled(), 0);
    denied(queue.pause());
}

#[test]
fn an_operator_can_do_all_but_change_the_schema() {
    let (db, _) = installed();
    let operator = log_in(&db, "operator");
    tour(&operator);
    let keyed = operator.keyed_queue("k").unwrap();
    keyed.set_keep_dead(Some(NEVER)).unwrap();
    keyed.enqueue("key", "a").unwrap();
    assert_eq!(keyed.purge(State::Ready).unwrap(), 1);
    let error = operator.open_client().unwrap().batch_execute(&db.sql("DROP VIEW pgwake.tasks")).unwrap_err();
    assert_eq!(error.code().unwrap().code(), "42501");
}

#[test]
fn a_role_without_grants_can_enqueue_through_a_definers_function() {
    let (db, _) = installed();
    let schema = &db.schema;
    db.execute(&format!(
        "CREATE ROLE {schema}_guest;
         CREATE FUNCTION public.{schema}_send() RETURNS bigint SECURITY DEFINER RETURN pgwake.enqueue('q', 'x')"
    ));
    db.execute(&format!("SET ROLE {schema}_guest; SELECT public.{schema}_send()"));
    assert_eq!(fetch(&db.queue()).payload(), b"x");
}

#[test]
fn each_role_can_do_its_part_in_a_group() {
    let (db, _) = installed();
    let [producer, worker, operator] = ["producer", "worker", "operator"].map(|role| log_in(&db, role));
    let (group, queue) = (producer.open_group().unwrap(), producer.queue("q").unwrap());
    queue.enqueue(NewTask::new("member").group(group.id())).unwrap();
    producer
        .keyed_queue("k")
        .unwrap()
        .enqueue("key", NewTask::new("follower").after_group(group.id()).require_success(false))
        .unwrap();
    group.close().unwrap();
    denied(group.cancel());

    fetch(&worker.queue("q").unwrap()).fail_permanently("no").unwrap();
    let follower = fetch(&worker.keyed_queue("k").unwrap());
    assert_eq!(worker.group(group.id()).info().unwrap().unwrap().dead(), 1);
    assert_eq!(worker.group(group.id()).failures(1, None).unwrap().len(), 1);
    follower.follow_up_group(pgwake::NewGroup::new().members([worker.queue("q").unwrap().envelope("x")])).unwrap();
    follower.ack().unwrap();

    assert_eq!(operator.group(group.id()).retry_dead().unwrap(), 1);
    assert_eq!(operator.group(group.id()).cancel().unwrap(), 1);
}
