//! How many connections there are, how long they live, and what happens when they are refused or killed.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Instant;

use pgwake::postgres::NoTls;
use pgwake::{Backoff, Broker, ErrorKind, Schedule, Task, Worker};

use crate::support::alone::alone;
use crate::support::db::{Db, await_listening, fetch};
use crate::support::proxy::Proxy;
use crate::support::server::{Server, url_at};
use crate::support::{LONG, NEVER, eventually, ms};

/// A URL whose connections carry the schema's name.
fn named(db: &Db) -> String {
    format!("{}?application_name={}", db.server.url(), db.schema)
}

fn sessions(db: &Db) -> String {
    format!("pg_stat_activity WHERE split_part(application_name, ' ', 1) = '{}'", db.schema)
}

fn open(db: &Db) -> i64 {
    db.value(&format!("SELECT count(*) FROM {}", sessions(db)))
}

#[test]
fn connections_open_when_needed_up_to_the_maximum() {
    let db = Db::new();
    let proxy = Proxy::start(db.server.port());
    let broker = db.builder_at(&proxy.url()).max_connections(3).connect_lazy().unwrap();
    let queue = broker.queue("q").unwrap();
    assert_eq!(proxy.accepted(), 0);
    proxy.delay(ms(20));
    thread::scope(|scope| {
        for _ in 0..16 {
            scope.spawn(|| {
                eventually("the pool is full", || queue.info().is_ok() && proxy.accepted() >= 3);
                (0..3).for_each(|_| _ = queue.info().unwrap());
            });
        }
    });
    assert_eq!(proxy.accepted(), 3);
}

#[test]
fn idle_connections_close_and_open_again() {
    let db = Db::new();
    let queue = db.builder_at(&named(&db)).idle_timeout(ms(50)).connect().unwrap().queue("q").unwrap();
    queue.enqueue("a").unwrap();
    eventually("the connection closes", || open(&db) == 0);
    queue.enqueue("b").unwrap();
    assert_eq!(db.count("tasks"), 2);
}

#[test]
fn connections_are_named_by_their_job() {
    let db = Db::new();
    let broker = db.builder_at(&named(&db)).connect().unwrap();
    await_listening(&broker);
    let _client = broker.open_client().unwrap();
    let names: Vec<String> = db.value(&format!("SELECT array_agg(DISTINCT application_name) FROM {}", sessions(&db)));
    assert_eq!(names, ["", " client", " listener"].map(|job| format!("{}{job}", db.schema)));
    let row = db.broker.open_client().unwrap().query_one("SHOW application_name", &[]).unwrap();
    assert_eq!(row.get::<_, &str>(0), "pgwake client");
}

#[test]
fn a_service_starts_before_its_database_and_outlives_restarts() {
    let server = Server::start(&[]);
    let db = Db::on(&server);
    server.stop();
    let broker = db.builder().grace(ms(200)).connect().unwrap();
    let queue = broker.queue("q").unwrap();
    let (sender, handled) = crossbeam_channel::unbounded();
    let worker = Worker::builder(&queue).start(move |task: &Task| Ok(sender.send(task.payload().to_vec())?)).unwrap();
    assert!(queue.fetch_blocking(ms(50)).unwrap_err().is_transient());

    for outage in [Server::stop, Server::crash, Server::stop] {
        // The error shows that the pool has noticed the outage, so the enqueue is not sent into it.
        assert!(queue.fetch_blocking(ms(100)).unwrap_err().is_transient());
        thread::scope(|scope| {
            scope.spawn(|| queue.enqueue("during the outage").unwrap());
            server.boot();
        });
        assert_eq!(handled.recv_timeout(LONG).unwrap(), b"during the outage");
        assert!(worker.wait_until_empty(LONG).unwrap());
        await_listening(&broker);
        outage(&server);
    }
    assert!(handled.is_empty());
}

#[test]
fn killed_backends_are_replaced_without_an_error() {
    let db = Db::new();
    let broker = db.builder_at(&named(&db)).connect().unwrap();
    let queue = broker.queue("q").unwrap();
    for _ in 0..3 {
        await_listening(&broker);
        queue.enqueue("held").unwrap();
        let held = fetch(&queue);
        db.execute(&format!("SELECT pg_terminate_backend(pid, 30000) FROM {}", sessions(&db)));
        queue.enqueue("next").unwrap();
        held.ack().unwrap();
        fetch(&queue).ack().unwrap();
    }
    assert_eq!(db.count("tasks"), 0);
}

#[test]
fn too_many_connections_is_waited_out_and_one_is_enough() {
    let db = Db::new();
    db.execute("CREATE ROLE rationed LOGIN CONNECTION LIMIT 0 IN ROLE pg_read_all_data, pg_write_all_data");
    let builder = db.builder_at(&format!("{}?user=rationed", db.server.url())).listen(false);
    let error = builder.clone().timeout(ms(100)).connect().unwrap().health().unwrap_err();
    assert_eq!((error.kind(), error.sqlstate()), (ErrorKind::Overloaded, Some("53300")), "{error}");

    let queue = builder.poll_backoff(Backoff::fixed(ms(10))).connect().unwrap().queue("q").unwrap();
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                for _ in 0..10 {
                    queue.enqueue("a").unwrap();
                    fetch(&queue).ack().unwrap();
                }
            });
        }
        db.execute("ALTER ROLE rationed CONNECTION LIMIT 1");
    });
    assert_eq!(db.count("tasks"), 0);
}

#[test]
fn many_callers_do_not_hammer_a_server_that_is_down() {
    let db = Db::new();
    let proxy = Proxy::start(db.server.port());
    proxy.refuse();
    let queue = db.builder_at(&proxy.url()).timeout(ms(1000)).connect_lazy().unwrap().queue("q").unwrap();
    let start = Instant::now();
    thread::scope(|scope| {
        for _ in 0..32 {
            scope.spawn(|| assert_eq!(queue.enqueue("a").unwrap_err().kind(), ErrorKind::Unavailable));
        }
    });
    let allowed = 10 + 2 * start.elapsed().as_secs() as usize;
    assert!((2..=allowed).contains(&proxy.accepted()), "{} tries", proxy.accepted());
}

#[test]
fn a_connector_that_fails_or_panics_is_called_again() {
    let db = Db::new();
    let calls = Arc::new(AtomicUsize::new(0));
    let counter = calls.clone();
    let builder = db.builder().connector(move |config| match counter.fetch_add(1, SeqCst) {
        0 => Err("the vault is sealed".into()),
        1 => panic!("the connector has a bug"),
        _ => Ok(config.connect(NoTls)?),
    });
    builder.connect_lazy().unwrap().queue("q").unwrap().enqueue("a").unwrap();
    assert_eq!((calls.load(SeqCst), db.count("tasks")), (3, 1));
}

#[test]
fn sockets_are_set_to_notice_a_dead_peer_in_libpqs_units() {
    for (query, user_timeout) in
        [("", Some(ms(20_000))), ("?tcp_user_timeout=1500", Some(ms(1500))), ("?tcp_user_timeout=0", None)]
    {
        let (sender, configs) = crossbeam_channel::unbounded();
        let builder = Broker::builder(&format!("{}{query}", Server::shared().url())).grace(LONG);
        let builder = builder.connector(move |config| {
            sender.send(config.clone())?;
            Ok(config.connect(NoTls)?)
        });
        builder.connect().unwrap();
        let config = configs.recv().unwrap();
        assert_eq!(config.get_tcp_user_timeout().copied(), user_timeout);
        assert_eq!((config.get_keepalives(), config.get_keepalives_idle()), (true, ms(10_000)));
    }
}

#[cfg(target_os = "linux")]
#[test]
fn threads_and_connections_end_when_everything_is_dropped() {
    alone(|port| {
        let usage = || ["task", "fd"].map(|kind| std::fs::read_dir(format!("/proc/self/{kind}")).unwrap().count());
        let use_and_drop = || {
            let broker = Broker::builder(&url_at(port)).schema("dropped").connect().unwrap();
            broker.migrate().unwrap();
            await_listening(&broker);
            let queue = broker.queue("q").unwrap().with_renewal(true);
            queue.enqueue("held").unwrap();
            let (_held, _watch) = (fetch(&queue), queue.watch().unwrap());
            let _worker = Worker::builder(&queue).start(|_: &Task| Ok(())).unwrap();
            let _periodic = broker.schedule("s", Schedule::every(NEVER), move |_| Ok(queue.envelope("tick"))).unwrap();
            usage()
        };
        let before = usage();
        assert!(use_and_drop() > before);
        eventually("threads and descriptors are as before", || usage() == before);
    });
}

/// Starts a server that answers one login with an error, and returns its port.
fn refuse_once(sqlstate: &str) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (port, fields) = (listener.local_addr().unwrap().port(), format!("SFATAL\0VFATAL\0C{sqlstate}\0Mno\0\0"));
    thread::spawn(move || {
        let (mut socket, mut length) = (listener.accept().unwrap().0, [0; 4]);
        socket.read_exact(&mut length).unwrap();
        socket.read_exact(&mut vec![0; u32::from_be_bytes(length) as usize - 4]).unwrap();
        socket.write_all(&[b"E", &(fields.len() as u32 + 4).to_be_bytes()[..], fields.as_bytes()].concat()).unwrap();
    });
    port
}

#[test]
fn only_a_refusal_that_is_known_to_need_a_person_is_permanent() {
    let db = Db::new();
    let passing = ["XX000", "55000", "F0000", "P0001", "ZZ999"].map(|code| (code, None));
    let permanent = ["28P01", "28000", "3D000", "42501"].map(|code| (code, Some(ErrorKind::Database)));
    for (code, expected) in passing.into_iter().chain(permanent) {
        let (refusing, calls) = (url_at(refuse_once(code)), AtomicUsize::new(0));
        let builder = db.builder().connector(move |config| match calls.fetch_add(1, SeqCst) {
            0 => Ok(pgwake::postgres::Client::connect(&refusing, NoTls)?),
            _ => Ok(config.connect(NoTls)?),
        });
        let sent = builder.connect_lazy().unwrap().queue("q").unwrap().enqueue("a");
        assert_eq!(sent.err().map(|error| error.kind()), expected, "{code}");
    }
}
