//! Bulk operations count exactly when the link breaks, and metrics never stop a worker.

use pgwake::{BulkAction, Filter, State, Worker};

use crate::support::db::Db;
use crate::support::proxy::Fault;

#[test]
fn a_bulk_operation_counts_exactly_wherever_the_link_breaks() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    let queue = broker.queue("q").unwrap();
    for fault in [Fault::LoseRequest, Fault::LoseReply] {
        for at_commit in [false, true] {
            let breaking = |statement: &str, call: &dyn Fn() -> pgwake::Result<u64>| {
                proxy.trap(if at_commit { "COMMIT\0" } else { statement }, fault);
                assert_eq!(call().unwrap(), 600, "{statement}");
                assert!(proxy.traps_sprung(), "{statement}");
            };
            db.queue().enqueue_many(["x"; 600]).unwrap();
            db.execute("UPDATE pgwake.work SET attempt = max_attempts, token = 1, lease_until = now()");
            assert!(crate::support::db::is_empty(&db.queue()), "the claim finds them all out of attempts");
            breaking(".retry_dead(", &|| queue.retry_dead());
            breaking(".cancel_tasks(", &|| broker.bulk(BulkAction::Cancel, &Filter::new()).run());
            breaking(".purge(", &|| queue.purge(State::Cancelled));
            assert_eq!(db.count("tasks"), 0);
        }
    }
}

#[test]
fn a_worker_needs_no_grant_on_the_metrics_or_the_heartbeats() {
    let db = Db::new();
    let schema = &db.schema;
    db.execute(&format!(
        "CREATE ROLE {schema}_worker LOGIN; GRANT USAGE ON SCHEMA {schema} TO {schema}_worker;
         GRANT ALL ON ALL TABLES IN SCHEMA {schema} TO {schema}_worker;
         REVOKE ALL ON pgwake.metric_log, pgwake.metric_step, pgwake.job_hour, pgwake.job_total, pgwake.heartbeat,
                       pgwake.throughput_point, pgwake.backlog_point, pgwake.workers FROM {schema}_worker"
    ));
    let broker = db.builder_at(&format!("{}?user={schema}_worker", db.server.url())).connect().unwrap();
    let queue = broker.queue("q").unwrap();
    let id = db.queue().enqueue("x").unwrap().id();
    assert!(broker.task(id).unwrap().is_some() && broker.queues().unwrap().len() == 1);
    let last = Worker::builder(&queue).run_until_empty(|_| Ok(())).unwrap();
    assert_eq!((last.unsettled(), db.count("tasks"), db.count("metrics")), (0, 0, 0));
    broker.sample_backlogs().unwrap();
    broker.open_client().unwrap().batch_execute(&db.sql("SELECT pgwake.maintain('{q}')")).unwrap();
}
