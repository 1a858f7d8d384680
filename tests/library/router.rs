//! Typed jobs, their routes, and running them inline.

use std::time::Duration;

use pgwake::crossbeam_channel::unbounded;
use pgwake::{Backoff, Batch, Ending, Failure, InlineRun, Job, NewTask, PerThread, Router, Task, Worker};
use serde::{Deserialize, Serialize};

use crate::support::db::Db;
use crate::support::{NEVER, ms};

#[derive(Serialize, Deserialize)]
struct Add(u32);

impl Job for Add {
    const NAME: &'static str = "add";
}

#[derive(Serialize, Deserialize)]
struct Hang;

impl Job for Hang {
    const NAME: &'static str = "hang";
    const MAX_ATTEMPTS: Option<u32> = Some(2);
    const PRIORITY: Option<i16> = Some(7);
    const TIMEOUT: Option<Duration> = Some(ms(10));
    const BACKOFF: Option<Backoff> = Some(Backoff::fixed(NEVER));
}

fn endings(runs: &[InlineRun]) -> Vec<(Option<&str>, Ending)> {
    runs.iter().map(|run| (run.job_name(), run.ending())).collect()
}

#[test]
fn typed_and_raw_jobs_reach_their_routes_also_from_sql() {
    let db = Db::new();
    db.queue()
        .enqueue_many([NewTask::job(&Add(1)).unwrap(), NewTask::new([0xff]).job_name("raw"), "unnamed".into()])
        .unwrap();
    db.execute("SELECT pgwake.enqueue('q', '20', job => 'add')");
    let (log, lines) = unbounded();
    let (typed, raw, totals) = (log.clone(), log.clone(), PerThread::new(|| Ok::<_, Failure>(0)));
    let router = Router::new()
        .job_with(&totals, move |Add(n), _: &Task, total| {
            *total += n;
            Ok(typed.send(format!("total {total}"))?)
        })
        .raw("raw", move |payload, _| Ok(raw.send(format!("raw {payload:?}"))?))
        .fallback(move |payload, _| Ok(log.send(String::from_utf8(payload.into())?)?));
    Worker::pool().threads(1).queue(&db.queue(), router).run_until_empty().unwrap();
    assert_eq!(Vec::from_iter(lines.try_iter()), ["total 1", "raw [255]", "unnamed", "total 21"]);
}

#[test]
fn an_unknown_name_or_payload_is_retried_until_a_newer_worker_takes_it() {
    let db = Db::new();
    let queue = db.broker.queue("q").unwrap().with_retry_backoff(Backoff::fixed(NEVER));
    queue.enqueue_many([NewTask::new("{}").job_name("new"), NewTask::new("[1, 2]").job_name("add")]).unwrap();
    let runs = queue.run_inline(&Router::new().job(|_: Add, _| Ok(()))).unwrap();
    assert_eq!(endings(&runs), [(Some("new"), Ending::Retry), (Some("add"), Ending::Retry)]);
    assert_eq!(runs[0].error(), Some(r#"this worker has no route for job "new", only for ["add"]"#));
    assert!(runs[1].error().unwrap().starts_with(r#"this worker cannot parse the payload of job "add": "#));

    let newer = Router::new().raw("new", |_, _| Ok(())).raw("add", |_, _| Ok(()));
    assert_eq!((queue.run_inline(&newer).unwrap().len(), queue.make_due().unwrap()), (0, 2));
    assert_eq!(endings(&queue.run_inline(&newer).unwrap()), [(Some("new"), Ending::Done), (Some("add"), Ending::Done)]);
}

#[test]
fn a_job_type_brings_its_attempts_priority_timeout_and_backoff() {
    let db = Db::new();
    db.queue().enqueue(NewTask::job(&Hang).unwrap()).unwrap();
    let runs = db.queue().run_inline(&Router::new().job(|Hang, task: &Task| Ok(task.sleep(NEVER)?))).unwrap();
    assert!(runs[0].error().unwrap().contains("timeout"));
    assert_eq!(
        db.count("tasks WHERE job = 'hang' AND priority = 7 AND max_attempts = 2 AND due_at > now() + '59 min'"),
        1
    );
}

#[test]
fn a_keyed_router_takes_each_message_in_order_and_blames_only_the_unknown_one() {
    let db = Db::new();
    let add = |n| ("key", NewTask::job(&Add(n)).unwrap());
    db.keyed()
        .enqueue_many([add(1), ("key", NewTask::new("").job_name("new").max_attempts(3)), add(2), add(3)])
        .unwrap();
    db.keyed().enqueue("key", add(4).1.delay(NEVER)).unwrap();
    let (log, numbers) = unbounded();
    let runs = db.keyed().drain_inline(&Router::new().job(move |Add(n), _: &Batch| Ok(log.send(n)?))).unwrap();
    assert_eq!(Vec::from_iter(numbers.try_iter()), [1, 2, 3, 4]);
    assert_eq!(endings(&runs)[..3], [Ending::Retry, Ending::Retry, Ending::Dead].map(|ending| (Some("new"), ending)));
    assert_eq!(db.count("tasks"), 1);
}

#[test]
fn a_job_that_is_routed_twice_is_refused_by_name() {
    let db = Db::new();
    let router = Router::new().job(|_: Add, _: &Task| Ok(())).raw("add", |_, _| Ok(()));
    let error = Worker::pool().queue(&db.queue(), router).start().unwrap_err().to_string();
    assert!(error.contains(r#"job "add": it has two routes"#), "{error}");
}

#[test]
fn a_wrapper_around_a_faulty_router_runs_neither_route() {
    let router = Router::new().job(|_: Add, _: &Task| Ok(())).raw("add", |_, _| Ok(()));
    let wrapper = move |task: &Task| pgwake::Handler::handle(&router, task);
    let failure = wrapper(&Task::detached_builder("1").job_name("add").build()).unwrap_err();
    assert!(!failure.is_permanent() && failure.message().unwrap().contains("two routes"), "{failure:?}");
}

#[derive(Serialize, Deserialize)]
struct Mail {
    to: String,
}

impl Job for Mail {
    const NAME: &'static str = "mail";
    const FORMER_NAMES: &'static [&'static str] = &["email"];
    const QUEUE: Option<&'static str> = Some("q");
}

#[test]
fn a_job_that_names_its_queue_is_refused_by_any_other() {
    let db = Db::new();
    let (task, other) = (NewTask::job(&Mail { to: "ann".into() }).unwrap(), db.broker.queue("other").unwrap());
    let error = other.enqueue(task.clone()).unwrap_err().to_string();
    assert!(error.contains(r#"job "mail" belongs in queue "q", not in "other""#), "{error}");
    assert!(other.envelope(task.clone()).statement().is_err());
    assert!(db.broker.set_schedule("s", pgwake::Schedule::every(NEVER), other.envelope(task.clone())).is_err());
    db.queue().enqueue(task).unwrap();
    assert_eq!(db.count("tasks"), 1);
}

#[test]
fn a_jsonb_payload_reaches_its_job_under_a_former_name_too() {
    let db = Db::new();
    db.execute("SELECT pgwake.enqueue('q', jsonb_build_object('to', name || ' é'), job => name) FROM unnest('{mail, email}'::text[]) name");
    let (log, lines) = unbounded();
    let router = Router::new().job(move |mail: Mail, _: &Task| Ok(log.send(mail.to)?));
    Worker::pool().threads(1).queue(&db.queue(), router).run_until_empty().unwrap();
    assert_eq!(Vec::from_iter(lines.try_iter()), ["mail é", "email é"]);
    let clash = Router::new().raw("email", |_, _: &Task| Ok(())).job(|_: Mail, _| Ok(()));
    assert!(pgwake::Handler::check(&clash).unwrap_err().to_string().contains("two routes"));
}
