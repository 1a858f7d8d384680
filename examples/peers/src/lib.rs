//! The adapter's actions for the peers that are written in Rust. `../bench/peers/adapter.rs` describes them.

use std::sync::Arc;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Every job's payload.
#[derive(Clone, Deserialize, Serialize)]
pub struct Payload {
    id: usize,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pad: String,
}

impl Payload {
    fn new(id: usize, padding: usize) -> Self {
        Self { id, pad: "x".repeat(padding) }
    }
}

/// A value is a producer. Its clones share a pool that can grow to a connection for each.
#[expect(async_fn_in_trait, reason = "only `one` is called from another thread")]
pub trait Peer: Clone + Send + 'static {
    async fn setup(url: &str) -> Result;
    /// Runs a worker whose handler calls [`handle`], until the process is killed.
    async fn work(url: &str, concurrency: usize) -> Result;
    async fn producer(url: &str) -> Result<Self>;
    fn one(&self, payload: Payload) -> impl Future<Output = Result> + Send;
    async fn many(&self, payloads: impl Iterator<Item = Payload>) -> Result;
}

/// Some peers take a handler that can capture nothing, so its settings are global.
static HANDLER: OnceLock<Handler> = OnceLock::new();

struct Handler {
    time: Duration,
    report_every: usize,
    calls: AtomicUsize,
}

/// The body of every handler.
pub async fn handle() {
    let handler = HANDLER.get().expect("only a worker has handlers");
    if (handler.calls.fetch_add(1, Relaxed) + 1).is_multiple_of(handler.report_every) {
        println!("{}", now());
    }
    if !handler.time.is_zero() {
        // Tokio's timer rounds up to its next millisecond, which would make a handler of 1 ms take twice as long.
        tokio::task::spawn_blocking(|| std::thread::sleep(handler.time)).await.expect("sleeping cannot panic");
    }
}

/// Seconds on the clock that the driver reads, which `Instant` does not expose.
fn now() -> f64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

#[tokio::main]
pub async fn main<P: Peer>() -> Result {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [action, url, numbers @ ..] = &arguments[..] else { return Err("expected ACTION URL NUMBERS...".into()) };
    let numbers = numbers.iter().map(|number| Ok(number.parse()?)).collect::<Result<Vec<usize>>>()?;

    match (action.as_str(), &numbers[..]) {
        ("setup", []) => P::setup(url).await?,
        ("work", &[concurrency, millis, report_every]) => {
            let time = Duration::from_millis(millis as u64);
            HANDLER.get_or_init(|| Handler { time, report_every, calls: AtomicUsize::new(0) });
            println!("{}", now());
            P::work(url, concurrency).await?;
        }
        ("paced", []) => {
            let (producer, mut sent) = (P::producer(url).await?, Vec::new());
            println!("{}", now());
            for (id, _) in std::io::stdin().lines().enumerate() {
                sent.push(now());
                producer.one(Payload::new(id, 0)).await?;
            }
            sent.iter().for_each(|time| println!("{time}"));
        }
        ("single", &[producers, millis, padding, gap_micros]) => {
            let (producer, next_id) = (P::producer(url).await?, Arc::new(AtomicUsize::new(0)));
            let (start, length) = (now(), millis as f64 / 1e3);
            let produce = |producer: P, next_id: Arc<AtomicUsize>| async move {
                let mut sent = Vec::new();
                while now() < start + length {
                    let id = next_id.fetch_add(1, Relaxed);
                    let early_by = start + (id * gap_micros) as f64 / 1e6 - now();
                    if early_by > 0.0 {
                        tokio::time::sleep(Duration::from_secs_f64(early_by)).await;
                    }
                    sent.push(now());
                    producer.one(Payload::new(id, padding)).await?;
                }
                Result::Ok(sent)
            };
            let tasks =
                tokio::task::JoinSet::from_iter((0..producers).map(|_| produce(producer.clone(), next_id.clone())));
            let sent = tasks.join_all().await.into_iter().collect::<Result<Vec<_>>>()?;
            let end = now();
            sent.iter().flatten().chain([&end]).for_each(|time| println!("{time}"));
        }
        ("bulk", &[total, size]) => {
            let (producer, start) = (P::producer(url).await?, now());
            for first in (0..total).step_by(size) {
                producer.many((first..total.min(first + size)).map(|id| Payload::new(id, 0))).await?;
            }
            println!("{}", now() - start);
        }
        _ => return Err("unknown action, or the wrong numbers for it".into()),
    }
    Ok(())
}
