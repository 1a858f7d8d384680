//! What groups and replacing enqueues cost. The argument names one part, and without it all run.

use std::process::Command;
use std::thread;
use std::time::Instant;

use pgwake::crossbeam_channel::unbounded;
use pgwake::{NewGroup, NewTask, OnDuplicate, Task, Worker};

use crate::common::{self, broker, fill, table};
use crate::support::db::await_listening;
use crate::support::{LONG, NEVER, ms};

const MEMBERS: usize = 500_000;
const PROCESSES: usize = 4;

pub fn run() {
    match Vec::from_iter(common::arguments().iter().map(String::as_str))[..] {
        [] => [follower, replace, || drain(3)].iter().for_each(|part| part()),
        ["drain"] => drain(3),
        ["drain", rounds] => drain(rounds.parse().unwrap()),
        ["follower"] => follower(),
        ["replace"] => replace(),
        ["--child", url, schema] => {
            let queue = broker(url, schema).queue("q").unwrap();
            Worker::builder(&queue).threads(24).run_until_empty(|_| Ok(())).unwrap();
        }
        _ => panic!("usage: bench groups [drain [ROUNDS] | follower | replace]"),
    }
}

/// Four worker processes drain half a million tasks, with and without a group.
fn drain(rounds: usize) {
    let server = &common::server();
    let rates = common::medians(rounds, |in_group| {
        let broker = broker(&server.url(), "s");
        let group = broker.open_group().unwrap();
        let task = |n| NewTask::new(format!(r#"{{"id":{n}}}"#));
        fill(&broker.queue("q").unwrap(), MEMBERS, |n| if in_group == 1 { task(n).group(group.id()) } else { task(n) });
        group.close().unwrap();
        // Without this, the writing of the rows would fall into the measurement.
        server.client().batch_execute("CHECKPOINT").unwrap();
        let seconds = common::seconds(|| {
            let mut command = Command::new(std::env::current_exe().unwrap());
            command.args(["groups", "--child", &server.url(), "s"]);
            let children = [(); PROCESSES].map(|()| command.spawn().unwrap());
            children.into_iter().for_each(|mut child| assert!(child.wait().unwrap().success()));
        });
        let info = group.info().unwrap().unwrap();
        assert!(info.has_succeeded() && info.done() as usize == in_group * MEMBERS, "{info:?}");
        common::drop_schema(&mut server.client(), "s");
        eprintln!("{} drained in {seconds:.1} s", ["plain tasks", "a group"][in_group]);
        MEMBERS as f64 / seconds
    });
    table(["500,000 plain tasks, 4 processes", "a group of 500,000, 4 processes"], rates, "tasks/s");
}

/// The time until an idle worker's handler starts, from the call that enqueues its task or releases it.
fn follower() {
    let server = &common::server();
    let (producer, consumer) = (broker(&server.url(), "s"), broker(&server.url(), "s"));
    let (members, next) = (producer.queue("members").unwrap(), producer.queue("next").unwrap());
    let (started, starts) = unbounded();
    let handler = move |_: &Task| Ok(started.send(Instant::now())?);
    let _worker = Worker::builder(&consumer.queue("next").unwrap()).start(handler).unwrap();
    await_listening(&consumer);
    let times = common::medians(300, |is_follower| {
        let last_member = (is_follower == 1).then(|| {
            let group = NewGroup::new().members([members.envelope("x")]).follower(next.envelope("x"));
            producer.enqueue_group(group).unwrap();
            members.fetch_blocking(LONG).unwrap().unwrap()
        });
        thread::sleep(ms(10));
        let called = Instant::now();
        last_member.map_or_else(|| next.enqueue("x").map(drop), Task::ack).unwrap();
        (starts.recv().unwrap() - called).as_secs_f64() * 1e3
    });
    table(["pickup of a plain task", "from the last ack to the follower's start"], times, "ms");
}

/// Single enqueues with a dedup key. One that is dropped writes nothing, so it does not wait for a flush.
fn replace() {
    let server = &common::server();
    let queue = broker(&server.url(), "s").queue("q").unwrap();
    let mut key = 0;
    let times = common::medians(2000, |case| {
        key += usize::from(case == 0);
        let action = if case == 1 { OnDuplicate::Replace } else { OnDuplicate::Keep };
        let task = NewTask::new("x").delay(NEVER).dedup_key(key.to_string()).on_duplicate(action);
        common::seconds(|| assert_eq!(queue.enqueue(task).unwrap().is_new(), case == 0)) * 1e3
    });
    table(
        ["a deduplicating enqueue, key free", "a replacing enqueue", "a deduplicating enqueue, key taken"],
        times,
        "ms",
    );
}
