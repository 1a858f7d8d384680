//! A task's headers: a small map of text.

use std::collections::BTreeMap;
use std::fmt;

use crate::bounds::{MAX_NAME_BYTES, check_name};
use crate::error::{Error, Result};

/// The most headers on one task.
pub const MAX_HEADERS: usize = 64;

/// The most bytes in the names and values of one task's headers: 16 KiB.
pub const MAX_HEADER_BYTES: usize = 16 << 10;

/// `Debug` shows only the names, since a value may be a credential.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Headers(BTreeMap<String, String>);

impl Headers {
    pub const fn new() -> Self {
        Self(BTreeMap::new())
    }

    /// Reads a list in which names and values alternate.
    pub fn from_pairs(parts: Vec<String>) -> Self {
        let mut parts = parts.into_iter();
        Self(std::iter::from_fn(|| parts.next().zip(parts.next())).collect())
    }

    pub fn insert(&mut self, name: String, value: String) {
        self.0.insert(name, value);
    }

    pub fn remove(&mut self, name: &str) {
        self.0.remove(name);
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    pub fn bytes(&self) -> usize {
        self.iter().map(|(name, value)| name.len() + value.len()).sum()
    }

    pub fn check(&self) -> Result<()> {
        let (count, bytes) = (self.0.len(), self.bytes());
        if count > MAX_HEADERS {
            return Err(Error::invalid(format!("a task must have at most {MAX_HEADERS} headers, not {count}")));
        }
        if bytes > MAX_HEADER_BYTES {
            let problem = format!("headers must have at most {MAX_HEADER_BYTES} bytes in all, not {bytes}");
            return Err(Error::invalid(problem));
        }
        for (name, value) in self.iter() {
            check_name("a header's name", name, MAX_NAME_BYTES)?;
            if value.contains('\0') {
                return Err(Error::invalid(format!("header {name:?} must not contain NUL")));
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Headers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}
