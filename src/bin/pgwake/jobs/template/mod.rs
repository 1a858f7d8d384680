//! Turns the command and an input into a job's arguments. A job gets its input as a value, or does not start.
//!
//! | File | Job |
//! |---|---|
//! | `placeholder.rs`, `path.rs` | Which braces are placeholders, and which part of a value each stands for. |
//! | `row.rs`, `needs.rs` | The values of an input that has columns, and which of them the command names. |
//! | `programs.rs` | Which arguments are code, and so cannot hold an input. |
//! | `script.rs` | Passes values to a shell's script. |
//! | `scanner.rs`, `commands.rs`, `site.rs` | Find out where in a script each placeholder stands. |

mod commands;
mod needs;
mod path;
mod placeholder;
mod programs;
pub mod row;
mod scanner;
mod script;
mod site;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::ops::Range;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use anyhow::{Context, Result, bail};

pub use self::needs::Needs;
use self::placeholder::{Candidate, Placeholder};
use self::programs::Role;
use self::row::{Cell, Columns};
use self::script::Script;
use crate::exit::Usage;
use crate::output::text;
use crate::shell;

/// The `$0` of a script for which the command gives none.
const SHELL_NAME: &str = "sh";

pub struct Template {
    words: Vec<Word>,
    pub columns: Columns,
}

enum Word {
    Argument { text: Vec<u8>, placeholders: Vec<(Range<usize>, Placeholder)> },
    Script(Script),
}

/// What the placeholders of one job stand for.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub input: &'a [u8],
    pub number: u64,
    pub slot: usize,
}

/// One job's command.
pub struct CommandLine {
    pub words: Vec<OsString>,
    /// The job's number and slot, for a command that reads them from its environment.
    pub variables: [(&'static str, String); 2],
}

impl Template {
    pub fn new(command: &[OsString], columns: Columns) -> Result<Self> {
        let command = Vec::from_iter(command.iter().map(|word| word.as_bytes()));
        if let Some(word) = command.iter().find(|word| matches!(**word, b":::" | b":::+" | b"::::" | b"::::+")) {
            bail!(Usage(format!(
                "{} is not supported here; only run takes inputs from :::, and it reads a file or linked lists as a \
                 table, with --file and --csv",
                text::line(word)
            )));
        }
        let word = |(text, role): (&&[u8], Role)| Word::new(text, role, columns);
        let mut words = command.iter().zip(programs::roles(&command)).map(word).collect::<Result<Vec<_>>>()?;
        // The first word after a script is its `$0`, so `sh -c 'rm -r cache/$1' {}` would get an empty `$1`.
        if let [.., Word::Script(script), last] = &words[..]
            && !script.reads_its_name()
            && last.placeholders().next().is_some()
        {
            words.insert(words.len() - 1, Word::new(SHELL_NAME.as_bytes(), Role::Value, columns)?);
        }
        Ok(Self { words, columns })
    }

    /// As [`new`](Self::new), but a command without any placeholder gets the input as its last argument.
    pub fn appending(command: &[OsString], columns: Columns) -> Result<Self> {
        let template = Self::new(command, columns)?;
        if template.placeholders().next().is_some() {
            return Ok(template);
        }
        Self::new(&[command, &["{}".into()]].concat(), columns).context("the input is added as the last argument")
    }

    fn placeholders(&self) -> impl Iterator<Item = &Placeholder> {
        self.words.iter().flat_map(Word::placeholders)
    }

    /// Fails if the input lacks a column that the command names.
    pub fn fill(&self, job: Job<'_>) -> Result<CommandLine> {
        let values = Values { cells: self.columns.decode(job.input), number: job.number, slot: job.slot };
        // A script's values follow its `$0`, which is the next word.
        let (mut words, mut for_script) = (Vec::new(), Vec::new());
        for word in &self.words {
            let (filled, for_next) = word.fill(&values)?;
            let mut filled = filled.into_iter();
            words.extend(filled.next());
            words.extend(std::mem::replace(&mut for_script, for_next).into_iter().chain(filled));
        }
        if !for_script.is_empty() {
            words.push(SHELL_NAME.into());
            words.append(&mut for_script);
        }
        let variables = [("PGWAKE_SEQ", job.number.to_string()), ("PGWAKE_SLOT", job.slot.to_string())];
        Ok(CommandLine { words: words.into_iter().map(OsString::from_vec).collect(), variables })
    }
}

type Words = Vec<Vec<u8>>;

impl Word {
    fn new(text: &[u8], role: Role, columns: Columns) -> Result<Self> {
        if role == Role::Script {
            return Script::new(text, columns).map(Self::Script);
        }
        let mut placeholders = Vec::new();
        for candidate in Candidate::all(text, columns) {
            let placeholder = resolve(text, &candidate, role, columns)?;
            placeholders.extend(placeholder.map(|placeholder| (candidate.range, placeholder)));
        }
        Ok(Self::Argument { text: text.into(), placeholders })
    }

    fn placeholders(&self) -> Box<dyn Iterator<Item = &Placeholder> + '_> {
        match self {
            Self::Argument { placeholders, .. } => Box::new(placeholders.iter().map(|(_, placeholder)| placeholder)),
            Self::Script(script) => Box::new(script.placeholders()),
        }
    }

    /// The word as it was typed, and where in it each placeholder starts.
    fn text_and_placeholders(&self) -> (&[u8], Vec<usize>) {
        match self {
            Self::Argument { text, placeholders } => {
                (text, placeholders.iter().map(|(range, _)| range.start).collect())
            }
            Self::Script(script) => script.text_and_placeholders(),
        }
    }

    /// Returns the arguments that the word becomes, and the values that it takes from the shell's arguments.
    ///
    /// A placeholder that is a whole word becomes an argument for each of its values. Within a longer word, the values
    /// are joined: split as GNU parallel splits it, `rm cache/{}` would remove `cache/a` and a `b` outside `cache`.
    fn fill(&self, values: &Values) -> Result<(Words, Words)> {
        let (text, placeholders) = match self {
            Self::Script(script) => return script.fill(values).map(|(script, arguments)| (vec![script], arguments)),
            Self::Argument { text, placeholders } => (text, placeholders),
        };
        let (mut filled, mut copied) = (Vec::new(), 0);
        for (range, placeholder) in placeholders {
            if range.len() == text.len() {
                return Ok((values.of(placeholder)?, Vec::new()));
            }
            filled.extend(&text[copied..range.start]);
            filled.extend(values.of(placeholder)?.join(&b' '));
            copied = range.end;
        }
        filled.extend(&text[copied..]);
        Ok((vec![filled], Vec::new()))
    }
}

/// The placeholder that a candidate in `text` is, if it is one. One that is refused is wrong usage.
fn resolve(text: &[u8], candidate: &Candidate, role: Role, columns: Columns) -> Result<Option<Placeholder>> {
    let refuse = |why| Usage(format!("{} {why}", text::line(&text[candidate.range.clone()])));
    Ok(candidate.resolve(role, columns).map_err(refuse)?)
}

struct Values {
    cells: Vec<Cell>,
    number: u64,
    slot: usize,
}

impl Values {
    fn of(&self, placeholder: &Placeholder) -> Result<Words> {
        let (cell, part) = match placeholder {
            Placeholder::JobNumber => return Ok(vec![self.number.to_string().into()]),
            Placeholder::Slot => return Ok(vec![self.slot.to_string().into()]),
            Placeholder::Input(part) => return Ok(self.cells.iter().map(|cell| part.of(&cell.value).into()).collect()),
            Placeholder::Column(number, part) => {
                let cell = number.checked_sub(1).and_then(|index| self.cells.get(index));
                (cell.with_context(|| format!("the input has no column {number}"))?, part)
            }
            Placeholder::Named(name, part) => {
                let cell = self.cells.iter().find(|cell| cell.name == name.as_bytes());
                (cell.with_context(|| format!("the input has no column {name:?}"))?, part)
            }
        };
        Ok(vec![part.of(&cell.value).into()])
    }
}

impl CommandLine {
    /// The line that makes a shell run this command.
    pub fn for_shell(&self) -> Vec<u8> {
        Vec::from_iter(self.words.iter().map(|word| shell::quote(word.as_bytes()))).join(&b' ')
    }

    pub fn to_json(&self) -> serde_json::Value {
        self.words.iter().map(|word| word.to_string_lossy()).collect()
    }
}
