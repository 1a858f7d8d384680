//! Enqueueing and acking inside Diesel's transactions. Set `DATABASE_URL`.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use diesel::prelude::*;
use pgwake::{Broker, Queue};

diesel::table!(example_user (email) { email -> Text, welcomed -> Bool });

fn sign_up(connection: &mut PgConnection, welcome: &Queue, email: &str) -> Result<()> {
    connection.transaction(|connection| {
        diesel::insert_into(example_user::table).values(example_user::email.eq(email)).execute(connection)?;
        welcome.enqueue_in(connection, email)?;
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
    let welcome = broker.queue("welcome")?;
    let mut connection = PgConnection::establish(&url)?;
    let table = "CREATE TEMPORARY TABLE example_user (email text PRIMARY KEY, welcomed boolean NOT NULL DEFAULT false)";
    diesel::sql_query(table).execute(&mut connection)?;

    for email in ["ann@example.com", "bob@example.invalid"] {
        sign_up(&mut connection, &welcome, email).unwrap_or_else(|error| println!("{error}"));
    }

    while let Some(task) = welcome.fetch_blocking(Duration::ZERO)? {
        let email = std::str::from_utf8(task.payload())?;
        task.ack_transaction(&mut connection, |connection| -> Result<_> {
            let user = example_user::table.find(email);
            Ok(diesel::update(user).set(example_user::welcomed.eq(true)).execute(connection)?)
        })?;
        println!("{email} was welcomed");
    }
    Ok(())
}
