//! A thread-based service that enqueues in its own transactions, runs two queues, and stops cleanly.
//!
//! Each line of standard input is a sign-up. Set `DATABASE_URL`, and end it with SIGTERM or Ctrl-C.

use std::time::Duration;

use anyhow::Result;
use pgwake::{Batch, Broker, Ending, KeyedQueue, Queue, Task, Worker};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

fn main() -> Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    let broker = Broker::connect(&std::env::var("DATABASE_URL").unwrap_or_default())?;
    broker.migrate()?;
    let (emails, webhooks) = (broker.queue("emails")?, broker.keyed_queue("webhooks")?);

    let mailer = Worker::builder(&emails).threads(4).start(|task: &Task| {
        // Stands for the mail server. On shutdown, `?` gives the task back unspent.
        task.sleep(Duration::from_millis(50))?;
        println!("welcomed {:?}", std::str::from_utf8(task.payload())?);
        Ok(())
    })?;
    let notifier = Worker::builder(&webhooks).threads(2).start(|batch: &Batch| {
        for message in batch.messages() {
            println!("told {:?} of {:?}", batch.key(), std::str::from_utf8(message.payload())?);
        }
        Ok(())
    })?;
    std::thread::spawn(move || serve(&broker, &emails, &webhooks).inspect_err(|error| eprintln!("{error:#}")));

    signals.forever().next();
    for (name, worker) in [("emails", mailer), ("webhooks", notifier)] {
        let last = worker.shutdown(Duration::from_secs(10))?;
        println!("{name}: {} done, {} still running", last.count(Ending::Done), last.busy());
    }
    Ok(())
}

fn serve(broker: &Broker, emails: &Queue, webhooks: &KeyedQueue) -> Result<()> {
    let mut client = broker.open_client()?;
    client.batch_execute("CREATE TABLE IF NOT EXISTS example_account (email text PRIMARY KEY)")?;
    for line in std::io::stdin().lines() {
        let line = line?;
        let email = line.trim();
        let Some((_, customer)) = email.split_once('@') else {
            eprintln!("{email:?} is no address");
            continue;
        };
        // The account, its mail and its webhook exist together or not at all.
        let mut transaction = client.transaction()?;
        if transaction.execute("INSERT INTO example_account VALUES ($1) ON CONFLICT DO NOTHING", &[&email])? == 1 {
            emails.enqueue_in(&mut transaction, email)?;
            webhooks.enqueue_in(&mut transaction, customer, email)?;
        }
        transaction.commit()?;
    }
    Ok(())
}
