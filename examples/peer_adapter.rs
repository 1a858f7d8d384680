//! Lets an outside driver measure pgwake beside other queues: `peer_adapter ACTION URL NUMBERS...`.
//!
//! It prints one number a line; times are seconds on `CLOCK_MONOTONIC`. Every option is at its default.
//!
//! | Action | Does | Prints |
//! |---|---|---|
//! | `setup` | migrates | 0 |
//! | `work THREADS BATCH EVERY` | runs a worker, ignoring BATCH | the time at start, and at every EVERY-th handler |
//! | `paced` | enqueues a task for each line of input | the time when ready; at the end, that before each enqueue |
//! | `single THREADS SECONDS` | enqueues one task a call | seconds taken |
//! | `bulk TOTAL SIZE` | enqueues in batches | seconds taken |

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, bail};
use pgwake::{Broker, Queue, Task, Worker};
use rustix::time::{ClockId, clock_gettime};

fn now() -> f64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

fn payload(id: usize) -> String {
    format!(r#"{{"id":{id}}}"#)
}

fn open(url: &str) -> Result<Queue> {
    Ok(Broker::connect(url)?.queue("default")?)
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [action, url, numbers @ ..] = &arguments[..] else { bail!("usage: peer_adapter ACTION URL NUMBERS...") };
    let numbers = numbers.iter().map(|number| number.parse()).collect::<Result<Vec<usize>, _>>()?;

    match (action.as_str(), &numbers[..]) {
        ("setup", []) => {
            Broker::connect(url)?.migrate()?;
            println!("0");
        }
        ("work", &[threads, _, every]) => {
            println!("{}", now());
            let seen = AtomicUsize::new(0);
            let worker = Worker::builder(&open(url)?).threads(threads).start(move |_: &Task| {
                if (seen.fetch_add(1, Relaxed) + 1).is_multiple_of(every) {
                    println!("{}", now());
                }
                Ok(())
            })?;
            worker.wait(Duration::MAX)?;
        }
        ("paced", []) => {
            let (queue, mut sent) = (open(url)?, Vec::new());
            println!("{}", now());
            for (id, _) in std::io::stdin().lines().enumerate() {
                sent.push(now());
                queue.enqueue(payload(id))?;
            }
            sent.iter().for_each(|time| println!("{time}"));
        }
        ("single", &[threads, seconds]) => {
            let (queue, start) = (open(url)?, now());
            let ids = || (0..).take_while(|_| now() - start < seconds as f64);
            std::thread::scope(|scope| {
                let produce = || ids().try_for_each(|id| queue.enqueue(payload(id)).map(drop));
                let producers = Vec::from_iter((0..threads).map(|_| scope.spawn(produce)));
                producers.into_iter().try_for_each(|producer| producer.join().expect("a producer panicked"))
            })?;
            println!("{}", now() - start);
        }
        ("bulk", &[total, size]) => {
            let (queue, start) = (open(url)?, now());
            for first in (0..total).step_by(size) {
                queue.enqueue_many((first..total.min(first + size)).map(payload))?;
            }
            println!("{}", now() - start);
        }
        _ => bail!("unknown action, or the wrong numbers for it"),
    }
    Ok(())
}
