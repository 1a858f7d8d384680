//! Shapes of load other than one queue of plain tasks, each beside that plain case.

use std::time::{Duration, Instant};

use pgwake::postgres::Client;
use pgwake::{Batch, Broker, NewTask, Task, Worker};

use crate::common::{self, broker, fill};
use crate::support::{LONG, NEVER, ms};

const TASKS: usize = 50_000;
const THREADS: usize = 24;

fn task(n: usize) -> NewTask {
    format!(r#"{{"id":{n}}}"#).into()
}

/// Leases every task of queue `q` for an hour, as a worker that then does nothing would.
fn lease_all(client: &mut Client, schema: &str) {
    let sql = format!(
        "SELECT ids IS NOT NULL FROM {schema}.claim_v2('q', false, 20000, 0, 0, 'any', 7, 3600, 'gone', 1, 1, false, NULL, NULL, NULL)"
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
    let (mut client, mut round) = (server.client(), 0);
    let rates: [f64; 7] = common::medians(3, |case| {
        round += 1;
        let schema = format!("s{round}");
        let broker = broker(&server.url(), &schema);
        let (queue, keyed) = (broker.queue("q").unwrap(), broker.keyed_queue("q").unwrap());
        match case {
            1 => drop(keyed.enqueue_many((0..TASKS).map(|n| ((n % 10_000).to_string(), task(n)))).unwrap()),
            2 => fill(&queue, TASKS, |n| task(n).priority(i16::try_from(n % 10_000).unwrap())),
            3 => fill(&queue, TASKS, |n| task(n).keep(NEVER)),
            4 => fill(&queue, TASKS, |n| task(n).dedup_key(n.to_string())),
            _ => fill(&queue, TASKS, task),
        }
        if case >= 5 {
            lease_all(&mut client, &schema);
            let end_leases = match case {
                5 => format!(
                    "SELECT {schema}.settle(array_agg(id), array_agg(token), array_agg('fail'::text), NULL, array_agg('no'::text), NULL)
                     FROM {schema}.work"
                ),
                _ => format!("UPDATE {schema}.work SET lease_until = now()"),
            };
            client.batch_execute(&end_leases).unwrap();
            client.batch_execute(&format!("VACUUM {schema}.work")).unwrap();
        }
        client.batch_execute(&format!("ANALYZE {schema}.work, {schema}.message")).unwrap();
        let seconds = common::seconds(|| match case {
            1 => drop(Worker::builder(&keyed).threads(THREADS).run_until_empty(|_: &Batch| Ok(())).unwrap()),
            _ => drain_plain(&broker),
        });
        broker.close();
        client.batch_execute(&format!("DROP SCHEMA {schema} CASCADE")).unwrap();
        TASKS as f64 / seconds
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

    /// The same from the commit of a transaction, after a later task has overtaken its task.
    fn late_pickup(&mut self) -> f64 {
        let mut transaction = self.client.transaction().unwrap();
        self.producer.enqueue_in(&mut transaction, "late").unwrap();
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

    let mut pairs = ["fresh", "aged"].map(|schema| Pair::new(&url, schema));
    let times = common::medians(50, |case| pairs[case].late_pickup());
    common::table(["a late commit in a fresh table", &format!("after {history} tasks and no vacuum")], times, "ms");

    client.batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").unwrap();
    age("held");
    let mut pairs = ["fresh_too", "held"].map(|schema| Pair::new(&url, schema));
    let times = common::medians(50, |case| pairs[case].late_pickup());
    common::table(["a late commit in a fresh table", "the same tasks under an old snapshot"], times, "ms");
}
