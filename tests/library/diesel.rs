//! The calls that run on the caller's connection, with Diesel's. `tests/drivers` has a pooled one.

use anyhow::{Result, bail};
use diesel::{Connection, PgConnection, RunQueryDsl};
use pgwake::{ErrorKind, NewGroup, NewTask, OnDuplicate};

use crate::support::NEVER;
use crate::support::db::{Db, fetch, is_empty};

fn connect(db: &Db) -> PgConnection {
    PgConnection::establish(&db.server.url()).unwrap()
}

#[test]
fn every_call_takes_part_in_the_transaction() {
    let db = Db::new();
    let (queue, mut connection) = (db.queue(), connect(&db));
    let doomed = queue.enqueue("doomed").unwrap().id();
    let mut write = |commits: bool| {
        connection.transaction(|connection| -> Result<()> {
            let task = NewTask::new([0, 0xff]).job_name("j").header("h", "'é\"").tenant("t").priority(3).dedup_key("d");
            assert!(queue.enqueue_in(connection, task.clone().delay(NEVER))?.is_new());
            let again = queue.enqueue_many_in(connection, [task.on_duplicate(OnDuplicate::Replace), "new".into()])?;
            assert!(again[0].has_replaced() && again[1].is_new());
            db.keyed().enqueue_in(connection, "key", "message")?;
            assert!(db.broker.cancel_in(connection, doomed)?);
            db.broker.open_group_in(connection, NewGroup::new().name("empty").keep(NEVER))?.close_in(connection)?;
            db.broker.enqueue_group_in(connection, NewGroup::new().members([queue.envelope("member")]))?;
            if commits { Ok(()) } else { bail!("rolled back") }
        })
    };
    assert_eq!(write(false).unwrap_err().to_string(), "rolled back");
    assert_eq!([db.count("tasks"), db.count("tasks WHERE state = 'ready'"), db.count("groups")], [1, 1, 0]);
    write(true).unwrap();
    assert_eq!(
        [db.count("tasks WHERE state = 'ready'"), db.count("tasks WHERE state = 'cancelled'"), db.count("groups")],
        [4, 1, 2]
    );
    assert_eq!(
        db.count(r#"tasks WHERE (payload, job, headers ->> 'h', tenant, priority) = ('\x00ff', 'j', '''é"', 't', 3)"#),
        1
    );
}

#[test]
fn an_ack_commits_with_the_writes_its_result_and_its_follow_ups() {
    let db = Db::new();
    db.execute("CREATE TABLE pgwake.written (n integer)");
    db.queue().enqueue(NewTask::new("x").keep(NEVER)).unwrap();
    let (task, mut connection) = (fetch(&db.queue()), connect(&db));
    for commits in [false, true] {
        let result = task.ack_transaction(&mut connection, |connection| -> Result<()> {
            diesel::sql_query(db.sql("INSERT INTO pgwake.written VALUES (1)")).execute(connection)?;
            task.set_result("fine")?;
            task.follow_up(db.keyed().envelope("key", "next"))?;
            if commits { Ok(()) } else { bail!("rolled back") }
        });
        assert_eq!(result.is_ok(), commits);
        let counts = ["written", "tasks WHERE result = 'fine'", "tasks WHERE key = 'key'"].map(|from| db.count(from));
        assert_eq!(counts, [i64::from(commits); 3]);
    }
}

#[test]
fn ack_transaction_refuses_to_be_a_savepoint_where_ack_in_works() {
    let db = Db::new();
    db.queue().enqueue("x").unwrap();
    let task = fetch(&db.queue());
    let acked = connect(&db).transaction(|connection| -> Result<()> {
        let error = task.ack_transaction(connection, |_| -> Result<()> { panic!("the body ran") }).unwrap_err();
        assert!(error.to_string().contains("already in a transaction"), "{error}");
        Ok(task.ack_in(connection)?)
    });
    assert!(acked.is_ok() && db.count("tasks") == 0 && is_empty(&db.queue()));
}

#[test]
fn errors_have_the_same_kinds_as_with_the_postgres_crate() {
    let db = Db::new();
    let (id, mut connection) = (db.queue().enqueue("x").unwrap().id(), connect(&db));
    let task = fetch(&db.queue());
    db.broker.cancel(id).unwrap();
    let lost = task.ack_in(&mut connection).unwrap_err();
    assert_eq!((lost.kind(), lost.sqlstate()), (ErrorKind::LeaseLost, Some("PW001")));
    assert_eq!(
        Db::unmigrated(db.server).queue().enqueue_in(&mut connection, "x").unwrap_err().kind(),
        ErrorKind::Schema
    );
    diesel::sql_query("SELECT pg_terminate_backend(pg_backend_pid())").execute(&mut connection).unwrap_err();
    assert_eq!(db.queue().enqueue_in(&mut connection, "x").unwrap_err().kind(), ErrorKind::OutcomeUnknown);
}

#[test]
fn steps_and_promises_take_part_in_the_transaction() {
    let db = Db::new();
    db.queue().enqueue("x").unwrap();
    let (task, mut connection) = (fetch(&db.queue()), connect(&db));
    for commits in [false, true] {
        let result = task.step_transaction_bytes(&mut connection, "a", |connection| {
            assert!(db.broker.resolve_in(connection, "p", "yes")?);
            if commits { Ok(Vec::new()) } else { Err("rolled back".into()) }
        });
        assert_eq!(result.is_ok(), commits);
        assert_eq!([db.count("step"), db.count("promise")], [i64::from(commits); 2]);
    }
}
