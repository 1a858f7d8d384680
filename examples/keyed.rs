//! Handles each order's events in sequence, and different orders in parallel.
//!
//! `cargo run --features local --example keyed`

use pgwake::{Batch, Broker, LocalServer, Worker};

fn main() -> pgwake::Result<()> {
    // A real service passes the URL of its own database instead.
    let server = LocalServer::temporary()?;
    let broker = Broker::connect(server.url())?;
    broker.migrate()?;

    let orders = broker.keyed_queue("orders")?;
    for event in ["placed", "paid", "shipped"] {
        orders.enqueue("order-1", event)?;
        orders.enqueue("order-2", event)?;
    }

    // A batch holds the waiting messages of one key, oldest first. No other handler has that key meanwhile.
    Worker::builder(&orders).threads(2).run_until_empty(|batch: &Batch| {
        for message in batch.messages() {
            println!("{} was {}", batch.key(), std::str::from_utf8(message.payload())?);
        }
        Ok(())
    })?;
    Ok(())
}
