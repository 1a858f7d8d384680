//! Times 2,000 jobs of `true` under `pgwake work -j 4` and under `xargs -P4 -n1`, on a server of its own.
//!
//! ```text
//! cargo build --release --features cli
//! cargo run --release --example cli_overhead -- target/release/pgwake
//! ```
//!
//! It fails if the worker takes more than 1.5 times as long. The enqueue is timed apart.

#[path = "../tests/support/mod.rs"]
mod support;

use std::fs::File;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use support::server::Server;

const JOBS: usize = 2000;
const ROUNDS: usize = 5;
const TARGET: f64 = 1.5;

fn main() -> Result<()> {
    let binary = std::env::args_os().nth(1).context("give the path of the pgwake binary")?;
    let server = Server::start(&[]);
    let list = server.directory().join("jobs");
    std::fs::write(&list, String::from_iter((0..JOBS).map(|job| format!("{job}\n"))))?;

    let time = |program: &std::ffi::OsStr, arguments: &str| -> Result<f64> {
        let mut command = Command::new(program);
        // Cargo's library path would slow the start of every job, and so flatter the ratio.
        command.env_clear().env("PATH", "/usr/bin:/bin").env("DATABASE_URL", server.url());
        command.args(arguments.split(' ')).stdin(File::open(&list)?);
        let start = Instant::now();
        let output = command.output().with_context(|| format!("cannot run {program:?}"))?;
        ensure!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
        Ok(start.elapsed().as_secs_f64())
    };

    time(&binary, "migrate")?;
    println!("{JOBS} jobs of `true`, 4 at a time\nround  enqueue   pgwake    xargs  ratio");
    let mut ratios = Vec::new();
    for round in 1..=ROUNDS {
        let enqueue = time(&binary, "enqueue jobs --file -")?;
        let work = time(&binary, "work jobs -j 4 --until-empty -- true {}")?;
        let xargs = time("xargs".as_ref(), "-P4 -n1 true")?;
        println!("{round:5} {enqueue:7.3}s {work:7.3}s {xargs:7.3}s {:6.2}", work / xargs);
        ratios.push(work / xargs);
    }
    ratios.sort_by(f64::total_cmp);
    let median = ratios[ROUNDS / 2];
    println!("median ratio {median:.2}");
    ensure!(median <= TARGET, "the target is {TARGET}");
    Ok(())
}
