//! A durable order workflow on one keyed and one plain queue.
//!
//! `workflow start COUNT` places orders, and `workflow work` runs until none is left. Run any number
//! of workers, and kill them at will: every step's write still happens once. Set `DATABASE_URL`.

mod order;

use std::time::Duration;

use anyhow::{Result, bail};
use order::Command;
use parking_lot::Mutex;
use pgwake::postgres::{Client, Transaction};
use pgwake::{Backoff, Batch, Broker, KeyedQueue, NewTask, Queue, Task, Worker};

const TABLES: &str = "
    CREATE TABLE IF NOT EXISTS example_event (order_id text, event text);
    CREATE TABLE IF NOT EXISTS example_step (order_id text, step text);
    CREATE INDEX IF NOT EXISTS example_event_order ON example_event (order_id)";

struct Engine {
    broker: Broker,
    /// Each order's events, handled in order.
    orders: KeyedQueue,
    /// The steps, which run in parallel.
    steps: Queue,
    clients: Mutex<Vec<Client>>,
}

impl Engine {
    fn new(broker: Broker) -> Result<Self> {
        let (lease, ms) = (Duration::from_secs(2), Duration::from_millis);
        Ok(Self {
            // Without notifications, decisions are polled for more eagerly than steps.
            orders: broker
                .keyed_queue("orders")?
                .with_lease(lease)
                .with_poll_backoff(Backoff::exponential(ms(20), ms(200))),
            steps: broker.queue("steps")?.with_lease(lease).with_poll_backoff(Backoff::exponential(ms(100), ms(1000))),
            broker,
            clients: Mutex::default(),
        })
    }

    /// Records an order's new events, and does what they call for.
    fn decide(&self, batch: &Batch) -> Result<()> {
        self.transaction(|transaction| {
            let id = batch.key();
            let rows = transaction.query("SELECT event FROM example_event WHERE order_id = $1", &[&id])?;
            let mut history = Vec::from_iter(rows.iter().map(|row| row.get::<_, &str>(0)));
            for message in batch.messages() {
                let event = std::str::from_utf8(message.payload())?;
                transaction.execute("INSERT INTO example_event VALUES ($1, $2)", &[&id, &event])?;
                for command in order::react(&history, event) {
                    batch.follow_up(match command {
                        Command::Run(step) => self.steps.envelope(format!("{id} {step}")),
                        Command::Timer(event, delay) => self.orders.envelope(id, NewTask::new(event).delay(delay)),
                    })?;
                }
                history.push(event);
            }
            Ok(batch.ack_in(transaction)?)
        })
    }

    /// Runs a step, and tells its order.
    fn perform(&self, task: &Task) -> Result<()> {
        let Some((id, step)) = std::str::from_utf8(task.payload())?.split_once(' ') else { bail!("not a step") };
        self.transaction(|transaction| {
            transaction.execute("INSERT INTO example_step VALUES ($1, $2)", &[&id, &step])?;
            self.orders.enqueue_in(transaction, id, step)?;
            Ok(task.ack_in(transaction)?)
        })
    }

    /// Runs `work` in a transaction. A connection is reused only if that went well.
    fn transaction(&self, work: impl FnOnce(&mut Transaction<'_>) -> Result<()>) -> Result<()> {
        let idle = self.clients.lock().pop();
        let mut client = idle.map_or_else(|| self.broker.open_client(), Ok)?;
        let mut transaction = client.transaction()?;
        work(&mut transaction)?;
        transaction.commit()?;
        self.clients.lock().push(client);
        Ok(())
    }

    fn work(&'static self) -> Result<()> {
        let deciders = Worker::builder(&self.orders).threads(2).start(|batch| Ok(self.decide(batch)?))?;
        let performers = Worker::builder(&self.steps).threads(2).start(|task| Ok(self.perform(task)?))?;
        // Work passes between the queues, so only a single query over both can tell that none is left.
        let unfinished =
            "SELECT EXISTS (SELECT FROM pgwake.tasks WHERE queue IN ('orders', 'steps') AND state <> 'dead')";
        let mut client = self.broker.open_client()?;
        while client.query_one(unfinished, &[])?.get(0) {
            deciders.wait(Duration::from_millis(200))?;
        }
        deciders.shutdown(Duration::from_secs(5)).and(performers.shutdown(Duration::from_secs(5)))?;
        Ok(())
    }
}

fn main() -> Result<()> {
    let broker = Broker::connect(&std::env::var("DATABASE_URL").unwrap_or_default())?;
    broker.migrate()?;
    let engine = Box::leak(Box::new(Engine::new(broker)?));
    match &Vec::from_iter(std::env::args().skip(1))[..] {
        [command, count] if command == "start" => engine.transaction(|transaction| {
            transaction.batch_execute(TABLES)?;
            let orders = (0..count.parse()?).map(|_: u32| (format!("order-{:016x}", fastrand::u64(..)), "placed"));
            Ok(engine.orders.enqueue_many_in(transaction, orders).map(drop)?)
        }),
        [command] if command == "work" => engine.work(),
        _ => bail!("usage: workflow start COUNT | workflow work"),
    }
}
