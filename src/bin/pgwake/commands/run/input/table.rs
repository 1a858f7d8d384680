//! Reads a table to its end, as CSV or as lines that `--colsep` splits.

use std::fs::File;

use anyhow::{Context, Result, anyhow, ensure};
use regex_lite::Regex;

use super::checker::Checker;
use super::{InputOptions, spreadsheet};
use crate::input::records::Records;
use crate::jobs::template::Needs;

/// The value of `--colsep`.
#[derive(Clone)]
pub enum Separator {
    Character(char),
    Pattern(Regex),
}

impl Separator {
    /// One character stands for itself, even `|` or `.`. Anything longer is a regular expression, as in GNU parallel.
    pub fn parse(text: &str) -> Result<Self> {
        match Vec::from_iter(text.chars())[..] {
            ['\\', 't'] => Ok(Self::Character('\t')),
            [character] | ['\\', character @ ('|' | '.')] => Ok(Self::Character(character)),
            _ => {
                let pattern = Regex::new(text).map_err(|error| anyhow!("it is no regular expression: {error}"))?;
                ensure!(!pattern.is_match(""), "as a regular expression it matches everywhere; write \\| for a bar");
                Ok(Self::Pattern(pattern))
            }
        }
    }

    pub fn byte(&self) -> Option<u8> {
        match *self {
            Self::Character(character) if character.is_ascii() => u8::try_from(character).ok(),
            _ => None,
        }
    }

    /// Splits a line, and trims its cells as GNU parallel does.
    fn split<'a>(&self, line: &'a str) -> Result<Vec<&'a str>> {
        let cells = match self {
            Self::Character(character) => Vec::from_iter(line.split(*character).map(str::trim_ascii)),
            Self::Pattern(pattern) => Vec::from_iter(pattern.split(line).map(str::trim_ascii)),
        };
        let is_cut = |cell: &&str| cell.starts_with('"') && cell.matches('"').count() % 2 == 1;
        let is_spreadsheet = matches!(self, Self::Character(',' | ';' | '\t'));
        ensure!(!is_spreadsheet || !cells.iter().any(is_cut), "a cell in quotes would be cut apart; add --csv");
        Ok(cells)
    }
}

/// Returns a file with each row's payload, ended by NUL, and what the user should know about the table.
pub fn spool(input: File, options: &InputOptions, needs: &Needs) -> Result<(File, Vec<String>)> {
    let mut checker = Checker::new(options, needs)?;
    if options.csv {
        spreadsheet::read(input, options.colsep.as_ref().and_then(Separator::byte), &mut checker)?;
    } else {
        // With a header and no separator, GNU parallel splits at tabs.
        split_lines(
            options.records(input)?,
            options.colsep.as_ref().unwrap_or(&Separator::Character('\t')),
            &mut checker,
        )?;
    }
    checker.finish()
}

fn split_lines(mut records: Records, separator: &Separator, checker: &mut Checker<'_>) -> Result<()> {
    while let Some(record) = records.read()? {
        let line = std::str::from_utf8(&record).map_err(|_| anyhow!("it is not UTF-8 text, so it cannot be split"));
        let cells = line.and_then(|line| separator.split(line)).with_context(|| records.place())?;
        checker.add(&cells, &records.place())?;
    }
    Ok(())
}
