//! `/metrics`, in Prometheus's text format. The only labels are the queue, the job name and fixed words.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};

use super::http::Response;
use super::status::Status;
use crate::{Broker, Histogram, JobMetrics, QueueInfo, Result, TaskCounts};

/// Queue names may be made from data, so these bound the number of series. What is left out is counted.
const MAX_QUEUES: usize = 1000;
const MAX_JOBS: usize = 5000;

/// A metric's name, its help text, and how to read it.
type Metric<T, V> = (&'static str, &'static str, fn(&T) -> V);

#[rustfmt::skip]
const GAUGES: [Metric<QueueInfo, f64>; 7] = [
    ("queue_ready_tasks", "Tasks that are ready. An estimate on long queues.", |queue| queue.stats().backlog() as f64),
    ("queue_running_tasks", "Tasks that are held under a lease.", |queue| queue.running() as f64),
    ("queue_scheduled_tasks", "Tasks that wait for a delay, a retry or a group.", |queue| queue.scheduled() as f64),
    ("queue_dead_tasks", "Dead tasks that are stored.", |queue| queue.dead() as f64),
    ("queue_backlog_age_seconds", "How long the oldest ready task has waited.", |queue| queue.stats().backlog_age().as_secs_f64()),
    ("queue_unserved", "1 if tasks or messages are ready, and nothing serves their kind.", |queue| u8::from(queue.is_unserved()).into()),
    ("queue_paused", "1 if the queue is paused.", |queue| u8::from(queue.is_paused()).into()),
];

const COUNTERS: [Metric<TaskCounts, u64>; 4] = [
    ("tasks_done_total", "Tasks that were acked.", TaskCounts::done),
    ("attempts_failed_total", "Attempts that failed or whose lease ran out.", TaskCounts::failed),
    ("tasks_dead_total", "Tasks that died.", TaskCounts::dead),
    ("tasks_expired_total", "Tasks that expired.", TaskCounts::expired),
];

/// A database that is down gives `pgwake_up 0`, so that an alert can tell it from a dashboard that is down.
pub(super) fn respond(broker: &Broker) -> Response {
    let collected = collect(broker).inspect_err(|error| log::warn!("cannot serve metrics: {error}"));
    let is_up = collected.is_ok();
    let mut text = collected.unwrap_or_default();
    text.gauge("up", "1 if the database answered this scrape.", u8::from(is_up));
    Response::new(Status::Ok, "text/plain; version=0.0.4; charset=utf-8", text.0)
}

fn collect(broker: &Broker) -> Result<Exposition> {
    let (mut queues, mut jobs, workers) = (broker.overview()?, broker.metric_totals()?, broker.workers()?);
    let mut text = Exposition::default();
    let mut by_queue = BTreeMap::<_, Vec<_>>::new();
    jobs.iter().for_each(|job| by_queue.entry(job.queue()).or_default().push(job));
    let omitted_queues = queues.len().max(by_queue.len()).saturating_sub(MAX_QUEUES);
    let by_queue = Vec::from_iter(by_queue.into_iter().take(MAX_QUEUES));
    text.histograms("task_wait_seconds", "Time from coming due to being claimed.", &by_queue, JobMetrics::wait_time);
    text.histograms("task_run_seconds", "Time from the claim to the ack or failure.", &by_queue, JobMetrics::run_time);

    text.gauge("omitted_queues", "Queues left out to bound the number of series.", omitted_queues);
    text.gauge("omitted_jobs", "Jobs left out to bound the number of series.", jobs.len().saturating_sub(MAX_JOBS));
    queues.truncate(MAX_QUEUES);
    jobs.truncate(MAX_JOBS);
    for (name, help, read) in GAUGES {
        text.family(name, "gauge", help);
        queues.iter().for_each(|queue| text.sample(name, &label("queue", queue.name()), read(queue)));
    }
    for (name, help, read) in COUNTERS {
        text.family(name, "counter", help);
        for job in &jobs {
            // Prometheus itself sets the label `job`.
            let labels =
                format!("{},{}", label("queue", job.queue()), label("job_name", job.job_name().unwrap_or_default()));
            text.sample(name, &labels, read(&job.counts()));
        }
    }

    let (alive, dead): (Vec<_>, Vec<_>) = workers.iter().partition(|worker| worker.is_alive());
    let mut serving = BTreeMap::<&str, u64>::new();
    alive.iter().flat_map(|worker| worker.queues()).for_each(|queue| *serving.entry(queue).or_default() += 1);
    text.family("queue_workers", "gauge", "Live workers that serve the queue.");
    for queue in &queues {
        text.sample("queue_workers", &label("queue", queue.name()), serving.get(queue.name()).unwrap_or(&0));
    }
    text.family("workers", "gauge", "Workers, by whether they sent a heartbeat in the last minute.");
    text.sample("workers", &label("state", "alive"), alive.len());
    text.sample("workers", &label("state", "dead"), dead.len());
    text.gauge(
        "worker_threads",
        "Threads of live workers.",
        alive.iter().map(|worker| worker.threads()).sum::<usize>(),
    );
    let busy: usize = alive.iter().map(|worker| worker.busy_threads()).sum();
    text.gauge("worker_busy_threads", "Threads of live workers that are running a handler.", busy);
    Ok(text)
}

fn label(name: &str, value: &str) -> String {
    format!("{name}=\"{}\"", value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"))
}

#[derive(Default)]
struct Exposition(String);

impl Exposition {
    fn family(&mut self, name: &str, kind: &str, help: &str) {
        _ = writeln!(self.0, "# HELP pgwake_{name} {help}\n# TYPE pgwake_{name} {kind}");
    }

    fn sample(&mut self, name: &str, labels: &str, value: impl Display) {
        _ = writeln!(self.0, "pgwake_{name}{{{labels}}} {value}");
    }

    fn gauge(&mut self, name: &str, help: &str, value: impl Display) {
        self.family(name, "gauge", help);
        _ = writeln!(self.0, "pgwake_{name} {value}");
    }

    /// Adds up each queue's jobs, because 22 series for each job would be too many.
    fn histograms(
        &mut self,
        name: &str,
        help: &str,
        queues: &[(&str, Vec<&JobMetrics>)],
        read: fn(&JobMetrics) -> &Histogram,
    ) {
        self.family(name, "histogram", help);
        let [bucket_name, sum_name, count_name] = ["bucket", "sum", "count"].map(|part| format!("{name}_{part}"));
        for (queue, jobs) in queues {
            let (queue, mut count) = (label("queue", queue), 0);
            let mut buckets = Vec::from_iter(jobs.iter().map(|job| read(job).buckets()));
            while let Some((bound, added)) =
                buckets.iter_mut().filter_map(Iterator::next).reduce(|a, b| (a.0, a.1 + b.1))
            {
                count += added;
                let bound = bound.map_or("+Inf".into(), |bound| bound.as_secs_f64().to_string());
                self.sample(&bucket_name, &format!("{queue},le=\"{bound}\""), count);
            }
            // Adding in another order changes a sum's last digits, and Prometheus would take a fall for a reset.
            let sum: f64 = jobs.iter().map(|job| read(job).sum().as_secs_f64()).sum();
            self.sample(&sum_name, &queue, format_args!("{sum:.3}"));
            self.sample(&count_name, &queue, count);
        }
    }
}
