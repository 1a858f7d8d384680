//! The statement that extends leases.

use std::time::Duration;

use postgres::types::Type;

use super::receipt::Receipt;
use crate::db::{Deadline, Param, Retry, Urgency, column};
use crate::error::{Error, Result};
use crate::store::Store;
use crate::time::to_seconds;

/// What became of a request to extend or check one lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RenewResult {
    Extended,
    /// The lease is still held. The request was only a check.
    Held,
    /// The lease is still held, but another transaction has its row locked, so it was not extended.
    Locked,
    Lost,
}

impl RenewResult {
    /// The SQL function answers `locked` for every held lease that it did not extend.
    fn parse(word: &str, check_only: bool) -> Result<Self> {
        match word {
            "done" => Ok(Self::Extended),
            "locked" if check_only => Ok(Self::Held),
            "locked" => Ok(Self::Locked),
            "lost" => Ok(Self::Lost),
            _ => Err(Error::unexpected(word)),
        }
    }
}

impl Store {
    /// Extends each lease to at least its duration from now. A duration of `None` only checks the lease.
    pub fn renew(&self, deadline: Deadline<'_>, leases: &[(Receipt, Option<Duration>)]) -> Result<Vec<RenewResult>> {
        let schema = self.schema.clone();
        let ids = Vec::from_iter(leases.iter().map(|(receipt, _)| receipt.id));
        let tokens = Vec::from_iter(leases.iter().map(|(receipt, _)| receipt.token));
        let spans = Vec::from_iter(leases.iter().map(|(_, span)| span.map(to_seconds)));
        self.pool.run(deadline, Retry::Harmless, Urgency::Urgent, move |connection, _| {
            let params: [Param<'_>; 3] =
                [(&ids, Type::INT8_ARRAY), (&tokens, Type::INT8_ARRAY), (&spans, Type::FLOAT8_ARRAY)];
            let row = schema.query_one(connection, "SELECT pgwake.renew_leases($1, $2, $3)", &params)?;
            let words = column::<Vec<&str>>(&row, 0)?.into_iter().zip(&spans);
            words.map(|(word, span)| RenewResult::parse(word, span.is_none())).collect()
        })
    }

    /// Extends one lease, and retries while its row is locked. Returns `false` if the lease is lost.
    pub fn extend(&self, receipt: Receipt, time: Duration) -> Result<bool> {
        let deadline = self.default_deadline();
        deadline.retry(Retry::Harmless, |_, _| match self.renew(deadline, &[(receipt, Some(time))])?.pop() {
            Some(RenewResult::Locked) => Err(Error::locked()),
            result => Ok(result == Some(RenewResult::Extended)),
        })
    }
}
