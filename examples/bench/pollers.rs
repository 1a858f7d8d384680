//! A worker's pollers through silence, a burst, a steady stream, a trickle and silence, over a link
//! with 5 ms of delay. It prints the tuned run as it goes, as CSV, and then compares it with fixed counts.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pgwake::{Ending, Pollers, Queue, Task, Worker};

use crate::common;
use crate::support::db::await_listening;
use crate::support::proxy::Proxy;
use crate::support::server::Server;
use crate::support::{eventually, ms};

const BURST: usize = 100_000;

struct Setup {
    proxy: Proxy,
    producer: Queue,
    worker: Worker,
    /// How long the latest task had been ready.
    latency: Arc<Mutex<Duration>>,
}

impl Setup {
    fn start(server: &Server, schema: &str, pollers: Pollers) -> Self {
        let (proxy, latency) = (Proxy::start(server.port()), Arc::new(Mutex::new(Duration::ZERO)));
        let producer = common::broker(&server.url(), schema).queue("q").unwrap();
        proxy.delay(ms(5));
        let (broker, latest) = (common::broker(&proxy.url(), schema), latency.clone());
        await_listening(&broker);
        let worker =
            Worker::builder(&broker.queue("q").unwrap()).threads(64).pollers(pollers).start(move |task: &Task| {
                *latest.lock() = task.poll_info().queue_time();
                Ok(())
            });
        Self { proxy, producer, worker: worker.unwrap(), latency }
    }

    /// Returns the seconds from the commit of the burst until all of it is acked.
    fn burst(&self) -> f64 {
        let done = || self.worker.snapshot().count(Ending::Done);
        let target = done() + BURST as u64;
        self.producer.enqueue_many(vec!["x"; BURST]).unwrap();
        common::seconds(|| eventually("the burst drains", || done() >= target))
    }

    /// Enqueues `size` tasks, `times` times, and returns the worker's statements meanwhile.
    fn stream(&self, size: usize, times: usize, pause: Duration) -> usize {
        self.proxy.record();
        for _ in 0..times {
            self.producer.enqueue_many(vec!["x"; size]).unwrap();
            thread::sleep(pause);
        }
        self.proxy.count("")
    }
}

pub fn run() {
    let server = common::server();
    let contenders = [Pollers::default(), Pollers::fixed(1), Pollers::fixed(4), Pollers::fixed(16), Pollers::fixed(64)];
    let setups = std::array::from_fn::<_, 5, _>(|index| Setup::start(&server, &format!("s{index}"), contenders[index]));

    let (tuned, phase, finished) = (&setups[0], Mutex::new("silence"), AtomicBool::new(false));
    let settled_after = thread::scope(|scope| {
        scope.spawn(|| {
            println!("seconds,phase,backlog,pollers,latency_ms");
            let start = Instant::now();
            while !finished.load(Relaxed) {
                let (backlog, pollers) =
                    (tuned.producer.describe().unwrap().backlog(), tuned.worker.snapshot().pollers());
                let latency = std::mem::take(&mut *tuned.latency.lock()).as_secs_f64() * 1e3;
                println!("{:.2},{},{backlog},{pollers},{latency:.1}", start.elapsed().as_secs_f64(), phase.lock());
                thread::sleep(ms(150));
            }
        });
        let during = |name, work: &dyn Fn()| {
            *phase.lock() = name;
            work();
        };
        during("silence", &|| thread::sleep(ms(1000)));
        during("burst", &|| _ = tuned.burst());
        during("steady", &|| _ = tuned.stream(50, 200, ms(10)));
        during("trickle", &|| _ = tuned.stream(1, 15, ms(200)));
        during("silence", &|| thread::sleep(ms(2000)));
        finished.store(true, Relaxed);
        tuned.burst();
        common::seconds(|| eventually("the pollers retire", || tuned.worker.snapshot().pollers() == 1))
    });

    let bursts: [f64; 5] = common::medians(3, |index| setups[index].burst());
    // Without this, the dead rows of the bursts would cost each claim a rescan until autovacuum removed them.
    server.client().batch_execute("VACUUM").unwrap();
    let trickles = thread::scope(|scope| {
        setups.each_ref().map(|setup| scope.spawn(|| setup.stream(1, 40, ms(100)))).map(|run| run.join().unwrap())
    });
    eprintln!("pollers    burst (s)  trickle (statements)");
    for ((name, burst), trickle) in ["tuned", "1", "4", "16", "64"].iter().zip(bursts).zip(trickles) {
        eprintln!("{name:<10} {burst:<10.2} {trickle}");
    }
    let (quickest, fewest) =
        (bursts[1..].iter().copied().fold(f64::MAX, f64::min), trickles[1..].iter().min().unwrap());
    eprintln!(
        "tuned to the best fixed count: burst {:.2}, trickle {:.2}",
        bursts[0] / quickest,
        trickles[0] as f64 / *fewest as f64
    );
    eprintln!("back at one poller {settled_after:.1} s after a burst");
}
