//! Keeps inputs out of the code of `sh -c SCRIPT`.
//!
//! A placeholder in the script becomes a reference to an environment variable. A shell never parses a variable's
//! value as code, so even a script whose quoting is misread here cannot run its input.

use anyhow::{Result, bail, ensure};

use super::placeholder::Placeholder;
use crate::exit::Usage;

const POSIX_SHELLS: &[&str] = &["sh", "ash", "bash", "dash", "ksh", "mksh", "zsh"];
const OTHER_SHELLS: &[&str] = &["csh", "tcsh", "fish"];

/// The index of the word that a POSIX shell will run as its script. The shell may follow a wrapper such as `nice`.
pub fn locate(words: &[Vec<u8>]) -> Result<Option<usize>> {
    for (index, word) in words.iter().enumerate() {
        let name = Placeholder::BaseName.of(word);
        let is_among = |shells: &[&str]| shells.iter().any(|shell| shell.as_bytes() == name);
        let Some(script) = script_among(&words[index + 1..]).map(|offset| index + 1 + offset) else { continue };
        if is_among(POSIX_SHELLS) {
            return Ok(Some(script));
        }
        ensure!(
            !is_among(OTHER_SHELLS) || Placeholder::find(&words[script], Placeholder::ALL).is_none(),
            Usage("the input would become code in this shell's script; pass {} as an argument after the script")
        );
    }
    Ok(None)
}

/// The position of the first operand among a shell's arguments, if `-c` precedes it.
fn script_among(arguments: &[Vec<u8>]) -> Option<usize> {
    let (mut has_c, mut arguments) = (false, arguments.iter().enumerate());
    loop {
        match arguments.next().map(|(index, argument)| (index, &argument[..]))? {
            (_, b"--rcfile" | b"--init-file") => _ = arguments.next(),
            (_, [b'-', b'-', name @ ..]) => has_c |= name == b"command",
            (_, [b'-' | b'+', letters @ ..]) if letters.iter().all(u8::is_ascii_alphabetic) => {
                has_c |= letters.contains(&b'c');
                // As in `-o pipefail`, each of these letters takes the next argument.
                letters.iter().filter(|letter| b"oO".contains(letter)).for_each(|_| _ = arguments.next());
            }
            (index, _) => return has_c.then_some(index),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Context {
    SingleQuotes,
    DoubleQuotes,
    Parentheses,
    Arithmetic,
    Comment,
}

/// Returns the script with references to variables for its placeholders, and the placeholders that it had.
pub fn read_input_from_variables(script: &[u8]) -> Result<(Vec<u8>, Vec<Placeholder>)> {
    let (mut rewritten, mut used, mut contexts, mut rest) = (Vec::new(), Vec::new(), Vec::new(), script);
    while !rest.is_empty() {
        let Some(placeholder) = Placeholder::at_start(rest, Placeholder::ALL) else {
            let starts_word = rewritten.last().is_none_or(u8::is_ascii_whitespace);
            let (token, after) = rest.split_at(follow_quoting(&mut contexts, rest, starts_word));
            rewritten.extend_from_slice(token);
            rest = after;
            continue;
        };
        if script == b"{}" || contexts.contains(&Context::Arithmetic) {
            bail!(Usage("the input would become shell code; use {} only as an argument of a command in the script"));
        }
        // This form expands to one word both inside double quotes and outside them.
        let reference = format!("${{{name}+\"${name}\"}}", name = placeholder.variable());
        let quote = if contexts.last() == Some(&Context::SingleQuotes) { "'" } else { "" };
        rewritten.extend(format!("{quote}{reference}{quote}").bytes());
        if !used.contains(&placeholder) {
            used.push(placeholder);
        }
        rest = &rest[placeholder.text().len()..];
    }
    Ok((rewritten, used))
}

/// Updates the stack of open contexts for the token at the start of `rest`, and returns the token's length.
fn follow_quoting(contexts: &mut Vec<Context>, rest: &[u8], starts_word: bool) -> usize {
    use Context::{Arithmetic, Comment, DoubleQuotes, Parentheses, SingleQuotes};

    let (opened, length) = match (contexts.last(), rest) {
        (Some(SingleQuotes), [b'\'', ..])
        | (Some(DoubleQuotes), [b'"', ..])
        | (Some(Comment), [b'\n', ..])
        | (Some(Parentheses | Arithmetic), [b')', ..]) => {
            contexts.pop();
            return 1;
        }
        (Some(SingleQuotes | Comment), _) => return 1,
        (_, [b'\\', _, ..]) => return 2,
        (_, [b'$', b'(', b'(', ..]) => (&[Parentheses, Arithmetic][..], 3),
        (_, [b'$', b'(', ..]) => (&[Parentheses][..], 2),
        (Some(DoubleQuotes), _) => return 1,
        (_, [b'(', b'(', ..]) => (&[Parentheses, Arithmetic][..], 2),
        (_, [b'(', ..]) => (&[Parentheses][..], 1),
        (_, [b'\'', ..]) => (&[SingleQuotes][..], 1),
        (_, [b'"', ..]) => (&[DoubleQuotes][..], 1),
        (_, [b'#', ..]) if starts_word => (&[Comment][..], 1),
        _ => return 1,
    };
    contexts.extend(opened);
    length
}
