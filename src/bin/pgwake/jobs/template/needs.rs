//! Which columns a command names, so that inputs can be checked before any job starts.

use anyhow::{Result, bail, ensure};

use super::Template;
use super::path::Part;
use super::placeholder::Placeholder;

pub struct Needs {
    /// The highest column that the command names by its number, or 0.
    pub width: usize,
    names: Vec<String>,
    /// What stands in the braces that were taken to be the command's own.
    kept: Vec<String>,
}

impl Template {
    pub fn needs(&self) -> Needs {
        let mut needs = Needs { width: 0, names: Vec::new(), kept: Vec::new() };
        for placeholder in self.placeholders() {
            match placeholder {
                Placeholder::Column(number, _) => needs.width = needs.width.max(*number),
                Placeholder::Named(name, _) => needs.names.push(name.clone()),
                _ => {}
            }
        }
        for (text, replaced) in self.words.iter().map(super::Word::text_and_placeholders) {
            // `${name}` is a shell's variable, and `\{name}` was escaped on purpose.
            let opens = |&at: &usize| {
                text[at] == b'{' && !matches!(text[..at].last(), Some(b'$' | b'\\')) && !replaced.contains(&at)
            };
            for rest in (0..text.len()).filter(opens).map(|at| &text[at + 1..]) {
                let inside = rest.iter().position(|byte| b"{}".contains(byte)).map(|end| &rest[..end]);
                needs.kept.extend(inside.map(|inside| String::from_utf8_lossy(inside).into_owned()));
            }
        }
        needs
    }
}

impl Needs {
    /// Fails unless each name in the command is that of exactly one column, and each column in braces is replaced.
    pub fn check_header(&self, header: &[String]) -> Result<()> {
        for name in &self.names {
            match header.iter().filter(|column| *column == name).count() {
                0 => bail!(
                    "the command has {{{name}}}, but the header has only {header:?}; check the spelling, and that no title is above it"
                ),
                count => ensure!(count == 1, "{count} columns are named {name:?}; rename one, or use its number"),
            }
        }
        for (name, number) in header.iter().zip(1..).filter(|(name, _)| !name.is_empty()) {
            ensure!(
                !self.kept.iter().any(|kept| kept == name || Part::split_off(kept).0 == name),
                "{{{name}}} would stay text, as it is in a program's code or has a sign that a placeholder cannot; \
                 pass {{{number}}} as an argument, or put a space in braces that are the program's own"
            );
            // A column named 2024 cannot be told from column number 2024.
            ensure!(
                name.parse() != Ok(self.width) || self.width <= header.len(),
                "{{{name}}} stands for the column with that number; write {{{number}}} for the one with that name"
            );
        }
        Ok(())
    }
}
