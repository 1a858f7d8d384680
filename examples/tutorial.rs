//! The service that `docs/tutorial.md` builds. It keeps its database in `.pgwake` under the current directory.

use std::time::Duration;

use pgwake::{Failure, Job, LocalServer, NewTask, Router, Task, Worker};

#[derive(serde::Serialize, serde::Deserialize)]
struct Welcome {
    to: String,
}

impl Job for Welcome {
    const NAME: &'static str = "welcome";
}

fn welcome(job: Welcome, _task: &Task) -> Result<(), Failure> {
    if !job.to.contains('@') {
        return Err(Failure::permanent("not an address"));
    }
    println!("welcome, {}", job.to);
    Ok(())
}

fn jobs() -> Router {
    Router::new().job(welcome)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let broker = LocalServer::start(".pgwake")?.broker()?;
    let emails = broker.queue("emails")?;
    let worker = Worker::builder(&emails).threads(4).handler(jobs()).start()?;

    for line in std::io::stdin().lines() {
        emails.enqueue(NewTask::job(&Welcome { to: line? })?)?;
    }

    worker.wait_until_empty(Duration::from_secs(10))?;
    worker.shutdown(Duration::from_secs(10))?;
    Ok(())
}

#[test]
fn a_bad_address_is_not_retried() -> pgwake::Result<()> {
    use pgwake::Ending;

    let emails = LocalServer::isolated_broker()?.queue("emails")?;
    for to in ["ann@example.com", "bob"] {
        emails.enqueue(NewTask::job(&Welcome { to: to.into() })?)?;
    }

    let runs = emails.drain_inline(&jobs())?;
    let endings: Vec<_> = runs.iter().map(|run| run.ending()).collect();
    assert_eq!(endings, [Ending::Done, Ending::Dead]);
    Ok(())
}
