//! When followers run, and when they do not.

use pgwake::{Outcome, Reschedule, State};

use super::*;
use crate::support::db::sleeper;
use crate::support::{LONG, NEVER};

#[test]
fn the_last_ack_wakes_a_sleeping_consumer_of_either_kind() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    let group = fan_in(&db, 1);
    db.keyed().enqueue("key", follower(&group)).unwrap();
    let plain = sleeper(&proxy, &broker.queue("next").unwrap());
    let keyed = sleeper(&proxy, &broker.keyed_queue("k").unwrap());
    fetch(&db.queue()).ack().unwrap();
    assert_eq!([plain.join().unwrap().after_group(), keyed.join().unwrap().after_group()], [Some(group.id()); 2]);
}

#[test]
fn a_group_that_is_closed_with_no_members_releases_its_followers() {
    let db = Db::new();
    let group = db.broker.open_group().unwrap();
    next(&db).enqueue(follower(&group).require_success(true)).unwrap();
    assert!(is_empty(&next(&db)));
    group.close().unwrap();
    assert_released_once(&db);
    fan_in(&db, 0);
    assert_released_once(&db);
    // A follower that comes after the group has finished does not wait either.
    next(&db).enqueue(follower(&group)).unwrap();
    assert_released_once(&db);
}

#[test]
fn a_followers_own_priority_decides_its_place_in_a_backlog() {
    let db = Db::new();
    let (group, queue) = (db.broker.open_group().unwrap(), db.queue());
    let [equal, urgent] = [0, 1].map(|priority| queue.enqueue(follower(&group).priority(priority)).unwrap().id());
    queue.enqueue_many((0..5000).map(|_| "backlog")).unwrap();
    fetch(&queue).ack().unwrap();
    group.close().unwrap();
    assert_eq!(fetch(&queue).id(), urgent);
    assert_eq!(fetch(&queue).payload(), b"backlog");
    assert_eq!(db.broker.task(equal).unwrap().unwrap().state(), State::Ready);
}

#[test]
fn a_follower_keeps_its_own_due_time_and_a_reschedule_does_not_release_it() {
    let db = Db::new();
    let group = db.broker.open_group().unwrap();
    let late = || follower(&group).delay(NEVER);
    let both = || [db.queue().enqueue(late()).unwrap().id(), db.keyed().enqueue("key", late()).unwrap().id()];
    let (waiting, moved) = (both(), both());
    moved.iter().for_each(|&id| assert!(db.broker.reschedule(id, Reschedule::now()).unwrap()));
    assert!(is_empty(&db.queue()) && is_empty(&db.keyed()));
    assert_eq!(db.count("tasks WHERE state = 'scheduled' AND due_at <= now()"), 2);
    group.close().unwrap();
    assert_eq!([fetch(&db.queue()).id(), fetch(&db.keyed()).messages()[0].id()], moved);
    assert_eq!(waiting.map(|id| db.broker.task(id).unwrap().unwrap().state()), [State::Scheduled; 2]);
}

#[test]
fn a_keyed_follower_holds_back_nothing_and_joins_the_end_of_its_key() {
    let db = Db::new();
    let (group, keyed) = (db.broker.open_group().unwrap(), db.keyed());
    keyed.enqueue("key", follower(&group)).unwrap();
    keyed.enqueue("key", member(&group)).unwrap();
    group.close().unwrap();
    let batch = fetch(&keyed);
    assert_eq!(crate::keyed::show(&batch), "key:member");
    keyed.enqueue("key", "earlier").unwrap();
    batch.ack().unwrap();
    let batch = fetch(&keyed);
    assert_eq!(crate::keyed::show(&batch), "key:earlier,follower");
    batch.ack().unwrap();
    assert_eq!(db.count("work"), 0);
}

#[test]
fn a_keyed_follower_waits_for_the_holder_of_its_key() {
    let db = Db::new();
    let (group, keyed) = (db.broker.open_group().unwrap(), db.keyed());
    keyed.enqueue_many([("key", follower(&group)), ("key", "first".into())]).unwrap();
    let batch = fetch(&keyed);
    group.close().unwrap();
    assert!(is_empty(&keyed));
    batch.ack().unwrap();
    assert_eq!(fetch(&keyed).after_group(), Some(group.id()));
}

#[test]
fn purging_a_dead_member_cancels_the_followers_all_the_way_down_a_chain() {
    let db = Db::new();
    let (first, second) = (fan_in(&db, 1), db.broker.open_group().unwrap());
    let strict = |group| follower(group).require_success(true).keep(NEVER);
    let middle = db.keyed().enqueue("key", strict(&first).group(second.id())).unwrap().id();
    let last = next(&db).enqueue(strict(&second)).unwrap().id();
    second.close().unwrap();
    fetch(&db.queue()).fail_permanently("no").unwrap();
    assert_eq!(db.count("tasks WHERE state = 'scheduled'"), 3, "they wait for a retry");
    assert_eq!(db.queue().purge(pgwake::State::Dead).unwrap(), 1);
    for (id, group) in [(middle, &first), (last, &second)] {
        assert_eq!(db.broker.wait(id, LONG).unwrap(), Some(Outcome::Cancelled));
        let reason = format!("group {} did not succeed", group.id());
        assert_eq!(db.broker.task(id).unwrap().unwrap().last_error(), Some(&*reason));
    }
    assert_eq!(db.count("work"), 0);
}

#[test]
fn a_diamond_of_groups_runs_in_order() {
    let db = Db::new();
    let [top, sides] = [(); 2].map(|()| db.broker.open_group().unwrap());
    let side = |name| NewTask::new(name).after_group(top.id()).group(sides.id());
    let bottom = NewTask::new("bottom").after_group(sides.id());
    db.queue().enqueue_many([bottom, side("left"), side("right"), NewTask::new("top").group(top.id())]).unwrap();
    sides.close().and(top.close()).unwrap();
    for stage in [&["top"][..], &["left", "right"], &["bottom"]] {
        let tasks = Vec::from_iter(stage.iter().map(|_| fetch(&db.queue())));
        for (task, name) in tasks.into_iter().zip(stage) {
            assert!(is_empty(&db.queue()));
            assert_eq!(task.payload(), name.as_bytes());
            task.ack().unwrap();
        }
    }
}

#[test]
fn a_cycle_is_refused_until_one_of_its_links_is_cancelled() {
    let db = Db::new();
    let [a, b, c] = [(); 3].map(|()| db.broker.open_group().unwrap());
    let link = |from: &Group, to: &Group| follower(from).group(to.id());
    assert_refused(db.queue().enqueue(link(&a, &a)), "cycle");
    assert_refused(db.queue().enqueue_many([link(&a, &b), link(&b, &a)]), "cycle");
    let links = db.queue().enqueue_many([link(&a, &b), link(&b, &c), link(&a, &c)]).unwrap();
    assert_refused(db.queue().enqueue(link(&c, &b)), "cycle");
    db.broker.cancel(links[1].id()).unwrap();
    db.queue().enqueue(link(&c, &b)).unwrap();
    assert_refused(db.queue().enqueue(link(&b, &a)), "cycle");
}

#[test]
fn a_chain_that_is_linked_in_one_call_is_not_walked_for_each_link() {
    for order in ["ASC", "DESC"] {
        let db = Db::new();
        let mut client = begin(&db, "READ COMMITTED");
        let link = format!(
            "SELECT pgwake.enqueue_many('q', array_agg('link'::bytea), array_agg(jsonb_build_object('after_group', after, 'group_id', id)))
             FROM (SELECT id, lag(id) OVER (ORDER BY id {order}) AS after
                   FROM (SELECT pgwake.open_group() AS id FROM generate_series(1, 200)) opened) chain"
        );
        db.execute_in(&mut client, &link);
        let lookups = follower_lookups(&db, &mut client);
        assert!((199..1000).contains(&lookups), "{lookups} lookups");
    }
}

fn follower_lookups(db: &Db, client: &mut Client) -> i64 {
    let read =
        "SELECT idx_scan + seq_tup_read FROM pg_stat_xact_user_tables WHERE relid = 'pgwake.group_follower'::regclass";
    client.query_one(&db.sql(read), &[]).unwrap().get(0)
}

#[test]
fn a_link_at_either_end_of_a_chain_does_not_walk_the_chain() {
    let db = Db::new();
    db.execute(
        "CREATE TABLE pgwake.chain AS SELECT n, pgwake.open_group() AS id FROM generate_series(0, 201) n;
         SELECT pgwake.enqueue('q', 'link', after_group => a.id, group_id => b.id)
         FROM pgwake.chain a JOIN pgwake.chain b ON b.n = a.n + 1 WHERE a.n BETWEEN 1 AND 199",
    );
    for n in [0, 200] {
        let mut client = begin(&db, "READ COMMITTED");
        let link = format!(
            "SELECT pgwake.enqueue('q', 'link', after_group => a.id, group_id => b.id)
             FROM pgwake.chain a, pgwake.chain b WHERE a.n = {n} AND b.n = {n} + 1"
        );
        db.execute_in(&mut client, &link);
        let lookups = follower_lookups(&db, &mut client);
        assert!((1..10).contains(&lookups), "{lookups} lookups");
    }
}
