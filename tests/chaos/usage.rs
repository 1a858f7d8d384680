//! Threads, descriptors and memory of the processes that live throughout.

use std::time::Duration;

use anyhow::{Context, Result};

use crate::participant::Participant;
use crate::process::PARTICIPANTS;

const MEASURES: [&str; 3] = ["threads", "descriptors", "KiB resident"];

/// What may be in use at one time and not at another, with no leak: a pool's connections, those that
/// a stall has made it abandon, and the allocator's arenas.
const TOLERANCE: [u64; 3] = [12, 48, 16 << 10];

/// The report divides the run into this many periods.
const PERIODS: usize = 10;

#[derive(Default)]
pub struct Usage(Vec<(Duration, Vec<[u64; 3]>)>);

fn survivors() -> impl Iterator<Item = usize> {
    (0..PARTICIPANTS.len()).filter(|&participant| !PARTICIPANTS[participant].1)
}

fn measure(pid: u32) -> Result<[u64; 3]> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
    let field = |name: &str| {
        let value = status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok());
        value.with_context(|| format!("process {pid} has no {name}"))
    };
    Ok([field("Threads:")?, std::fs::read_dir(format!("/proc/{pid}/fd"))?.count() as u64, field("VmRSS:")?])
}

impl Usage {
    pub fn sample(&mut self, elapsed: Duration, participants: &[Participant]) -> Result<()> {
        self.0.push((
            elapsed,
            survivors().map(|participant| measure(participants[participant].pid())).collect::<Result<_>>()?,
        ));
        Ok(())
    }

    /// Prints each period's medians, and returns what is higher in the last period than in the whole first half.
    pub fn report(&self) -> Vec<String> {
        let periods = Vec::from_iter(self.0.chunks(self.0.len().div_ceil(PERIODS).max(1)));
        let medians = |period: usize, process: usize| {
            [0, 1, 2].map(|measure| {
                let mut values = Vec::from_iter(periods[period].iter().map(|(_, all)| all[process][measure]));
                values.sort_unstable();
                values[values.len() / 2]
            })
        };
        let names = Vec::from_iter(survivors().map(|participant| format!("{:?}", PARTICIPANTS[participant].0)));
        println!("{}, as medians:", MEASURES.join(" / "));
        println!("{:>7}{}", "from", String::from_iter(names.iter().map(|name| format!("{name:>22}"))));
        for (index, period) in periods.iter().enumerate() {
            let cells = (0..names.len()).map(|process| medians(index, process));
            let cells = cells.map(|[threads, files, memory]| format!("{threads:>8} /{files:>4} /{memory:>6}"));
            println!("{:>5} s{}", period[0].0.as_secs(), String::from_iter(cells));
        }

        let mut grown = Vec::new();
        for (process, name) in names.iter().enumerate() {
            for (measure, unit) in MEASURES.iter().enumerate() {
                let all = Vec::from_iter((0..periods.len()).map(|period| medians(period, process)[measure]));
                if let (Some(early), Some(late)) = (all[..all.len() / 2].iter().max(), all.last())
                    && *late > early + TOLERANCE[measure]
                {
                    grown.push(format!("{name}: from {early} to {late} {unit}"));
                }
            }
        }
        grown
    }
}
