//! What an idle worker asks of the server.

use std::thread;

use pgwake::Worker;

use crate::common::{self, broker};

pub fn run() {
    let server = common::server();
    let mut client = server.client();
    broker(&server.url(), "s").close();
    // Autovacuum would otherwise analyze the catalogs that the migration filled, which is a write too.
    client.batch_execute("VACUUM ANALYZE").unwrap();
    let _worker =
        Worker::builder(&broker(&server.url(), "s").queue("q").unwrap()).threads(24).start(|_| Ok(())).unwrap();
    // By then the listener is verified, and the connections of the start have closed.
    thread::sleep(common::scaled_seconds(12));

    // Only a transaction that writes takes a number.
    let next_transaction = "SELECT pg_snapshot_xmax(pg_current_snapshot())::text::float8";
    let before: f64 = client.query_one(next_transaction, &[]).unwrap().get(0);
    client.batch_execute("SELECT pg_stat_statements_reset()").unwrap();
    let seconds = common::seconds(|| thread::sleep(common::scaled_seconds(120)));
    let statements = common::statements(&mut client, "postgres", "");
    let sql = "SELECT calls, wal_records, left(regexp_replace(query, '\\s+', ' ', 'g'), 80) FROM pg_stat_statements
               WHERE strpos(query, 'pg_stat_') = 0 ORDER BY calls DESC";
    let rows = client.query(sql, &[]).unwrap();
    let writes = client.query_one(next_transaction, &[]).unwrap().get::<_, f64>(0) - before;

    println!("  {:.3} statements a second", statements / seconds);
    println!("  {:.2} transactions that write, in 30 s", writes / seconds * 30.0);
    println!("  calls  WAL records  statement");
    for row in rows {
        println!("  {:>5}  {:>11}  {}", row.get::<_, i64>(0), row.get::<_, i64>(1), row.get::<_, &str>(2));
    }
}
