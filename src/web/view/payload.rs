//! Shows bytes as JSON, as text, or as a hex dump.

use maud::{Markup, html};
use serde::de::IgnoredAny;

use crate::web::format;

/// More would make the page slow. The whole payload can be downloaded.
const MAX_TEXT_BYTES: usize = 64 << 10;
const MAX_HEX_BYTES: usize = 4 << 10;

/// Deeper levels are not indented further, so that the page does not grow with the square of the nesting.
const MAX_INDENT: usize = 16;

pub fn full(bytes: &[u8]) -> Markup {
    let text = as_text(&bytes[..bytes.len().min(MAX_TEXT_BYTES)], bytes.len());
    let shown = text.map_or(MAX_HEX_BYTES.min(bytes.len()), str::len);
    html! {
        @match text {
            Some("") => p .note.padded { "Empty." },
            Some(text) if serde_json::from_str::<IgnoredAny>(text).is_ok() => pre .json { (json(text)) },
            Some(text) => (text_block(text, "")),
            None => pre .hex tabindex="0" { (hex(&bytes[..shown])) },
        }
        @if shown < bytes.len() {
            p .note.padded { "This is the first " (format::bytes(shown)) " of " (format::bytes(bytes.len())) "." }
        }
    }
}

/// As [`full`], but of binary data that is too long it shows the end.
pub fn end(bytes: &[u8]) -> Markup {
    let is_text = as_text(bytes, bytes.len()).is_some();
    full(if is_text { bytes } else { &bytes[bytes.len().saturating_sub(MAX_HEX_BYTES)..] })
}

/// The inner element keeps a leading line break, which HTML drops straight after `<pre>`.
pub fn text_block(text: &str, class: &str) -> Markup {
    html! { pre class=(class) { span { (text) } } }
}

/// One line for a table. `start` is the beginning of a payload of `size` bytes.
pub fn preview(start: &[u8], size: usize) -> String {
    as_text(start, size).map_or_else(|| format!("binary, {}", format::bytes(size)), format::excerpt)
}

/// Returns `None` for binary data. A character that was split by cutting the payload is left out.
fn as_text(start: &[u8], size: usize) -> Option<&str> {
    let text = match std::str::from_utf8(start) {
        Ok(text) => text,
        Err(error) if start.len() < size && error.error_len().is_none() => start.utf8_chunks().next()?.valid(),
        Err(_) => return None,
    };
    text.chars().all(|c| !c.is_control() || matches!(c, '\n' | '\r' | '\t')).then_some(text)
}

/// Indents valid JSON token by token. Parsing it into values would reorder keys and round large numbers.
fn json(text: &str) -> Markup {
    let tokens = Vec::from_iter(tokens(text));
    let mut depth = 0_usize;
    let pieces = tokens.iter().enumerate().map(|(index, &token)| {
        let (previous, next) = (index.checked_sub(1).map(|index| tokens[index]), tokens.get(index + 1).copied());
        let (follows_opening, is_closing) = (matches!(previous, Some("{" | "[")), matches!(token, "}" | "]"));
        depth = (depth + usize::from(follows_opening)).saturating_sub(is_closing.into());
        let starts_line = previous == Some(",") || follows_opening != is_closing;
        html! {
            @if starts_line { "\n" ("  ".repeat(depth.min(MAX_INDENT))) }
            @match token {
                ":" => ": ",
                "{" | "}" | "[" | "]" | "," => (token),
                _ if next == Some(":") => span .key { (token) },
                _ if token.starts_with('"') => span .string { (token) },
                _ => span .literal { (token) },
            }
        }
    });
    html! { @for piece in pieces { (piece) } }
}

fn tokens(mut rest: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        rest = rest.trim_start();
        let size = match rest.bytes().next()? {
            b'{' | b'}' | b'[' | b']' | b',' | b':' => 1,
            b'"' => {
                let mut is_escaped = false;
                let is_end = |byte| {
                    let is_end = byte == b'"' && !is_escaped;
                    is_escaped = byte == b'\\' && !is_escaped;
                    is_end
                };
                rest.bytes().skip(1).position(is_end)? + 2
            }
            _ => rest.find([',', '}', ']']).unwrap_or(rest.len()),
        };
        let (token, after) = rest.split_at_checked(size)?;
        rest = after;
        Some(token.trim_end())
    })
}

fn hex(bytes: &[u8]) -> String {
    let line = |(row, bytes): (usize, &[u8])| {
        let digits = String::from_iter(bytes.iter().map(|byte| format!("{byte:02x} ")));
        let letters =
            String::from_iter(bytes.iter().map(|&byte| if byte.is_ascii_graphic() { byte.into() } else { '.' }));
        format!("{:04x}  {digits:48} {letters}\n", row * 16)
    };
    bytes.chunks(16).enumerate().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_keeps_its_order_numbers_and_escapes() {
        let html = json(r#" {"z":[ ],"a\"\\":[1e400 ,{"b":"},"}]} "#).into_string();
        let text = String::from_iter(html.split(['<', '>']).step_by(2)).replace("&quot;", "\"");
        let lines =
            ["{", r#"  "z": [],"#, r#"  "a\"\\": ["#, "    1e400,", "    {", r#"      "b": "},""#, "    }", "  ]", "}"];
        assert_eq!(text, lines.join("\n"));
    }

    #[test]
    fn a_cut_character_does_not_make_text_binary() {
        assert_eq!(as_text(&"aé".as_bytes()[..2], 3), Some("a"));
        assert_eq!(as_text(&"aé".as_bytes()[..2], 2), None);
        assert_eq!(as_text(b"a\0", 2), None);
    }
}
