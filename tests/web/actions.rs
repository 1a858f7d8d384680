//! What each action changes, and what it leaves alone.

use std::time::Duration;

use pgwake::{GroupState, Limits, NewGroup, NewTask, Schedule, State, TenantLimits};

use crate::site::{HOSTILE, Site, encode};
use crate::support::{NEVER, eventually};

#[test]
fn single_tasks_are_retried_run_and_cancelled() {
    let site = Site::new();
    let dead = site.dead("q", "x", "boom");
    let delayed = site.db.queue().enqueue(NewTask::new("x").delay(NEVER)).unwrap().id();
    site.post("/retry", "").is(400).has("Select between");
    site.post("/retry", &format!("id={dead}&id={delayed}")).is(303).has("Retried 1 task. Skipped 1");
    site.post(&format!("/run?id={delayed}"), "").is(303);
    site.get(&format!("/cancel?id={dead}")).is(200).has("Cancel 1 task?");
    assert_eq!([dead, delayed].map(|id| site.state(id)), [Some(State::Ready); 2]);
    site.post(&format!("/cancel?id={dead}"), "").is(303);
    assert_eq!([dead, delayed].map(|id| site.state(id)), [Some(State::Cancelled), Some(State::Ready)]);
}

#[test]
fn a_purge_shows_its_count_and_spares_tasks_that_came_later() {
    let site = Site::new();
    site.db.queue().enqueue_many((0..1203).map(|_| NewTask::new("x").job_name("old"))).unwrap();
    site.db.queue().enqueue("other job").unwrap();
    let question = site.get_all("/purge-matching?queue=q&job=old").is(200).has("Purge 1,203 tasks?");
    assert_eq!(site.db.count("tasks"), 1204);
    site.db.queue().enqueue(NewTask::new("later").job_name("old")).unwrap();
    site.post(&question.link("/purge-matching?"), "").is(303);
    eventually("the purge ends", || !site.get("/").body.contains("so far"));
    assert_eq!(site.db.count("tasks"), 2);
}

#[test]
fn a_misspelt_or_empty_filter_changes_nothing() {
    let site = Site::new();
    site.db.queue().enqueue("x").unwrap();
    site.post("/purge-matching?queu=other&state=ready", "").is(400).has("queu");
    site.post("/purge-matching?queue=", "").is(400).has("at least one condition");
    site.post("/purge-matching?since=yesterday", "").is(400).has("is not a time");
    assert_eq!(site.db.count("tasks"), 1);
}

#[test]
fn one_group_of_failures_is_retried() {
    let site = Site::new();
    let ids = ["timed out after 31 ms", "timed out after 7 ms", "no such user"].map(|error| site.dead("q", "x", error));
    let failures = site.get("/failures").has("timed out after # ms").has("2 distinct errors");
    let question = site.get(&failures.link("/retry-matching?queue=")).has("Retry 2 tasks?");
    site.post(&question.link("/retry-matching?"), "").is(303);
    eventually("the two are ready", || {
        ids.map(|id| site.state(id).unwrap()) == [State::Ready, State::Ready, State::Dead]
    });
}

#[test]
fn everything_that_matches_is_run_or_cancelled() {
    let site = Site::new();
    let delayed = |tenant| NewTask::new("x").delay(NEVER).tenant(tenant);
    site.db.queue().enqueue_many((0..210).map(|_| delayed("a")).chain([delayed("b"), delayed("c")])).unwrap();
    site.get("/run-matching?tenant=a").has("Run 210 tasks?");
    site.post("/run-matching?tenant=a", "").is(303);
    eventually("the action ends", || !site.get("/").body.contains("so far"));
    site.post("/cancel-matching?tenant=b", "").is(303);
    let count = |state| site.db.count(&format!("tasks WHERE state = '{state}'"));
    eventually("each tenant has its state", || ["ready", "cancelled", "scheduled"].map(count) == [210, 1, 1]);
}

#[test]
fn a_slow_bulk_action_goes_on_in_the_background_and_can_be_stopped() {
    let site = Site::new();
    site.db.queue().enqueue_many((0..1500).map(|_| "x")).unwrap();
    site.db.execute(
        "CREATE FUNCTION pgwake.gate() RETURNS trigger LANGUAGE plpgsql AS
         $$ BEGIN WHILE NOT EXISTS (SELECT FROM pgwake.opened) LOOP PERFORM pg_sleep(0.02); END LOOP; RETURN NULL; END $$;
         CREATE TABLE pgwake.opened ();
         CREATE TRIGGER gate BEFORE DELETE ON pgwake.work EXECUTE FUNCTION pgwake.gate()",
    );
    site.post("/purge-matching?queue=q", "").is(303).has("in the background");
    site.get("/schedules").has("Purged 0 tasks so far");
    site.post("/purge-matching?queue=q", "").is(409);
    site.post("/stop-matching", "").is(303);
    site.db.execute("INSERT INTO pgwake.opened DEFAULT VALUES");
    eventually("it stops", || site.get("/schedules").body.contains("Purged 500 tasks, and then stopped."));
    assert_eq!(site.db.count("tasks"), 1000);
}

#[test]
fn limits_are_saved_or_refused_whole() {
    let (site, minute) = (Site::new(), Duration::from_secs(60));
    let queue = site.db.broker.queue(HOSTILE).unwrap();
    let scope = format!("queue={}", encode(HOSTILE));
    site.post(&format!("/set-limits?{scope}"), "concurrency=+5+&rate=20%2FMIN&tenant_rate=").is(303);
    for bad in ["concurrency=0", "concurrency=many", "concurrency=1&rate=20", "rate=20/.5s", "rate=20/M"] {
        site.post(&format!("/set-limits?{scope}"), bad).is(400);
    }
    assert_eq!(queue.limits().unwrap(), Limits::new().concurrency(5).rate(20, minute));

    site.post(&format!("/set-tenant-limits?{scope}&tenant=acme"), "weight=3").is(303);
    site.post(&format!("/pause?{scope}&tenant=acme"), "").is(303);
    let acme = queue.tenant_settings("acme").unwrap();
    assert_eq!((acme.limits(), acme.is_paused()), (TenantLimits::new().weight(3), true));
    assert!(!queue.info().unwrap().is_paused());
    site.post(&format!("/resume?{scope}&tenant=acme"), "").is(303);
    assert!(!queue.tenant_settings("acme").unwrap().is_paused());
}

#[test]
fn schedules_and_groups_are_controlled() {
    let site = Site::new();
    let (broker, queue) = (&site.db.broker, site.db.queue());
    broker.set_schedule("nightly", Schedule::every(NEVER), queue.envelope("x")).unwrap();
    site.post("/pause-schedule?name=nightly", "").is(303);
    assert!(broker.schedules().unwrap()[0].is_paused());
    site.post("/run-schedule?name=nightly", "").is(303).has("Enqueued task");
    site.get("/remove-schedule?name=nightly").has("Remove 1 schedule?");
    site.post("/remove-schedule?name=nightly", "").is(303);
    site.post("/resume-schedule?name=nightly", "").is(404);

    let group = broker.enqueue_group(NewGroup::new().members(["a", "b"].map(|task| queue.envelope(task)))).unwrap();
    site.get(&format!("/cancel-group?id={}", group.id())).has("and 2 tasks?");
    site.post(&format!("/cancel-group?id={}", group.id()), "").is(303).has("Cancelled 2 tasks.");
    assert!(group.info().unwrap().unwrap().is_cancelled());
}

#[test]
fn a_group_is_closed_and_retried_and_a_hold_is_ended() {
    let site = Site::new();
    let (group, queue) = (site.db.broker.open_group().unwrap(), site.db.queue());
    let id = queue.enqueue(NewTask::new("x").group(group.id())).unwrap().id();
    crate::support::db::fetch(&queue).fail_permanently("no").unwrap();
    site.post(&format!("/retry-group?id={}", group.id()), "").is(303).has("Retried 1 task.");
    site.get(&format!("/close-group?id={}", group.id())).has("0 followers").has("are released if every member is done");
    site.post(&format!("/close-group?id={}", group.id()), "").is(303);
    assert_eq!((site.state(id), group.info().unwrap().unwrap().state()), (Some(State::Ready), GroupState::Closed));

    queue.hold(NEVER).unwrap();
    site.get("/queue?name=q").has("End the hold");
    site.post("/end-hold?queue=q", "").is(303);
    assert!(queue.held_back().unwrap().is_none());
}
