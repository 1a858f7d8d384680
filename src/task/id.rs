//! The ids that the database gives out.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result};

macro_rules! id_type {
    ($(#[$doc:meta])* $name:ident, $noun:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(i64);

        impl $name {
            /// The id as SQL has it.
            pub const fn get(self) -> i64 {
                self.0
            }
        }

        impl From<i64> for $name {
            fn from(id: i64) -> Self {
                Self(id)
            }
        }

        impl From<$name> for i64 {
            fn from(id: $name) -> Self {
                id.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                text.trim().parse().map(Self).map_err(|_| Error::invalid(format!("{text:?} is not a {} id", $noun)))
            }
        }
    };
}

id_type! {
    /// Names a task or a keyed message. Ids are unique within a schema and never reused.
    TaskId, "task"
}

id_type! {
    /// Names a group of tasks. Ids are unique within a schema and never reused.
    GroupId, "group"
}
