//! What an operator's questions cost as the tables grow, and what recording the answers costs a drain.

use std::time::Duration;

use pgwake::{Broker, Filter, State, Worker};

use crate::common::{self, broker, fill, report};

const QUEUES: u64 = 200;
const HOUR: Duration = Duration::from_secs(3600);

/// Half of the queues are filled one after the other, so their rows lie together, and the rest in turns. In
/// each, the first 8 tasks are running, a tenth are scheduled, a tenth are dead, and the others are ready.
const FILL: &str = "
    CREATE TEMP VIEW made AS
    SELECT n + 1 AS id, 'queue ' || CASE WHEN n < {tasks} / 2 THEN n / {each} ELSE 100 + n % 100 END AS queue,
           CASE WHEN n < {tasks} / 2 THEN n % {each} ELSE (n - {tasks} / 2) / 100 END AS place
    FROM generate_series(0, {tasks} - 1) n;
    INSERT INTO {schema}.work (id, queue, lane, payload, priority, attempt, max_attempts, job, created_at, due_at, scan_at, is_timer,
                               needs_finish, notifies, token, started_at, lease_until)
    SELECT id, queue, {schema}.lane_of(queue, false), 'x', 0, (place < 8)::integer, 10, 'job', now(), due_at, due_at, due_at > now(),
           false, false, CASE WHEN place < 8 THEN 1 END, CASE WHEN place < 8 THEN now() END, CASE WHEN place < 8 THEN now() + '1 day' END
    FROM made, LATERAL (SELECT CASE WHEN place % 10 = 8 THEN now() + '1 day' ELSE now() - '1 hour'::interval END AS due_at) times
    WHERE place % 10 < 9;
    INSERT INTO {schema}.finished (id, queue, state, payload, priority, attempt, max_attempts, created_at, finished_at, last_error)
    SELECT id, queue, 'dead', 'x', 0, 10, 10, now(), now(), 'timed out after ' || id || ' ms' FROM made WHERE place % 10 = 9";

type Question = (&'static str, fn(&Broker));

const QUESTIONS: [Question; 7] = [
    ("the overview", |broker| _ = broker.overview().unwrap()),
    ("50 tasks of a queue", |broker| _ = broker.search(&Filter::new().queue("queue 150"), 50, None).unwrap()),
    ("the latest 50 dead tasks", |broker| {
        broker.search(&Filter::new().state(State::Dead).newest_first(), 50, None).unwrap();
    }),
    ("a search that finds nothing", |broker| _ = broker.search(&Filter::new().job_name("none"), 50, None).unwrap()),
    ("1,000 dead tasks by error", |broker| _ = broker.failures(&Filter::new(), 1000, None).unwrap()),
    ("the 50 longest running", |broker| _ = broker.longest_running(None, 50).unwrap()),
    ("an hour's series", |broker| _ = broker.series(None, HOUR).unwrap()),
];

pub fn questions() {
    let large = common::arguments().first().map_or(5_000_000, |count| count.parse().unwrap());
    let server = &common::server();
    let brokers = [("small", 10_000), ("large", large)].map(|(schema, tasks): (&str, u64)| {
        let broker = broker(&server.url(), schema);
        let fill = FILL.replace("{tasks}", &tasks.to_string()).replace("{each}", &(tasks / QUEUES).to_string());
        server.client().batch_execute(&fill.replace("{schema}", schema)).unwrap();
        broker
    });
    for (question, ask) in QUESTIONS {
        let times: [f64; 2] = common::medians(11, |index| common::seconds(|| ask(&brokers[index])) * 1e3);
        report(&format!("{question}, 10,000 tasks"), times[0], times[0], "ms");
        report(&format!("{question}, {large} tasks"), times[1], times[0], "ms");
    }
    let truth = (large / QUEUES * 8 / 10 - 8) as f64;
    let queues = brokers[1].overview().unwrap();
    let errors = queues.iter().map(|queue| (queue.stats().backlog() as f64 / truth - 1.0).abs() * 100.0);
    println!(
        "  the estimated backlogs are off by {:.1}% at the median and {:.1}% at most",
        common::median(errors.clone()),
        errors.fold(0.0, f64::max)
    );
}

/// Takes the insert that records metrics out of the function that acks plain tasks.
const UNRECORD: &str = r"
    DO $$ BEGIN
        EXECUTE regexp_replace(pg_get_functiondef('unrecorded.delete_acked'::regproc), ', counted AS \(.*\)(\s+SELECT total)', '\1');
    END $$";

pub fn recording() {
    let tasks = common::arguments().first().map_or(100_000, |count| count.parse().unwrap());
    let server = &common::server();
    let queues = ["unrecorded", "recorded"].map(|schema| broker(&server.url(), schema).queue("q").unwrap());
    server.client().batch_execute(UNRECORD).unwrap();
    let times: [f64; 2] = common::medians(9, |index| {
        fill(&queues[index], tasks, |_| "x".into());
        let seconds = common::seconds(|| _ = Worker::builder(&queues[index]).run_until_empty(|_| Ok(())).unwrap());
        server.client().batch_execute("VACUUM").unwrap();
        seconds * 1e6 / tasks as f64
    });
    // An ack that meets a locked row takes a slower path, which the baseline records too.
    let [baseline, all] = ["unrecorded", "recorded"].map(|schema| {
        let sql = format!("SELECT coalesce(sum(done), 0)::bigint FROM {schema}.metrics");
        server.client().query_one(&sql, &[]).unwrap().get::<_, i64>(0)
    });
    assert!(baseline < all / 10, "the baseline recorded {baseline} of {all} tasks");
    common::table(["a drain without metrics", "a drain with metrics"], times, "µs a task");
}
