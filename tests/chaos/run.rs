//! One run: start, inject, drain, check.

use std::time::{Duration, Instant};

use anyhow::Result;
use pgwake::Broker;
use pgwake::postgres::Client;

use crate::check::{Evidence, Violation, Violations};
use crate::database::Database;
use crate::faults::Injector;
use crate::participant::{self, Participant};
use crate::plan::{Number, Plan, TABLES, Topology};
use crate::support::ms;
use crate::usage::Usage;
use crate::{failover, features};

/// Once the faults are over, a backlog that has not shrunk for this long counts as stuck.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(60);

/// Prints a report, and returns the promises that were broken. The processes get `arguments`.
pub fn run(plan: Plan, arguments: &[&str]) -> Result<Violations> {
    println!("{plan:?}");
    let mut database = Database::start(plan.topology)?;
    let broker = Broker::connect(&database.url())?;
    broker.migrate()?;
    database.client()?.batch_execute(TABLES)?;
    features::configure(&broker, plan)?;
    let directory = tempfile::tempdir()?;
    let mut participants = participant::start(plan, &database, directory.path(), arguments)?;

    let (began, mut injector, mut usage) = (Instant::now(), Injector::new(plan.seed), Usage::default());
    let (mut next_fault, mut next_sample) = (began + plan.fault_interval().min(Duration::from_secs(3)), began);
    while injector.injected() < plan.faults
        || !injector.is_healed()
        || participants.iter().any(Participant::is_still_enqueueing)
    {
        participants.iter_mut().try_for_each(Participant::check_alive)?;
        injector.heal(&participants)?;
        if injector.injected() < plan.faults && Instant::now() >= next_fault {
            match &mut database {
                Database::Single(server) => injector.inject(server, &mut participants)?,
                Database::Cluster(cluster) => failover::inject(cluster, plan.seed, &mut injector.history)?,
            }
            next_fault = (next_fault + plan.fault_interval()).max(Instant::now() + ms(200));
        }
        if Instant::now() >= next_sample {
            usage.sample(began.elapsed(), &participants)?;
            next_sample = Instant::now() + ms(250);
        }
        anyhow::ensure!(
            began.elapsed() < (plan.span() + DRAIN_TIMEOUT) * 5 + ms(plan.tasks),
            "the producers never finished"
        );
        std::thread::sleep(ms(10));
    }
    println!("{} faults in {:.0?}: {:?}", injector.injected(), began.elapsed(), injector.history.counts);
    let downtime = Duration::from_nanos(injector.history.crashes.iter().map(|crash| crash.end - crash.start).sum());
    println!("crashes kept the server down for {downtime:.1?} in all");

    let mut client = database.client()?;
    let ticks = column(&mut client, "SELECT source << 56 | millis FROM ticks")?.map(Number).collect();
    if plan.topology == Topology::Asynchronous {
        // If a group's close was lost, its followers wait until an operator closes it again.
        client.batch_execute("SELECT pgwake.close_group(id) FROM pgwake.groups WHERE state = 'open'")?;
        // A flow whose promise was lost would wait for an hour.
        client.batch_execute("SELECT pgwake.resolve(('x' || encode(payload, 'hex'))::bit(64)::bigint::text, payload) FROM pgwake.tasks WHERE queue = 'flows'")?;
    }
    let left = drain(&broker, &mut client, &mut participants)?;
    println!("drained after {:.0?}", began.elapsed());
    drop(participants);

    let effects = column(&mut client, "SELECT number FROM effects")?.map(Number).collect();
    let mut violations = Evidence { ledgers: directory.path(), history: &injector.history, effects, ticks }.check()?;
    let slow = failover::report(directory.path(), &injector.history.failovers)?;
    for (violation, examples) in
        [(Violation::Stuck, left), (Violation::SlowRecovery, slow), (Violation::Leak, usage.report())]
    {
        if !examples.is_empty() {
            violations.insert(violation, examples);
        }
    }
    for (violation, examples) in &violations {
        println!("BROKEN: {violation:?}, {} times, such as {:#?}", examples.len(), &examples[..examples.len().min(3)]);
    }
    if violations.is_empty() {
        println!("every promise was kept");
        if let Database::Cluster(cluster) = &mut database {
            cluster.discard_logs();
        }
    }
    Ok(violations)
}

/// Waits until no task is unfinished or dead. Returns those that stay so.
fn drain(broker: &Broker, client: &mut Client, participants: &mut [Participant]) -> Result<Vec<String>> {
    const LEFT: &str = "FROM pgwake.tasks WHERE state NOT IN ('done', 'cancelled')";
    let plain = broker.queue("plain")?;
    let (mut fewest, mut since) = (i64::MAX, Instant::now());
    while since.elapsed() < DRAIN_TIMEOUT {
        participants.iter_mut().try_for_each(Participant::check_alive)?;
        // A pause that a stalled link held back may have come after the operator's last resume.
        plain.resume()?;
        plain.retry_dead()?;
        match client.query_one(&format!("SELECT count(*) {LEFT}"), &[])?.get(0) {
            0 => return Ok(Vec::new()),
            count if count < fewest => (fewest, since) = (count, Instant::now()),
            _ => {}
        }
        std::thread::sleep(ms(if fewest > 10_000 { 1000 } else { 130 }));
    }
    let sql = format!("SELECT concat_ws(' ', id, queue, key, state, attempt, last_error) {LEFT}");
    Ok(client.query(&sql, &[])?.iter().map(|row| row.get(0)).collect())
}

fn column(client: &mut Client, sql: &str) -> Result<impl Iterator<Item = u64> + use<>> {
    Ok(client.query(sql, &[])?.into_iter().map(|row| row.get::<_, i64>(0) as u64))
}
