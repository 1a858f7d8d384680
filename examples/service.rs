//! A service with a dozen kinds of job on three queues, all run by one pool of threads.
//!
//! Each line of standard input is a sign-up. Set `DATABASE_URL`, and end it with SIGTERM or Ctrl-C.

use std::time::Duration;

use anyhow::Result;
use pgwake::postgres::Client;
use pgwake::{
    Backoff, Batch, Broker, Ending, Failure, Job, KeyedQueue, NewTask, PerThread, Queue, QueueOptions, Router, Task,
    Worker,
};
use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

const DAY: Duration = Duration::from_secs(24 * 3600);

#[derive(Serialize, Deserialize)]
struct Welcome {
    to: String,
}

impl Job for Welcome {
    const NAME: &'static str = "welcome";
    const TIMEOUT: Option<Duration> = Some(Duration::from_secs(30));
}

#[derive(Serialize, Deserialize)]
struct Reminder {
    to: String,
}

impl Job for Reminder {
    const NAME: &'static str = "reminder";
    const PRIORITY: Option<i16> = Some(-1);
}

#[derive(Serialize, Deserialize)]
struct Provision {
    email: String,
}

impl Job for Provision {
    const NAME: &'static str = "provision";
}

#[derive(Serialize, Deserialize)]
struct Erase {
    email: String,
}

impl Job for Erase {
    const NAME: &'static str = "erase";
    const MAX_ATTEMPTS: Option<u32> = Some(100);
}

#[derive(Serialize, Deserialize)]
struct AccountCreated {
    email: String,
}

impl Job for AccountCreated {
    const NAME: &'static str = "account_created";
    const BACKOFF: Option<Backoff> = Some(Backoff::exponential(Duration::from_secs(10), DAY));
}

#[derive(Clone)]
struct Queues {
    emails: Queue,
    accounts: Queue,
    /// Each customer gets its webhooks in order.
    webhooks: KeyedQueue,
}

fn main() -> Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    let broker = Broker::connect(&std::env::var("DATABASE_URL").unwrap_or_default())?;
    broker.migrate()?;
    let mut client = broker.open_client()?;
    client.batch_execute("CREATE TABLE IF NOT EXISTS example_account (email text PRIMARY KEY, quota integer)")?;
    let queues = Queues {
        emails: broker.queue("emails")?,
        accounts: broker.queue("accounts")?,
        webhooks: broker.keyed_queue("webhooks")?,
    };

    let clients = PerThread::new(move || broker.open_client());
    let worker = Worker::pool()
        .threads(8)
        .queue_with(&queues.emails, QueueOptions::new().weight(3), email_jobs())
        .queue(&queues.accounts, account_jobs(&clients, queues.clone()))
        // A slow customer can occupy two threads at most.
        .queue_with(&queues.webhooks, QueueOptions::new().max_threads(2), webhook_jobs())
        .start()?;
    std::thread::spawn(move || take_sign_ups(client, &queues).inspect_err(|error| eprintln!("{error:#}")));

    signals.forever().next();
    for queue in worker.shutdown(Duration::from_secs(10))?.queues() {
        println!("{}: {} done, {} still running", queue.name(), queue.count(Ending::Done), queue.busy());
    }
    Ok(())
}

/// Raw routes suit jobs that other programs enqueue: `SELECT pgwake.enqueue('emails', 'ann@example.com', job => 'receipt')`.
fn email_jobs() -> Router {
    Router::new()
        .job(|Welcome { to }, task| send_email(task, &to, "welcomed"))
        .job(|Reminder { to }, task| send_email(task, &to, "reminded"))
        .raw("receipt", |to, task| send_email(task, std::str::from_utf8(to)?, "sent a receipt to"))
        .raw("password_reset", |to, task| send_email(task, std::str::from_utf8(to)?, "sent a reset link to"))
        .raw("digest", |to, task| send_email(task, std::str::from_utf8(to)?, "sent a digest to"))
}

fn send_email(task: &Task, to: &str, verb: &str) -> Result<(), Failure> {
    if !to.contains('@') {
        return Err(Failure::permanent(format!("{to:?} is no address")));
    }
    // The sleep stands for the mail server. On shutdown, `?` gives the task back without spending an attempt.
    task.sleep(Duration::from_millis(50))?;
    println!("{verb} {to:?}");
    Ok(())
}

fn account_jobs(clients: &PerThread<Client>, queues: Queues) -> Router {
    Router::new()
        .job_with(clients, move |Provision { email }, task: &Task, client| {
            // The quota, the webhook and the ack commit together, so the quota is granted exactly once.
            task.ack_transaction(client, |transaction| {
                transaction.execute(
                    "UPDATE example_account SET quota = coalesce(quota, 0) + 100 WHERE email = $1",
                    &[&email],
                )?;
                let customer = email.split_once('@').map_or("", |(_, domain)| domain).to_owned();
                Ok(task.follow_up(queues.webhooks.envelope(customer, NewTask::job(&AccountCreated { email })?))?)
            })
        })
        .job_with(clients, |Erase { email }, _, client| {
            client.execute("DELETE FROM example_account WHERE email = $1", &[&email])?;
            Ok(())
        })
        .raw("export", |email, task| Ok(task.set_result([b"email\n", email].concat())?))
        .raw("reindex", |email, _| {
            println!("reindexed {:?}", std::str::from_utf8(email)?);
            Ok(())
        })
}

fn webhook_jobs() -> Router<pgwake::Keyed> {
    Router::new()
        .job(|AccountCreated { email }, batch| post(batch, &email))
        .raw("invoice_paid", |invoice, batch| post(batch, std::str::from_utf8(invoice)?))
        .raw("plan_changed", |plan, batch| post(batch, std::str::from_utf8(plan)?))
}

/// Stands for an HTTP request, which one customer always answers with "429, retry after a minute".
fn post(batch: &Batch, body: &str) -> Result<(), Failure> {
    if batch.key() == "busy.example.com" {
        return Err(Failure::retry_after("429 Too Many Requests", Duration::from_secs(60)));
    }
    println!("told {:?} of {body:?}", batch.key());
    Ok(())
}

fn take_sign_ups(mut client: Client, queues: &Queues) -> Result<()> {
    for line in std::io::stdin().lines() {
        let email = line?.trim().to_owned();
        if email.split_once('@').is_none_or(|(_, domain)| domain.is_empty()) {
            eprintln!("{email:?} is no address");
            continue;
        }
        // The account and its jobs exist together or not at all.
        let mut transaction = client.transaction()?;
        if transaction.execute("INSERT INTO example_account (email) VALUES ($1) ON CONFLICT DO NOTHING", &[&email])?
            == 1
        {
            queues.emails.enqueue_in(&mut transaction, NewTask::job(&Welcome { to: email.clone() })?)?;
            queues.emails.enqueue_in(&mut transaction, NewTask::job(&Reminder { to: email.clone() })?.delay(DAY))?;
            queues.accounts.enqueue_in(&mut transaction, NewTask::job(&Provision { email })?)?;
        }
        transaction.commit()?;
    }
    Ok(())
}
