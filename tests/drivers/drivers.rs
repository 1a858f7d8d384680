//! Enqueueing and acking in the transactions of sqlx and of a pooled Diesel connection.

use std::time::Duration;

use diesel::r2d2::{ConnectionManager, Pool};
use diesel::{Connection as _, PgConnection, RunQueryDsl};
use pgwake::{Broker, LocalServer, NewTask};
use sqlx::Connection as _;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

#[test]
fn an_envelopes_statement_runs_in_a_transaction_of_sqlx() -> Result {
    let server = LocalServer::temporary()?;
    let broker = Broker::builder(server.url()).schema("odd \"name").connect()?;
    broker.migrate()?;
    let orders = broker.keyed_queue("orders")?;
    let task = NewTask::new([0, 0xff]).job_name("pay").header("trace", "'é\"").tenant("acme").dedup_key("once");
    let enqueue = orders.envelope("order-17", task).statement()?;
    let query = || {
        sqlx::query_as::<_, (i64, Option<String>)>(&enqueue.sql)
            .bind(&enqueue.queue)
            .bind(&enqueue.payload)
            .bind(&enqueue.options)
    };

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut connection = runtime.block_on(sqlx::PgConnection::connect(server.url()))?;
    let mut transaction = runtime.block_on(connection.begin())?;
    runtime.block_on(query().fetch_one(&mut *transaction))?;
    runtime.block_on(transaction.rollback())?;
    assert!(orders.fetch_blocking(Duration::ZERO)?.is_none());

    let mut transaction = runtime.block_on(connection.begin())?;
    let (id, duplicate) = runtime.block_on(query().fetch_one(&mut *transaction))?;
    assert_eq!(duplicate, None);
    assert_eq!(runtime.block_on(query().fetch_one(&mut *transaction))?, (id, Some("kept".into())));
    runtime.block_on(transaction.commit())?;

    let batch = orders.fetch_blocking(Duration::ZERO)?.ok_or("nothing was enqueued")?;
    let [message] = batch.messages() else { panic!("not one message") };
    assert_eq!((batch.key(), message.id().get(), message.payload()), ("order-17", id, &[0, 0xff][..]));
    assert_eq!(
        (message.job_name(), message.header("trace"), message.tenant()),
        (Some("pay"), Some("'é\""), Some("acme"))
    );
    Ok(())
}

#[test]
fn a_pooled_diesel_connection_enqueues_and_acks() -> Result {
    let server = LocalServer::temporary()?;
    let broker = server.broker()?;
    let emails = broker.queue("emails")?;
    let mut connection =
        Pool::builder().max_size(1).build(ConnectionManager::<PgConnection>::new(server.url()))?.get()?;
    connection.transaction(|connection| -> Result<_> { Ok(emails.enqueue_in(connection, "first")?) })?;

    let task = emails.fetch_blocking(Duration::ZERO)?.ok_or("nothing was enqueued")?;
    task.ack_transaction(&mut connection, |connection| -> Result<_> {
        diesel::sql_query("CREATE TABLE written ()").execute(connection)?;
        Ok(emails.enqueue_in(connection, "second")?)
    })?;
    let left =
        broker.open_client()?.query_one("SELECT payload, (SELECT count(*) FROM written) FROM pgwake.tasks", &[])?;
    assert_eq!(left.get::<_, &[u8]>(0), b"second");
    Ok(())
}
