//! The table and the JSON of `pgwake stats --jobs`.

use std::time::{Duration, SystemTime};

use console::Alignment::{Left, Right};
use pgwake::{Histogram, JobMetrics};
use serde_json::{Value, json};

use crate::output::table::Table;
use crate::output::text;
use crate::time;

pub fn object(job: &JobMetrics, now: SystemTime) -> Value {
    let counts = job.counts();
    json!({
        "time": time::utc(now),
        "queue": job.queue(),
        "job": job.job_name(),
        "done": counts.done(),
        "failed": counts.failed(),
        "dead": counts.dead(),
        "expired": counts.expired(),
        "wait": histogram_object(job.wait_time()),
        "run": histogram_object(job.run_time()),
    })
}

fn histogram_object(histogram: &Histogram) -> Value {
    let seconds = |span: Option<Duration>| span.map(|span| span.as_secs_f64());
    let bucket = |(bound, count)| json!({ "under_seconds": seconds(bound), "count": count });
    json!({
        "count": histogram.count(),
        "sum_seconds": histogram.sum().as_secs_f64(),
        "p50_seconds": seconds(histogram.quantile(0.5)),
        "p99_seconds": seconds(histogram.quantile(0.99)),
        "buckets": Value::from_iter(histogram.buckets().map(bucket)),
    })
}

pub fn table(jobs: &[JobMetrics]) -> String {
    let quantile = |histogram: &Histogram, fraction| match histogram.quantile(fraction) {
        None => "-".into(),
        Some(span) if span.as_secs() == 0 => format!("~{}ms", span.as_micros().div_ceil(1000)),
        Some(span) => format!("~{}", time::brief(span)),
    };
    let row = |job: &JobMetrics| {
        let counts = job.counts();
        [
            text::line(job.queue()),
            text::line(job.job_name().unwrap_or("-")),
            text::count(counts.done()),
            text::count(counts.failed()),
            text::count(counts.dead()),
            text::count(counts.expired()),
            quantile(job.wait_time(), 0.5),
            quantile(job.wait_time(), 0.99),
            quantile(job.run_time(), 0.5),
            quantile(job.run_time(), 0.99),
        ]
    };
    let mut table = Table::new([
        ("QUEUE", Left),
        ("JOB", Left),
        ("DONE", Right),
        ("FAILED", Right),
        ("DEAD", Right),
        ("EXPIRED", Right),
        ("WAIT P50", Right),
        ("WAIT P99", Right),
        ("RUN P50", Right),
        ("RUN P99", Right),
    ]);
    table.render(&Vec::from_iter(jobs.iter().map(row)))
}
