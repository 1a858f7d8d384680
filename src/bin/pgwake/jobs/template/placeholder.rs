//! Tells placeholders, which follow GNU parallel's, from braces that belong to the command.

use std::ops::Range;

use super::path::Part;
use super::programs::Role;
use super::row::Columns;

/// Longer text in braces is no placeholder. The bound keeps the search linear in the length of the command.
const MAX_BYTES: usize = 300;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Placeholder {
    /// `{}` and its forms, which stand for all of the input's values.
    Input(Part),
    /// `{1}` and its forms. The first column is number 1.
    Column(usize, Part),
    Named(String, Part),
    JobNumber,
    Slot,
}

impl Placeholder {
    /// Whether its value is digits that no input can affect, and so is safe even in code.
    pub fn is_number(&self) -> bool {
        matches!(self, Self::JobNumber | Self::Slot)
    }
}

/// Text in braces that looks like a placeholder. Whether it is one depends on the argument that holds it.
pub struct Candidate {
    pub range: Range<usize>,
    /// `None` for a placeholder of GNU parallel's that has no meaning here.
    placeholder: Option<Placeholder>,
    /// Whether it follows something that a regular expression can repeat, as in `[0-9]{3}`.
    may_repeat: bool,
    /// Whether it follows `@`, as in Git's `HEAD@{1}`.
    may_be_revision: bool,
}

impl Candidate {
    /// The candidate that starts at `start` in `text`, if there is one.
    pub fn at(text: &[u8], start: usize, columns: Columns) -> Option<Self> {
        let (before, rest) = (&text[..start], text[start..].strip_prefix(b"{")?);
        let length =
            rest.iter().take(MAX_BYTES).position(|byte| b"{}".contains(byte)).filter(|&at| rest[at] == b'}')?;
        let (inside, end) = (std::str::from_utf8(&rest[..length]).ok()?, start + length + 2);
        // `${1}` is a shell's parameter, and `{{.}}` is part of a template for Docker or kubectl.
        let is_parameter = before.ends_with(b"$") && !before.ends_with(b"$$");
        if !inside.is_empty() && (is_parameter || (before.ends_with(b"{") && text[end..].starts_with(b"}"))) {
            return None;
        }
        let placeholder = match (inside, Part::split_off(inside)) {
            ("#", _) => Some(Placeholder::JobNumber),
            ("%", _) => Some(Placeholder::Slot),
            (_, ("", part)) => Some(Placeholder::Input(part)),
            (_, (digits, part)) if is_digits(digits) => Some(Placeholder::Column(digits.parse().ok()?, part)),
            _ if is_only_in_gnu_parallel(inside) => None,
            // `%{http_code}` is part of a format for curl or rpm.
            (_, (name, part)) if columns == Columns::Named && is_name(name) && !before.ends_with(b"%") => {
                Some(Placeholder::Named(name.into(), part))
            }
            _ => return None,
        };
        let may_repeat = matches!(before, [.., b']' | b')'] | [.., b'\\', b'a'..=b'z' | b'A'..=b'Z']);
        Some(Self { range: start..end, placeholder, may_repeat, may_be_revision: before.ends_with(b"@") })
    }

    /// Every candidate in `text`.
    pub fn all(text: &[u8], columns: Columns) -> impl Iterator<Item = Self> {
        (0..text.len()).filter_map(move |start| Self::at(text, start, columns))
    }

    /// The placeholder that it is in an argument with this role, or `None` if the braces are the command's own.
    /// The error says why it is refused.
    pub fn resolve(&self, role: Role, columns: Columns) -> Result<Option<Placeholder>, String> {
        let is_program = matches!(role, Role::Program(_));
        let has_syntax = is_program || role == Role::Pattern;
        let placeholder = match &self.placeholder {
            None if has_syntax => return Ok(None),
            None => {
                return Err("is a placeholder of GNU parallel's that pgwake lacks; compute it in sh -c 'SCRIPT'".into());
            }
            Some(Placeholder::Named(..)) if is_program => return Ok(None),
            Some(Placeholder::Column(..)) if has_syntax && self.may_repeat => return Ok(None),
            Some(Placeholder::Column(0, _)) if is_program || self.may_be_revision => return Ok(None),
            Some(Placeholder::Column(number, _)) if columns == Columns::One && (*number != 1 || is_program) => {
                return match has_syntax || self.may_repeat || self.may_be_revision || *number == 0 {
                    true => Ok(None),
                    false => Err(format!(
                        "needs inputs with columns, from --csv, --colsep, -n or ::: under run; \
                         to repeat in a regular expression, write {{{number},{number}}}"
                    )),
                };
            }
            Some(Placeholder::Column(..)) if columns == Columns::One && self.may_be_revision => return Ok(None),
            Some(Placeholder::Column(0, _)) => return Err("names no column, since the first is {1}".into()),
            Some(placeholder) => placeholder,
        };
        match role {
            Role::Program(advice) | Role::Code(advice) if !placeholder.is_number() => Err(advice.into()),
            _ => Ok(Some(placeholder.clone())),
        }
    }
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Whether `text` can name a column. The rule leaves out a shell's `{a,b}`, `{1..5}` and `{ command; }`, and JSON.
fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_alphanumeric() || c == '_')
        && !text.ends_with(' ')
        && !text.contains("..")
        && !text.contains(|c: char| c.is_control() || r#""'`\$,:;|&<>=#"#.contains(c))
}

/// Perl expressions, columns that are counted from the end, and the placeholders that `parallel --plus` adds.
fn is_only_in_gnu_parallel(inside: &str) -> bool {
    let rest = inside.trim_start_matches(|c: char| c.is_ascii_digit());
    let is_perl = rest.starts_with('=') && rest.ends_with('=');
    let is_from_end = inside.strip_prefix('-').is_some_and(|column| is_digits(Part::split_off(column).0));
    // Only paths such as `/..` count, since `{1..5}` is the shell's.
    let is_path_part = !rest.is_empty() && rest.chars().all(|c| "./+".contains(c));
    let is_edit = (rest.starts_with(['#', '%', '/', '^']) || rest.starts_with(":-"))
        && !rest.contains(|c: char| c.is_whitespace() || r#","'`\$;|&<>()"#.contains(c));
    is_perl || is_from_end || is_path_part || is_edit || matches!(inside, "seq-1" | "slot-1")
}
