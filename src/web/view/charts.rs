//! The charts of throughput, backlog and age, as inline SVG.

use std::time::{Duration, SystemTime};

use maud::{Markup, html};

use crate::web::context::Context;
use crate::web::format;
use crate::web::problem::Problem;
use crate::{Series, SeriesPoint};

const RANGES: [(&str, Duration); 4] = [
    ("15m", Duration::from_secs(900)),
    ("1h", Duration::from_secs(3600)),
    ("24h", Duration::from_secs(86_400)),
    ("7d", Duration::from_secs(7 * 86_400)),
];

/// A chart is about 350 pixels wide, so longer series are merged down to this many points.
const MAX_POINTS: usize = 100;

/// The top of an age axis, in seconds. Half of each is a round duration too.
const AGE_SCALES: [f64; 14] =
    [1.0, 2.0, 4.0, 10.0, 30.0, 60.0, 120.0, 240.0, 600.0, 1800.0, 3600.0, 7200.0, 21_600.0, 43_200.0];

struct Line {
    name: &'static str,
    class: &'static str,
    /// `None` is a gap, in which nothing was sampled.
    values: Vec<Option<f64>>,
    now: Option<f64>,
}

#[derive(Clone, Copy)]
enum Unit {
    PerSecond,
    Tasks,
    Seconds,
}

/// The three charts of one queue or of all, over the range that the URL chooses.
pub(in crate::web) fn section(context: &Context<'_>, queue: Option<&str>) -> Result<Markup, Problem> {
    let chosen = context.params.get("range").unwrap_or(RANGES[0].0);
    let range = RANGES.into_iter().find(|(name, _)| *name == chosen);
    let (chosen, span) = range.ok_or_else(|| Problem::bad_request("range must be 15m, 1h, 24h or 7d"))?;
    let series = context.broker.series(queue, span)?;
    // A longer range has only peaks, so the figures for now always come from the finest series.
    let finest = if span == RANGES[0].1 { series.clone() } else { context.broker.series(queue, RANGES[0].1)? };
    let now = ended(&finest).last();
    let chunks = merge(if span == RANGES[0].1 { ended(&series) } else { series.points() });
    let times = Vec::from_iter(chunks.iter().filter_map(|chunk| chunk.first()).map(SeriesPoint::at));
    let end = finest.points().last().map_or_else(SystemTime::now, |point| point.at() + finest.step());
    let rate = |name, class, read: fn(&SeriesPoint) -> u64| {
        // The last interval has not ended, so its count is spread over the time that has passed.
        let seconds = |point: &SeriesPoint| {
            end.duration_since(point.at()).unwrap_or_default().clamp(finest.step(), series.step()).as_secs_f64()
        };
        let values = chunks
            .iter()
            .map(|chunk| Some(chunk.iter().map(read).sum::<u64>() as f64 / chunk.iter().map(seconds).sum::<f64>()));
        Line {
            name,
            class,
            values: values.collect(),
            now: now.map(|point| read(point) as f64 / finest.step().as_secs_f64()),
        }
    };
    let peak = |name, class, read: fn(&SeriesPoint) -> Option<f64>| Line {
        name,
        class,
        values: chunks.iter().map(|chunk| chunk.iter().filter_map(read).reduce(f64::max)).collect(),
        now: finest.points().last().and_then(read),
    };
    let throughput =
        [rate("done", "done", |point| point.counts().done()), rate("failed", "dead", |point| point.counts().failed())];
    let backlog = [
        peak("ready", "ready", |point| Some(point.backlog()? as f64)),
        peak("running", "running", |point| Some(point.running()? as f64)),
    ];
    let age = [peak("oldest", "warning", |point| Some(point.backlog_age()?.as_secs_f64()))];
    Ok(html! {
        section #charts {
            .heading {
                h2 { "Activity" }
                nav .segments aria-label="Range of the charts" {
                    @for (name, _) in RANGES {
                        a href=(context.here.clone().with("range", name)) aria-current=[(name == chosen).then_some("true")] { (name) }
                    }
                }
            }
            .charts {
                (chart("Throughput", Unit::PerSecond, &throughput, &times, span))
                (chart("Backlog", Unit::Tasks, &backlog, &times, span))
                (chart("Age", Unit::Seconds, &age, &times, span))
            }
        }
    })
}

/// Leaves out the last interval, which has not ended and would look like a drop.
fn ended(series: &Series) -> &[SeriesPoint] {
    series.points().split_last().map_or(&[], |(_, ended)| ended)
}

fn merge(points: &[SeriesPoint]) -> Vec<&[SeriesPoint]> {
    points.rchunks(points.len().div_ceil(MAX_POINTS).max(1)).rev().collect()
}

fn chart(title: &str, unit: Unit, lines: &[Line], times: &[SystemTime], span: Duration) -> Markup {
    let highest = lines.iter().flat_map(|line| line.values.iter().flatten().copied()).fold(0.0, f64::max);
    let top = unit.axis_top(highest);
    let text = |value: Option<&Option<f64>>| value.copied().flatten().map_or("–".into(), |value| unit.text(value));
    let width = times.len().max(2) - 1;
    html! {
        figure .card.chart {
            figcaption {
                h3 { (title) }
                @for line in lines { span class={ "legend " (line.class) } { (line.name) " " strong { (text(Some(&line.now))) } } }
            }
            .plot {
                .y-axis aria-hidden="true" { span { (unit.text(top)) } span { (unit.text(top / 2.0)) } span { "0" } }
                svg viewBox={ "0 0 " (width) " 100" } preserveAspectRatio="none" role="img"
                    aria-label={ (title) ", at most " (unit.text(highest)) } {
                    path .grid d={ "M0 0H" (width) "M0 50H" (width) "M0 100H" (width) } {}
                    @for line in lines {
                        @let (stroke, area) = paths(&line.values, top);
                        g class=(line.class) { path .area d=(area) {} path .line d=(stroke) {} }
                    }
                    @for (index, &time) in times.iter().enumerate() {
                        rect x=(index as f64 - 0.5) y="0" width="1" height="100" {
                            title { (format::utc(time)) @for line in lines { "\n" (line.name) ": " (text(line.values.get(index))) } }
                        }
                    }
                }
                .x-axis aria-hidden="true" {
                    span { (format::duration(span)) " ago" } @if !matches!(unit, Unit::PerSecond) { span { "sampled peaks" } } span { "now" }
                }
            }
        }
    }
}

/// The path of a line, and that of the area under it. Both break at gaps.
fn paths(values: &[Option<f64>], top: f64) -> (String, String) {
    let (mut stroke, mut area, mut x) = (String::new(), String::new(), 0);
    for run in values.split(Option::is_none) {
        let points = run.iter().flatten().zip(x..).map(|(value, x)| format!("{x} {:.1}", 100.0 - value / top * 100.0));
        let points = Vec::from_iter(points).join("L");
        if !run.is_empty() {
            // With round caps, `h0` draws a lone point as a dot.
            stroke += &format!("M{points}h0");
            area += &format!("M{x} 100L{points}V100Z");
        }
        x += run.len() + 1;
    }
    (stroke, area)
}

impl Unit {
    fn text(self, value: f64) -> String {
        match self {
            Self::PerSecond => format!("{}/s", format::compact(value)),
            Self::Tasks => format::compact(value),
            Self::Seconds => format::duration(Duration::try_from_secs_f64(value).unwrap_or_default()),
        }
    }

    /// A round number that is at least `highest`.
    fn axis_top(self, highest: f64) -> f64 {
        let round = |value: f64| {
            let power = 10_f64.powf(value.log10().floor());
            [1.0, 2.0, 4.0, 6.0, 8.0]
                .into_iter()
                .map(|step| step * power)
                .find(|&top| top >= value)
                .unwrap_or(10.0 * power)
        };
        match self {
            Self::PerSecond if highest == 0.0 => 1.0,
            Self::PerSecond => round(highest.max(0.02)),
            Self::Tasks => round(highest.max(2.0)),
            Self::Seconds => AGE_SCALES
                .into_iter()
                .find(|&top| top >= highest)
                .unwrap_or_else(|| round(highest / 86_400.0) * 86_400.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_breaks_where_nothing_was_sampled() {
        let (stroke, area) = paths(&[None, Some(0.0), Some(5.0), None, Some(10.0)], 10.0);
        assert_eq!(stroke, "M1 100.0L2 50.0h0M4 0.0h0");
        assert_eq!(area, "M1 100L1 100.0L2 50.0V100ZM4 100L4 0.0V100Z");
    }
}
