//! Draws the charts of the benchmark page from the CSV files beside them, in `docs/benchmarks`.

use std::path::{Path, PathBuf};

const BLUE: &str = "#0b62d6";
const GREY: &str = "#8a8f98";
const ORANGE: &str = "#d9730d";

/// The plotting area of each chart.
const LEFT: f64 = 70.0;
const RIGHT: f64 = 650.0;
const TOP: f64 = 50.0;
const BOTTOM: f64 = 290.0;

pub fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("docs/benchmarks").join(name)
}

/// The rows of a CSV file that needs no quoting, without its header.
fn rows(name: &str) -> Vec<Vec<String>> {
    let text = std::fs::read_to_string(path(name)).unwrap();
    text.lines().skip(1).map(|line| line.split(',').map(String::from).collect()).collect()
}

fn number(cell: &str) -> f64 {
    cell.parse().unwrap()
}

/// Where `value` falls from `start` to `end`, on a scale from `low` to `high`.
fn place(value: f64, (low, high): (f64, f64), (start, end): (f64, f64)) -> f64 {
    start + (value - low) / (high - low) * (end - start)
}

struct Chart(Vec<String>);

impl Chart {
    fn new(title: &str) -> Self {
        Self(vec![format!(r#"<text x="20" y="26" font-size="15" font-weight="bold">{title}</text>"#)])
    }

    fn text(&mut self, (x, y): (f64, f64), anchor: &str, colour: &str, text: impl std::fmt::Display) {
        self.0.push(format!(r#"<text x="{x:.0}" y="{y:.0}" text-anchor="{anchor}" fill="{colour}">{text}</text>"#));
    }

    fn line(&mut self, points: impl IntoIterator<Item = (f64, f64)>, colour: &str) {
        let points = Vec::from_iter(points.into_iter().map(|(x, y)| format!("{x:.0},{y:.0}"))).join(" ");
        self.0.push(format!(r#"<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="1.5"/>"#));
    }

    fn save(self, name: &str) {
        let open =
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 340" font-family="sans-serif" font-size="12">"#;
        let paper = r#"<rect width="720" height="340" fill="white"/>"#;
        std::fs::write(path(name), format!("{open}\n{paper}\n{}\n</svg>\n", self.0.join("\n"))).unwrap();
    }
}

fn waiting() {
    let mut chart = Chart::new("Pickup time against idle load, for 1, 20 and 150 waiting threads");
    let x = |load: f64| place(load.log10(), (-2.0, 3.0), (LEFT, RIGHT));
    let y = |ms: f64| place(ms.log10(), (0.0, 3.3), (BOTTOM, TOP));
    for load in [0.01, 0.1, 1.0, 10.0, 100.0, 1000.0] {
        chart.line([(x(load), TOP), (x(load), BOTTOM)], "#e4e6ea");
        chart.text((x(load), BOTTOM + 16.0), "middle", "black", load);
    }
    for ms in [1.0, 10.0, 100.0, 1000.0] {
        chart.line([(LEFT, y(ms)), (RIGHT, y(ms))], "#e4e6ea");
        chart.text((LEFT - 6.0, y(ms) + 4.0), "end", "black", format_args!("{ms} ms"));
    }
    chart.text((360.0, BOTTOM + 36.0), "middle", "black", "statements a second while idle");
    let rows = rows("waiting.csv");
    for (way, label, colour) in
        [("Listening", "listening", BLUE), ("Backoff", "backoff", ORANGE), ("Loop", "a 200 ms loop", GREY)]
    {
        let points =
            Vec::from_iter(rows.iter().filter(|row| row[0] == way).map(|row| (x(number(&row[3])), y(number(&row[2])))));
        chart.line(points.clone(), colour);
        chart
            .0
            .extend(points.iter().map(|(x, y)| format!(r#"<circle cx="{x:.0}" cy="{y:.0}" r="4" fill="{colour}"/>"#)));
        chart.text((points[0].0 + 18.0, points[0].1 - 6.0), "start", colour, label);
    }
    chart.save("waiting.svg");
}

fn pollers() {
    let mut chart = Chart::new("Pollers following a burst, over a link with 5 ms of delay");
    let rows = rows("pollers.csv");
    let most = |column: usize| rows.iter().map(|row| number(&row[column])).fold(1.0, f64::max);
    let x = |row: &[String]| place(number(&row[0]), (0.0, most(0)), (LEFT, RIGHT));
    for (column, name, colour, edge, anchor) in
        [(2, "backlog", GREY, LEFT - 6.0, "end"), (3, "pollers", BLUE, RIGHT + 6.0, "start")]
    {
        let y = |value: f64| place(value, (0.0, most(column)), (BOTTOM, TOP + 20.0));
        chart.line(rows.iter().map(|row| (x(row), y(number(&row[column])))), colour);
        chart.text((edge, TOP), anchor, colour, name);
        [0.0, most(column)].into_iter().for_each(|value| chart.text((edge, y(value) + 4.0), anchor, colour, value));
    }
    for phase in rows.chunk_by(|a, b| a[1] == b[1]) {
        chart.line([(x(&phase[0]), BOTTOM), (x(&phase[0]), BOTTOM + 34.0)], "#e4e6ea");
        chart.text((x(&phase[0]) + 4.0, BOTTOM + 16.0), "start", "black", &phase[0][1]);
        chart.text((x(&phase[0]) + 4.0, BOTTOM + 32.0), "start", GREY, format_args!("{:.1} s", number(&phase[0][0])));
    }
    chart.save("pollers.svg");
}

fn peers() {
    let mut chart = Chart::new("Tasks a second, beside the strongest peers");
    let (rows, mut y) = (rows("peers.csv"), TOP);
    let most = rows.iter().map(|row| number(&row[2])).fold(1.0, f64::max);
    for workload in rows.chunk_by(|a, b| a[0] == b[0]) {
        chart.text((20.0, y + 14.0), "start", "black", &workload[0][0]);
        for row in workload {
            let (width, colour) = (number(&row[2]) / most * 360.0, if row[1] == "pgwake" { BLUE } else { GREY });
            chart.text((294.0, y + 14.0), "end", colour, &row[1]);
            chart.0.push(format!(r#"<rect x="300" y="{y}" width="{width:.0}" height="19" fill="{colour}"/>"#));
            chart.text((306.0 + width, y + 14.0), "start", "black", &row[2]);
            y += 25.0;
        }
        y += 20.0;
    }
    chart.save("peers.svg");
}

pub fn draw() {
    waiting();
    pollers();
    peers();
}
