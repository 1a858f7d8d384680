//! Stored bytes as text that cannot steer a terminal.

use serde_json::Value;

/// Control characters, and those that reorder or break a line.
fn is_unsafe(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escape(bytes: &[u8], allowed: &[char]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            if is_unsafe(c) && !allowed.contains(&c) {
                text.extend(c.escape_default());
            } else {
                text.push(c);
            }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

/// On one line, with escapes for unsafe characters and for bytes that are not UTF-8.
pub fn line(bytes: impl AsRef<[u8]>) -> String {
    escape(bytes.as_ref(), &[])
}

/// The same, but newlines and tabs stay.
pub fn lines(bytes: impl AsRef<[u8]>) -> String {
    escape(bytes.as_ref(), &['\n', '\t'])
}

/// JSON itself escapes only the controls below the space.
pub fn json_line(object: &Value) -> String {
    let mut text = String::new();
    for c in object.to_string().chars() {
        if is_unsafe(c) {
            text += &format!("\\u{:04x}", u32::from(c));
        } else {
            text.push(c);
        }
    }
    text + "\n"
}

/// Adds the field `name`, which is null unless the bytes are UTF-8, and `name_hex`, which is null if they are.
pub fn insert_bytes(object: &mut Value, name: &str, bytes: Option<&[u8]>) {
    let text = bytes.and_then(|bytes| std::str::from_utf8(bytes).ok());
    let digits = |byte: &u8| [byte >> 4, byte & 15].into_iter().filter_map(|digit| char::from_digit(digit.into(), 16));
    let hex = bytes.filter(|_| text.is_none()).map(|bytes| String::from_iter(bytes.iter().flat_map(digits)));
    object[name] = text.into();
    object[format!("{name}_hex")] = hex.into();
}

/// `template` with each `{}` replaced by `payload`, which is not searched in its turn.
pub fn fill(mut template: &[u8], payload: &[u8]) -> Vec<u8> {
    let mut filled = Vec::new();
    while let Some(at) = placeholder(template) {
        filled.extend_from_slice(&template[..at]);
        filled.extend_from_slice(payload);
        template = &template[at + 2..];
    }
    filled.extend_from_slice(template);
    filled
}

/// Where the first `{}` is.
pub fn placeholder(template: &[u8]) -> Option<usize> {
    template.windows(2).position(|pair| pair == b"{}")
}

/// With commas between the thousands.
pub fn count(number: u64) -> String {
    indicatif::HumanCount(number).to_string()
}

pub fn tasks(number: u64) -> String {
    format!("{} task{}", count(number), if number == 1 { "" } else { "s" })
}

pub fn jobs(number: u64) -> String {
    format!("{} job{}", count(number), if number == 1 { "" } else { "s" })
}

/// An input as a message names it: in quotes, and cut if it is very long.
pub fn excerpt(input: &[u8]) -> String {
    const LIMIT: usize = 300;
    format!("\"{}{}\"", line(&input[..input.len().min(LIMIT)]), if input.len() > LIMIT { "..." } else { "" })
}

/// A job's stored error without the standard error that follows its cause.
pub fn cause(error: &str) -> &str {
    error.split_once(": ").map_or(error, |(cause, _)| cause)
}
