//! Four ways of waiting, side by side against one server: idle load, and the time from enqueue to fetch.
//!
//! Each way and number of waiters has a database of its own, where the server counts its statements.
//! Prints CSV. The argument is the idle period in seconds; the default is 60.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use fallible_iterator::FallibleIterator;
use parking_lot::Mutex;
use pgwake::Broker;
use pgwake::crossbeam_channel::{Receiver, Sender, unbounded};
use pgwake::postgres::{Client, NoTls};

use crate::common;
use crate::support::ms;
use crate::support::server::Server;

const TABLE: &str = "CREATE TABLE job (id bigserial PRIMARY KEY, payload bytea, taken boolean DEFAULT false)";
const INSERT: &str = "INSERT INTO job (payload) VALUES ('x')";
const CLAIM: &str = "UPDATE job SET taken = true
    WHERE id = (SELECT id FROM job WHERE NOT taken ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED) RETURNING id, payload";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    /// A hand-written loop that polls every 200 ms.
    Loop,
    Backoff,
    Listening,
    /// The driver alone: INSERT with NOTIFY, `timeout_iter`, and one claim.
    Bare,
}

/// Waiting threads, and a producer for them.
struct Setup {
    way: Way,
    waiters: usize,
    database: String,
    enqueue: Box<dyn FnMut()>,
    fetched: Receiver<Instant>,
    stop: Box<dyn Fn()>,
}

impl Setup {
    fn start(server: &Server, way: Way, waiters: usize) -> Self {
        let database = format!("{way:?}_{waiters}").to_lowercase();
        server.client().batch_execute(&format!("CREATE DATABASE {database}")).unwrap();
        let url = format!("{}?dbname={database}", server.url());
        let (sender, fetched) = unbounded();
        let (enqueue, stop) = match way {
            Way::Backoff | Way::Listening => start_pgwake(&url, way == Way::Listening, waiters, sender),
            Way::Loop | Way::Bare => start_by_hand(&url, way == Way::Bare, waiters, sender),
        };
        Self { way, waiters, database, enqueue, fetched, stop }
    }

    fn pickup_ms(&mut self) -> f64 {
        let sent = Instant::now();
        (self.enqueue)();
        (self.fetched.recv().unwrap() - sent).as_secs_f64() * 1e3
    }
}

type Controls = (Box<dyn FnMut()>, Box<dyn Fn()>);

fn start_pgwake(url: &str, listen: bool, waiters: usize, fetched: Sender<Instant>) -> Controls {
    let broker = Broker::builder(url).listen(listen).connect().unwrap();
    broker.migrate().unwrap();
    for _ in 0..waiters {
        let (queue, fetched) = (broker.queue("q").unwrap(), fetched.clone());
        thread::spawn(move || {
            while let Ok(task) = queue.fetch_blocking(Duration::from_secs(30)) {
                task.into_iter().for_each(|task| fetched.send(Instant::now()).map(|()| task.ack().unwrap()).unwrap());
            }
        });
    }
    let producer = Broker::builder(url).connect_lazy().unwrap().queue("q").unwrap();
    (Box::new(move || _ = producer.enqueue("x").unwrap()), Box::new(move || broker.close()))
}

fn start_by_hand(url: &str, listen: bool, waiters: usize, fetched: Sender<Instant>) -> Controls {
    let connect = || Client::connect(url, NoTls).unwrap();
    connect().batch_execute(TABLE).unwrap();
    let stopped = Arc::new(AtomicBool::new(false));
    for _ in 0..waiters {
        let (mut client, fetched, stopped) = (connect(), fetched.clone(), stopped.clone());
        client.batch_execute(if listen { "LISTEN job" } else { "" }).unwrap();
        thread::spawn(move || {
            thread::sleep(ms(fastrand::u64(..200)));
            while !stopped.load(Relaxed) {
                if !listen {
                    thread::sleep(ms(200));
                } else if client.notifications().timeout_iter(ms(1000)).next().unwrap().is_none() {
                    continue;
                }
                if !client.query_typed(CLAIM, &[]).unwrap().is_empty() {
                    fetched.send(Instant::now()).unwrap();
                    client.batch_execute("DELETE FROM job WHERE taken").unwrap();
                }
            }
        });
    }
    let (url, producer) = (url.to_owned(), Mutex::new(None));
    let insert = if listen { format!("WITH new AS ({INSERT}) SELECT pg_notify('job', '')") } else { INSERT.into() };
    let enqueue = move || {
        let mut producer = producer.lock();
        producer.get_or_insert_with(|| Client::connect(&url, NoTls).unwrap()).query_typed(&insert, &[]).unwrap();
    };
    (Box::new(enqueue), Box::new(move || stopped.store(true, Relaxed)))
}

pub fn run() {
    let idle = Duration::from_secs(common::arguments().first().map_or(60, |seconds| seconds.parse().unwrap()));
    let server = common::server();
    let mut client = server.client();
    let start =
        |ways: &[Way]| Vec::from_iter(ways.iter().flat_map(|&way| [1, 20, 150].map(|n| Setup::start(&server, way, n))));
    let (mut listening, mut polling) = (start(&[Way::Listening]), start(&[Way::Backoff, Way::Loop]));

    // By now the backoff is at its maximum, and the connections of the start have closed.
    thread::sleep(Duration::from_secs(12));
    let setups = || listening.iter().chain(&polling);
    let before = Vec::from_iter(setups().map(|setup| common::statements(&mut client, &setup.database, "")));
    thread::sleep(idle);
    let loads = Vec::from_iter(setups().zip(before).map(|(setup, before)| {
        let rate = (common::statements(&mut client, &setup.database, "") - before) / idle.as_secs_f64();
        let sql = "SELECT count(*) FROM pg_stat_activity WHERE datname = $1 AND backend_type = 'client backend'";
        format!("{rate:.3},{}", client.query_one(sql, &[&setup.database]).unwrap().get::<_, i64>(0))
    }));

    // A task reaches a poller at a random point of its wait, after enough silence for a full backoff.
    let mut samples = vec![Vec::new(); polling.len()];
    for _ in 0..9 {
        thread::sleep(ms(3000 + fastrand::u64(..2000)));
        let sent = Vec::from_iter(polling.iter_mut().map(|setup| (Instant::now(), (setup.enqueue)()).0));
        for ((setup, samples), sent) in polling.iter().zip(&mut samples).zip(sent) {
            samples.push((setup.fetched.recv().unwrap() - sent).as_secs_f64() * 1e3);
        }
    }
    polling.iter().for_each(|setup| (setup.stop)());
    thread::sleep(ms(1000));

    let cpu_before = common::cpu_time();
    thread::sleep(Duration::from_secs(5));
    let cpu = (common::cpu_time() - cpu_before).as_secs_f64() / 5.0 * 100.0;

    listening.push(Setup::start(&server, Way::Bare, 1));
    let quick: [f64; 4] = common::medians(200, |index| (thread::sleep(ms(10)), listening[index].pickup_ms()).1);
    listening.iter().for_each(|setup| (setup.stop)());

    println!("way,waiters,pickup_ms,idle_statements_per_s,connections");
    let pickups = quick[..3].iter().copied().chain(samples.into_iter().map(common::median));
    for ((setup, pickup), load) in listening[..3].iter().chain(&polling).zip(pickups).zip(loads) {
        println!("{:?},{},{pickup:.2},{load}", setup.way, setup.waiters);
    }
    println!("Bare,1,{:.2},,", quick[3]);
    eprintln!("three idle listening brokers with 171 waiters together use {cpu:.2}% of a core");
    thread::sleep(ms(1100));
}
