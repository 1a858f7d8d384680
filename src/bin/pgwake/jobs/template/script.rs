//! Keeps inputs out of the code of `sh -c SCRIPT`.
//!
//! The values are passed as the shell's first arguments, which no wrapper such as `sudo` or `env -i` drops. The script
//! gets a first line that moves them to variables, and each placeholder becomes a reference to its variable. A shell
//! never parses a variable's value as code, so even a script that is misread here cannot run its input.

use anyhow::Result;

use super::placeholder::Placeholder;
use super::row::Columns;
use super::site::{Quoting, Site};
use super::{Values, resolve, scanner};

pub struct Script {
    text: Vec<u8>,
    sites: Vec<(Site, Placeholder)>,
}

impl Script {
    pub fn new(text: &[u8], columns: Columns) -> Result<Self> {
        let mut sites = Vec::new();
        for site in scanner::scan(text, columns) {
            let placeholder = resolve(text, &site.candidate, site.role, columns)?;
            sites.extend(placeholder.map(|placeholder| (site, placeholder)));
        }
        Ok(Self { text: text.into(), sites })
    }

    pub fn placeholders(&self) -> impl Iterator<Item = &Placeholder> {
        self.sites.iter().map(|(_, placeholder)| placeholder)
    }

    pub fn text_and_placeholders(&self) -> (&[u8], Vec<usize>) {
        (&self.text, self.sites.iter().map(|(site, _)| site.candidate.range.start).collect())
    }

    /// Whether the script reads `$0`, which is the first argument after it.
    pub fn reads_its_name(&self) -> bool {
        self.text.windows(2).any(|pair| pair == b"$0") || self.text.windows(3).any(|start| start == b"${0")
    }

    /// Returns the script for one job, and the arguments that must come first after the shell's `$0`.
    pub fn fill(&self, values: &Values) -> Result<(Vec<u8>, Vec<Vec<u8>>)> {
        let (mut body, mut arguments, mut copied) = (Vec::new(), Vec::<Vec<u8>>::new(), 0);
        for (site, placeholder) in &self.sites {
            let values = values.of(placeholder)?;
            let mut refer = |value: &Vec<u8>| {
                let known = arguments.iter().position(|known| known == value);
                arguments.extend(known.is_none().then(|| value.clone()));
                // With `?`, a script that has somehow lost the variable stops, and does not go on with an empty word.
                format!("${{pgwake_{}?}}", known.map_or(arguments.len(), |index| index + 1))
            };
            let replacement = match (&site.argument, site.quoting) {
                (Some(_), _) => Vec::from_iter(values.iter().map(|value| format!("\"{}\"", refer(value)))).join(" "),
                (None, Quoting::None) => format!("\"{}\"", refer(&values.join(&b' '))),
                (None, Quoting::Single) => format!("'\"{}\"'", refer(&values.join(&b' '))),
                (None, Quoting::Double) => refer(&values.join(&b' ')),
                // Only a job's number or slot gets this far in such a place.
                (None, Quoting::Unusable) => {
                    values.concat().into_iter().filter(u8::is_ascii_digit).map(char::from).collect()
                }
            };
            let replaced = site.argument.as_ref().unwrap_or(&site.candidate.range);
            body.extend(&self.text[copied..replaced.start]);
            body.extend(replacement.bytes());
            copied = replaced.end;
        }
        let mut script =
            String::from_iter((1..=arguments.len()).map(|number| format!("pgwake_{number}=${{{number}?}}; ")));
        if !arguments.is_empty() {
            script += &format!("shift {}; ", arguments.len());
        }
        Ok(([script.as_bytes(), &body, &self.text[copied..]].concat(), arguments))
    }
}
