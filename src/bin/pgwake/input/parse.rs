//! Parsers for the argument values that several commands share.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use pgwake::{MAX_NAME_BYTES, State};

use crate::output::text;

/// Parses a queue's name or a key.
pub fn name(name: &str) -> Result<String, String> {
    match name.len() {
        1..=MAX_NAME_BYTES => Ok(name.into()),
        length => Err(format!("it must be 1 to {MAX_NAME_BYTES} bytes long, not {}", text::count(length as u64))),
    }
}

/// Parses the name of one of `states`.
pub fn state(states: impl IntoIterator<Item = State>) -> impl TypedValueParser<Value = State> {
    PossibleValuesParser::new(states.into_iter().map(State::as_str)).try_map(|name| name.parse::<State>())
}
