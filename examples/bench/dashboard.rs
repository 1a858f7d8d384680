//! What each page of the dashboard costs as the tables grow.

use std::io::{Read, Write};
use std::net::TcpStream;

use pgwake::{Broker, Dashboard};

use crate::common::{self, broker, report};

const QUEUES: u64 = 200;
const TOKEN: &str = "benchmark";

/// The queues take turns. In each, the first 8 tasks are running, a tenth are scheduled, a tenth are dead, and the
/// others are ready.
const FILL: &str = "
    CREATE TEMP VIEW made AS SELECT n + 1 AS id, 'q' || n % 200 AS queue, n / 200 AS place FROM generate_series(0, {tasks} - 1) n;
    INSERT INTO {schema}.work (id, queue, lane, payload, priority, attempt, max_attempts, job, created_at, due_at, scan_at, is_timer,
                               needs_finish, notifies, token, started_at, lease_until)
    SELECT id, queue, {schema}.lane_of(queue, false), '{}', 0, (place < 8)::integer, 10, 'job', now(), due_at, due_at, due_at > now(),
           false, false, CASE WHEN place < 8 THEN 1 END, CASE WHEN place < 8 THEN now() END, CASE WHEN place < 8 THEN now() + '1 day' END
    FROM made, LATERAL (SELECT CASE WHEN place % 10 = 8 THEN now() + '1 day' ELSE now() - '1 hour'::interval END AS due_at) times
    WHERE place % 10 < 9;
    INSERT INTO {schema}.dispatch SELECT 0, 8, now(), 0, false, queue, ROW(0, scan_at, id)::{schema}.scan_position, lease_until
    FROM {schema}.work WHERE id BETWEEN 1401 AND 1600;
    INSERT INTO {schema}.finished (id, queue, state, payload, priority, attempt, max_attempts, created_at, finished_at, last_error)
    SELECT id, queue, 'dead', '{}', 0, 10, 10, now(), now(), 'timed out after ' || id || ' ms' FROM made WHERE place % 10 = 9;
    ANALYZE {schema}.work, {schema}.finished";

const PAGES: [&str; 11] = [
    "/",
    "/queue?name=q150",
    "/tasks",
    "/tasks?queue=q150&state=dead",
    "/tasks?job=none",
    "/task?id=5000",
    "/failures",
    "/workers",
    "/schedules",
    "/groups",
    "/metrics",
];

pub fn run() {
    let large = common::arguments().first().map_or(5_000_000, |count| count.parse().unwrap());
    let server = &common::server();
    let dashboards = [("small", 10_000), ("large", large)].map(|(schema, tasks): (&str, u64)| {
        let broker = broker(&server.url(), schema);
        let fill = FILL.replace("{tasks}", &tasks.to_string()).replace("{schema}", schema);
        server.client().batch_execute(&fill).unwrap();
        assert_eq!(broker.overview().unwrap().len() as u64, QUEUES);
        let database = Broker::builder(&server.url()).schema(schema);
        Dashboard::builder(database).listen("127.0.0.1:0").token(TOKEN).start().unwrap()
    });
    for page in PAGES {
        let times: [f64; 2] = common::medians(9, |index| common::seconds(|| get(&dashboards[index], page)) * 1e3);
        report(&format!("{page}, 10,000 tasks"), times[0], times[0], "ms");
        report(&format!("{page}, {large} tasks"), times[1], times[0], "ms");
    }
}

fn get(dashboard: &Dashboard, page: &str) {
    let (mut stream, mut reply) = (TcpStream::connect(dashboard.address()).unwrap(), String::new());
    stream.write_all(format!("GET {page} HTTP/1.1\r\nAuthorization: Bearer {TOKEN}\r\n\r\n").as_bytes()).unwrap();
    stream.read_to_string(&mut reply).unwrap();
    assert!(reply.starts_with("HTTP/1.1 200") && !reply.contains("pgwake_up 0"), "{page}: {reply}");
}
