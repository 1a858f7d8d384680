//! What the commands of a shell's script do with their words.
//!
//! Some of bash's own commands evaluate a value even when it is quoted: `[[ "$x" -gt 5 ]]` runs the command in
//! `x='a[$(command)]'`.

use std::ops::Range;

use super::programs::{self, Role};
use super::site::Site;

const KEYWORDS: [&[u8]; 10] = [b"!", b"{", b"if", b"then", b"elif", b"else", b"while", b"until", b"do", b"time"];
const COMPARISONS: [&[u8]; 6] = [b"-eq", b"-ne", b"-lt", b"-le", b"-gt", b"-ge"];

const AS_NESTED_SCRIPT: &str =
    "would become code in the inner shell's script; write sh -c '... \"$1\" ...' sh {} there";
const AS_EVALUATED: &str = "would be evaluated as code by the shell; \
    start the script with input={}; and write '\"$input\"' there, in single quotes";
const AS_NUMBER: &str = "would become code in the shell's arithmetic; write [ {} -gt 5 ], or expr {} + 1";
const AS_VARIABLE: &str = "would be evaluated as a variable's name; use it only as a value, as in name={}";

/// One word of a command.
pub struct Word {
    /// The word without its quotes. Expansions and placeholders are as they were typed.
    pub text: Vec<u8>,
    /// Its place in the script.
    pub range: Range<usize>,
    /// The positions, among the script's sites, of those that it holds.
    pub sites: Range<usize>,
    /// Whether it is one placeholder and nothing else.
    pub is_placeholder: bool,
}

impl AsRef<[u8]> for Word {
    fn as_ref(&self) -> &[u8] {
        &self.text
    }
}

impl Word {
    /// What follows the variable's name with which the word starts, if it starts with one.
    fn after_name(&self) -> Option<&[u8]> {
        let length = self.text.iter().take_while(|&&byte| byte.is_ascii_alphanumeric() || byte == b'_').count();
        (length > 0).then(|| &self.text[length..])
    }

    fn is_assignment(&self) -> bool {
        matches!(self.after_name(), Some([b'=', ..] | [b'+', b'=', ..]))
    }
}

/// The command from its name on, without the keywords and assignments before that.
pub fn from_name(mut words: &[Word]) -> &[Word] {
    loop {
        words = match words {
            [first, _, rest @ ..] if first.text == b"function" => rest,
            [first, rest @ ..] if first.is_assignment() || KEYWORDS.contains(&&first.text[..]) => rest,
            _ => return words,
        };
    }
}

/// Whether the words are a `[[` that has not been closed yet, in which `&&` or `<` does not end the command.
pub fn is_open_test(words: &[Word]) -> bool {
    let command = from_name(words);
    command.first().is_some_and(|name| name.text == b"[[") && command.iter().all(|word| word.text != b"]]")
}

/// Whether the command is an alias, or starts an array's subscript that bash reads on past the end of the word.
pub fn changes_syntax(command: &[Word]) -> bool {
    let is_open_subscript = |rest: &[u8]| rest.starts_with(b"[") && !rest.contains(&b']');
    command.first().is_some_and(|name| name.text == b"alias" || name.after_name().is_some_and(is_open_subscript))
}

/// Gives the sites in a command's words their roles. Returns whether the command takes code from standard input.
pub fn judge(words: &[Word], sites: &mut [Site]) -> bool {
    let command = from_name(words);
    // These two only choose which kind of command the next word names.
    let prefixes = command.iter().take_while(|word| matches!(&word.text[..], b"builtin" | b"command")).count();
    let command = &command[prefixes..];
    let name = command.first().map_or(&[][..], |name| &name.text);
    for (index, (word, role)) in command.iter().zip(programs::roles(command)).enumerate() {
        let role = match (evaluation(command, index), role) {
            (Some(advice), _) => Role::Code(advice),
            (None, Role::Script) => Role::Code(AS_NESTED_SCRIPT),
            (None, role) => role,
        };
        for site in &mut sites[word.sites.clone()] {
            site.role.restrict(role);
            // These two take one word where a placeholder may stand.
            if word.is_placeholder && name != b"[[" && name != b"case" {
                site.argument = Some(word.range.clone());
            }
        }
    }
    programs::reads_code(command)
}

/// Advice on what to write instead, if the shell itself evaluates the word at `index`.
fn evaluation(command: &[Word], index: usize) -> Option<&'static str> {
    let text = |index: Option<usize>| index.and_then(|index| command.get(index)).map_or(&[][..], |word| &word.text);
    let (before, after, word) = (text(index.checked_sub(1)), text(Some(index + 1)), command.get(index)?);
    let has_option = |letters: &[u8]| {
        command.iter().any(|word| word.text.starts_with(b"-") && word.text.iter().any(|byte| letters.contains(byte)))
    };
    match text(Some(0)) {
        b"eval" | b"trap" | b"compgen" => Some(AS_EVALUATED),
        b"let" => Some(AS_NUMBER),
        b"[[" if COMPARISONS.contains(&before) || COMPARISONS.contains(&after) => Some(AS_NUMBER),
        b"[[" | b"[" | b"test" | b"printf" if before == b"-v" => Some(AS_VARIABLE),
        b"read" | b"unset" | b"getopts" | b"mapfile" | b"readarray" | b"wait" => Some(AS_VARIABLE),
        b"declare" | b"typeset" | b"local" | b"readonly" | b"export"
            if !word.is_assignment() || has_option(b"inaA") =>
        {
            Some(AS_VARIABLE)
        }
        // In an array's list, `[SUBSCRIPT]=value` evaluates the subscript.
        _ if word.text.starts_with(b"[") && word.text.windows(2).any(|pair| pair == b"]=") => Some(AS_NUMBER),
        _ => None,
    }
}
