//! Tenants take turns, with no set-up.

use std::collections::BTreeSet;

use pgwake::{Limits, TenantLimits, Worker};

use super::{claim_many, fill, rows_read_by_a_claim, take_all, task_of, tenants};
use crate::support::db::{Db, fetch, fetchers, is_empty, sleeper};
use crate::support::{NEVER, ms};

#[test]
fn tenants_take_turns_across_processes_and_tasks_without_one_are_a_tenant_too() {
    let db = Db::new();
    let queues = [db.queue(), db.builder().connect().unwrap().queue("q").unwrap()];
    [("b", 5), ("-", 3), ("a", 2)].iter().for_each(|&(tenant, count)| fill(&queues[0], tenant, count));
    let tasks = Vec::from_iter((0..10).map(|n| fetch(&queues[n % 2])));
    assert_eq!(tenants(&tasks), "ba-ba-b-bb");
    assert!(tasks.iter().filter(|task| task.tenant() == Some("b")).is_sorted_by_key(|task| task.id()));
}

#[test]
fn the_order_follows_the_weights_whatever_the_size_of_the_claims() {
    for size in [1, 2, 3, 7, 50] {
        let db = Db::new();
        let queue = db.queue();
        queue.set_tenant_limits("a", TenantLimits::new().weight(3)).unwrap();
        queue.set_tenant_limits("c", TenantLimits::new().weight(2)).unwrap();
        [("a", 10), ("b", 7), ("c", 3)].iter().for_each(|&(tenant, count)| fill(&queue, tenant, count));
        let order: String = (0..20_usize.div_ceil(size)).map(|_| claim_many(&db, 1, size - 1)).collect();
        assert_eq!(order, "aaabccaaabcaaababbbb", "in claims of {size}");
    }
}

#[test]
fn priority_comes_before_turns() {
    let db = Db::new();
    let queue = db.queue();
    ["a", "b", "-"].iter().for_each(|tenant| fill(&queue, tenant, 2));
    queue.enqueue_many(["b", "b", "b", "c"].map(|tenant| task_of(tenant).priority(5))).unwrap();
    queue.enqueue_many([task_of("-").priority(6), task_of("d").priority(9).delay(NEVER)]).unwrap();
    assert_eq!(claim_many(&db, 20, 0), "-bcbbab-ab-");
}

#[test]
fn a_new_tenant_joins_the_line_and_the_backlog_before_it_is_not_read() {
    let db = Db::new();
    let queue = db.queue();
    fill(&queue, "big", 5000);
    let _first = fetch(&queue);
    fill(&queue, "new", 1);
    assert!(rows_read_by_a_claim(&db) < 100);
    assert_eq!(tenants(&[fetch(&queue), fetch(&queue)]), "bignew");
}

#[test]
fn tenants_that_have_only_future_tasks_are_not_visited_one_by_one() {
    let db = Db::new();
    let queue = db.queue().with_lease(NEVER);
    queue.enqueue_many((0..3000).map(|n| task_of(&format!("m{n}")).delay(NEVER))).unwrap();
    ["a", "z"].iter().for_each(|tenant| fill(&queue, tenant, 2));
    assert!(rows_read_by_a_claim(&db) < 300);
    assert_eq!(tenants(&take_all(&queue)), "azaz");

    ["a", "m2x", "z"].iter().for_each(|tenant| fill(&queue, tenant, 200));
    assert_eq!(claim_many(&db, 6, 0), "am2xzam2xz");
}

#[test]
fn a_locked_task_is_passed_over() {
    let db = Db::new();
    let queue = db.queue();
    let first = queue.enqueue(task_of("a")).unwrap().id();
    fill(&queue, "b", 1);
    let mut client = db.client();
    let mut transaction = client.transaction().unwrap();
    db.broker.cancel_in(&mut transaction, first).unwrap();
    assert_eq!(tenants(&take_all(&queue)), "b");
    let waiter = fetchers(&queue, 1).remove(0);
    transaction.rollback().unwrap();
    assert_eq!(waiter.join().unwrap().id(), first);
}

#[test]
fn waiters_wake_for_a_tenants_tasks_delays_and_lease_ends_beside_a_paused_tenant() {
    for pauses in [false, true] {
        let db = Db::new();
        let queue = db.queue().with_lease(NEVER);
        if pauses {
            queue.pause_tenant("paused").unwrap();
            fill(&queue, "paused", 3);
        }
        let waiters = fetchers(&queue, 8);
        fill(&queue, "a", 8);
        waiters.into_iter().for_each(|waiter| waiter.join().unwrap().ack().unwrap());

        for tenant in ["a", "-"] {
            queue.enqueue(task_of(tenant).delay(ms(100))).unwrap();
            drop(fetch(&queue.clone().with_lease(ms(100))));
            assert_eq!(fetch(&queue).attempt(), 2);
        }
    }
}

#[test]
fn a_paused_tenant_waits_until_it_is_resumed() {
    let db = Db::new();
    let queue = db.queue().with_lease(NEVER);
    queue.pause_tenant("a").unwrap();
    ["a", "b"].iter().for_each(|tenant| fill(&queue, tenant, 2));
    assert_eq!(tenants(&take_all(&queue)), "bb");
    let (proxy, other) = db.behind_proxy();
    let waiter = sleeper(&proxy, &other.queue("q").unwrap());
    queue.resume_tenant("a").unwrap();
    assert_eq!(waiter.join().unwrap().tenant(), Some("a"));
}

#[test]
fn keys_take_turns_by_tenant() {
    let db = Db::new();
    let keyed = db.keyed().with_lease(NEVER);
    for (key, tenant) in [("1", "a"), ("1", "a"), ("2", "a"), ("3", "a"), ("4", "b"), ("5", "b"), ("6", "-")] {
        keyed.enqueue(key, task_of(tenant)).unwrap();
    }
    assert_eq!(take_all(&keyed).iter().map(|batch| batch.key()).collect::<String>(), "146253");
}

#[test]
fn a_key_belongs_to_the_tenant_of_its_first_message() {
    let db = Db::new();
    let keyed = db.keyed().with_batch_count(1);
    keyed.pause_tenant("a").unwrap();
    ["a", "b"].iter().for_each(|tenant| _ = keyed.enqueue("key", task_of(tenant)).unwrap());
    assert!(is_empty(&keyed));
    keyed.resume_tenant("a").unwrap();
    keyed.pause_tenant("b").unwrap();
    fetch(&keyed).ack().unwrap();
    assert!(is_empty(&keyed));
    keyed.resume_tenant("b").unwrap();
    assert_eq!(fetch(&keyed).messages()[0].tenant(), Some("b"));
}

#[test]
fn a_lapsed_last_attempt_of_a_tenant_ends_dead() {
    let db = Db::new();
    let queue = db.queue();
    queue.enqueue(task_of("a").max_attempts(1)).unwrap();
    drop(fetch(&queue));
    db.expire_leases();
    fill(&queue, "a", 1);
    assert_eq!(take_all(&queue).len(), 1);
    assert_eq!(db.count("tasks WHERE state = 'dead'"), 1);
}

#[test]
fn tenants_leave_nothing_behind() {
    let db = Db::new();
    let queue = db.queue();
    queue.set_limits(Limits::new().tenant_concurrency(2).tenant_rate(100, ms(10))).unwrap();
    queue.enqueue_many((0..300).map(|n| task_of(&format!("t{}", n % 100)))).unwrap();
    queue.hold_tenant("t7", ms(1)).unwrap();
    let running = fetch(&queue.clone().with_lease(NEVER));
    let worker = Worker::builder(&queue).threads(4).start(|_| Ok(())).unwrap();
    crate::support::eventually("the others are done", || db.count("tasks") == 1);
    drop(worker);

    let maintain = || db.execute("UPDATE pgwake.limit_usage SET forget_at = now(); SELECT pgwake.do_upkeep('{q}')");
    // The broker's own upkeep may have some of the rows locked, and a round skips those.
    let await_rows = |what, expected: [i64; 3]| {
        crate::support::eventually(what, || {
            maintain();
            ["limit_usage", "limit_override", "turn"].map(|table| db.count(table)) == expected
        });
    };
    crate::support::eventually("only the live lease is counted", || (maintain(), db.count("limit_usage")).1 == 1);
    running.ack().unwrap();
    await_rows("nothing is left", [0; 3]);
}

#[test]
fn a_lease_that_is_renewed_after_it_ran_out_is_still_found_when_it_runs_out_again() {
    let db = Db::new();
    fill(&db.queue(), "a", 1);
    assert_eq!(claim_many(&db, 1, 0), "a");
    fill(&db.queue(), "b", 1);
    db.move_clock("61 minutes");
    assert_eq!(claim_many(&db, 1, 0), "b");
    db.execute("SELECT pgwake.ack(2, 7), pgwake.renew_leases('{1}', '{7}', '{60}')");
    assert_eq!(claim_many(&db, 1, 0), "");
    db.move_clock("2 minutes");
    assert_eq!(claim_many(&db, 1, 0), "a");
}

#[test]
fn a_takeover_frees_the_slot_of_a_tenant_that_waits_for_it() {
    for tenant in ["a", "-"] {
        let db = Db::new();
        db.queue().set_limits(Limits::new().tenant_concurrency(1)).unwrap();
        fill(&db.queue(), tenant, 2);
        assert_eq!([claim_many(&db, 2, 0), claim_many(&db, 2, 0)], [tenant, ""]);
        db.execute(
            "UPDATE pgwake.work SET worker = 'dead:1' WHERE token = 7; SELECT pgwake.end_leases('{dead:1}', '{0}')",
        );
        assert_eq!(claim_many(&db, 2, 0), tenant);
    }
}

#[test]
fn a_small_prefetch_is_served_while_many_tenants_with_a_limit_wait() {
    let db = Db::new();
    db.queue().set_limits(Limits::new().tenant_concurrency(1)).unwrap();
    db.queue().enqueue_many((10..60).map(|tenant| task_of(&tenant.to_string()))).unwrap();
    assert_eq!(claim_many(&db, 1, 3), "10111213");
}

#[test]
fn turns_grow_only_while_the_line_goes_round_quickly() {
    let db = Db::new();
    let set_clock = |ms: u32| {
        db.execute(&format!(
            "CREATE OR REPLACE FUNCTION pgwake.clock() RETURNS timestamptz LANGUAGE sql
             RETURN timestamptz '2100-01-01 00:00+00' + interval '{ms} ms'"
        ));
    };
    set_clock(0);
    db.queue().enqueue_many((0..8000).map(|n| task_of(&format!("{:03}.", n % 200)))).unwrap();
    let tenants_served = |ms| {
        set_clock(ms);
        BTreeSet::from_iter(claim_many(&db, 1, 199).split_terminator('.').map(String::from)).len()
    };
    assert_eq!([10, 20, 30, 40].map(tenants_served), [200, 100, 100, 50]);
    assert_eq!(tenants_served(10_000), 200, "the line has become slow");
}

#[test]
fn tenants_whose_prefetched_tasks_are_given_back_keep_their_turns() {
    let db = Db::new();
    ["a", "b", "c", "d"].iter().for_each(|tenant| fill(&db.queue(), tenant, 3));
    assert_eq!(claim_many(&db, 1, 3), "abcd");
    let settle = |tenant, action| {
        db.execute(&format!(
            "SELECT pgwake.settle_many(ARRAY[id], '{{7}}', '{{{action}}}', NULL, NULL, NULL, NULL)
             FROM pgwake.work WHERE token = 7 AND tenant = '{tenant}'"
        ));
    };
    for (tenant, action) in [("b", "release"), ("c", "give back"), ("d", "give back")] {
        settle(tenant, action);
    }
    assert_eq!(claim_many(&db, 4, 0), "cdab", "a handler's own release has had its turn");
}

#[test]
fn a_resumed_scan_finds_a_task_that_was_given_back() {
    let db = Db::new();
    ["a", "b"].iter().for_each(|tenant| fill(&db.queue(), tenant, 1));
    let poll = |resume| format!("pgwake.poll('q', false, 2, 0, 0, 'any', 7, 3600, NULL, 1, 1, false, {resume})");
    db.execute(&format!(
        "CREATE TABLE pgwake.first AS SELECT * FROM {};
         SELECT pgwake.settle_many(ids[:1], '{{7}}', '{{give back}}', NULL, NULL, NULL, NULL) FROM pgwake.first",
        poll("NULL, NULL, NULL")
    ));
    let again = poll("ARRAY[f.last_priority], ARRAY[f.last_at], ARRAY[f.last_id]");
    assert!(db.value::<bool>(&format!("SELECT (p.ids = f.ids[:1]) IS TRUE FROM pgwake.first f, {again} p")));
}

#[test]
fn a_claim_that_waits_for_another_heeds_a_hold_that_came_meanwhile() {
    let db = Db::new();
    db.queue().set_limits(Limits::new().concurrency(100)).unwrap();
    fill(&db.queue(), "a", 5);
    let mut first = db.client();
    db.execute_in(&mut first, "BEGIN; SELECT pgwake.claim('q')");
    std::thread::scope(|scope| {
        let second = scope.spawn(|| db.count("claim('q')"));
        db.await_blocked_by(&mut first);
        db.queue().hold_tenant("a", NEVER).unwrap();
        first.batch_execute("COMMIT").unwrap();
        assert_eq!(second.join().unwrap(), 0);
    });
}

#[test]
fn a_scarce_permit_is_not_risked_on_a_task_that_may_be_given_back() {
    for (count, seconds, claimed) in [(1, 3600, 1), (5000, 86_400, 1), (100, 1, 4)] {
        let db = Db::new();
        db.queue().set_limits(Limits::new().tenant_rate(count, ms(1000 * seconds))).unwrap();
        db.queue().enqueue_many((10..60).map(|tenant| task_of(&tenant.to_string()))).unwrap();
        assert_eq!(claim_many(&db, 1, 3).len() / 2, claimed, "{count} in {seconds} s");
    }
}
