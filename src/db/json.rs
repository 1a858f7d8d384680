//! Writes the JSON objects in which statements carry options and changes of settings.

use std::fmt::{Display, Write};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::time::to_seconds;

/// A JSON object that is being written. Each method leaves its field out if the value is `None`.
#[derive(Default, PartialEq)]
pub(crate) struct JsonObject(String);

impl JsonObject {
    /// Adds a value whose `Display` is JSON already: a number, a boolean, `"null"` or another object.
    pub fn value(mut self, name: &str, value: Option<impl Display>) -> Self {
        if let Some(value) = value {
            // Writing to a `String` cannot fail.
            let _ = write!(self.0, "{}{}:{value}", if self.0.is_empty() { "" } else { "," }, Quoted(name));
        }
        self
    }

    /// Adds a field even for `None`, which then clears the setting of that name.
    pub fn setting(self, name: &str, value: Option<impl Display>) -> Self {
        match value {
            None => self.value(name, Some("null")),
            value => self.value(name, value),
        }
    }

    pub fn text(self, name: &str, text: Option<&str>) -> Self {
        self.value(name, text.map(Quoted))
    }

    pub fn seconds(self, name: &str, time: Option<Duration>) -> Self {
        self.value(name, time.map(to_seconds))
    }

    /// Adds a moment as seconds since 1970.
    pub fn moment(self, name: &str, moment: Option<SystemTime>) -> Self {
        self.value(name, moment.map(|moment| moment.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Display for JsonObject {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{{{}}}", self.0)
    }
}

struct Quoted<'a>(&'a str);

impl Display for Quoted<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_char('"')?;
        self.0.chars().try_for_each(|c| match c {
            '"' | '\\' | '\0'..' ' => write!(f, "\\u{:04x}", u32::from(c)),
            c => f.write_char(c),
        })?;
        f.write_char('"')
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_data_and_absent_values_are_left_out() {
        let object = JsonObject::default().text("a\"", Some("\\\n\"é")).value("b", None::<u8>).setting("c", None::<u8>);
        assert_eq!(object.to_string(), r#"{"a\u0022":"\u005c\u000a\u0022é","c":null}"#);
    }
}
