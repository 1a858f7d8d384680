//! Transactions that meet at a group, each in a forced order.

use std::thread;

use pgwake::{GroupState, Worker};

use super::*;
use crate::support::{LONG, ms};

/// Runs the deferred triggers, which leaves a transaction as it is in the middle of its commit. They are named one
/// after the other, because they would tell `SET CONSTRAINTS ALL` from a commit.
fn start_commit(db: &Db, client: &mut Client) {
    db.execute_in(client, "SET CONSTRAINTS pgwake.defer_group_changes IMMEDIATE");
    db.execute_in(client, "SET CONSTRAINTS pgwake.apply_group_changes IMMEDIATE");
}

#[test]
fn last_members_that_commit_together_release_the_follower_once() {
    let db = Db::new();
    fan_in(&db, 2);
    let tasks = [fetch(&db.queue()), fetch(&db.queue())];
    let (mut first, second) = (acking(&db, &tasks[0]), acking(&db, &tasks[1]));
    start_commit(&db, &mut first);
    let second = thread::spawn(|| commit(second));
    db.await_blocked_by(&mut first);
    assert!(is_empty(&next(&db)));
    commit(first).unwrap();
    second.join().unwrap().unwrap();
    assert_released_once(&db);
}

#[test]
fn last_members_that_do_not_see_each_other_never_leave_the_follower_waiting() {
    for reversed in [false, true] {
        let db = Db::new();
        fan_in(&db, 2);
        let tasks = [fetch(&db.queue()), fetch(&db.queue())];
        let (a, b) = (acking(&db, &tasks[0]), acking(&db, &tasks[1]));
        let (first, second) = if reversed { (b, a) } else { (a, b) };
        commit(first).unwrap();
        assert!(is_empty(&next(&db)));
        commit(second).unwrap();
        assert_released_once(&db);
    }
}

#[test]
fn an_ack_that_rolls_back_in_its_commit_is_not_counted() {
    let db = Db::new();
    let group = fan_in(&db, 2);
    let tasks = [fetch(&db.queue()), fetch(&db.queue())];
    let (mut first, second) = (acking(&db, &tasks[0]), acking(&db, &tasks[1]));
    start_commit(&db, &mut first);
    let second = thread::spawn(|| commit(second));
    db.await_blocked_by(&mut first);
    first.batch_execute("ROLLBACK").unwrap();
    second.join().unwrap().unwrap();
    assert_eq!(info(&group).unfinished(), 1);
    assert!(is_empty(&next(&db)));
    commit(acking(&db, &tasks[0])).unwrap();
    assert_released_once(&db);
}

#[test]
fn a_transaction_with_an_old_snapshot_fails_rather_than_miss_that_it_is_last() {
    for level in ["REPEATABLE READ", "SERIALIZABLE"] {
        let db = Db::new();
        fan_in(&db, 2);
        let (task, mut stale) = (fetch(&db.queue()), begin(&db, level));
        task.ack_in(&mut stale).unwrap();
        fetch(&db.queue()).ack().unwrap();
        assert_eq!(commit(stale), Err("40001".into()));
        let mut again = begin(&db, level);
        task.ack_in(&mut again).unwrap();
        commit(again).unwrap();
        assert_released_once(&db);
    }
}

#[test]
fn a_close_with_an_old_snapshot_does_not_miss_a_member() {
    let db = Db::new();
    let group = db.broker.open_group().unwrap();
    let mut stale = begin(&db, "REPEATABLE READ");
    db.queue().enqueue(member(&group)).unwrap();
    group.close_in(&mut stale).unwrap();
    assert_eq!(commit(stale), Err("40001".into()));
    assert_eq!(info(&group).state(), GroupState::Open);
}

#[test]
fn repeatable_read_producers_can_add_to_one_group_at_once() {
    let db = Db::new();
    let group = db.broker.open_group().unwrap();
    let mut producers = [(); 4].map(|()| begin(&db, "REPEATABLE READ"));
    producers.iter_mut().for_each(|client| _ = db.queue().enqueue_in(client, member(&group)).unwrap());
    assert_eq!(producers.map(commit), [const { Ok(()) }; 4]);
    assert_eq!(info(&group).unfinished(), 4);
}

#[test]
fn acks_in_a_large_group_do_not_wait_for_each_others_commits() {
    let db = Db::new();
    let group = fan_in(&db, 200);
    let tasks = [(); 4].map(|()| fetch(&db.queue()));
    let committing = tasks.each_ref().map(|task| {
        let mut client = acking(&db, task);
        client.batch_execute("SET LOCAL lock_timeout = '5s'").unwrap();
        start_commit(&db, &mut client);
        client
    });
    assert_eq!(committing.map(commit), [const { Ok(()) }; 4]);
    assert_eq!((info(&group).done(), info(&group).unfinished()), (4, 196));
}

#[test]
fn producers_that_add_to_two_groups_in_opposite_orders_block_nobody() {
    let db = Db::new();
    let groups = [(); 2].map(|()| db.broker.open_group().unwrap());
    let mut producers = [(); 2].map(|()| begin(&db, "READ COMMITTED"));
    for (producer, group) in [(0, 0), (1, 1), (0, 1), (1, 0)] {
        db.queue().enqueue_in(&mut producers[producer], member(&groups[group])).unwrap();
    }
    db.queue().enqueue(member(&groups[0])).unwrap();
    fetch(&db.queue()).ack().unwrap();
    assert_eq!(producers.map(commit), [Ok(()), Ok(())]);
    assert_eq!(groups.map(|group| info(&group).unfinished()), [2, 2]);
}

#[test]
fn a_close_waits_for_a_producer_that_is_still_adding() {
    let db = Db::new();
    let group = db.broker.open_group().unwrap();
    next(&db).enqueue(follower(&group)).unwrap();
    let mut producer = begin(&db, "READ COMMITTED");
    db.queue().enqueue_in(&mut producer, member(&group)).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| group.close().unwrap());
        db.await_blocked_by(&mut producer);
        commit(producer).unwrap();
    });
    assert!(is_empty(&next(&db)));
    fetch(&db.queue()).ack().unwrap();
    assert_released_once(&db);
}

#[test]
fn a_close_and_the_last_ack_release_the_follower_in_either_order() {
    for close_first in [false, true] {
        let db = Db::new();
        let group = db.broker.open_group().unwrap();
        next(&db).enqueue(follower(&group)).unwrap();
        db.queue().enqueue(member(&group)).unwrap();
        let task = fetch(&db.queue());
        let (ack, mut close) = (acking(&db, &task), begin(&db, "READ COMMITTED"));
        group.close_in(&mut close).unwrap();
        let (mut first, second) = if close_first { (close, ack) } else { (ack, close) };
        start_commit(&db, &mut first);
        let second = thread::spawn(|| commit(second));
        db.await_blocked_by(&mut first);
        commit(first).unwrap();
        second.join().unwrap().unwrap();
        assert_released_once(&db);
    }
}

#[test]
fn a_follower_that_commits_after_the_last_ack_is_released() {
    let db = Db::new();
    let group = db.broker.enqueue_group(NewGroup::new().members([db.queue().envelope("member")])).unwrap();
    let mut producer = begin(&db, "READ COMMITTED");
    next(&db).enqueue_in(&mut producer, follower(&group)).unwrap();
    fetch(&db.queue()).ack().unwrap();
    commit(producer).unwrap();
    assert_released_once(&db);
}

#[test]
fn a_member_that_commits_after_its_group_has_finished_or_was_cancelled_is_refused() {
    for cancel in [false, true] {
        let db = Db::new();
        let group = fan_in(&db, 1);
        let (task, mut late) = (fetch(&db.queue()), begin(&db, "READ COMMITTED"));
        db.queue().enqueue_in(&mut late, member(&group)).unwrap();
        if cancel { group.cancel().map(drop) } else { task.ack() }.unwrap();
        assert_eq!(commit(late), Err("PW002".into()));
        assert_eq!((info(&group).members(), db.count("work WHERE queue = 'q'")), (1, 0));
    }
}

#[test]
fn two_transactions_cannot_each_add_half_of_a_cycle() {
    for (level, sqlstate) in [("READ COMMITTED", "PW002"), ("REPEATABLE READ", "40001")] {
        let db = Db::new();
        let [a, b] = [(); 2].map(|()| db.broker.open_group().unwrap());
        let (mut first, mut second) = (begin(&db, level), begin(&db, level));
        db.queue().enqueue_in(&mut first, member(&a).after_group(b.id())).unwrap();
        db.queue().enqueue_in(&mut second, member(&b).after_group(a.id())).unwrap();
        assert_eq!([first, second].map(commit), [Ok(()), Err(sqlstate.into())]);
    }
}

#[test]
fn a_locked_follower_does_not_hold_up_the_last_ack_and_is_released_later() {
    let db = Db::new();
    let group = fan_in(&db, 1);
    let locked = next(&db).enqueue(follower(&group)).unwrap().id();
    let mut operator = begin(&db, "READ COMMITTED");
    assert!(db.broker.cancel_in(&mut operator, locked).unwrap());
    fetch(&db.queue()).ack().unwrap();
    assert_released_once(&db);
    operator.batch_execute("ROLLBACK").unwrap();
    assert_eq!(fetch(&next(&db)).id(), locked);
}

#[test]
fn workers_of_several_brokers_drain_overlapping_groups_and_each_follower_sees_its_group_complete() {
    let db = Db::new();
    let workers = [(); 3].map(|()| {
        let queue = db.builder().connect().unwrap().queue("q").unwrap();
        Worker::builder(&queue).threads(4).start(|_| Ok(())).unwrap()
    });
    let sizes = [1, 2, 7, 63, 64, 65, 500, 1500];
    let groups = sizes.map(|size| fan_in(&db, size));
    for _ in sizes {
        let follower = fetch(&next(&db));
        assert!(info(&db.broker.group(follower.after_group().unwrap())).has_succeeded());
        follower.ack().unwrap();
    }
    assert_eq!(groups.map(|group| group.wait(LONG).unwrap().unwrap().done() as usize), sizes);
    assert!(next(&db).fetch_blocking(ms(0)).unwrap().is_none());
    assert_eq!(["work", "group_change", "group_follower"].map(|table| db.count(table)), [0; 3]);
    drop(workers);
}

#[test]
fn an_open_transaction_that_has_set_its_constraints_immediate_holds_up_no_other_ack() {
    let db = Db::new();
    let group = fan_in(&db, 3);
    let [before, after, other] = [(); 3].map(|()| fetch(&db.queue()));
    let mut open = acking(&db, &before);
    open.batch_execute("SET CONSTRAINTS ALL IMMEDIATE").unwrap();
    after.ack_in(&mut open).unwrap();
    open.batch_execute("SET CONSTRAINTS ALL IMMEDIATE").unwrap();
    other.ack().unwrap();
    assert_eq!(info(&group).unfinished(), 2);
    commit(open).unwrap();
    assert_released_once(&db);
}
