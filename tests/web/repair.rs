//! Finding, correcting and deleting tasks, and actions that touch exactly what was confirmed.

use pgwake::{Correction, Dashboard, Limits, NewTask, Schedule, State, TenantLimits};

use crate::site::{BEARER, Reply, Site, TOKEN, send};
use crate::support::db::fetch;
use crate::support::{NEVER, eventually};

#[test]
fn a_confirmation_binds_its_action_to_the_tasks_that_it_counted_and_acts_once() {
    for (route, label, past) in [("purge", "Purge", "Purged"), ("cancel", "Cancel", "Cancelled")] {
        let site = Site::new();
        let queue = site.db.queue();
        queue.enqueue_many((0..5).map(|_| NewTask::new("counted").delay(NEVER))).unwrap();
        let other = queue.enqueue("about to fail").unwrap().id();
        let held = fetch(&queue);
        let question = site.get(&format!("/{route}-matching?state=scheduled")).has(&format!("{label} 5 tasks?"));
        let target = question.has("followers").link(&format!("/{route}-matching?"));
        held.release(NEVER).unwrap();
        let first = site.post(&target, "").is(303);
        assert_eq!(site.post(&target, "").is(303).body, first.body);
        eventually(past, || site.db.count("tasks WHERE state = 'scheduled'") == 1);
        site.post(&target.replace("once=", "once=1"), "").is(409);
        assert_eq!(site.state(other), Some(State::Scheduled));
    }
}

#[test]
fn a_form_that_is_sent_twice_runs_a_schedule_once() {
    let site = Site::new();
    site.db.broker.set_schedule("nightly", Schedule::every(NEVER), site.db.queue().envelope("x")).unwrap();
    for runs in 1..=2 {
        let target = site.get("/schedules").link("/run-schedule?");
        std::thread::scope(|scope| {
            (0..2).for_each(|_| drop(scope.spawn(|| site.post(&target, "").is(303).has("Enqueued task"))))
        });
        assert_eq!(site.db.count("tasks"), runs);
    }
}

#[test]
fn a_stale_limits_form_saves_only_what_its_user_changed() {
    let site = Site::new();
    site.db.queue().set_limits(Limits::new().concurrency(9).tenant_concurrency(2)).unwrap();
    let form = "concurrency=5&was_concurrency=5&rate=20/s&was_rate=&tenant_concurrency=&was_tenant_concurrency=2";
    site.post("/set-limits?queue=q", form).is(303);
    assert_eq!(
        site.db.queue().limits().unwrap(),
        Limits::new().concurrency(9).rate(20, std::time::Duration::from_secs(1))
    );
    for stale in ["concurrency=6&was_concurrency=5", "concurrency=&was_concurrency=5"] {
        site.post("/set-limits?queue=q", stale).is(409).has("changed concurrency to 9");
    }
    assert_eq!(site.db.queue().limits().unwrap().max_concurrency(), Some(9));
}

/// Posts a form, and commits the SQL `change` after the dashboard has read what it checks and before it has written.
fn post_during(site: &Site, change: &str, target: &str, body: &str) -> Reply {
    let mut client = site.db.client();
    let mut colleague = client.transaction().unwrap();
    site.db.execute_in(&mut colleague, change);
    std::thread::scope(|scope| {
        let posting = scope.spawn(|| site.post(target, body));
        site.db.await_blocked_by(&mut colleague);
        colleague.commit().unwrap();
        posting.join().unwrap()
    })
}

#[test]
fn a_save_does_not_overwrite_a_limit_that_changes_while_it_is_under_way() {
    let site = Site::new();
    let queue = site.db.queue();
    queue.set_limits(Limits::new().concurrency(5).rate(3, crate::support::ms(1100))).unwrap();
    let set = |count| format!(r#"SELECT pgwake.change_queue('q', '{{"concurrency": {count}}}')"#);
    post_during(&site, &set(8), "/set-limits?queue=q", "concurrency=6").has("someone else");
    post_during(&site, &set(9), "/set-limits?queue=q", "concurrency=8&rate=").is(303);
    assert_eq!(queue.limits().unwrap(), Limits::new().concurrency(9));

    let target = "/set-tenant-limits?queue=q&tenant=a";
    site.post(target, "weight=2").is(303);
    post_during(&site, r#"SELECT pgwake.change_scope('q', 'a', '{"weight": 3}')"#, target, "weight=4")
        .has("someone else");
    assert_eq!(queue.tenant_settings("a").unwrap().limits(), TenantLimits::new().weight(3));
}

#[test]
fn a_task_that_dies_again_while_a_form_is_under_way_is_neither_deleted_nor_corrected() {
    let site = Site::new();
    let id = site.dead("q", "precious", "boom");
    // A delete passes over a locked row, so only a lock on the table makes it wait and then see the new death.
    let dies_again =
        "LOCK pgwake.finished IN EXCLUSIVE MODE; UPDATE pgwake.finished SET finished_at = finished_at + '1 ms'";
    let (target, body) = site.get(&format!("/delete?id={id}")).form("/delete?");
    post_during(&site, dies_again, &target, &body).has("Deleted 0 tasks. Skipped 1 that changed");
    let (target, _) = site.get(&format!("/correct?id={id}")).form("/correct?");
    post_during(&site, dies_again, &target, "payload=junk").is(409);
    assert_eq!(site.db.broker.task(id).unwrap().unwrap().payload(), b"precious");
}

#[test]
fn a_save_that_fails_half_way_says_that_the_limits_are_saved() {
    let site = Site::with(|db| Dashboard::builder(db.builder().timeout(std::time::Duration::from_secs(3))));
    site.db.execute(
        "CREATE OR REPLACE FUNCTION pgwake.count_older_leases(_queue text) RETURNS void LANGUAGE plpgsql
         AS 'BEGIN RAISE lock_not_available; END'",
    );
    site.post("/set-limits?queue=q", "concurrency=4").has("the limits are saved").lacks("Nothing was changed");
    assert_eq!(site.db.queue().limits().unwrap().max_concurrency(), Some(4));
}

#[test]
fn a_form_does_not_act_again_after_a_restart() {
    let site = Site::new();
    site.db.broker.set_schedule("nightly", Schedule::every(NEVER), site.db.queue().envelope("x")).unwrap();
    let target = site.get("/schedules").link("/run-schedule?");
    site.post(&target, "").is(303);
    let restarted = Dashboard::builder(site.db.builder()).listen("127.0.0.1:0").token(TOKEN).start().unwrap();
    send(restarted.address(), "POST", &target, BEARER, "").is(409).has("out of date");
    assert_eq!(site.db.count("tasks"), 1);
}

#[test]
fn forms_about_a_dead_task_leave_it_alone_once_a_colleague_has_rescued_it() {
    let site = Site::new();
    let id = site.dead("q", "wrong", "boom");
    let [delete, cancel, correct] =
        ["delete", "cancel", "correct"].map(|route| site.get(&format!("/{route}?id={id}")).form(&format!("/{route}?")));
    assert!(site.db.broker.retry_with(id, Correction::new().payload("right")).unwrap());
    site.post(&cancel.0, &cancel.1).has("Cancelled 0 tasks. Skipped 1 that changed");
    fetch(&site.db.queue()).fail_permanently("boom").unwrap();
    site.post(&delete.0, &delete.1).has("Deleted 0 tasks. Skipped 1 that changed");
    site.post(&correct.0, "payload=wrong&to=other").is(409);
    assert_eq!(site.db.broker.task(id).unwrap().unwrap().payload(), b"right");
    let (target, body) = site.get(&format!("/delete?id={id}")).form("/delete?");
    site.post(&target, &body).has("Deleted 1 task.");
}

#[test]
fn a_groups_retry_and_cancel_take_only_the_members_that_were_counted() {
    let site = Site::new();
    let (group, member) = (site.db.broker.open_group().unwrap(), |group| NewTask::new("x").group(group));
    let id = group.id();
    site.db.broker.queue("next").unwrap().enqueue(NewTask::new("x").after_group(id)).unwrap();
    let first = site.dead("q", member(id), "boom");
    site.get(&format!("/delete?id={first}")).has("cancels <strong>1 follower<");
    let retry = site.get(&format!("/retry-group?id={id}")).has("Retry 1 member?").link("/retry-group?");
    let second = site.dead("q", member(id), "boom");
    site.post(&retry, "").is(303);
    eventually("it is retried", || site.state(first) == Some(State::Ready) && !site.get("/").body.contains("so far"));

    let cancel = site.get(&format!("/cancel-group?id={id}")).has("and 1 task?").link("/cancel-group?");
    let third = site.db.queue().enqueue(member(id)).unwrap().id();
    site.post(&cancel, "").is(303);
    eventually("it is cancelled", || site.state(first) == Some(State::Cancelled));
    assert_eq!([second, third].map(|id| site.state(id)), [Some(State::Dead), Some(State::Ready)]);
    assert!(group.info().unwrap().unwrap().is_cancelled());
}

#[test]
fn a_selection_goes_on_past_a_task_that_it_must_skip() {
    let site = Site::new();
    let (refused, dead) = (site.dead("q", NewTask::new("x").dedup_key("k"), "boom"), site.dead("q", "x", "boom"));
    let ready = site.db.queue().enqueue(NewTask::new("x").dedup_key("k")).unwrap().id();
    let reply = site.post("/retry", &format!("id={refused}&id={ready}&id={dead}")).is(303).has("Retried 1 task.");
    reply.has(&format!("not dead: #{ready}")).has(&format!("dedup key now belongs to task {ready}"));
    assert_eq!([refused, dead].map(|id| site.state(id)), [Some(State::Dead), Some(State::Ready)]);
}

#[test]
fn a_task_is_found_corrected_and_deleted() {
    let site = Site::new();
    let id = site.dead("q", NewTask::new("order 4711").header("shop", "a=b").dedup_key("o-4711"), "boom");
    site.dead("q", NewTask::new("order 4712").header("shop", "a"), "boom");
    for filter in ["payload=4711", "header=shop%3Da%3Db", "dedup_key=o-4711"] {
        site.get(&format!("/tasks?{filter}")).has("order 4711").lacks("order 4712");
    }
    site.get("/tasks?header=shop").is(400);
    let form = site.get(&format!("/correct?id={id}")).has("\norder 4711</textarea>");
    site.post(&form.link("/correct?"), "payload=two%0D%0Alines&to=other").is(303);
    let task = fetch(&site.db.broker.queue("other").unwrap());
    assert_eq!((task.id(), task.payload()), (id, &b"two\nlines"[..]));
    site.post(&format!("/delete?id={id}"), "").has("Deleted 0 tasks").has("it is running");
    site.get("/purge-matching?queue=other").has(&format!("will be left: #{id}"));
    task.release(NEVER).unwrap();
    site.post(&site.get(&format!("/delete?id={id}")).link("/delete?"), "").has("Deleted 1 task.");
    assert_eq!(site.state(id), None);
}

#[test]
fn failures_cover_every_dead_task_whatever_the_ids_in_their_errors() {
    let site = Site::new();
    site.db.execute(
        "INSERT INTO pgwake.finished (id, created_at, finished_at, attempt, max_attempts, priority, state, queue, payload, last_error)
         SELECT n * 4 + kind, now(), now() - (kind || ' s')::interval, 1, 1, 0, 'dead', 'q', '', 'no such ' || (ARRAY[
             'cus_' || left(random, 14), 'req_' || left(md5(random), 12), 'order_' || md5(random)::uuid, '01' || upper(left(random, 24))])[kind]
         FROM generate_series(1, 3000) n, generate_series(1, 4) kind, translate(encode(sha256(n::text::bytea), 'base64'), '+/', 'aZ') random",
    );
    site.get_all("/failures").has("4 distinct errors in 12,000 tasks<");
    let filtered = site.get_all("/failures?error=order_").has("1 distinct error in 3,000 tasks<");
    site.get_all(&filtered.link("/retry-matching?error=")).has("Retry 3,000 tasks?");
}

#[test]
fn a_list_leads_back_a_page() {
    let site = Site::new();
    site.db.queue().enqueue_many((0..120).map(|n| format!("task {n}."))).unwrap();
    let turn = |page: &crate::site::Reply, direction: &str| {
        let before = page.body.split_once(&format!("\" rel=\"{direction}\"")).unwrap().0;
        site.get(&before.rsplit_once("\".").unwrap().1.replace("&amp;", "&"))
    };
    let third = turn(&turn(&site.get("/tasks"), "next"), "next").has("task 100.");
    let second = turn(&third, "prev").has("task 50.").lacks("task 100.");
    turn(&second, "prev").has("task 0.").lacks("Previous page");
}

#[test]
fn a_correction_warns_of_an_unknown_queue_and_a_refusal_is_a_plain_sentence() {
    let site = Site::new();
    let [first, second] = ["a", "b"].map(|payload| site.dead("q", payload, "boom"));
    site.post(&format!("/correct?id={first}"), "to=typo").has("Nothing was known of queue");
    site.post(&format!("/correct?id={second}"), "to=q").has("Corrected").lacks("Nothing was known");
    let id = site.dead("keys", NewTask::new("a").dedup_key("k"), "boom");
    site.db.broker.queue("keys").unwrap().enqueue(NewTask::new("b").dedup_key("k")).unwrap();
    site.post(&format!("/retry?id={id}"), "").has(&format!("task {id}: its dedup key")).lacks("SQLSTATE");
}

#[test]
fn a_failed_group_is_cancelled_with_its_follower() {
    let site = Site::new();
    let group = site.db.broker.open_group().unwrap();
    site.dead("q", NewTask::new("member").group(group.id()), "boom");
    let follower = site.db.queue().enqueue(NewTask::new("follower").after_group(group.id())).unwrap().id();
    group.close().unwrap();
    let page = format!("/group?id={}", group.id());
    let question = site.get(&site.get(&page).link("/cancel-group?")).has("1 follower");
    site.post(&question.link("/cancel-group?"), "");
    assert_eq!(site.state(follower), Some(pgwake::State::Cancelled));
    site.get(&page).lacks("/cancel-group?");
}
