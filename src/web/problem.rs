//! Why a request cannot be served.

use super::status::Status;
use crate::{Error, ErrorKind};

pub(super) struct Problem {
    pub status: Status,
    pub title: &'static str,
    pub detail: String,
}

impl Problem {
    pub fn new(status: Status, title: &'static str, detail: impl Into<String>) -> Self {
        Self { status, title, detail: detail.into() }
    }

    pub fn bad_request(detail: impl Into<String>) -> Self {
        Self::new(Status::BadRequest, "That is not valid", detail)
    }

    pub fn not_found(detail: impl Into<String>) -> Self {
        Self::new(Status::NotFound, "Not found", detail)
    }

    pub fn forbidden(detail: impl Into<String>) -> Self {
        Self::new(Status::Forbidden, "Nothing was changed", detail)
    }

    pub fn busy() -> Self {
        Self::new(Status::Unavailable, "The dashboard is busy", "Too many requests are waiting for the database.")
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let title = match error.kind() {
            ErrorKind::InvalidInput => return Self::bad_request(error.to_string()),
            ErrorKind::Schema => "The schema is not ready",
            ErrorKind::Unavailable | ErrorKind::Closed => "The database is unreachable",
            ErrorKind::Timeout | ErrorKind::Overloaded | ErrorKind::Conflict => "The database is busy",
            ErrorKind::OutcomeUnknown => "The database did not answer",
            _ => "The database refused",
        };
        Self::new(Status::Unavailable, title, error.to_string())
    }
}
