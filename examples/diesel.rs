//! Enqueueing and acking inside Diesel's transactions, through the SQL interface. Set `DATABASE_URL`.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use diesel::prelude::*;
use diesel::sql_types::{BigInt, Text};
use pgwake::Broker;

diesel::table!(example_user (email) { email -> Text, welcomed -> Bool });

diesel::define_sql_function! {
    #[sql_name = "pgwake.enqueue"]
    fn enqueue(queue: Text, payload: Text) -> BigInt;
}

fn sign_up(connection: &mut PgConnection, email: &str) -> Result<()> {
    connection.transaction(|connection| {
        diesel::insert_into(example_user::table).values(example_user::email.eq(email)).execute(connection)?;
        diesel::select(enqueue("welcome", email)).execute(connection)?;
        if email.ends_with(".invalid") {
            bail!("{email} was rolled back");
        }
        Ok(())
    })
}

fn main() -> Result<()> {
    let url = std::env::var("DATABASE_URL").context("DATABASE_URL")?;
    let broker = Broker::connect(&url)?;
    broker.migrate()?;
    let mut connection = PgConnection::establish(&url)?;
    let table = "CREATE TEMPORARY TABLE example_user (email text PRIMARY KEY, welcomed boolean NOT NULL DEFAULT false)";
    diesel::sql_query(table).execute(&mut connection)?;

    for email in ["ann@example.com", "bob@example.invalid"] {
        sign_up(&mut connection, email).unwrap_or_else(|error| println!("{error}"));
    }

    let welcome = broker.queue("welcome")?;
    while let Some(task) = welcome.fetch_blocking(Duration::ZERO)? {
        let (email, receipt) = (std::str::from_utf8(task.payload())?, task.begin_external_ack()?);
        connection.transaction(|connection| {
            diesel::update(example_user::table.find(email)).set(example_user::welcomed.eq(true)).execute(connection)?;
            let ack = diesel::sql_query("SELECT pgwake.ack($1, $2)");
            ack.bind::<BigInt, _>(receipt.id()).bind::<BigInt, _>(receipt.token()).execute(connection)
        })?;
        println!("{email} was welcomed");
    }
    Ok(())
}
