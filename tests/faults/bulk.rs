//! Bulk operations count exactly when the link breaks or the server crashes.

use pgwake::{BulkAction, Filter, State};

use crate::support::db::Db;
use crate::support::proxy::Fault;
use crate::support::server::Server;
use crate::support::{LONG, eventually};

#[test]
fn a_bulk_operation_counts_exactly_wherever_the_link_breaks() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    let queue = broker.queue("q").unwrap();
    for fault in [Fault::LoseRequest, Fault::LoseReply] {
        let breaking = |call: &dyn Fn() -> pgwake::Result<u64>| {
            proxy.trap(".repair_tasks(", fault);
            assert_eq!(call().unwrap(), 600);
            assert!(proxy.traps_sprung());
        };
        db.queue().enqueue_many(["x"; 600]).unwrap();
        db.execute("UPDATE pgwake.work SET attempt = max_attempts, token = 1, lease_until = now()");
        assert!(crate::support::db::is_empty(&db.queue()), "the claim finds them all out of attempts");
        breaking(&|| queue.retry_dead());
        breaking(&|| broker.bulk(BulkAction::Cancel, &Filter::new()).run());
        breaking(&|| queue.purge(State::Cancelled));
        assert_eq!(db.count("tasks"), 0);
    }
}

#[test]
fn a_purge_counts_exactly_when_the_server_crashes_in_a_step_or_just_after_its_commit() {
    let server = Server::start(&[]);
    let db = Db::on(&server);
    let queue = db.builder().timeout(LONG).connect_lazy().unwrap().queue("q").unwrap();
    db.execute(
        "CREATE FUNCTION pgwake.stall() RETURNS trigger LANGUAGE plpgsql
         AS 'BEGIN PERFORM pg_sleep(coalesce(current_setting(''test.stall'', true), ''0'')::integer); RETURN NULL; END';
         CREATE TRIGGER stall AFTER DELETE ON pgwake.work EXECUTE FUNCTION pgwake.stall()",
    );
    // A commit that waits for a standby has been flushed, so it survives the crash that loses its reply.
    for (setting, wait_event) in [("test.stall = 3600", "PgSleep"), ("synchronous_standby_names = absent", "SyncRep")] {
        queue.enqueue_many(["x"; 600]).unwrap();
        server.configure(&[setting]);
        server.restart();
        std::thread::scope(|scope| {
            let purge = scope.spawn(|| queue.purge(State::Ready));
            let waits = format!("SELECT count(*) > 0 FROM pg_stat_activity WHERE wait_event = '{wait_event}'");
            eventually("the step waits", || db.value(&waits));
            server.crash();
            server.configure(&["test.stall = 0", "synchronous_standby_names = ''"]);
            server.boot();
            assert_eq!((purge.join().unwrap().unwrap(), db.count("tasks")), (600, 0));
        });
    }
}
