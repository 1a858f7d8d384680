//! Stand-ins for a payment gateway and a carrier. Like real ones, they act once for each idempotency key.

use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use pgwake::postgres::Client;
use pgwake::{Broker, NewTask, Queue};

pub const TABLES: &str = "
    CREATE TABLE IF NOT EXISTS example_request (key text PRIMARY KEY, order_id bigint, action text);
    CREATE TABLE IF NOT EXISTS example_order (order_id bigint, outcome text)";

pub struct Services {
    client: Mutex<Client>,
    webhooks: Queue,
}

impl Services {
    pub fn new(broker: &Broker) -> Result<Self> {
        Ok(Self { client: Mutex::new(broker.open_client()?), webhooks: broker.queue("webhooks")? })
    }

    /// Returns the charge's id. Its webhook follows a moment later, and may come twice.
    pub fn charge(&self, order: i64, key: &str) -> Result<String> {
        self.request(key, order, "charge")?;
        let charge = format!("ch_{key}");
        self.webhooks.enqueue(NewTask::json(&charge)?.delay(Duration::from_millis(fastrand::u64(..200))))?;
        Ok(charge)
    }

    /// Returns whether the carrier took the parcel. It refuses every tenth.
    pub fn ship(&self, order: i64, key: &str) -> Result<bool> {
        self.request(key, order, "ship")?;
        Ok(order % 10 != 0)
    }

    pub fn refund(&self, order: i64, key: &str) -> Result<()> {
        self.request(key, order, "refund")
    }

    fn request(&self, key: &str, order: i64, action: &str) -> Result<()> {
        let sql = "INSERT INTO example_request VALUES ($1, $2, $3) ON CONFLICT DO NOTHING";
        self.client.lock().execute(sql, &[&key, &order, &action])?;
        Ok(())
    }
}
