//! A program that is written against release 0.1.0, and uses nothing newer.
//!
//! `./dev old-release` compiles this file with that release as `client ACTION URL NUMBER`. The tests
//! also include it as a module, so the same code runs on today's library.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use pgwake::crossbeam_channel::{Receiver, RecvTimeoutError, Sender, unbounded};
use pgwake::{
    Backoff, Batch, Broker, Claim, Ending, Enqueued, Failed, Keyed, Kind, NewTask, Outcome, Plain, Queue, Schedule,
    State, Task, TaskId, Worker,
};

const LONG: Duration = Duration::from_secs(30);
const HOUR: Duration = Duration::from_secs(3600);
const MOMENT: Duration = Duration::from_millis(1);

/// The link to the test: lines go out, and the input closes when the test wants the action to go on or end.
pub struct Link {
    pub url: String,
    pub output: Sender<String>,
    pub input: Receiver<()>,
}

impl Link {
    fn broker(&self, role: &str) -> Result<Broker> {
        // Frequent polls make sure that a claim arrives while a migration holds its locks.
        Ok(Broker::builder(&format!("{}&user={role}", self.url)).safety_poll(Duration::from_millis(100)).connect()?)
    }

    fn say(&self, word: &str, value: impl std::fmt::Display) {
        drop(self.output.send(format!("{word} {value}")));
    }

    fn await_test(&self) {
        let _ = self.input.recv();
    }
}

#[allow(dead_code, reason = "only the build with the old release starts here")]
fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [action, url, number] = &arguments[..] else { bail!("usage: client ACTION URL NUMBER") };
    let ((output, lines), (open, input)) = (unbounded(), unbounded());
    std::thread::spawn(move || drop((std::io::read_to_string(std::io::stdin()), open)));
    let printer = std::thread::spawn(move || lines.iter().for_each(|line| println!("{line}")));
    run(action, number.parse()?, Link { url: url.clone(), output, input })?;
    printer.join().ok().context("cannot print")
}

pub fn run(action: &str, number: usize, link: Link) -> Result<()> {
    match action {
        "migrate" => Ok(link.broker("migrator")?.migrate()?),
        "fill" => fill(&link, number),
        "write-states" => write_states(&link),
        "check-states" => check_states::<Plain>(&link).and_then(|()| check_states::<Keyed>(&link)),
        "every-call" => every_call::<Plain>(&link).and_then(|()| every_call::<Keyed>(&link)),
        "open-transaction" => open_transaction(&link),
        "produce" => produce(&link),
        "work" => work(&link),
        "drain" => drain(&link),
        _ => bail!("{action} is no action"),
    }
}

/// What differs between plain and keyed queues.
trait Either: Kind + Sized {
    fn open(broker: &Broker, name: &str) -> pgwake::Result<Queue<Self>>;
    fn put(queue: &Queue<Self>, task: NewTask) -> pgwake::Result<Enqueued>;
    fn ids(claim: &Claim<Self>) -> Vec<TaskId>;
}

impl Either for Plain {
    fn open(broker: &Broker, name: &str) -> pgwake::Result<Queue> {
        broker.queue(&format!("plain-{name}"))
    }

    fn put(queue: &Queue, task: NewTask) -> pgwake::Result<Enqueued> {
        queue.enqueue(task)
    }

    fn ids(task: &Task) -> Vec<TaskId> {
        vec![task.id()]
    }
}

impl Either for Keyed {
    fn open(broker: &Broker, name: &str) -> pgwake::Result<Queue<Self>> {
        broker.keyed_queue(&format!("keyed-{name}"))
    }

    fn put(queue: &Queue<Self>, task: NewTask) -> pgwake::Result<Enqueued> {
        queue.enqueue("key", task)
    }

    fn ids(batch: &Batch) -> Vec<TaskId> {
        batch.messages().iter().map(|message| message.id()).collect()
    }
}

/// A broker for each documented role, so that every call is made with the least rights that allow it.
struct Roles {
    producer: Broker,
    worker: Broker,
    operator: Broker,
}

impl Roles {
    fn connect(link: &Link) -> Result<Self> {
        Ok(Self {
            producer: link.broker("producer")?,
            worker: link.broker("worker")?,
            operator: link.broker("operator")?,
        })
    }

    fn put<K: Either>(&self, queue: &str, task: NewTask) -> Result<Enqueued> {
        Ok(K::put(&K::open(&self.producer, queue)?, task)?)
    }

    fn consumer<K: Either>(&self, queue: &str) -> Result<Queue<K>> {
        Ok(K::open(&self.worker, queue)?.with_lease(HOUR).with_retry_backoff(Backoff::fixed(MOMENT)))
    }

    fn fetch<K: Either>(&self, queue: &str) -> Result<Claim<K>> {
        self.consumer(queue)?.fetch_blocking(LONG)?.with_context(|| format!("{queue} has no work"))
    }

    fn is_empty<K: Either>(&self, queue: &str) -> Result<bool> {
        Ok(self.consumer::<K>(queue)?.fetch_blocking(Duration::ZERO)?.is_none())
    }

    /// Returns the id of the queue's only task in `state`.
    fn only<K: Either>(&self, queue: &str, state: State) -> Result<TaskId> {
        match K::open(&self.operator, queue)?.list(state, 10, None)?.tasks() {
            [task] => Ok(task.id()),
            tasks => bail!("{queue} has these {state:?} tasks: {tasks:?}"),
        }
    }
}

fn task() -> NewTask {
    NewTask::new("payload")
}

type Settle = Box<dyn FnOnce() -> pgwake::Result<()> + Send>;

/// Leaves tasks in every state, each in a queue of that name. It settles the running ones, all at once, when told to.
fn write_states(link: &Link) -> Result<()> {
    let roles = Roles::connect(link)?;
    let mut held = write_states_of::<Plain>(&roles)?;
    held.extend(write_states_of::<Keyed>(&roles)?);
    link.say("holding", held.len());
    link.await_test();
    let threads = Vec::from_iter(held.into_iter().map(std::thread::spawn));
    threads.into_iter().try_for_each(|thread| Ok(thread.join().ok().context("a thread panicked")??))
}

fn write_states_of<K: Either>(roles: &Roles) -> Result<Vec<Settle>> {
    let claim = |queue: &str, task: NewTask| roles.put::<K>(queue, task).and_then(|_| roles.fetch::<K>(queue));
    roles.put::<K>("ready", task().priority(3))?;
    roles.put::<K>("scheduled", task().delay(HOUR))?;
    roles.put::<K>("unique", task().dedup_key("once"))?;
    roles.put::<K>("paused", task())?;
    K::open(&roles.operator, "paused")?.pause()?;
    K::open(&roles.operator, "dead")?.set_keep_dead(Some(HOUR))?;
    claim("window", task().dedup_key("once").dedup_window(HOUR))?.ack()?;
    claim("retrying", task())?.fail("it failed")?;
    claim("dead", task())?.fail_permanently("it died")?;
    ensure!(roles.operator.cancel(roles.put::<K>("cancelled", task())?.id())?);
    let done = claim("done", task().keep(HOUR))?;
    done.set_result("result")?;
    done.ack()?;
    // A forgotten claim is what a killed worker leaves behind.
    for (queue, attempts) in [("abandoned", 5), ("exhausted", 1)] {
        roles.put::<K>(queue, task().max_attempts(attempts))?;
        std::mem::forget(roles.consumer::<K>(queue)?.with_lease(MOMENT).fetch_blocking(LONG)?);
    }

    let (acked, failed) = (claim("acked", task().keep(HOUR).dedup_key("once"))?, claim("failed", task())?);
    let (released, revoked) = (claim("released", task())?, claim("revoked", task())?);
    ensure!(roles.operator.cancel(K::ids(&revoked)[0])?);
    Ok(vec![
        Box::new(move || acked.set_result("result").and_then(|()| acked.ack())),
        Box::new(move || failed.fail("it failed").map(drop)),
        Box::new(move || released.extend(HOUR).and_then(|()| released.release(Duration::ZERO))),
        Box::new(move || {
            assert_eq!(revoked.ack().unwrap_err().kind(), pgwake::ErrorKind::LeaseLost);
            Ok(())
        }),
    ])
}

/// Takes each task that `write_states` left to its end.
fn check_states<K: Either>(link: &Link) -> Result<()> {
    let roles = Roles::connect(link)?;
    for queue in ["unique", "window"] {
        ensure!(!roles.put::<K>(queue, task().dedup_key("once"))?.is_new(), "{queue} forgot its dedup key");
    }
    for queue in ["scheduled", "paused", "dead", "cancelled", "done", "acked", "revoked", "exhausted"] {
        ensure!(roles.is_empty::<K>(queue)?, "{queue} has work");
    }
    for queue in ["done", "acked"] {
        let outcome = roles.worker.wait(roles.only::<K>(queue, State::Done)?, LONG)?;
        ensure!(outcome == Some(Outcome::Done(b"result".into())), "{queue} ended as {outcome:?}");
    }
    roles.only::<K>("cancelled", State::Cancelled)?;
    roles.only::<K>("revoked", State::Cancelled)?;
    ensure!(roles.operator.cancel(roles.only::<K>("scheduled", State::Scheduled)?)?);
    ensure!(roles.operator.retry(roles.only::<K>("dead", State::Dead)?)?);
    ensure!(K::open(&roles.operator, "exhausted")?.retry_dead()? == 1);
    K::open(&roles.operator, "paused")?.resume()?;

    let first = ["ready", "unique", "paused", "dead", "exhausted", "released"].map(|queue| (queue, 1));
    for (queue, attempt) in first.into_iter().chain(["retrying", "abandoned", "failed"].map(|queue| (queue, 2))) {
        let claim = roles.fetch::<K>(queue)?;
        ensure!(claim.attempt() == attempt, "{queue} is at attempt {}", claim.attempt());
        claim.ack()?;
        ensure!(roles.is_empty::<K>(queue)?, "{queue} has work twice");
    }
    for queue in ["unique", "acked"] {
        ensure!(roles.put::<K>(queue, task().dedup_key("once"))?.is_new(), "{queue} kept its dedup key");
    }
    Ok(())
}

/// Makes the calls that writing and checking the states leave out.
fn every_call<K: Either>(link: &Link) -> Result<()> {
    let roles = Roles::connect(link)?;
    roles.producer.migrate()?;
    ensure!(roles.worker.health()?.schema_problem().is_none());
    let (queue, next) = (K::open(&roles.operator, "calls")?, Plain::open(&roles.worker, "next")?);

    roles.put::<K>("calls", task().max_attempts(2))?;
    ensure!(roles.consumer::<K>("calls")?.describe()?.backlog() == 1 && queue.info()?.stats().backlog() == 1);
    ensure!(roles.fetch::<K>("calls")?.fail("once")? == Failed::Retry);
    ensure!(roles.fetch::<K>("calls")?.fail("twice")? == Failed::Dead);
    let dead = roles.worker.task(roles.only::<K>("calls", State::Dead)?)?.context("the task is gone")?;
    ensure!(dead.last_error() == Some("twice") && dead.payload() == b"payload" && queue.info()?.dead() == 1);
    ensure!(roles.operator.queues()?.iter().any(|info| info.name() == queue.name()));
    ensure!(queue.purge(State::Dead)? == 1);

    roles.put::<K>("calls", task())?;
    roles.fetch::<K>("calls")?.ack_with([next.envelope("follow-up")])?;
    let mut client = roles.worker.open_client()?;
    let (follow_up, mut transaction) = (roles.fetch::<Plain>("next")?, client.transaction()?);
    follow_up.ack_in(&mut transaction)?;
    let id = next.enqueue_in(&mut transaction, "cancelled at once")?.id();
    ensure!(roles.worker.cancel_in(&mut transaction, id)?);
    transaction.commit()?;

    roles.put::<K>("calls", task())?;
    let claim = roles.fetch::<K>("calls")?;
    let receipt = claim.begin_external_ack()?;
    client.execute("SELECT pgwake.ack($1, $2)", &[&receipt.id(), &receipt.token()])?;
    (0..20).try_for_each(|_| roles.put::<K>("calls", task()).map(drop))?;
    let last = Worker::builder(&roles.consumer::<K>("calls")?).threads(4).run_until_empty(|_| Ok(()))?;
    ensure!(last.count(Ending::Done) > 0 && queue.info()?.running() == 0 && roles.is_empty::<K>("calls")?);

    let (name, ticks) = (queue.name().to_owned(), Plain::open(&roles.producer, "ticks")?);
    let every = Schedule::every(Duration::from_millis(100));
    let periodic = roles.producer.schedule(&name, every, move |_| Ok(ticks.envelope("tick")))?;
    let tick = roles.fetch::<Plain>("ticks")?;
    ensure!(tick.payload() == b"tick");
    drop((periodic, tick.ack()?));
    Plain::open(&roles.operator, "ticks")?.purge(State::Ready)?;
    Ok(())
}

fn fill(link: &Link, count: usize) -> Result<()> {
    let queue = link.broker("producer")?.queue("stored")?;
    for first in (0..count).step_by(20_000) {
        queue.enqueue_many((first..count.min(first + 20_000)).map(|number| format!(r#"{{"id":{number}}}"#)))?;
    }
    Ok(())
}

/// Enqueues in a transaction, which it commits when told to.
fn open_transaction(link: &Link) -> Result<()> {
    let broker = link.broker("producer")?;
    let mut client = broker.open_client()?;
    let mut transaction = client.transaction()?;
    link.say("sent", Plain::open(&broker, "load")?.enqueue_in(&mut transaction, task())?.id());
    link.say("backend", transaction.query_one("SELECT pg_backend_pid()", &[])?.get::<_, i32>(0));
    link.await_test();
    Ok(transaction.commit()?)
}

/// Enqueues in four ways at once until told to stop. Any error ends it.
fn produce(link: &Link) -> Result<()> {
    let broker = link.broker("producer")?;
    let (plain, keyed) = (Plain::open(&broker, "load")?, Keyed::open(&broker, "load")?);
    let (mut client, mut sql_client) = (broker.open_client()?, broker.open_client()?);
    // The server keeps this statement's plan across the migration, as it does for most drivers.
    let statement = sql_client.prepare("SELECT pgwake.enqueue('plain-load', 'payload', priority => 1)")?;
    let methods: [Box<dyn FnMut(u32) -> Result<i64> + Send>; 4] = [
        Box::new(|round| Ok(plain.enqueue(task().dedup_key(format!("{}-{round}", fastrand::u64(..))))?.id().get())),
        Box::new(|round| Ok(keyed.enqueue((round % 7).to_string(), task())?.id().get())),
        Box::new(|_| Ok(sql_client.query_one(&statement, &[])?.get(0))),
        Box::new(|_| {
            let mut transaction = client.transaction()?;
            let id = plain.enqueue_in(&mut transaction, task())?.id().get();
            Ok(transaction.commit().map(|()| id)?)
        }),
    ];
    let repeat = |mut enqueue: Box<dyn FnMut(u32) -> Result<i64> + Send + '_>| -> Result<()> {
        let is_wanted = |_: &u32| link.input.recv_timeout(10 * MOMENT) == Err(RecvTimeoutError::Timeout);
        for round in (0..).take_while(is_wanted) {
            let start = Instant::now();
            link.say("sent", enqueue(round)?);
            link.say("call_ms", start.elapsed().as_millis());
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let threads = methods.map(|method| scope.spawn(|| repeat(method)));
        threads.into_iter().try_for_each(|thread| thread.join().ok().context("a thread panicked")?)
    })
}

/// Runs a worker on each kind of queue until told to stop.
fn work(link: &Link) -> Result<()> {
    fn start<K: Either>(link: &Link, broker: &Broker) -> Result<Worker> {
        let output = link.output.clone();
        Ok(Worker::builder(&K::open(broker, "load")?).threads(2).start(move |claim: &Claim<K>| {
            K::ids(claim).iter().try_for_each(|id| output.send(format!("ran {id}")))?;
            Ok(output.send(format!("queue_ms {}", claim.poll_info().queue_time().as_millis()))?)
        })?)
    }
    let broker = link.broker("worker")?;
    let workers = [start::<Plain>(link, &broker)?, start::<Keyed>(link, &broker)?];
    link.await_test();
    for worker in workers {
        ensure!(!worker.wait(Duration::ZERO)?, "a worker stopped by itself");
        ensure!(worker.shutdown(LONG)?.unsettled() == 0, "a worker could not settle a task");
    }
    Ok(())
}

/// Empties the queue `plain-rules` on eight threads, and reports how many handlers were running at each start.
fn drain(link: &Link) -> Result<()> {
    let (running, output) = (AtomicUsize::new(0), link.output.clone());
    Worker::builder(&Plain::open(&link.broker("worker")?, "rules")?).threads(8).run_until_empty(move |task| {
        let at_once = running.fetch_add(1, SeqCst) + 1;
        for line in [format!("ran {}", task.id()), format!("at_once {at_once}")] {
            output.send(line)?;
        }
        std::thread::sleep(20 * MOMENT);
        running.fetch_sub(1, SeqCst);
        Ok(())
    })?;
    Ok(())
}
