//! Bulk operations count exactly when the link breaks.

use pgwake::{BulkAction, Filter, State};

use crate::support::db::Db;
use crate::support::proxy::Fault;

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
