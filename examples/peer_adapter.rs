//! pgwake's side of `./dev bench peers`, with every option at its default. `bench/peers/adapter.rs` describes the actions.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, bail};
use pgwake::{Broker, Queue, Task, Worker};
use rustix::time::{ClockId, clock_gettime};

fn now() -> f64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

fn payload(id: usize, padding: usize) -> String {
    match padding {
        0 => format!(r#"{{"id":{id}}}"#),
        _ => format!(r#"{{"id":{id},"pad":"{}"}}"#, "x".repeat(padding)),
    }
}

fn open(url: &str) -> Result<Queue> {
    Ok(Broker::connect(url)?.queue("default")?)
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [action, url, numbers @ ..] = &arguments[..] else { bail!("usage: peer_adapter ACTION URL NUMBERS...") };
    let numbers = numbers.iter().map(|number| number.parse()).collect::<Result<Vec<usize>, _>>()?;

    match (action.as_str(), &numbers[..]) {
        ("setup", []) => Broker::connect(url)?.migrate()?,
        ("work", &[threads, millis, every]) => {
            println!("{}", now());
            let seen = AtomicUsize::new(0);
            let worker = Worker::builder(&open(url)?).threads(threads).start(move |_: &Task| {
                if (seen.fetch_add(1, Relaxed) + 1).is_multiple_of(every) {
                    println!("{}", now());
                }
                std::thread::sleep(Duration::from_millis(millis as u64));
                Ok(())
            })?;
            worker.wait(Duration::MAX)?;
        }
        ("paced", []) => {
            let (queue, mut sent) = (open(url)?, Vec::new());
            println!("{}", now());
            for (id, _) in std::io::stdin().lines().enumerate() {
                sent.push(now());
                queue.enqueue(payload(id, 0))?;
            }
            sent.iter().for_each(|time| println!("{time}"));
        }
        ("single", &[threads, millis, padding, gap_micros]) => {
            let (queue, next_id, start) = (open(url)?, AtomicUsize::new(0), now());
            let produce = || {
                let mut sent = Vec::new();
                while now() < start + millis as f64 / 1e3 {
                    let id = next_id.fetch_add(1, Relaxed);
                    let early_by = start + (id * gap_micros) as f64 / 1e6 - now();
                    std::thread::sleep(Duration::from_secs_f64(early_by.max(0.0)));
                    sent.push(now());
                    queue.enqueue(payload(id, padding))?;
                }
                Ok(sent)
            };
            let sent = std::thread::scope(|scope| {
                let producers = Vec::from_iter((0..threads).map(|_| scope.spawn(produce)));
                producers
                    .into_iter()
                    .map(|thread| thread.join().expect("a producer panicked"))
                    .collect::<Result<Vec<_>>>()
            })?;
            let end = now();
            sent.iter().flatten().chain([&end]).for_each(|time| println!("{time}"));
        }
        ("bulk", &[total, size]) => {
            let (queue, start) = (open(url)?, now());
            for first in (0..total).step_by(size) {
                queue.enqueue_many((first..total.min(first + size)).map(|id| payload(id, 0)))?;
            }
            println!("{}", now() - start);
        }
        _ => bail!("unknown action, or the wrong numbers for it"),
    }
    Ok(())
}
