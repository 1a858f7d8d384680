//! A connection for the few statements that the library has no call for.

use anyhow::Result;
use pgwake::Broker;
use pgwake::postgres::types::{ToSql, Type};
use pgwake::postgres::{Client, Row};

/// It connects on first use, and again after an error. Its calls have no deadline.
pub struct Sql {
    broker: Broker,
    schema: String,
    client: Option<Client>,
}

impl Sql {
    pub fn new(broker: &Broker, schema: &str) -> Self {
        Self { broker: broker.clone(), schema: format!("\"{}\"", schema.replace('"', "\"\"")), client: None }
    }

    /// Runs `statement`, in which `{schema}` stands for the schema. It is unnamed, so it works through a pooler.
    pub fn query(&mut self, statement: &str, parameters: &[(&(dyn ToSql + Sync), Type)]) -> Result<Vec<Row>> {
        let mut client = self.client.take().map_or_else(|| self.broker.open_client(), Ok)?;
        let rows = client.query_typed(&statement.replace("{schema}", &self.schema), parameters)?;
        self.client = Some(client);
        Ok(rows)
    }
}
