//! Draws the chart of the benchmark page from the CSV file beside it, in `docs/benchmarks`.

use std::path::{Path, PathBuf};

const BLUE: &str = "#0b62d6";
const GREY: &str = "#8a8f98";

const TOP: f64 = 50.0;

fn path(name: &str) -> PathBuf {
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

struct Chart(Vec<String>);

impl Chart {
    fn new(title: &str) -> Self {
        Self(vec![format!(r#"<text x="20" y="26" font-size="15" font-weight="bold">{title}</text>"#)])
    }

    fn text(&mut self, (x, y): (f64, f64), anchor: &str, colour: &str, text: impl std::fmt::Display) {
        self.0.push(format!(r#"<text x="{x:.0}" y="{y:.0}" text-anchor="{anchor}" fill="{colour}">{text}</text>"#));
    }

    fn save(self, name: &str) {
        let open =
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 340" font-family="sans-serif" font-size="12">"#;
        let paper = r#"<rect width="720" height="340" fill="white"/>"#;
        std::fs::write(path(name), format!("{open}\n{paper}\n{}\n</svg>\n", self.0.join("\n"))).unwrap();
    }
}

pub fn draw() {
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
