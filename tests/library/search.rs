//! The filter, searches that stop and go on, grouped failures and bulk operations.

use std::time::SystemTime;

use pgwake::{BulkAction, ErrorKind, Filter, MAX_SEARCH_TASKS, NewTask, State, TaskId};

use crate::support::NEVER;
use crate::support::db::{Db, fetch};

/// Searches in pages of three, passes each cursor through text, and calls `between` after each page.
fn search_with(db: &Db, filter: &Filter, mut between: impl FnMut()) -> Vec<i64> {
    let (mut ids, mut after) = (Vec::new(), None);
    loop {
        let page = db.broker.search(filter, 3, after).unwrap();
        ids.extend(page.tasks().iter().map(|task| task.id().get()));
        let Some(cursor) = page.next_cursor() else { return ids };
        after = Some(cursor.to_string().parse().unwrap());
        between();
    }
}

fn search(db: &Db, filter: &Filter) -> Vec<i64> {
    search_with(db, filter, || {})
}

/// Leaves tasks and messages in every state in two queues, with a mix of jobs, tenants and priorities.
fn fill(db: &Db) {
    for name in ["a", "b"] {
        let plain = db.broker.queue(name).unwrap().with_lease(NEVER);
        let keyed = db.broker.keyed_queue(name).unwrap().with_lease(NEVER);
        for state in [State::Done, State::Dead, State::Cancelled, State::Running, State::Scheduled, State::Ready] {
            for n in 0..3 {
                let mut task = NewTask::new("x").keep(NEVER).priority(n % 2).job_name(format!("job {n}"));
                task = if state == State::Scheduled { task.delay(NEVER) } else { task };
                task = if n == 2 { task.tenant("acme") } else { task };
                let sent = [plain.enqueue(task.clone()).unwrap(), keyed.enqueue(format!("key {n}"), task).unwrap()];
                let error = ["Timed out after 5 s", "Timed out after 31 s\nat line 7", "100% full"][n as usize];
                match state {
                    State::Done => fetch(&plain).ack().and(fetch(&keyed).ack()).unwrap(),
                    State::Dead => {
                        _ = fetch(&plain).fail_permanently(error).and(fetch(&keyed).fail_permanently(error)).unwrap()
                    }
                    State::Cancelled => sent.iter().for_each(|sent| assert!(db.broker.cancel(sent.id()).unwrap())),
                    State::Running => drop((fetch(&plain).extend(NEVER), fetch(&keyed))),
                    _ => {}
                }
            }
        }
    }
}

fn stored(db: &Db, condition: &str) -> Vec<i64> {
    db.value(&format!("SELECT ARRAY(SELECT id FROM pgwake.tasks WHERE {condition} ORDER BY id)"))
}

#[test]
fn a_search_finds_what_the_view_does_exactly_once() {
    let db = Db::new();
    fill(&db);
    db.execute("UPDATE pgwake.work SET group_id = 7 WHERE job = 'job 1'");
    let middle: SystemTime = db.value("SELECT min(created_at) FROM pgwake.tasks WHERE queue = 'b'");
    let all = Filter::new;
    let mut cases = vec![
        (all(), "true".to_owned()),
        (all().newest_first(), "true".into()),
        (all().queue("b"), "queue = 'b'".into()),
        (all().job_name("job 1").queue("a"), "job = 'job 1' AND queue = 'a'".into()),
        (all().tenant("acme"), "tenant = 'acme'".into()),
        (all().key("key 0"), "key = 'key 0'".into()),
        (all().key("key 0").state(State::Scheduled), "key = 'key 0' AND state = 'scheduled'".into()),
        (all().group(7.into()), "group_id = 7".into()),
        (all().error_contains("TIMED"), "last_error LIKE 'Timed%'".into()),
        (all().error_contains("%"), "last_error = '100% full'".into()),
        (all().error_pattern("Timed out after # s"), "last_error LIKE 'Timed%'".into()),
        (all().since(middle), "queue = 'b'".into()),
        (all().until(middle).newest_first(), "queue = 'a'".into()),
        (all().state(State::Ready).state(State::Done), "state IN ('ready', 'done')".into()),
    ];
    cases.extend(State::ALL.iter().map(|&state| (all().state(state), format!("state = '{state}'"))));
    for (filter, condition) in cases {
        let mut found = search(&db, &filter);
        found.sort();
        assert!(!found.is_empty(), "{condition}");
        assert_eq!(found, stored(&db, &condition), "{filter:?}");
    }
    let mut dead = search(&db, &all().state(State::Dead).newest_first());
    dead.reverse();
    assert_eq!(dead, stored(&db, "state = 'dead'"));
}

#[test]
fn a_renewal_between_pages_neither_hides_nor_repeats_a_task() {
    let db = Db::new();
    db.queue().enqueue_many(["x"; 12]).unwrap();
    let running = Vec::from_iter((0..8).map(|_| fetch(&db.queue())));
    let renew = || running.iter().for_each(|task| task.extend(NEVER).unwrap());
    let found = search_with(&db, &Filter::new().state(State::Running), renew);
    assert_eq!(found, Vec::from_iter(running.iter().map(|task| task.id().get())));
}

#[test]
fn the_longest_running_tasks_of_all_queues_come_first() {
    let db = Db::new();
    fill(&db);
    let longest = |queue, limit| {
        Vec::from_iter(db.broker.longest_running(queue, limit).unwrap().iter().map(|task| task.id().get()))
    };
    assert_eq!(longest(None, 9), stored(&db, "state = 'running'")[..9]);
    assert_eq!(longest(Some("b"), 100), stored(&db, "state = 'running' AND queue = 'b'"));
}

#[test]
fn a_search_stops_at_its_bound_and_goes_on() {
    let db = Db::new();
    db.queue().enqueue_many(vec!["x"; MAX_SEARCH_TASKS + 5]).unwrap();
    let id = db.queue().enqueue(NewTask::new("x").job_name("rare")).unwrap().id();
    let filter = Filter::new().job_name("rare");
    let first = db.broker.search(&filter, 10, None).unwrap();
    assert!(first.tasks().is_empty() && first.stopped_at_bound());
    let second = db.broker.search(&filter, 10, first.next_cursor()).unwrap();
    assert_eq!((second.tasks()[0].id(), second.stopped_at_bound(), second.next_cursor()), (id, false, None));
    assert_eq!(db.broker.bulk(BulkAction::Cancel, &filter).run().unwrap(), 1);
}

#[test]
fn bad_filters_are_refused_by_name() {
    let db = Db::new();
    let now = SystemTime::now();
    for (filter, cause) in [
        (Filter::new().queue(""), "queue"),
        (Filter::new().tenant("a\0"), "tenant"),
        (Filter::new().error_contains(""), "error text"),
        (Filter::new().since(now + NEVER).until(now), "since"),
        (Filter::new().state(State::Running), "running"),
    ] {
        let error = db.broker.bulk(BulkAction::Purge, &filter).run().unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn a_bulk_action_changes_what_its_dry_run_counted_and_nothing_else() {
    let db = Db::new();
    fill(&db);
    for (action, filter, condition, becomes) in [
        (BulkAction::Retry, Filter::new().error_contains("timed"), "last_error LIKE 'Timed%'", "state = 'ready'"),
        (
            BulkAction::Cancel,
            Filter::new().tenant("acme"),
            "tenant = 'acme' AND finished_at IS NULL",
            "state = 'cancelled'",
        ),
        (BulkAction::Purge, Filter::new().queue("a"), "queue = 'a' AND state <> 'running'", "false"),
    ] {
        let ids = stored(&db, condition);
        let others =
            format!("SELECT string_agg(id || state, ' ' ORDER BY id) FROM pgwake.tasks WHERE id <> ALL (ARRAY{ids:?})");
        let before: String = db.value(&others);
        assert_eq!(db.broker.bulk(action, &filter).dry_run().run().unwrap(), ids.len() as u64);
        assert_eq!(stored(&db, condition), ids);
        assert_eq!(db.broker.bulk(action, &filter).run().unwrap(), ids.len() as u64);
        assert_eq!(db.count(&format!("tasks WHERE id = ANY (ARRAY{ids:?}) AND NOT ({becomes})")), 0);
        assert_eq!(db.value::<String>(&others), before);
    }
}

#[test]
fn a_dry_run_foresees_the_retries_that_are_refused_and_both_say_why() {
    let db = Db::new();
    let (queue, group) = (db.queue(), db.broker.open_group().unwrap());
    let task = || NewTask::new("x");
    let die = |task| (queue.enqueue(task).unwrap().id(), fetch(&queue).fail_permanently("no").unwrap()).0;
    let refused = [
        (die(task().dedup_key("taken")), "dedup key now belongs"),
        (die(task().expires_in(NEVER)), "has expired"),
        (die(task().group(group.id())), "was cancelled"),
        ((die(task().dedup_key("twice")), die(task().dedup_key("twice"))).1, "dedup key"),
    ];
    die(task());
    group.cancel().unwrap();
    queue.enqueue(task().dedup_key("taken")).unwrap();
    db.move_clock("2 hours");
    let retry = || db.broker.bulk(BulkAction::Retry, &Filter::new());
    for mut operation in [retry().dry_run(), retry()] {
        assert_eq!((operation.run().unwrap(), operation.skipped(), operation.refusals().len()), (2, 4, 4));
        for ((id, reason), said) in refused.iter().zip(operation.refusals()) {
            assert!(said.starts_with(&format!("task {id}: ")) && said.contains(reason), "{said}");
        }
    }
}

#[test]
fn nanoids_are_ids_and_words_of_their_length_are_not() {
    let db = Db::new();
    let patterns: Vec<String> = db.value(
        "SELECT array_agg(DISTINCT pgwake.error_pattern(format('no %s in req_%1$s.', id))) FROM generate_series(1, 3000) n,
         left(translate(encode(sha256(n::text::bytea), 'base64'), '+/', '-_'), 21) id",
    );
    assert_eq!(patterns, ["no # in req_#."]);
    let words = "InvalidOperationError HTTPConnectionTimeout IndexOutOfBoundsError Content-Type-Mismatch";
    assert_eq!(db.value::<String>(&format!("SELECT pgwake.error_pattern('{words}')")), words);
}

#[test]
fn dead_tasks_are_grouped_by_error() {
    let db = Db::new();
    fill(&db);
    let failures = db.broker.failures(&Filter::new(), 100, None).unwrap();
    let groups = failures.groups().iter().map(|group| (group.queue(), group.pattern(), group.count()));
    let (timeout, full) = ("Timed out after # s", "#% full");
    assert_eq!(Vec::from_iter(groups), [("a", timeout, 4), ("b", timeout, 4), ("a", full, 2), ("b", full, 2)]);
    let group = &failures.groups()[0];
    assert_eq!(
        (group.jobs(), group.example_error()),
        (&["job 0", "job 1"].map(String::from)[..], "Timed out after 31 s\nat line 7")
    );
    assert_eq!(group.example_id(), TaskId::from(stored(&db, "last_error LIKE 'Timed%'")[3]));
    assert_eq!((failures.next_cursor(), db.count("failures")), (None, 4));

    let latest = db.broker.failures(&Filter::new(), 6, None).unwrap();
    let earlier = db.broker.failures(&Filter::new(), 6, latest.next_cursor()).unwrap();
    assert_eq!((latest.examined(), latest.groups()[0].queue(), earlier.groups()[0].queue()), (6, "b", "a"));
    let pattern = "SELECT pgwake.error_pattern('no user 0b9f1c2e-77aa-4c1d-9e0f-a1b2c3d4e5f6 at 10.0.0.17')";
    assert_eq!(db.value::<String>(pattern), "no user # at #.#.#.#");
}

#[test]
fn an_error_is_found_in_any_case_although_the_server_has_no_locale() {
    let db = Db::new();
    db.queue().enqueue("x").unwrap();
    crate::support::db::fetch(&db.queue()).fail_permanently("Échec (a.b)").unwrap();
    let found = |text| db.broker.search(&Filter::new().error_contains(text), 9, None).unwrap().tasks().len();
    assert_eq!(["échec", "ÉCHEC (A.", "echec", "(a.b.)"].map(found), [1, 1, 0, 0]);
}

#[test]
fn a_step_back_of_the_clock_hides_no_task_and_a_search_still_leaves_out_what_comes_later() {
    let db = Db::new();
    fill(&db);
    db.move_clock("-30 minutes");
    let later = db.broker.queue("a").unwrap();
    later.enqueue_many((0..50).map(|_| NewTask::new("in front").delay(NEVER / 6))).unwrap();
    for &state in State::ALL {
        let mut found = search(&db, &Filter::new().state(state));
        found.sort();
        assert_eq!(found, stored(&db, &format!("state = '{state}'")), "{state}");
    }
    let (before, last) = (stored(&db, "true"), db.broker.queue("b").unwrap());
    let mut found = search_with(&db, &Filter::new(), || {
        assert!(db.broker.cancel(last.enqueue_many(["new"; 2]).unwrap()[0].id()).unwrap());
    });
    found.sort();
    assert_eq!(found, before);
    assert_eq!(db.broker.bulk(BulkAction::Retry, &Filter::new()).run().unwrap(), 12);
}
