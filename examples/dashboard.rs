//! Serves the dashboard from a service, beside a made-up workload that keeps every page busy.
//!
//! `./dev dashboard`, or `cargo run --features local,web --example dashboard`

use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use pgwake::{
    Backoff, Batch, Broker, Dashboard, Failure, Limits, LocalServer, NewGroup, NewTask, Schedule, Task, TenantLimits,
    Worker,
};

const TENANTS: [&str; 4] = ["acme", "globex", "initech", "umbrella"];
const SECOND: Duration = Duration::from_secs(1);

fn main() -> Result<()> {
    // A real service passes the URL of its own database instead.
    let server = LocalServer::temporary()?;
    let database = Broker::builder(server.url());
    let broker = database.clone().connect()?;
    broker.migrate()?;

    let dashboard = Dashboard::builder(database).listen("127.0.0.1:0").start()?;
    println!("{}", dashboard.link());
    if std::env::args().any(|argument| argument == "--open") {
        let opener = if cfg!(target_os = "macos") { "open" } else { "xdg-open" };
        // Without a desktop, the printed link is all that there is.
        drop(Command::new(opener).arg(dashboard.link()).spawn());
    }

    configure(&broker)?;
    let _workers = start_workers(&broker)?;
    let start = Instant::now();
    for second in 0.. {
        produce(&broker, second)?;
        sleep((SECOND * (second + 1)).saturating_sub(start.elapsed()));
    }
    Ok(())
}

fn configure(broker: &Broker) -> Result<()> {
    let (webhooks, reports) = (broker.queue("webhooks")?, broker.queue("reports")?);
    webhooks.set_limits(Limits::new().rate(12, SECOND).tenant_concurrency(3))?;
    webhooks.set_tenant_limits("acme", TenantLimits::new().weight(2))?;
    broker.queue("newsletters")?.pause()?;
    for (name, seconds) in [("refresh exchange rates", 30), ("usage report", 3600), ("delete old uploads", 86_400)] {
        let task = NewTask::new(name).job_name("build_report");
        broker.set_schedule(name, Schedule::every(SECOND * seconds), reports.envelope(task))?;
    }
    Ok(())
}

fn start_workers(broker: &Broker) -> Result<[Worker; 2]> {
    let queue = |name| Ok::<_, pgwake::Error>(broker.queue(name)?.with_retry_backoff(Backoff::fixed(SECOND * 8)));
    let general = Worker::pool()
        .label("api 4.12.0")
        .threads(24)
        .queue(&queue("emails")?, |task: &Task| match task.id().get() % 151 {
            0 => Err(format!("SMTP 550: mailbox user{}@example.com is unavailable", task.id()).into()),
            _ => work(150..700),
        })
        .queue(&queue("webhooks")?, |task: &Task| match (task.tenant(), task.id().get() % 11) {
            (Some("initech"), 0) => {
                Err(format!("POST /hooks/orders timed out after {} ms", fastrand::u32(5000..5100)).into())
            }
            _ => work(200..800),
        })
        .queue(&broker.keyed_queue("orders")?, |_: &Batch| work(10..60))
        .queue(&queue("reports")?, |_: &Task| work(500..3000));
    let heavy = Worker::pool()
        .label("media 2.3.1")
        .threads(12)
        .queue(&queue("thumbnails")?, |task: &Task| match task.id().get() % 173 {
            0 => Err(Failure::permanent("cannot decode the image\n\nCaused by:\n    unexpected end of file")),
            _ => work(600..1600),
        })
        .queue(&queue("imports")?, |task: &Task| {
            (1..=8).try_for_each(|step| {
                task.report_progress(step * 1250, "rows");
                work(300..900)
            })
        });
    Ok([general.start()?, heavy.start()?])
}

fn work(milliseconds: std::ops::Range<u64>) -> Result<(), Failure> {
    sleep(Duration::from_millis(fastrand::u64(milliseconds)));
    Ok(())
}

/// Enqueues one second's tasks. The load comes in waves, so that backlogs build up and drain.
fn produce(broker: &Broker, second: u32) -> Result<()> {
    let wave =
        |mean: f64, period: f64| 0..(mean * (1.0 + 0.6 * (f64::from(second) / period).sin()) + fastrand::f64()) as u32;
    broker.queue("emails")?.enqueue_many(wave(14.0, 55.0).map(|_| {
        let user = fastrand::u32(1..90_000);
        let payload =
            format!(r#"{{"to":"user{user}@example.com","template":"receipt","data":{{"total":49.9,"paid":true}}}}"#);
        let task =
            NewTask::new(payload).max_attempts(3).header("traceparent", format!("00-{:032x}-01", fastrand::u128(..)));
        if user % 40 == 0 { task.job_name("send_reminder").delay(SECOND * 600) } else { task.job_name("send_receipt") }
    }))?;
    broker.queue("webhooks")?.enqueue_many(wave(9.0, 30.0).map(|_| {
        let payload = format!(r#"{{"event":"order.paid","order":{}}}"#, fastrand::u32(10_000..99_999));
        NewTask::new(payload).job_name("deliver").tenant(TENANTS[fastrand::usize(..TENANTS.len())]).max_attempts(3)
    }))?;
    let image = || NewTask::new(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\x02\x80\0\0\x01\xe0\x08\x06").job_name("resize");
    broker.queue("thumbnails")?.enqueue_many(wave(6.0, 20.0).map(|_| image()))?;
    let order = |_| (format!("customer-{}", fastrand::u8(..50)), NewTask::new("paid").job_name("update_ledger"));
    broker.keyed_queue("orders")?.enqueue_many(wave(4.0, 80.0).map(order))?;
    if second.is_multiple_of(60) {
        let imports = broker.queue("imports")?;
        let part = |part| imports.envelope(NewTask::new(format!("catalog-{part}.csv")).job_name("import_csv"));
        let summary = broker.queue("reports")?.envelope(NewTask::new("import summary").job_name("build_report"));
        let group = NewGroup::new().name(format!("catalog import {}", second / 60 + 1));
        broker.enqueue_group(group.members((1..=24).map(part)).follower(summary))?;
    }
    Ok(())
}
