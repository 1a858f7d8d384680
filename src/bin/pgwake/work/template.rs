//! Turns the command and an input into a job's arguments.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use anyhow::{Result, ensure};

use super::placeholder::Placeholder;
use super::script;
use crate::exit::Usage;
use crate::shell;

/// Which placeholders a command may hold.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Syntax {
    /// Only `{}`, which is replaced wherever it stands.
    Plain,
    /// All placeholders. In a shell's script they become references to variables.
    Full,
    /// The same, and a command without any gets the input as its last argument.
    FullOrAppend,
}

pub struct Template {
    words: Vec<Vec<u8>>,
    placeholders: &'static [Placeholder],
    /// The index of the word that is a shell's script, which never has input pasted into it.
    script: Option<usize>,
    /// The placeholders that the script reads from its environment.
    exported: Vec<Placeholder>,
}

/// One job's command.
pub struct CommandLine {
    pub words: Vec<OsString>,
    pub variables: Vec<(&'static str, OsString)>,
}

impl Template {
    pub fn new(command: &[OsString], syntax: Syntax) -> Result<Self> {
        let placeholders = if syntax == Syntax::Plain { &[Placeholder::Input][..] } else { Placeholder::ALL };
        let holds_placeholder = |word: &Vec<u8>| Placeholder::find(word, placeholders).is_some();
        let mut words = Vec::from_iter(command.iter().map(|word| word.as_bytes().to_vec()));
        ensure!(
            !words.first().is_some_and(holds_placeholder),
            Usage("{} can stand in the command's arguments, but not in its name; for a shell, write sh -c 'SCRIPT'")
        );
        let mut template = Self { words: Vec::new(), placeholders, script: None, exported: Vec::new() };
        if syntax == Syntax::FullOrAppend && !words.iter().any(holds_placeholder) {
            words.push(b"{}".into());
        }
        if syntax != Syntax::Plain
            && let Some(index) = script::locate(&words)?
        {
            (words[index], template.exported) = script::read_input_from_variables(&words[index])?;
            template.script = Some(index);
        }
        Ok(Self { words, ..template })
    }

    pub fn fill(&self, input: &[u8]) -> CommandLine {
        let fill = |(index, word): (usize, &Vec<u8>)| {
            OsString::from_vec(if self.script == Some(index) { word.clone() } else { self.fill_word(word, input) })
        };
        let export = |placeholder: &Placeholder| (placeholder.variable(), OsString::from_vec(placeholder.of(input)));
        CommandLine {
            words: self.words.iter().enumerate().map(fill).collect(),
            variables: self.exported.iter().map(export).collect(),
        }
    }

    /// The input is not searched for placeholders in its turn.
    fn fill_word(&self, mut word: &[u8], input: &[u8]) -> Vec<u8> {
        let mut filled = Vec::new();
        while let Some((at, placeholder)) = Placeholder::find(word, self.placeholders) {
            filled.extend_from_slice(&word[..at]);
            filled.extend(placeholder.of(input));
            word = &word[at + placeholder.text().len()..];
        }
        filled.extend_from_slice(word);
        filled
    }
}

impl CommandLine {
    /// The line that makes a shell run this command.
    pub fn for_shell(&self) -> Vec<u8> {
        let assign =
            |(name, value): &(&str, OsString)| [name.as_bytes(), b"=", &shell::quote(value.as_bytes())].concat();
        let words = self.words.iter().map(|word| shell::quote(word.as_bytes()));
        Vec::from_iter(self.variables.iter().map(assign).chain(words)).join(&b' ')
    }

    pub fn to_json(&self) -> serde_json::Value {
        self.words.iter().map(|word| word.to_string_lossy()).collect()
    }
}
