//! The cost of one keyed fetch, and of one page of a listing.

use std::time::Duration;

use pgwake::State;

use crate::common::{self, broker, fill, report};
use crate::support::NEVER;

pub fn keys() {
    let server = &common::server();
    let queues = ["small", "wide", "deep"]
        .map(|schema| broker(&server.url(), schema).keyed_queue("k").unwrap().with_lease(NEVER));
    queues[1].enqueue_many((0..100_000).map(|key| (key.to_string(), "x"))).unwrap();
    queues[2].enqueue("busy", "x").unwrap();
    let _held = queues[2].fetch_blocking(Duration::ZERO).unwrap();
    let flood = "SELECT count(deep.enqueue('k', 'x', key => 'busy')) FROM generate_series(1, 100000)";
    server.client().batch_execute(flood).unwrap();

    let times: [f64; 3] = common::medians(500, |index| {
        queues[index].enqueue("new", "x").unwrap();
        let mut batch = None;
        let seconds = common::seconds(|| batch = queues[index].fetch_blocking(Duration::ZERO).unwrap());
        batch.unwrap().ack().unwrap();
        seconds * 1e3
    });
    for (what, time) in ["one key", "100,000 keys", "100,000 messages behind a held key"].iter().zip(times) {
        report(what, time, times[0], "ms a fetch");
    }
}

pub fn listing() {
    let server = &common::server();
    let queues = [("small", 10_000), ("large", 1_000_000)].map(|(schema, count)| {
        let queue = broker(&server.url(), schema).queue("q").unwrap();
        fill(&queue, count, |_| "x".into());
        queue
    });
    let mut cursors = [None, None];
    let times: [f64; 2] = common::medians(90, |index| {
        common::seconds(|| {
            cursors[index] = queues[index].list(State::Ready, 100, cursors[index].take()).unwrap().next_cursor()
        }) * 1e3
    });
    report("a page of 100 out of 10,000", times[0], times[0], "ms");
    report("a page of 100 out of a million", times[1], times[0], "ms");
}
