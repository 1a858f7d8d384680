//! Aligned columns, which can be printed a page at a time.

use console::{Alignment, measure_text_width, pad_str, style};

pub struct Table<const N: usize> {
    columns: [(&'static str, Alignment); N],
    widths: [usize; N],
    hidden: [bool; N],
    has_heading: bool,
}

impl<const N: usize> Table<N> {
    pub fn new(columns: [(&'static str, Alignment); N]) -> Self {
        Self { columns, widths: columns.map(|(title, _)| title.len()), hidden: [false; N], has_heading: false }
    }

    /// Leaves out the column with this title.
    pub fn without(mut self, title: &str) -> Self {
        self.hidden = std::array::from_fn(|index| self.hidden[index] || self.columns[index].0 == title);
        self
    }

    /// The next rows, after the heading if they are the first. Columns only ever widen.
    pub fn render(&mut self, rows: &[[String; N]]) -> String {
        for row in rows {
            for (width, cell) in self.widths.iter_mut().zip(row) {
                *width = measure_text_width(cell).max(*width);
            }
        }
        let mut text = String::new();
        if !std::mem::replace(&mut self.has_heading, true) {
            text = format!("{}\n", style(self.line(&self.columns.map(|(title, _)| title.into()))).bold());
        }
        text.extend(rows.iter().map(|row| self.line(row) + "\n"));
        text
    }

    fn line(&self, row: &[String; N]) -> String {
        let shown = (0..N).filter(|&index| !self.hidden[index]);
        let cells = shown.map(|index| pad_str(&row[index], self.widths[index], self.columns[index].1, None));
        Vec::from_iter(cells).join("  ").trim_end().into()
    }
}
