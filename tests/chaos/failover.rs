//! Changes a cluster's leader, and measures how soon the workers follow.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::faults::{Fault, History};
use crate::ledger::{self, Fact, nanos, now};
use crate::patroni::Patroni;
use crate::process::{PARTICIPANTS, Role};

/// The targets, counted from the new leader's first write.
const WORKING_WITHIN: Duration = Duration::from_secs(2);
const LISTENING_WITHIN: Duration = Duration::from_secs(5);

pub struct Failover {
    fault: Fault,
    began: u64,
    writable_at: u64,
}

/// Makes the leader fail, and returns once the cluster is whole again.
pub fn inject(cluster: &mut Patroni, seed: u64, history: &mut History) -> Result<()> {
    let faults = [Fault::Switchover, Fault::KillLeader, Fault::FreezeLeader];
    let fault = faults[(seed as usize + history.failovers.len()) % faults.len()];
    let (leader, began) = (cluster.leader()?, now());
    match fault {
        Fault::Switchover => cluster.switch_over(leader),
        Fault::KillLeader => cluster.kill(leader)?,
        _ => cluster.freeze(leader)?,
    }
    cluster.await_new_leader(leader)?;
    let writable_at = now();
    // The old leader stays away for this long, so the workers cannot owe their recovery to its return.
    std::thread::sleep(LISTENING_WITHIN);
    cluster.repair()?;
    ensure!(cluster.leader()? != leader, "after {fault:?}, Patroni made the old leader the leader again");
    // Until Patroni demotes it, a thawed leader can hand out plain claims that the new one never hears of.
    history.crashes.push(began..if fault == Fault::FreezeLeader { now() } else { writable_at });
    history.failovers.push(Failover { fault, began, writable_at });
    *history.counts.entry(fault).or_default() += 1;
    Ok(())
}

/// Prints the slowest worker's recovery from each failover, and returns those that missed a target.
pub fn report(ledgers: &Path, failovers: &[Failover]) -> Result<Vec<String>> {
    let workers = (0..PARTICIPANTS.len()).filter(|&index| PARTICIPANTS[index].0 == Role::Worker);
    let workers = workers.map(|index| Ok(Vec::from_iter(ledger::read(ledgers, index)?))).collect::<Result<Vec<_>>>()?;
    let mut missed = Vec::new();
    for &Failover { fault, began, writable_at } in failovers {
        let slowest = |fact: Fact, after: u64| {
            let first = |entries: &Vec<ledger::Entry>| {
                let times = entries.iter().filter(|entry| entry.fact == fact && entry.at > after).map(|entry| entry.at);
                times.min().unwrap_or(u64::MAX).saturating_sub(writable_at)
            };
            workers.iter().map(first).max().unwrap_or_default()
        };
        let (working, listening) = (slowest(Fact::Ran, writable_at), slowest(Fact::Listening, began));
        let [outage, working_s, listening_s] = [writable_at - began, working, listening].map(|time| time as f64 / 1e9);
        let line = format!(
            "{fault:?}: no leader for {outage:.1} s; then all workers working after {working_s:.2} s, \
             and listening after {listening_s:.2} s"
        );
        println!("{line}");
        if working > nanos(WORKING_WITHIN) || listening > nanos(LISTENING_WITHIN) {
            missed.push(line);
        }
    }
    Ok(missed)
}
