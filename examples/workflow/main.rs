//! An order as one handler with durable steps: charge the card, wait for the payment's webhook, ship, and refund if
//! shipping fails.
//!
//! `workflow start COUNT` places orders, and `workflow work` runs until none is left. Run any number of workers, and kill
//! them at will: each order is still charged once, and then shipped or refunded once. Set `DATABASE_URL`.

mod services;

use std::time::Duration;

use anyhow::{Result, bail};
use pgwake::postgres::Client;
use pgwake::{Broker, Failure, NewTask, PerThread, Task, Worker};
use services::Services;

const DAY: Duration = Duration::from_secs(24 * 3600);

fn order(task: &Task, services: &Services, client: &mut Client) -> Result<(), Failure> {
    let order: i64 = task.json()?;
    // A crash can repeat this call, and the key keeps the gateway from charging twice.
    let charge: String = task.step("charge", |key| services.charge(order, key))?;

    // The task holds no thread while it waits. It then runs from the top, and "charge" returns its stored value.
    let paid: Option<bool> = task.step_wait("paid", format!("payment/{charge}"), 3 * DAY)?;
    let outcome = if paid == Some(true) {
        task.step_sleep("cooling off", Duration::from_millis(300))?;
        // A refusal is a value, so that every attempt takes the same branch. An error would be retried.
        if task.step("ship", |key| services.ship(order, key))? {
            "shipped"
        } else {
            task.step("refund", |key| services.refund(order, key))?;
            "refunded"
        }
    } else {
        "unpaid"
    };

    // This write commits together with its step, so it happens exactly once.
    task.step_transaction(client, "record", |transaction| {
        Ok(transaction.execute("INSERT INTO example_order VALUES ($1, $2)", &[&order, &outcome])?)
    })?;
    Ok(())
}

fn work(broker: &Broker) -> Result<()> {
    let lease = Duration::from_secs(2);
    let (orders, webhooks) = (broker.queue("orders")?.with_lease(lease), broker.queue("webhooks")?.with_lease(lease));
    let (services, connector, resolver) = (Services::new(broker)?, broker.clone(), broker.clone());
    let clients = PerThread::new(move || connector.open_client());
    let worker = Worker::pool()
        .threads(4)
        .queue(&orders, clients.handler(move |task: &Task, client| order(task, &services, client)))
        // This stands for the route of your web server that the gateway calls.
        .queue(&webhooks, move |webhook: &Task| -> Result<(), Failure> {
            resolver.resolve(&format!("payment/{}", webhook.json::<String>()?), "true")?;
            Ok(())
        })
        .start()?;
    worker.wait_until_empty(Duration::MAX)?;
    worker.shutdown(Duration::from_secs(5))?;
    Ok(())
}

fn main() -> Result<()> {
    let broker = Broker::connect(&std::env::var("DATABASE_URL").unwrap_or_default())?;
    broker.migrate()?;
    match &Vec::from_iter(std::env::args().skip(1))[..] {
        [command, count] if command == "start" => {
            broker.open_client()?.batch_execute(services::TABLES)?;
            let orders: pgwake::Result<Vec<_>> = (1..=count.parse()?).map(|order: i64| NewTask::json(&order)).collect();
            Ok(broker.queue("orders")?.enqueue_many(orders?).map(drop)?)
        }
        [command] if command == "work" => work(&broker),
        _ => bail!("usage: workflow start COUNT | workflow work"),
    }
}
