//! Tells a queue that is empty from a name that is mistyped. Queues need no creating, so every name is valid.

use anyhow::{Result, bail};
use pgwake::{Broker, TaskId};

use crate::output;

/// Fails if nothing is known of the queue.
pub fn require(broker: &Broker, queue: &str) -> Result<()> {
    if !broker.knows_queue(queue)? {
        let hint = if queue.parse::<TaskId>().is_ok() { "this takes a queue's name, not a task's id; " } else { "" };
        bail!("nothing is known of queue {queue:?}; {hint}`pgwake stats` lists the queues");
    }
    Ok(())
}

/// Says so if nothing is known of the queue. It is for commands that may rightly come before the queue's first task.
pub fn remark(broker: &Broker, queue: &str) -> pgwake::Result<()> {
    if !broker.knows_queue(queue)? {
        output::say(format_args!("nothing is known of queue {queue:?} so far"));
    }
    Ok(())
}
