//! What the pages say.

use pgwake::{Dashboard, Limits, NewGroup, NewTask, Schedule, Task, Worker};

use crate::site::{HOSTILE, Site, encode};
use crate::support::db::{Db, fetch};
use crate::support::server::Server;
use crate::support::{NEVER, eventually};

/// Puts hostile text in every field, and returns the URLs of the pages that show it.
pub fn fill_with_hostile_text(site: &Site) -> Vec<String> {
    let (broker, name) = (&site.db.broker, encode(HOSTILE));
    let task = NewTask::new(HOSTILE.repeat(20)).job_name(HOSTILE).tenant(HOSTILE).header("h", HOSTILE);
    let id = site.dead(HOSTILE, task.clone(), HOSTILE);
    let queue = broker.queue(HOSTILE).unwrap();
    let group = broker.enqueue_group(NewGroup::new().name(HOSTILE).members([queue.envelope(task)])).unwrap().id();
    broker.set_schedule(HOSTILE, Schedule::every(NEVER), queue.envelope("x")).unwrap();
    let run = format!("{HOSTILE} run");
    site.failed_run(&run, HOSTILE);
    let mut pages = Vec::from(["/runs", "/", "/tasks", "/failures", "/schedules", "/groups"].map(String::from));
    pages.extend([format!("/queue?name={name}"), format!("/tenant?queue={name}&name={name}")]);
    pages.extend([format!("/task?id={id}"), format!("/group?id={group}"), format!("/purge-matching?queue={name}")]);
    pages.push(format!("/run?name={}", encode(&run)));
    pages
}

#[test]
fn stored_text_stays_text() {
    let site = Site::new();
    for page in fill_with_hostile_text(&site) {
        site.get(&page).is(200).has("&lt;img src=x").lacks("<img src=x");
    }
    site.get(&format!("/tasks?state={}", encode(HOSTILE))).is(400).lacks("<img src=x");
}

#[test]
fn an_empty_database_says_how_to_start() {
    let site = Site::new();
    let pages = [("", "No queues"), ("tasks", "No tasks"), ("failures", "No dead"), ("workers", "No workers")];
    for (page, text) in
        pages.into_iter().chain([("schedules", "No schedules"), ("groups", "No groups"), ("runs", "No runs")])
    {
        site.get(&format!("/{page}")).is(200).has(text);
    }
    site.get("/queue?name=typo").is(200).has("Nothing is known of this queue");
    site.get("/tasks?since=1M").is(400).has("not a time");
    site.get("/task?id=7").is(404).has("not stored");
    site.get("/task?id=seven").is(400).has("not a task id");
    site.get("/nothing").is(404);
}

#[test]
fn a_missing_schema_is_named() {
    let db = Db::unmigrated(Server::shared());
    let site = Site::with(|_| Dashboard::builder(db.builder()));
    site.get("/").is(503).has("migrate");
    site.get("/healthz").is(503);
}

#[test]
fn a_task_shows_its_payload_progress_attempts_and_why_it_waits() {
    let site = Site::new();
    let queue = site.db.queue();
    let id =
        queue.enqueue(NewTask::new(r#"{"z":12345678901234567890123,"a":[]}"#).header("trace", "abc")).unwrap().id();
    let page = || site.get(&format!("/task?id={id}")).is(200);
    page().has("{\n  <span class=\"key\">&quot;z").has("12345678901234567890123").has("trace").has("no worker");
    let first = fetch(&queue);
    first.report_progress(1500, "rows");
    first.fail("first error\nsecond line").unwrap();
    let held = fetch(&queue);
    page().has("Attempt 1").has("first error\nsecond line").has("1,500 rows").has(&format!(":{}", std::process::id()));

    queue.set_limits(Limits::new().concurrency(1)).unwrap();
    let binary = queue.enqueue(b"\0\x01PNG").unwrap().id();
    site.get(&format!("/task?id={binary}")).has("0000  00 01 50 4e 47").has("concurrency limit");
    assert_eq!(site.get(&format!("/payload?id={binary}")).body, "\0\x01PNG");
    drop(held);
}

#[test]
fn a_huge_payload_is_cut_and_not_refreshed() {
    let site = Site::new();
    let id = site.db.queue().enqueue("é".repeat(1 << 20)).unwrap().id();
    let page = site.get(&format!("/task?id={id}")).has("the first 64.0 KiB of 2.0 MiB").lacks("data-refresh");
    assert!(page.body.len() < 100_000);
}

#[test]
fn a_search_stops_at_its_bound_and_goes_on() {
    let site = Site::new();
    site.db.queue().enqueue_many((0..pgwake::MAX_SEARCH_TASKS + 10).map(|_| "hay")).unwrap();
    site.db.queue().enqueue(NewTask::new("needle").job_name("rare")).unwrap();
    site.get("/tasks?job=rare").has("Examined 10,000 tasks so far").lacks("needle").lacks("No tasks here");
    site.get_all("/tasks?job=rare").has("needle").lacks("so far").lacks("data-refresh");
    site.get("/tasks?since=1h+ago&until=2999-01-01+09:00").has("50 tasks on this page");
    site.get("/tasks?until=1h").lacks("hay");
}

#[test]
fn a_run_shows_its_progress_and_the_output_of_what_failed() {
    let site = Site::new();
    site.failed_run("run-nightly", "no such file");
    site.get("/runs").is(200).has(">nightly</a>").has("failed</span>").has(r#"value="2" max="2""#);
    site.get("/run?name=run-nightly").is(200).has("Job 2 failed").has("Standard error").lacks("Job 1 failed");
    site.get("/run?name=run-nightly").has("éélast words.").has("no such file").lacks("first words");
    let page = site.get("/run?name=run-nightly").body;
    let (stdout, stderr) = page.split_once("Standard output").unwrap().1.split_once("Standard error").unwrap();
    let has = |text| [stdout, stderr].map(|stream| stream.contains(text));
    assert_eq!([has("last words."), has("no such file")], [[true, false], [false, true]]);
    site.get("/run?name=run-nightly&after=2").is(200).lacks("Job 2 failed");
    site.get("/run?name=typo").is(404);
}

#[test]
fn workers_and_their_work_are_listed() {
    let site = Site::new();
    let (finish, finished) = crossbeam_channel::bounded::<()>(0);
    let _worker = Worker::builder(&site.db.queue())
        .threads(3)
        .start(move |_: &Task| {
            _ = finished.recv();
            Ok(())
        })
        .unwrap();
    let _finish = finish;
    site.db.queue().enqueue("slow-payload").unwrap();
    eventually("the worker and its task are shown", || {
        let page = site.get("/workers").body;
        page.contains("1 live worker") && page.contains(" / 3") && page.contains("slow-payload")
    });
}
