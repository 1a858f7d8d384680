//! Slow, huge and very many requests.

use std::io::Write;
use std::net::TcpStream;

use pgwake::{Dashboard, Task, Worker};

use crate::site::{BEARER, Reply, Site, send_raw};
use crate::support::eventually;

#[test]
fn huge_and_malformed_requests_are_refused_by_name() {
    let site = Site::new();
    let raw = |request: &str| send_raw(site.dashboard.address(), request.as_bytes());
    site.get(&format!("/tasks?error={}", "x".repeat(70_000))).is(431).has("64 KiB");
    site.send("GET", "/", &"X: y\r\n".repeat(200), "").is(431);
    site.post("/retry", &"x".repeat(200_000)).is(413).has("64 KiB");
    raw("POST /retry HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n").is(413);
    raw("POST /retry HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n").is(411);
    raw("DELETE / HTTP/1.1\r\n\r\n").is(405);
    raw("\x16\x03\x01 TLS\r\n\r\n").is(400);
    site.get("/queue?name=%00").is(400);
    assert_eq!(site.send("HEAD", "/", BEARER, "").is(200).body, "");
}

#[test]
fn slow_clients_lock_nobody_out_and_are_cut_off() {
    let site = Site::new();
    let start = |_| {
        let mut stream = TcpStream::connect(site.dashboard.address()).unwrap();
        stream.write_all(b"GET / HTTP/1.1\r\nX-Slow: ").unwrap();
        stream
    };
    let mut slow = Vec::from_iter((0..100).map(start));
    site.get("/").is(200);
    Reply::read(slow.pop().unwrap()).is(408);
}

#[test]
fn blocked_pages_take_no_connection_from_a_worker() {
    let site =
        Site::with(|db| Dashboard::builder(db.builder_at(&format!("{}?application_name=pages", db.server.url()))));
    let queue = site.db.builder().max_connections(1).connect().unwrap().queue("q").unwrap();
    let mut client = site.db.client();
    let mut lock = client.transaction().unwrap();
    // The overview reads this table for its charts, and claims and acks do not touch it.
    site.db.execute_in(&mut lock, "LOCK pgwake.rollup");
    let connections = |condition: &str| -> i64 {
        site.db
            .value(&format!("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pages' AND {condition}"))
    };
    std::thread::scope(|scope| {
        let requests = Vec::from_iter((0..40).map(|_| scope.spawn(|| site.get("/").status)));
        eventually("three pages are blocked", || connections("wait_event_type = 'Lock'") >= 3);
        assert!(connections("true") <= 4);
        let (done, finished) = crossbeam_channel::unbounded();
        let _worker = Worker::builder(&queue).start(move |_: &Task| Ok(done.send(())?)).unwrap();
        queue.enqueue_many((0..20).map(|_| "x")).unwrap();
        eventually("the worker runs every task", || finished.len() == 20);
        lock.rollback().unwrap();
        requests.into_iter().for_each(|request| assert!(matches!(request.join().unwrap(), 200 | 503)));
    });
    site.get("/").is(200);
}

#[test]
fn dropping_the_dashboard_frees_its_port() {
    let Site { db, dashboard } = Site::new();
    let builder = Dashboard::builder(db.builder()).listen(dashboard.address().to_string());
    assert!(builder.clone().start().unwrap_err().to_string().contains("cannot listen on"));
    drop(dashboard);
    eventually("the port is free", || builder.clone().start().is_ok());
}
