//! A consumer that uses only the public SQL functions, in the loop that the manual gives.

use anyhow::Result;
use fallible_iterator::FallibleIterator;
use pgwake::postgres::{self, Client, NoTls, Row};

use crate::ledger::{Entry, Fact, nanos, now};
use crate::plan::{Job, LEASE, Number, STORED_TICK};
use crate::process::Process;
use crate::support::ms;
use crate::worker::millisecond_of_day;

pub fn consume(process: &Process) {
    // It has no planted bugs, and would take tasks away from the handlers that have.
    if process.config.plan.plant_bugs {
        return;
    }
    std::thread::scope(|scope| {
        for queue in ["plain", "keyed", "limited", "rated"] {
            scope.spawn(move || {
                loop {
                    let Err(error) = consume_until_error(process, queue);
                    assert!(is_explained(&error), "{error:?}");
                    std::thread::sleep(ms(50));
                }
            });
        }
    });
}

/// Whether a fault or a lost claim can cause the error.
fn is_explained(error: &postgres::Error) -> bool {
    let prefixes = ["PW001", "08", "25006", "53", "57"];
    error.code().is_none_or(|code| prefixes.iter().any(|prefix| code.code().starts_with(prefix)))
}

fn consume_until_error(process: &Process, queue: &str) -> Result<std::convert::Infallible, postgres::Error> {
    let keyed = queue == "keyed";
    let topic = format!("{}:{queue}", if keyed { "keyed" } else { "plain" });
    let claim = format!(
        "SELECT *, headers ->> 'pgwake-tick' AS tick FROM pgwake.claim($1, lease => '{} ms', keyed => $2)",
        LEASE.as_millis()
    );
    let mut client = Client::connect(&process.config.direct_url, NoTls)?;
    client.batch_execute("LISTEN pgwake")?;
    loop {
        client.notifications().iter().count()?;
        let valid_until = now() + nanos(LEASE);
        if let Some(task) = client.query_opt(&claim, &[&queue, &keyed])? {
            handle(process, &mut client, &task, valid_until)?;
            // This leaves the workers most of a small machine.
            std::thread::sleep(ms(20));
            continue;
        }
        let sleep = client.query_one("SELECT date_part('epoch', pgwake.next_poll($1, $2))", &[&queue, &keyed])?;
        let wake_at = now() + (sleep.get::<_, f64>(0) * 1e9) as u64;
        while let Some(left) = wake_at.checked_sub(now()).map(std::time::Duration::from_nanos) {
            let note = client.notifications().timeout_iter(left).next()?;
            if note.is_none_or(|note| [&*topic, "maintenance"].contains(&note.payload())) {
                break;
            }
        }
    }
}

/// Does what `worker::handle` does, in SQL.
fn handle(process: &Process, client: &mut Client, task: &Row, valid_until: u64) -> Result<(), postgres::Error> {
    let (id, token): (i64, i64) = (task.get("id"), task.get("token"));
    let number = match task.get("tick") {
        Some(time) => Number::new(STORED_TICK, millisecond_of_day(time)),
        None => Number::parse(task.get("payload")).unwrap(),
    };
    if number.job() == Job::FailOnce && task.get::<_, i32>("attempt") == 1 {
        return client
            .batch_execute(&format!("SELECT pgwake.fail({id}, {token}, 'it fails once', retry_in => '20 ms')"));
    }
    let die = "SELECT pgwake.fail(id, $2, 'it died', permanent => true) FROM pgwake.tasks WHERE id = $1 AND last_error IS NULL";
    if number.job() == Job::Die && client.execute(die, &[&id, &token])? > 0 {
        return Ok(());
    }

    let at = now();
    let fact = if at < valid_until { Fact::Ran } else { Fact::RanLate };
    process.ledger.note_all([Entry { fact, number, detail: id as u64, at }]);
    let bytes = |number: Number| format!("int8send({})", number.0);
    let ack = format!("SELECT pgwake.ack({id}, {token})");
    client.batch_execute(&match number.job() {
        Job::Transact => format!("INSERT INTO effects VALUES ({}); {ack}", number.0),
        Job::HandOff => {
            format!("{ack}; SELECT pgwake.enqueue('plain', {}, max_attempts => 1000)", bytes(number.follow_up()))
        }
        Job::Answer => format!("SELECT pgwake.ack({id}, {token}, {})", bytes(number)),
        Job::Hold => {
            std::thread::sleep(ms(20));
            let held = Entry::new(Fact::Held, number, at);
            process.ledger.note_all((held.at < valid_until).then_some(held));
            ack
        }
        _ => ack,
    })?;
    process.ledger.note(Fact::Acked, number, 0);
    Ok(())
}
