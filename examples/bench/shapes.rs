//! Shapes of load other than one queue of plain tasks, each beside that plain case.

use std::time::{Duration, Instant};

use pgwake::postgres::Client;
use pgwake::{Batch, Broker, NewTask, Task, Worker};

use crate::common::{self, broker, fill, with_producers};
use crate::support::{LONG, NEVER, ms};

const THREADS: usize = 24;

fn task(n: usize) -> NewTask {
    format!(r#"{{"id":{n}}}"#).into()
}

/// Leases every task of queue `q` for an hour, as a worker that then does nothing would.
fn lease_all(client: &mut Client, schema: &str) {
    let sql = format!(
        "SELECT ids IS NOT NULL FROM {schema}.poll('q', false, 20000, 0, 0, 'any', 7, 3600, 'gone', 1, 1, false, NULL, NULL, NULL)"
    );
    while client.query_one(&sql, &[]).unwrap().get(0) {}
}

fn drain_plain(broker: &Broker) {
    Worker::builder(&broker.queue("q").unwrap()).threads(THREADS).run_until_empty(|_: &Task| Ok(())).unwrap();
}

pub fn drains() {
    let cases = [
        "plain tasks",
        "10,000 keys of 5 messages",
        "10,000 priorities",
        "kept outcomes",
        "dedup keys",
        "retries that are due",
        "leases that ran out",
    ];
    let server = common::server();
    let (mut client, mut round, tasks) = (server.client(), 0, common::scaled(50_000));
    let rates: [f64; 7] = common::medians(3, |case| {
        round += 1;
        let schema = format!("s{round}");
        let broker = broker(&server.url(), &schema);
        let (queue, keyed) = (broker.queue("q").unwrap(), broker.keyed_queue("q").unwrap());
        match case {
            1 => drop(keyed.enqueue_many((0..tasks).map(|n| ((n % 10_000).to_string(), task(n)))).unwrap()),
            2 => fill(&queue, tasks, |n| task(n).priority(i16::try_from(n % 10_000).unwrap())),
            3 => fill(&queue, tasks, |n| task(n).keep(NEVER)),
            4 => fill(&queue, tasks, |n| task(n).dedup_key(n.to_string())),
            _ => fill(&queue, tasks, task),
        }
        if case >= 5 {
            lease_all(&mut client, &schema);
            let end_leases = match case {
                5 => format!(
                    "SELECT {schema}.settle_many(array_agg(id), array_agg(token), array_agg('fail'::text), NULL, array_agg('no'::text), NULL, NULL)
                     FROM {schema}.work"
                ),
                _ => format!("UPDATE {schema}.work SET lease_until = now()"),
            };
            client.batch_execute(&end_leases).unwrap();
            client.batch_execute(&format!("VACUUM {schema}.work")).unwrap();
        }
        client.batch_execute(&format!("ANALYZE {schema}.work")).unwrap();
        let seconds = common::seconds(|| match case {
            1 => drop(Worker::builder(&keyed).threads(THREADS).run_until_empty(|_: &Batch| Ok(())).unwrap()),
            _ => drain_plain(&broker),
        });
        broker.close();
        common::drop_schema(&mut client, &schema);
        tasks as f64 / seconds
    });
    common::table(cases, rates, "tasks/s");
}

/// A worker on queue `q` that reports when each handler starts, and a producer with a broker of its own.
struct Pair {
    producer: pgwake::Queue,
    client: Client,
    starts: crossbeam_channel::Receiver<Instant>,
    _worker: Worker,
}

impl Pair {
    fn new(url: &str, schema: &str) -> Self {
        let (started, starts) = crossbeam_channel::unbounded();
        let queue = broker(url, schema).queue("q").unwrap();
        let _worker =
            Worker::builder(&queue).threads(4).start(move |_: &Task| Ok(started.send(Instant::now())?)).unwrap();
        let producer = broker(url, schema);
        Self { client: producer.open_client().unwrap(), producer: producer.queue("q").unwrap(), starts, _worker }
    }

    /// The milliseconds from just before an enqueue to the start of its handler.
    fn pickup(&self) -> f64 {
        std::thread::sleep(ms(10));
        let start = Instant::now();
        self.producer.enqueue("x").unwrap();
        millis(self.starts.recv_timeout(LONG * 2).unwrap() - start)
    }

    /// The same from the commit of a transaction, after a task that was enqueued `lateness` later has overtaken its task.
    fn late_pickup(&mut self, lateness: Duration) -> f64 {
        let mut transaction = self.client.transaction().unwrap();
        self.producer.enqueue_in(&mut transaction, "late").unwrap();
        std::thread::sleep(lateness);
        self.producer.enqueue("overtakes").unwrap();
        self.starts.recv_timeout(LONG * 2).unwrap();
        std::thread::sleep(ms(10));
        let start = Instant::now();
        transaction.commit().unwrap();
        millis(self.starts.recv_timeout(LONG * 2).unwrap() - start)
    }
}

fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// The argument is the number of tasks that have gone through a queue since its last vacuum.
pub fn pickups() {
    let history = common::arguments().first().map_or(2_000_000, |count| count.parse().unwrap());
    let server = common::server();
    let (url, mut client) = (server.url(), server.client());
    client.batch_execute("ALTER SYSTEM SET autovacuum = off").unwrap();
    client.batch_execute("SELECT pg_reload_conf()").unwrap();
    let age = |schema: &str| {
        let broker = broker(&url, schema);
        fill(&broker.queue("q").unwrap(), history, task);
        drain_plain(&broker);
    };

    fill(&broker(&url, "running").queue("q").unwrap(), 100_000, task);
    lease_all(&mut client, "running");
    age("aged");
    let pairs = ["idle", "running"].map(|schema| Pair::new(&url, schema));
    let times = common::medians(200, |case| pairs[case].pickup());
    common::table(["pickup when idle", "beside 100,000 running tasks"], times, "ms");

    let late_commits = |mut pairs: [Pair; 2], case: &str| {
        for (lateness, rounds) in [(ms(0), 50), (ms(2000), 5)] {
            let times = common::medians(rounds, |case| pairs[case].late_pickup(lateness));
            common::table([&format!("a commit that is {lateness:?} late, in a fresh table"), case], times, "ms");
        }
    };
    late_commits(
        ["fresh", "aged"].map(|schema| Pair::new(&url, schema)),
        &format!("after {history} tasks and no vacuum"),
    );
    client.batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").unwrap();
    age("held");
    late_commits(["fresh_too", "held"].map(|schema| Pair::new(&url, schema)), "the same under an old snapshot");
}

/// Pickup while other producers enqueue at half of the top steady rate, and pickup within one process.
pub fn under_load() {
    let server = common::server();
    let (queue, (started, starts)) = (broker(&server.url(), "s").queue("q").unwrap(), crossbeam_channel::unbounded());
    let handler = move |task: &Task| match task.payload() {
        b"probe" => Ok(started.send(Instant::now())?),
        _ => Ok(()),
    };
    let _worker = Worker::builder(&queue).threads(THREADS).start(handler).unwrap();
    let probe = |producer: &pgwake::Queue| {
        std::thread::sleep(ms(10));
        let start = Instant::now();
        producer.enqueue("probe").unwrap();
        millis(starts.recv_timeout(LONG).unwrap() - start)
    };

    let unserved = broker(&server.url(), "s").queue("unserved").unwrap();
    let times = common::medians(300, |case| match case {
        0 => (std::thread::sleep(ms(10)), common::seconds(|| _ = unserved.enqueue("x").unwrap()) * 1e3).1,
        _ => probe(&queue),
    });
    common::table(["an enqueue alone", "pickup within the process"], times, "ms");

    let [prober, producer] = [0; 2].map(|_| broker(&server.url(), "s").queue("q").unwrap());
    let p99 = || {
        let mut times = Vec::from_iter((0..500).map(|_| probe(&prober)));
        times.sort_by(f64::total_cmp);
        times[times.len() * 99 / 100]
    };
    let enqueue = |_| _ = producer.enqueue("x").unwrap();
    let (idle, (top, ())) = (p99(), with_producers(f64::INFINITY, enqueue, || std::thread::sleep(ms(3000))));
    let (rate, loaded) = with_producers(top / 2.0, enqueue, p99);
    common::table(["p99 pickup when idle", &format!("at {rate:.0} of at most {top:.0} tasks/s")], [idle, loaded], "ms");
}
