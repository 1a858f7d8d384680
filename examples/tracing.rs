//! Carries a trace context from the enqueue, in a header, into a `tracing` span around the handler.
//!
//! With OpenTelemetry, inject and extract the same header with its `TraceContextPropagator`.

use pgwake::{LocalServer, NewTask, Task, Worker};

fn main() -> pgwake::Result<()> {
    tracing_subscriber::fmt().with_ansi(false).without_time().init();
    let emails = LocalServer::isolated_broker()?.queue("emails")?;

    // A web service would take this W3C trace context from the request that it is serving.
    let traceparent = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";
    tracing::info_span!("request", traceparent).in_scope(|| {
        tracing::info!("enqueueing");
        emails.enqueue(NewTask::new("ann@example.com").job_name("welcome").header("traceparent", traceparent))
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
