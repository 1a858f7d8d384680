//! The Python worker of `examples/python`, run as a process. `PYTHON` names an interpreter that has psycopg.

#[path = "../support/mod.rs"]
mod support;

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use pgwake::crossbeam_channel::{Receiver, unbounded};
use pgwake::postgres::{Client, NoTls};
use pgwake::{Broker, NewTask, Queue, Task, Worker};

use support::server::Server;
use support::{LONG, eventually, ms};

/// A database of its own, since the example uses the default schema.
struct Site {
    url: String,
    client: Client,
    queue: Queue,
}

impl Site {
    fn on(server: &Server, name: &str) -> Self {
        server.client().batch_execute(&format!("CREATE DATABASE {name}")).unwrap();
        let url = format!("{}?dbname={name}", server.url());
        let broker = Broker::connect(&url).unwrap();
        broker.migrate().unwrap();
        Self { client: Client::connect(&url, NoTls).unwrap(), queue: broker.queue("q").unwrap(), url }
    }

    fn holds(&mut self, condition: &str) -> bool {
        self.client.query_one(&format!("SELECT {condition}"), &[]).unwrap().get(0)
    }

    fn python(&self, lease_seconds: u32) -> Python {
        let mut child = Command::new(std::env::var_os("PYTHON").unwrap_or("python3".into()))
            .arg("tests/python/scripted_worker.py")
            .envs([("PYTHONPATH", "examples/python"), ("PYTHONDONTWRITEBYTECODE", "1"), ("DATABASE_URL", &self.url)])
            .env("LEASE", lease_seconds.to_string())
            .stdout(Stdio::piped())
            .spawn()
            .expect("set PYTHON, or run ./dev test");
        let ((sender, starts), lines) = (unbounded(), BufReader::new(child.stdout.take().unwrap()).lines());
        std::thread::spawn(move || lines.map_while(Result::ok).try_for_each(|id| sender.send(id.parse().unwrap())));
        Python { child, starts }
    }

    fn enqueue(&self, task: impl Into<NewTask>) -> i64 {
        self.queue.enqueue(task).unwrap().id().get()
    }
}

/// Dropping it kills the process.
struct Python {
    child: Child,
    starts: Receiver<i64>,
}

impl Python {
    fn next_start(&self) -> i64 {
        self.starts.recv_timeout(LONG).expect("the Python worker started no task")
    }
}

impl Drop for Python {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

#[test]
fn it_shares_a_queue_with_a_rust_worker_and_loses_nothing_to_kills() {
    let mut site = Site::on(Server::shared(), "kills");
    let kept = |seconds| NewTask::new(seconds).keep(LONG * 10);
    let (python, (started, rust_starts)) = (site.python(30), unbounded());
    let handler = move |task: &Task| Ok(started.send(task.id().get()).map(|()| std::thread::sleep(ms(10)))?);
    let rust = Worker::builder(&site.queue).threads(2).start(handler).unwrap();
    let mut enqueued = Vec::new();
    eventually("both have had many tasks", || {
        enqueued.extend((0..5).map(|_| site.enqueue(kept("0.01"))));
        python.starts.len().min(rust_starts.len()) >= 30
    });
    eventually("the queue empties", || site.holds("bool_and(state = 'done') FROM pgwake.tasks"));
    rust.shutdown(LONG).unwrap();
    let starts = python.starts.clone();
    drop(python);
    let mut started = Vec::from_iter(starts.iter().chain(rust_starts.try_iter()));
    started.sort();
    assert_eq!(started, enqueued);

    // Each of these hangs its Python worker until the kill. The Rust worker is running by then, and takes it over.
    let victims = [0; 3].map(|_| site.python(3));
    let killed = [0; 3].map(|_| site.enqueue(kept("3600")));
    assert_eq!(BTreeSet::from_iter(victims.iter().map(Python::next_start)), BTreeSet::from_iter(killed));
    let _rust = Worker::builder(&site.queue).start(|_: &Task| Ok(())).unwrap();
    for victim in victims {
        (0..20).for_each(|_| _ = site.enqueue(kept("0")));
        drop(victim);
    }
    eventually("all are done", || site.holds("bool_and(state = 'done') FROM pgwake.tasks"));
    assert!(
        site.holds("count(*) = 3 FROM pgwake.attempts WHERE worker LIKE 'sql/%' AND error LIKE 'the lease ran out%'")
    );
}

#[test]
fn it_renews_records_failures_and_survives_a_cancellation_and_a_lost_connection() {
    let mut site = Site::on(Server::shared(), "alone");
    let python = site.python(3);
    let slow = site.enqueue("5");
    assert_eq!(python.next_start(), slow);
    eventually("it renews", || site.holds("lease_until > started_at + '3.5 s' FROM pgwake.tasks"));
    assert!(site.holds(&format!("pgwake.cancel({slow})")));

    let failing = site.enqueue(NewTask::new("fail").max_attempts(2));
    assert_eq!([python.next_start(), python.next_start()], [failing; 2]);
    eventually("it is dead", || {
        site.holds("count(*) = 1 FROM pgwake.tasks WHERE state = 'dead' AND last_error ~ '^ValueError.*good'")
    });

    let others = "datname = current_database() AND pid <> pg_backend_pid() AND application_name = ''";
    assert!(site.holds(&format!("count(pg_terminate_backend(pid, 10000)) = 1 FROM pg_stat_activity WHERE {others}")));
    let later = site.enqueue("0");
    assert_eq!(python.next_start(), later);
}

/// Prints the median times from the start of an enqueue to the start of its handler, on a server that flushes.
#[test]
#[ignore = "a measurement: cargo test --release --test python -- --ignored --nocapture"]
fn pickup() {
    let server = Server::start(&["fsync = on", "synchronous_commit = on"]);
    let (site, rust_site) = (Site::on(&server, "python"), Site::on(&server, "rust"));
    let python = site.python(30);
    // The consumer has a broker of its own, as another process would.
    let (queue, (started, rust_starts)) = (Broker::connect(&rust_site.url).unwrap().queue("q").unwrap(), unbounded());
    std::thread::spawn(move || {
        while let Ok(Some(task)) = queue.fetch_blocking(Duration::MAX) {
            started.send(task.id().get()).unwrap();
            task.ack().unwrap();
        }
    });
    let time = |site: &Site, starts: &Receiver<i64>| {
        std::thread::sleep(ms(20));
        let start = Instant::now();
        assert_eq!(site.enqueue("0"), starts.recv_timeout(LONG).unwrap());
        start.elapsed()
    };
    let pairs = (0..350).map(|_| (time(&site, &python.starts), time(&rust_site, &rust_starts)));
    let (python, rust): (Vec<_>, Vec<_>) = Vec::from_iter(pairs).into_iter().skip(50).unzip();
    let [python, rust] = [python, rust].map(|mut times| *times.select_nth_unstable(150).1);
    println!("Python {python:.2?}, Rust {rust:.2?}, ratio {:.2}", python.div_duration_f64(rust));
}
