//! Trouble around a worker costs the tasks that it holds no attempt, and starts none of them twice.

use pgwake::crossbeam_channel::{Receiver, Sender, unbounded};
use pgwake::{Broker, Ending, Event, Kind, NewTask, Queue, State, TaskId, Worker};

use crate::support::alone::{alone, logged};
use crate::support::db::Db;
use crate::support::proxy::{Fault, Proxy};
use crate::support::server::Server;
use crate::support::{LONG, eventually, ms};

/// A worker with two threads. Each handler reports its attempt, and ends when it is let go.
struct Watched {
    worker: Worker,
    starts: Receiver<u32>,
    let_go: Sender<()>,
    errors: Receiver<String>,
}

impl Watched {
    fn start<K: Kind>(queue: &Queue<K>) -> Self {
        let ((started, starts), (let_go, gate), (failed, errors)) = (unbounded(), unbounded(), unbounded());
        let worker = Worker::builder(queue).threads(2).on_event(move |event| {
            if let Event::Error(error) = event {
                drop(failed.send(error.to_string()));
            }
        });
        let worker = worker.start(move |claim| {
            started.send(claim.attempt())?;
            let _ = gate.recv();
            Ok(())
        });
        Self { worker: worker.unwrap(), starts, let_go, errors }
    }

    fn await_start(&self) {
        assert_eq!(self.starts.recv_timeout(LONG), Ok(1), "a task was claimed again");
    }

    /// Lets all handlers end, and checks that `count` tasks were done, each at its first and only start.
    fn finish(self, count: u64) {
        drop(self.let_go);
        assert!(self.worker.wait_until_empty(LONG).unwrap());
        let last = self.worker.shutdown(LONG).unwrap();
        assert_eq!([Ending::Done, Ending::Lost].map(|ending| last.count(ending)), [count, 0]);
        assert!(self.starts.try_iter().all(|attempt| attempt == 1));
    }
}

fn fail_all(proxy: &Proxy, text: &str) {
    (0..10_000).for_each(|_| proxy.trap(text, Fault::LoseRequest));
}

fn state_and_attempt(db: &Db, id: TaskId) -> (State, u32) {
    let task = db.broker.task(id).unwrap().unwrap();
    (task.state(), task.attempt())
}

#[test]
fn a_worker_whose_acks_fail_claims_nothing_until_they_succeed() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    fail_all(&proxy, ".settle_many(");
    db.queue().enqueue("finished").unwrap();
    let watched = Watched::start(&broker.queue("q").unwrap());
    watched.let_go.send(()).unwrap();
    eventually("the ack is sent again", || proxy.count(".settle_many(") >= 2);

    let next = db.queue().enqueue("next").unwrap().id();
    let tries = proxy.count(".settle_many(");
    eventually("the ack is sent four more times", || proxy.count(".settle_many(") >= tries + 4);
    assert_eq!(state_and_attempt(&db, next), (State::Ready, 0));
    proxy.clear_traps();
    watched.finish(2);
}

#[test]
fn a_full_disk_kills_no_task_that_has_succeeded() {
    let db = Db::new();
    // A claim rewrites its rows within their pages, so it still succeeds when an ack cannot extend a table.
    db.execute(
        "CREATE SEQUENCE pgwake.refusal MINVALUE 0;
         CREATE FUNCTION pgwake.refuse_row() RETURNS trigger LANGUAGE plpgsql
         AS 'BEGIN PERFORM nextval(''refusal''); RAISE disk_full; END';
         CREATE TRIGGER full_disk BEFORE INSERT ON pgwake.metric_log FOR EACH ROW EXECUTE FUNCTION pgwake.refuse_row()",
    );
    let enqueue = || db.queue().enqueue(NewTask::new("x").max_attempts(1)).unwrap().id();
    let finished = enqueue();
    let watched = Watched::start(&db.queue());
    let await_refusals = |count| {
        let refusals = || db.value::<i64>("SELECT last_value FROM pgwake.refusal");
        let before = refusals();
        eventually("the ack is refused", || refusals() >= before + count);
    };
    watched.let_go.send(()).unwrap();
    await_refusals(1);

    db.move_clock("2 hours");
    let next = enqueue();
    await_refusals(4);
    assert_eq!(state_and_attempt(&db, next), (State::Ready, 0));
    assert_eq!(state_and_attempt(&db, finished).1, 1);
    db.execute("DROP TRIGGER full_disk ON pgwake.metric_log");
    watched.finish(2);
    assert_eq!(db.count("tasks"), 0);
}

#[test]
fn a_worker_whose_renewals_fail_does_not_take_its_lapsed_leases_for_crashes() {
    let db = Db::new();
    let proxy = Proxy::start(db.server.port());
    let broker = db.builder_at(&proxy.url()).poll_backoff(pgwake::Backoff::fixed(ms(50))).connect().unwrap();
    fail_all(&proxy, ".renew_leases(");
    let held = db.queue().enqueue(NewTask::new("held").max_attempts(1)).unwrap().id();
    let watched = Watched::start(&broker.queue("q").unwrap().with_lease(ms(1500)));
    watched.await_start();
    eventually("its lease runs out", || state_and_attempt(&db, held).0 != State::Running);

    db.queue().enqueue("next").unwrap();
    eventually("a claim is put off", || watched.errors.try_iter().any(|error| error.contains("held leases first")));
    proxy.clear_traps();
    watched.await_start();
    watched.finish(2);
}

#[test]
fn a_step_forward_of_the_servers_clock_starts_no_task_twice() {
    let server = Server::start(&[]);
    let movable_clock = "CREATE TABLE public.step AS SELECT interval '0' AS size;
        ALTER FUNCTION pg_catalog.clock_timestamp RENAME TO true_time;
        CREATE FUNCTION pg_catalog.clock_timestamp() RETURNS timestamptz LANGUAGE plpgsql
        AS 'BEGIN RETURN true_time() + (SELECT size FROM public.step); END'";
    server.client().batch_execute(movable_clock).unwrap();
    let db = Db::on(&server);
    // The leases are so long that the renewer does nothing by itself.
    let (plain, keyed) = (db.queue().with_lease(ms(600_000)), db.keyed().with_lease(ms(600_000)));
    plain.enqueue(NewTask::new("on its last attempt").max_attempts(1)).unwrap();
    keyed.enqueue("held", "x").unwrap();
    let workers = [Watched::start(&plain), Watched::start(&keyed)];
    workers.iter().for_each(Watched::await_start);

    db.execute("UPDATE public.step SET size = '1 hour'");
    plain.enqueue("next").unwrap();
    keyed.enqueue("next", "x").unwrap();
    workers.iter().for_each(Watched::await_start);
    workers.into_iter().for_each(|watched| watched.finish(2));
}

#[test]
fn a_worker_outlasts_a_password_file_that_is_late_and_says_so() {
    alone(|_| {
        let server = Server::start(&[]);
        server.authenticate(&["host all app 127.0.0.1/32 scram-sha-256"]);
        server.restart();
        let db = Db::on(&server);
        db.execute("CREATE ROLE app SUPERUSER LOGIN PASSWORD 'old'");
        let (proxy, file) = (Proxy::start(server.port()), tempfile::NamedTempFile::new().unwrap());
        std::fs::write(&file, "*:*:*:*:old").unwrap();
        let url = format!("{}?user=app&passfile={}", proxy.url(), file.path().display());
        let broker = Broker::builder(&url).schema(&db.schema).connect().unwrap();
        db.queue().enqueue("before").unwrap();
        let watched = Watched::start(&broker.queue("q").unwrap());
        watched.await_start();

        db.execute("ALTER ROLE app PASSWORD 'new'");
        proxy.cut();
        watched.let_go.send(()).unwrap();
        db.queue().enqueue("after").unwrap();
        let errors = std::iter::from_fn(|| watched.errors.recv_timeout(LONG).ok());
        assert_eq!(errors.filter(|error| error.contains("28P01")).take(3).count(), 3);
        std::fs::write(&file, "*:*:*:*:new").unwrap();
        watched.finish(2);
        assert!(logged(log::Level::Warn).iter().any(|line| line.contains("keeps trying to log in for 5 minutes")));
    });
}
