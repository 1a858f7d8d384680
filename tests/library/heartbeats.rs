//! The list of workers.

use pgwake::{QueueOptions, Task, WaitReason, WakeMode, Worker, WorkerInfo};

use crate::support::db::Db;
use crate::support::{LONG, eventually};

fn await_listed(db: &Db, what: &str, condition: impl Fn(&WorkerInfo) -> bool) -> WorkerInfo {
    let mut found = None;
    eventually(what, || {
        found = db.broker.workers().unwrap().into_iter().find(&condition);
        found.is_some()
    });
    found.unwrap()
}

#[test]
fn a_worker_is_listed_with_its_state_until_it_shuts_down() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    let (release, released) = crossbeam_channel::unbounded::<()>();
    let handler = move |_: &Task| Ok(released.recv()?);
    let worker = Worker::pool().threads(3).label("v7").queue(&broker.queue("q").unwrap(), handler).start().unwrap();
    let id = db.queue().enqueue("x").unwrap().id();
    let listed = await_listed(&db, "it is busy", |worker| worker.busy_threads() == 1);
    assert_eq!((listed.label(), listed.threads(), listed.pid()), (Some("v7"), 3, std::process::id()));
    assert_eq!(
        (listed.version(), listed.wake_mode(), listed.is_alive()),
        (env!("CARGO_PKG_VERSION"), WakeMode::Listening, true)
    );
    assert_eq!(db.broker.task(id).unwrap().unwrap().worker(), Some(&*format!("{}:{}", listed.host(), listed.pid())));

    worker.add_queue(&broker.keyed_queue("k").unwrap(), QueueOptions::new(), |_: &pgwake::Batch| Ok(())).unwrap();
    worker.set_threads(5).unwrap();
    await_listed(&db, "the changes show", |worker| worker.queues() == ["k", "q"] && worker.threads() == 5);
    assert!(proxy.count(".store_heartbeat(") <= proxy.count(".do_upkeep("));

    drop(release);
    worker.shutdown(LONG).unwrap();
    // The shutdown itself deletes the row, but it gives up after a second, which a loaded machine may need.
    eventually("it has left", || db.count("workers") == 0);
}

#[test]
fn a_dropped_worker_leaves_the_list() {
    let db = Db::new();
    let [first, _second] =
        ["first", "second"].map(|label| Worker::builder(&db.queue()).label(label).start(|_| Ok(())).unwrap());
    eventually("both are listed", || db.count("workers") == 2);
    drop(first);
    eventually("one is left", || db.count("workers") == 1);
    assert_eq!(db.broker.workers().unwrap()[0].label(), Some("second"));
    assert!(Worker::builder(&db.queue()).label("").start(|_| Ok(())).unwrap_err().to_string().contains("label"));
}

#[test]
fn a_silent_worker_is_marked_as_dead_and_then_dropped() {
    let db = Db::new();
    let beat = |id| {
        db.execute(&format!("SELECT pgwake.store_heartbeat({id}, 'a:b:1', '9', NULL, '{{q}}', '{{}}', 1, 0, true, 0)"))
    };
    let task = db.queue().enqueue("x").unwrap().id();
    let state = || {
        let workers = db.broker.workers().unwrap();
        (workers.first().map(WorkerInfo::is_alive), db.broker.task(task).unwrap().unwrap().wait_reason().unwrap())
    };
    beat(1);
    assert_eq!(state(), (Some(true), WaitReason::Backlog));
    db.execute("UPDATE pgwake.heartbeat SET seen_at = now() - '61 s'::interval");
    assert_eq!(state(), (Some(false), WaitReason::NoWorker));
    db.execute("UPDATE pgwake.heartbeat SET seen_at = now() - '61 min'::interval");
    assert_eq!(state(), (None, WaitReason::NoWorker));
    beat(2);
    assert_eq!(db.count("heartbeat"), 1);
}
