//! How tasks join a group, and how they are counted.

use pgwake::{GroupId, GroupState, State, Worker};

use super::*;
use crate::support::proxy::Fault;
use crate::support::{NEVER, eventually, ms};

#[test]
fn members_that_finish_while_the_producer_is_still_adding_release_nothing() {
    let db = Db::new();
    let group = db.broker.open_group().unwrap();
    next(&db).enqueue(follower(&group)).unwrap();
    for _ in 0..3 {
        db.queue().enqueue(member(&group)).unwrap();
        fetch(&db.queue()).ack().unwrap();
        assert!(is_empty(&next(&db)));
    }
    assert_eq!(db.count("tasks WHERE state = 'scheduled' AND due_at < 'infinity'"), 1);
    group.close().unwrap();
    group.close().unwrap();
    assert_released_once(&db);
}

#[test]
fn every_ending_counts_and_the_follower_can_list_the_failures() {
    let db = Db::new();
    let group = db.broker.open_group().unwrap();
    let add = |task: NewTask| db.queue().enqueue(task).unwrap().id();
    add(member(&group));
    fetch(&db.queue()).ack().unwrap();
    let dead = db.keyed().enqueue("key", member(&group)).unwrap().id();
    fetch(&db.keyed()).fail_permanently("broken").unwrap();
    let cancelled = add(member(&group));
    db.broker.cancel(cancelled).unwrap();
    add(member(&group));
    assert_eq!(db.queue().purge(State::Ready).unwrap(), 1);
    next(&db).enqueue(follower(&group).require_success(false)).unwrap();
    let expired = add(member(&group).expires_in(ms(1)));
    group.close().unwrap();

    let group = db.broker.group(fetch(&next(&db)).after_group().unwrap());
    let info = info(&group);
    assert_eq!([info.done(), info.dead(), info.cancelled(), info.expired(), info.purged()], [1; 5]);
    assert_eq!((info.members(), info.failed(), info.has_succeeded()), (5, 4, false));
    let failures = group.failures(2, None).unwrap();
    assert_eq!(Vec::from_iter(failures.iter().map(|task| task.id())), [dead, cancelled]);
    assert_eq!(failures[0].last_error(), Some("broken"));
    assert_eq!(Vec::from_iter(group.failures(2, Some(cancelled)).unwrap().iter().map(|task| task.id())), [expired]);
}

#[test]
fn a_member_whose_last_lease_runs_out_counts_as_dead() {
    let db = Db::new();
    let task = db.queue().envelope(NewTask::new("crashes").max_attempts(1));
    let lenient = NewTask::new("x").require_success(false);
    let group = db.broker.enqueue_group(NewGroup::new().members([task]).follower(next(&db).envelope(lenient))).unwrap();
    let stale = fetch(&db.queue());
    db.expire_leases();
    assert!(is_empty(&db.queue()));
    assert_eq!(stale.ack().unwrap_err().kind(), ErrorKind::LeaseLost);
    assert_eq!((info(&group).dead(), info(&group).done()), (1, 0));
    assert_released_once(&db);
}

#[test]
fn a_retry_a_duplicate_and_a_rolled_back_savepoint_are_not_counted() {
    let db = Db::new();
    let group = db.broker.open_group().unwrap();
    let task = || member(&group).dedup_key("once");
    db.queue().enqueue_many([task(), task()]).unwrap();
    assert!(!db.queue().enqueue(task()).unwrap().is_new());
    let mut client = begin(&db, "READ COMMITTED");
    client.batch_execute("SAVEPOINT s").unwrap();
    db.queue().enqueue_in(&mut client, member(&group)).unwrap();
    client.batch_execute("ROLLBACK TO s").unwrap();
    db.keyed().enqueue_in(&mut client, "key", member(&group)).unwrap();
    commit(client).unwrap();
    fetch(&db.queue()).fail("once").unwrap();
    assert_eq!((info(&group).members(), info(&group).unfinished()), (2, 2));
}

#[test]
fn a_closed_group_takes_members_only_from_a_running_member() {
    let db = Db::new();
    let group = fan_in(&db, 1);
    assert_refused(db.queue().enqueue(member(&group)), "is closed");
    let task = fetch(&db.queue());
    db.keyed().enqueue("key", NewTask::new("child").group(task.group().unwrap())).unwrap();
    task.ack().unwrap();
    assert_refused(db.queue().enqueue(member(&group)), "is closed");
    let batch = fetch(&db.keyed());
    db.queue().enqueue(member(&group)).unwrap();
    batch.ack().unwrap();

    // The last member adds another with its ack, and then in its own transaction after the ack.
    fetch(&db.queue()).ack_with([db.queue().envelope(member(&group))]).unwrap();
    let (task, mut client) = (fetch(&db.queue()), begin(&db, "READ COMMITTED"));
    client.batch_execute("SET CONSTRAINTS ALL IMMEDIATE").unwrap();
    task.ack_in(&mut client).unwrap();
    db.queue().enqueue_in(&mut client, member(&group)).unwrap();
    commit(client).unwrap();
    assert!(is_empty(&next(&db)));
    fetch(&db.queue()).ack().unwrap();
    assert_released_once(&db);
    assert_eq!(info(&group).done(), 5);
    assert_refused(db.queue().enqueue(member(&group)), "is closed");
}

#[test]
fn ten_thousand_and_their_follower_are_stored_together_or_not_at_all() {
    let db = Db::new();
    let members = || (0..10_000).map(|_| db.queue().envelope("part"));
    let lost = next(&db).envelope(NewTask::new("follower").group(GroupId::from(404)));
    assert_refused(
        db.broker.enqueue_group(NewGroup::new().members(members()).follower(lost)),
        "group 404 does not exist",
    );
    let mut client = begin(&db, "READ COMMITTED");
    db.broker.enqueue_group_in(&mut client, NewGroup::new().members(members().take(3))).unwrap();
    client.batch_execute("ROLLBACK").unwrap();
    assert_eq!(["tasks", "groups"].map(|view| db.count(view)), [0, 0]);

    let info = info(&fan_in(&db, 10_000));
    assert_eq!((info.state(), info.unfinished(), info.followers()), (GroupState::Closed, 10_000, 1));
    Worker::builder(&db.queue()).run_until_empty(|_| Ok(())).unwrap();
    assert_released_once(&db);
}

#[test]
fn a_group_that_is_opened_in_a_transaction_takes_members_once_that_has_committed() {
    let db = Db::new();
    let mut client = begin(&db, "READ COMMITTED");
    let group = db.broker.open_group_in(&mut client, NewGroup::new().name("import")).unwrap();
    assert!(group.info().unwrap().is_none());
    commit(client).unwrap();
    db.queue().enqueue(member(&group)).unwrap();
    assert_eq!((info(&group).state(), info(&group).unfinished()), (GroupState::Open, 1));
}

#[test]
fn a_handler_fans_out_with_its_ack_exactly_once() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    let (jobs, parts) = (broker.queue("jobs").unwrap(), broker.queue("q").unwrap());
    let fan_out =
        || NewGroup::new().members([parts.envelope("part")]).follower(broker.queue("next").unwrap().envelope("x"));
    jobs.enqueue("job").unwrap();
    let stale = fetch(&jobs);
    stale.follow_up_group(fan_out()).unwrap();
    db.expire_leases();
    let task = fetch(&jobs);
    assert_eq!(stale.ack().unwrap_err().kind(), ErrorKind::LeaseLost);
    let id = task.follow_up_group(fan_out()).unwrap();
    assert_eq!(db.count("groups"), 0);
    proxy.trap(".enqueue_many(", Fault::LoseReply);
    task.ack().unwrap();
    assert!(proxy.traps_sprung());
    assert_eq!((db.count("groups"), info(&db.broker.group(id)).unfinished()), (1, 1));
    fetch(&db.queue()).ack().unwrap();
    assert_released_once(&db);
}

#[test]
fn sql_alone_can_open_fill_close_and_read_a_group() {
    let db = Db::new();
    let id: i64 = db.value("SELECT pgwake.open_group('import')");
    db.execute(&format!(
        "SELECT pgwake.enqueue('q', n::text, group_id => {id}) FROM generate_series(1, 3) n;
         SELECT pgwake.enqueue('next', 'summary', after_group => {id}, require_success => true)"
    ));
    assert_eq!([(); 2].map(|()| db.value::<bool>(&format!("SELECT pgwake.close_group({id})"))), [true, false]);
    let row = || {
        db.value::<String>("SELECT concat_ws(' ', name, state, members, done, followers, succeeded) FROM pgwake.groups")
    };
    assert_eq!(row(), "import closed 3 0 1");
    for _ in 0..3 {
        let task = fetch(&db.queue());
        let receipt = task.begin_external_ack().unwrap();
        db.execute(&format!("SELECT pgwake.ack({}, {})", receipt.id(), receipt.token()));
    }
    assert_eq!(row(), "import finished 3 3 0 t");
    assert_released_once(&db);
}

#[test]
fn bad_input_is_refused_by_name_and_writes_nothing() {
    let db = Db::new();
    let (unknown, queue) = (db.broker.group(404.into()), db.queue());
    assert_eq!(unknown.info().unwrap(), None);
    assert_refused(queue.enqueue_many([NewTask::new("x"), member(&unknown)]), "group 404 does not exist");
    assert_refused(queue.enqueue(follower(&unknown)), "group 404 does not exist");
    assert_refused(unknown.close(), "does not exist");
    assert_refused(unknown.cancel(), "does not exist");
    assert_refused(unknown.retry_dead(), "does not exist");
    assert_refused(unknown.wait(NEVER), "does not exist");
    assert_refused(unknown.failures(0, None), "size");
    assert_refused(queue.enqueue(NewTask::new("x").require_success(true)), "needs an after_group");
    assert_refused(db.broker.open_group_with(NewGroup::new().name("")), "name must be");
    assert_refused(
        db.broker.enqueue_group(NewGroup::new().members([queue.envelope(member(&unknown))])),
        "only one group",
    );
    assert_refused(
        db.broker.enqueue_group(NewGroup::new().follower(queue.envelope(follower(&unknown)))),
        "only one group",
    );
    for call in ["open_group('')", "open_group(keep => '0')", "enqueue('q', 'x', require_success => true)"] {
        let error = db.client().batch_execute(&db.sql(&format!("SELECT pgwake.{call}"))).unwrap_err();
        assert_eq!(error.code().unwrap().code(), "22023", "{call}");
    }
    assert_eq!(["tasks", "groups"].map(|view| db.count(view)), [0, 0]);
}

#[test]
fn a_finished_group_is_cleaned_up_after_its_time_and_an_open_one_stays() {
    let db = Db::new();
    let brief = || NewGroup::new().keep(ms(1));
    let (open, kept) = (db.broker.open_group_with(brief()).unwrap(), fan_in(&db, 0));
    let finished = db.broker.enqueue_group(brief().members([db.queue().envelope("member")])).unwrap();
    let queue = db.queue();
    fetch(&queue).fail_permanently("no").unwrap();
    // An idle broker would otherwise wait 30 s for its next round.
    let wake_maintenance = || db.execute(&format!("NOTIFY {}, 'maintenance'", db.schema));
    eventually("it is deleted", || (wake_maintenance(), finished.info().unwrap().is_none()).1);
    assert_eq!((info(&open).state(), info(&kept).state()), (GroupState::Open, GroupState::Finished));
    assert_eq!(db.count("group_counter"), 16);
    assert_eq!(queue.retry_dead().unwrap(), 1);
    fetch(&queue).ack().unwrap();
}
