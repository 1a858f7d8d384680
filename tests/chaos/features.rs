//! Enqueues the tasks that use limits, tenants, groups, replacement and expiry. `rules.rs` checks how they ran.

use std::time::Duration;

use anyhow::Result;
use pgwake::{Broker, Envelope, Limits, NewGroup, NewTask, OnDuplicate, Queue, Schedule};

use crate::ledger::{Entry, Fact, nanos, now};
use crate::plan::{
    CONCURRENCY, EXPIRING, FOLLOWER, LIMITED, MEMBER, Number, Plan, RATE, RATE_PERIOD, RATED, REPLACED, ROUND,
    STORED_TICK, TENANT_CONCURRENCY,
};
use crate::process::{Process, is_unknown_group};
use crate::support::{NEVER, ms};

/// Sets the limits and the stored schedule, before any participant starts.
pub fn configure(broker: &Broker, plan: Plan) -> Result<()> {
    if !plan.plant_bugs {
        let limits = Limits::new().concurrency(CONCURRENCY).tenant_concurrency(TENANT_CONCURRENCY);
        broker.queue("limited")?.set_limits(limits)?;
        broker.queue("rated")?.set_limits(Limits::new().rate(RATE, RATE_PERIOD))?;
    }
    let tick = broker.queue("plain")?.envelope(Number::new(STORED_TICK, 0).task());
    broker.set_schedule("stored", Schedule::every(ms(250)), tick)?;
    Ok(())
}

pub fn enqueue(process: &Process) {
    let Process { config, .. } = process;
    let steps = [limited_burst, rated_burst, group_at_once, replacements, group_in_steps, expiring];
    for round in (0..).take_while(|&round| round < 2 || now() < config.began + nanos(config.plan.span())) {
        for step in steps {
            step(process, round);
            std::thread::sleep(ms(100));
        }
    }
}

/// Returns `count` numbers that belong to one round.
fn numbers(source: u64, round: u64, count: u64) -> Vec<Number> {
    (0..count).map(|index| Number::new(source, round * ROUND + index)).collect()
}

fn note(process: &Process, fact: Fact, numbers: &[Number], detail: u64) {
    process.ledger.note_all(numbers.iter().map(|&number| Entry::new(fact, number, detail)));
}

/// Enqueues tasks that must all run, and returns whether that was confirmed.
fn send(process: &Process, queue: &Queue, numbers: &[Number], task: impl Fn(Number) -> NewTask) -> bool {
    let is_confirmed = process.call(|| queue.enqueue_many(numbers.iter().copied().map(task))).is_ok();
    if is_confirmed {
        note(process, Fact::Promised, numbers, 0);
    }
    is_confirmed
}

fn limited_burst(process: &Process, round: u64) {
    send(process, &process.limited, &numbers(LIMITED, round, 24), |number| match number.tenant() {
        Some(tenant) => number.task().tenant(format!("tenant {tenant}")),
        None => number.task(),
    });
}

fn rated_burst(process: &Process, round: u64) {
    // Without the limit, even a busy machine must clearly outrun it, and that takes a long burst.
    let count = if process.config.plan.plant_bugs { ROUND } else { 2 * u64::from(RATE) + 1 };
    let numbers = numbers(RATED, round, count);
    note(process, Fact::Offered, &numbers, 0);
    send(process, &process.rated, &numbers, Number::task);
}

/// Spreads a group's members over a plain and a keyed queue. The last one is delayed, so the follower must wait.
fn members(process: &Process, numbers: &[Number], join: impl Fn(NewTask) -> NewTask) -> Vec<Envelope> {
    let member = |number: &Number| match number.serial() % 4 {
        _ if Some(number) == numbers.last() => process.plain.envelope(join(number.task().delay(ms(300)))),
        0 => process.keyed.envelope(format!("member {}", number.serial() % 3), join(number.task())),
        _ => process.plain.envelope(join(number.task())),
    };
    numbers.iter().map(member).collect()
}

fn group_at_once(process: &Process, round: u64) {
    let (numbers, follower) = (numbers(MEMBER, 2 * round, 20), Number::new(FOLLOWER, 2 * round * ROUND));
    let group = NewGroup::new().members(members(process, &numbers, |task| task));
    if process.call(|| process.broker.enqueue_group(group.follower(process.plain.envelope(follower.task())))).is_ok() {
        note(process, Fact::Promised, &[&numbers[..], &[follower]].concat(), 0);
    }
}

fn group_in_steps(process: &Process, round: u64) {
    let Ok(group) = process.call(|| process.broker.open_group()) else { return };
    let follower = numbers(FOLLOWER, 2 * round + 1, 1);
    send(process, &process.plain, &follower, |number| match process.config.plan.plant_bugs {
        true => number.task(),
        false => number.task().after_group(group.id()),
    });
    for part in numbers(MEMBER, 2 * round + 1, 20).chunks(10) {
        send(process, &process.plain, part, |number| number.task().group(group.id()).delay(ms(50)));
        std::thread::sleep(ms(20));
    }
    while process.call(|| group.close()).is_err_and(|error| !is_unknown_group(&error)) {}
}

/// Enqueues four versions under one dedup key, quickly enough that some meet a running predecessor.
fn replacements(process: &Process, round: u64) {
    let versions = numbers(REPLACED, round, 4);
    for version in &versions {
        let task = version.task().dedup_key(round.to_string()).delay(ms(round % 2 * 15));
        let task = if process.config.plan.plant_bugs { task } else { task.on_duplicate(OnDuplicate::Replace) };
        // An enqueue that failed may still be on its way, and could then replace a later version.
        if process.call(|| process.plain.enqueue(task)).is_err() {
            return;
        }
        std::thread::sleep(ms(8));
    }
    note(process, Fact::Promised, &versions[3..], 0);
}

/// Enqueues tasks that race their expiry behind the rate limit, one that cannot make it, and one that must.
fn expiring(process: &Process, round: u64) {
    const EXPIRY: Duration = Duration::from_millis(150);
    let numbers = numbers(EXPIRING, round, 24);
    let (lasting, hopeless) = (numbers[0], numbers[1]);
    send(process, &process.rated, &[lasting], |number| number.task().expires_in(NEVER));
    let tasks = numbers[1..].iter().map(|&number| {
        let task = if number == hopeless { number.task().delay(ms(1500)) } else { number.task() };
        if process.config.plan.plant_bugs { task } else { task.expires_in(EXPIRY) }
    });
    if process.call(|| process.rated.enqueue_many(tasks)).is_ok() {
        note(process, Fact::Expires, &numbers[1..], now() + nanos(EXPIRY));
    }
}
