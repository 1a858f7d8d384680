//! Carries a trace context from the enqueue, in a header, into a `tracing` span around the handler.
//!
//! With OpenTelemetry, inject and extract the same header with its `TraceContextPropagator`.

use std::cell::RefCell;

use pgwake::{Broker, LocalServer, NewTask, Task, Worker};

thread_local! {
    /// The W3C trace context of the request that this thread is serving.
    static TRACE: RefCell<Option<String>> = const { RefCell::new(None) };
}

fn main() -> pgwake::Result<()> {
    tracing_subscriber::fmt().with_ansi(false).without_time().init();
    let server = LocalServer::temporary()?;
    let broker = Broker::builder(server.url())
        .on_enqueue(|_| TRACE.with_borrow(|trace| trace.clone().map(|trace| ("traceparent", trace))))
        .connect()?;
    broker.migrate()?;
    let emails = broker.queue("emails")?;

    // A web service would take this from the request.
    let traceparent = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";
    TRACE.set(Some(traceparent.into()));
    tracing::info_span!("request", traceparent).in_scope(|| {
        tracing::info!("enqueueing");
        emails.enqueue(NewTask::new("ann@example.com").job_name("welcome"))
    })?;

    Worker::pool()
        .around(|call| {
            let task = call.messages()[0];
            let span = tracing::info_span!(
                "job",
                queue = call.queue(),
                name = task.job_name(),
                attempt = task.attempt(),
                traceparent = task.header("traceparent"),
            );
            span.in_scope(|| call.run().inspect_err(|failure| tracing::warn!(error = failure.message(), "failed")))
        })
        .queue(&emails, |task: &Task| {
            tracing::info!(to = std::str::from_utf8(task.payload())?, "mailing");
            Ok(())
        })
        .run_until_empty()?;
    Ok(())
}
