//! Enqueues and acks in the application's own transactions, so that tasks and rows never disagree.
//!
//! `cargo run --features local --example transaction`

use std::time::Duration;

use pgwake::{Broker, LocalServer};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // A real service passes the URL of its own database instead.
    let server = LocalServer::temporary()?;
    let broker = Broker::connect(server.url())?;
    broker.migrate()?;
    let (welcomes, mut client) = (broker.queue("welcomes")?, broker.open_client()?);
    client.batch_execute("CREATE TABLE account (email text PRIMARY KEY, credit integer NOT NULL DEFAULT 0)")?;

    // The account and its task are committed together, or not at all.
    for (email, is_accepted) in [("ann@example.com", true), ("bob@example.com", false)] {
        let mut transaction = client.transaction()?;
        transaction.execute("INSERT INTO account (email) VALUES ($1)", &[&email])?;
        welcomes.enqueue_in(&mut transaction, email)?;
        if is_accepted { transaction.commit()? } else { transaction.rollback()? }
    }

    // The credit and the ack are committed together, so a crash cannot grant the credit twice.
    while let Some(task) = welcomes.fetch_blocking(Duration::ZERO)? {
        let email = std::str::from_utf8(task.payload())?;
        task.ack_transaction(&mut client, |transaction| -> Result<_, Box<dyn std::error::Error>> {
            Ok(transaction.execute("UPDATE account SET credit = credit + 10 WHERE email = $1", &[&email])?)
        })?;
        println!("{email} got a welcome credit");
    }
    Ok(())
}
