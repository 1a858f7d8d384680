//! The consumers: one handler for both kinds of queue, run by a `Worker` or by a fetch loop.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use parking_lot::Mutex;
use pgwake::postgres::{Client, NoTls};
use pgwake::{Batch, Claim, Ending, Event, Failure, Kind, Queue, Schedule, Stop, Task, TaskId, WakeMode, Worker};

use crate::ledger::{Entry, Fact, now};
use crate::plan::{Job, LIMITED, Number, STORED_TICK, TICK, TIMEOUT};
use crate::process::Process;
use crate::support::ms;

type Items = Vec<(TaskId, Number)>;

fn of_task(task: &Task) -> Items {
    let number = match task.header("pgwake-tick") {
        Some(time) => Number::new(STORED_TICK, millisecond_of_day(time)),
        None => Number::parse(task.payload()).unwrap(),
    };
    vec![(task.id(), number)]
}

/// Reads a time such as `2031-05-17T08:30:00.250000Z`.
pub fn millisecond_of_day(time: &str) -> u64 {
    let field = |range: std::ops::Range<usize>| time[range].parse::<u64>().unwrap();
    ((field(11..13) * 60 + field(14..16)) * 60 + field(17..19)) * 1000 + field(20..23)
}

fn of_batch(batch: &Batch) -> Items {
    batch.messages().iter().map(|message| (message.id(), Number::parse(message.payload()).unwrap())).collect()
}

/// Runs a `Worker` on each queue, and declares the schedule.
pub fn work(process: &Arc<Process>) -> Result<()> {
    let queue = process.plain.clone();
    let _periodic = process.broker.schedule("ticks", Schedule::every(ms(100)), move |tick| {
        Ok(queue.envelope(Number::new(TICK, tick.duration_since(UNIX_EPOCH)?.as_millis() as u64).task()))
    })?;
    let flow_process = process.clone();
    let workers = [
        start(process, &process.plain, of_task)?,
        start(process, &process.keyed, of_batch)?,
        start(process, &process.limited, of_task)?,
        start(process, &process.rated, of_task)?,
        Worker::builder(&process.flows).threads(3).start(move |task| crate::flows::handle(&flow_process, task))?,
    ];
    let mut last_mode = WakeMode::Polling;
    loop {
        for worker in &workers {
            anyhow::ensure!(!worker.wait(ms(5))?, "a worker stopped");
        }
        let mode = process.broker.wake_mode();
        if std::mem::replace(&mut last_mode, mode) != mode && mode == WakeMode::Listening {
            process.ledger.note(Fact::Listening, Number(0), 0);
        }
    }
}

fn start<K: Kind>(process: &Arc<Process>, queue: &Queue<K>, items_of: fn(&Claim<K>) -> Items) -> Result<Worker> {
    // An event names only a batch's first message.
    let handled = Arc::new(Mutex::new(HashMap::<TaskId, Items>::new()));
    let (observer, awaiting_ack) = (process.clone(), handled.clone());
    let builder = Worker::builder(queue).threads(3).on_event(move |event| {
        if let Event::Ended { id, ending, .. } = event
            && let Some(items) = { awaiting_ack.lock().remove(&id) }
            && ending == Ending::Done
        {
            note_acked(&observer, &items);
        }
    });
    let process = process.clone();
    Ok(builder.start(move |claim| {
        let items = items_of(claim);
        // Two claims may start with one message. Whichever is acked, the messages that they share are.
        handled
            .lock()
            .entry(items[0].0)
            .and_modify(|other| other.retain(|item| items.contains(item)))
            .or_insert(items.clone());
        handle(&process, claim, &items)
    })?)
}

/// Runs fetch loops, with no renewal, on each queue.
pub fn fetch(process: &Process) {
    std::thread::scope(|scope| {
        scope.spawn(|| fetch_from(process, &process.plain, of_task));
        scope.spawn(|| fetch_from(process, &process.keyed, of_batch));
        scope.spawn(|| fetch_from(process, &process.limited, of_task));
        scope.spawn(|| fetch_from(process, &process.rated, of_task));
    });
}

fn fetch_from<K: Kind>(process: &Process, queue: &Queue<K>, items_of: fn(&Claim<K>) -> Items) {
    loop {
        let Ok(Some(claim)) = process.call(|| queue.fetch_blocking(TIMEOUT)) else { continue };
        let items = items_of(&claim);
        match handle(process, &claim, &items) {
            Ok(()) => drop(process.call(|| claim.ack()).map(|()| note_acked(process, &items))),
            Err(failure) if failure.is_permanent() => drop(process.call(|| claim.fail_permanently(DIED))),
            Err(_) => drop(process.call(|| claim.fail("it failed"))),
        }
        // A claim and an ack for each task are expensive, and would leave the workers little of a small machine.
        std::thread::sleep(ms(10));
    }
}

const DIED: &str = "it died";

fn handle<K: Kind>(process: &Process, claim: &Claim<K>, items: &Items) -> Result<(), Failure> {
    let (id, first) = items[0];
    let has = |job| items.iter().any(|(_, number)| number.job() == job);
    if has(Job::FailOnce) && claim.attempt() == 1 {
        return Err(std::io::Error::other("it fails once").into());
    }
    // A task that was retried from the dead keeps its last error.
    if has(Job::Die) && process.call(|| process.broker.task(id))?.is_some_and(|task| task.last_error().is_none()) {
        return Err(Failure::permanent(DIED));
    }

    let mut work = items.clone();
    if process.config.plan.plant_bugs {
        misbehave(process, claim, &mut work)?;
    }
    // The time is read first, so that a lease which is valid afterwards was valid then.
    let at = now();
    let fact = if claim.stop_requested() == Some(Stop::LeaseLost) { Fact::RanLate } else { Fact::Ran };
    let entries = work.iter().zip(at..).map(|(&(id, number), at)| Entry { fact, number, detail: id.get() as u64, at });
    process.ledger.note_all(entries);

    match first.job() {
        Job::HandOff => claim.follow_up(process.plain.envelope(first.follow_up().task()))?,
        Job::Answer => claim.set_result(first.0.to_be_bytes())?,
        Job::Hold => {
            // Without the limit, the leases must overlap even if a busy machine starts the handlers far apart.
            let is_unlimited = process.config.plan.plant_bugs && first.source() == LIMITED;
            std::thread::sleep(ms(if is_unlimited { 600 } else { 20 }));
            let held = Entry::new(Fact::Held, first, at);
            if claim.stop_requested() != Some(Stop::LeaseLost) {
                process.ledger.note_all([held]);
            }
        }
        _ => {}
    }
    if has(Job::Transact) {
        with_client(process, |client| {
            let mut transaction = client.transaction()?;
            transaction.batch_execute(&effects(items))?;
            claim.ack_in(&mut transaction)?;
            Ok(transaction.commit()?)
        })?;
        note_acked(process, items);
    }
    Ok(())
}

/// The planted bugs.
fn misbehave<K: Kind>(process: &Process, claim: &Claim<K>, work: &mut Items) -> Result<(), Failure> {
    if claim.attempt() == 1 && work[0].1.job() == Job::Transact {
        with_client(process, |client| Ok(client.batch_execute(&effects(work))?))?;
        note_acked(process, work);
        return Err(std::io::Error::other("it committed its effect without the ack").into());
    }
    work.reverse();
    work.retain(|(_, number)| number.serial() % 97 != 96);
    Ok(())
}

fn effects(items: &Items) -> String {
    let numbers = items.iter().filter(|(_, number)| number.job() == Job::Transact);
    numbers.map(|(_, number)| format!("INSERT INTO effects VALUES ({});", number.0)).collect()
}

/// Lends this thread's own connection, which is replaced after any failure.
pub fn with_client(process: &Process, body: impl FnOnce(&mut Client) -> Result<(), Failure>) -> Result<(), Failure> {
    thread_local!(static CLIENT: RefCell<Option<Client>> = const { RefCell::new(None) });
    let connect = || {
        let client = Client::connect(&process.config.direct_url, NoTls);
        client.inspect_err(|_| std::thread::sleep(Duration::from_millis(50)))
    };
    let mut client = CLIENT.take().map_or_else(connect, Ok)?;
    body(&mut client)?;
    CLIENT.set(Some(client));
    Ok(())
}

fn note_acked(process: &Process, items: &Items) {
    process.ledger.note_all(items.iter().map(|&(_, number)| Entry::new(Fact::Acked, number, 0)));
}
