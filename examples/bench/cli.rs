//! Times 2,000 jobs of `true` under `pgwake work -j 4` and under `xargs -P4 -n1`. The enqueue is timed apart.

use std::fs::File;
use std::path::Path;
use std::process::Command;

use crate::common;
use crate::support::server::Server;

const JOBS: usize = 2000;

/// The benchmark fails if the worker takes more than this many times as long as xargs.
const TARGET: f64 = 1.5;

pub fn run() {
    let (pgwake, server) = (common::pgwake_binary(), Server::start(&[]));
    let list = server.directory().join("jobs");
    std::fs::write(&list, String::from_iter((0..JOBS).map(|job| format!("{job}\n")))).unwrap();

    let time = |program: &Path, arguments: &str| {
        let mut command = Command::new(program);
        // Cargo's library path would slow the start of every job, and so flatter the ratio.
        command.env_clear().env("PATH", "/usr/bin:/bin").env("DATABASE_URL", server.url());
        command.args(arguments.split(' ')).stdin(File::open(&list).unwrap());
        common::seconds(|| {
            let output = command.output().unwrap_or_else(|error| panic!("cannot run {program:?}: {error}"));
            assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
        })
    };

    time(&pgwake, "migrate");
    let times: [f64; 3] = common::medians(5, |step| match step {
        0 => time("xargs".as_ref(), "-P4 -n1 true"),
        1 => time(&pgwake, "enqueue jobs --file -"),
        _ => time(&pgwake, "work jobs -j 4 --until-empty -- true {}"),
    });
    common::table(["xargs", "pgwake enqueue", "pgwake work"], times, "s");
    assert!(times[2] / times[0] <= TARGET, "the target for `pgwake work` is {TARGET}");
}
