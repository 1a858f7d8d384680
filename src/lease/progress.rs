//! Handlers' progress reports, buffered until they are stored.

use std::collections::HashMap;

use parking_lot::Mutex;
use postgres::types::Type;

use super::receipt::Receipt;
use crate::bounds::storable;
use crate::db::{Deadline, Param, Retry, Urgency, column};
use crate::error::Result;
use crate::store::Store;
use crate::task::Progress;

/// The latest report of each claim that has not been stored yet.
#[derive(Default)]
pub(super) struct ProgressBuffer(Mutex<HashMap<Receipt, Progress>>);

impl ProgressBuffer {
    pub fn report(&self, receipt: Receipt, count: u64, note: String) {
        self.0.lock().insert(receipt, Progress { count: count.min(i64::MAX.unsigned_abs()), note: storable(note) });
    }
}

impl Store {
    pub(super) fn progress(&self) -> &ProgressBuffer {
        self.parts.get_or_init(ProgressBuffer::default)
    }

    /// Stores the buffered reports of all claims, in one statement.
    pub fn store_all_progress(&self, deadline: Deadline<'_>) -> Result<()> {
        let reports = Vec::from_iter(self.progress().0.lock().clone());
        self.write_progress(deadline, reports)
    }

    /// Stores the buffered reports of claims that are about to end, so that their next attempts see them.
    pub(crate) fn store_progress_of(
        &self,
        deadline: Deadline<'_>,
        claims: impl Iterator<Item = Receipt>,
    ) -> Result<()> {
        let report = |receipt| Some((receipt, self.progress().0.lock().get(&receipt)?.clone()));
        self.write_progress(deadline, claims.filter_map(report).collect())
    }

    /// A report leaves the buffer only once it is stored, so a claim that ends meanwhile still finds it there.
    fn write_progress(&self, deadline: Deadline<'_>, reports: Vec<(Receipt, Progress)>) -> Result<()> {
        if reports.is_empty() {
            return Ok(());
        }
        let ids = Vec::from_iter(reports.iter().map(|(receipt, _)| receipt.id));
        let tokens = Vec::from_iter(reports.iter().map(|(receipt, _)| receipt.token));
        let counts = Vec::from_iter(reports.iter().map(|(_, progress)| progress.count.cast_signed()));
        let notes = Vec::from_iter(reports.iter().map(|(_, progress)| progress.note.clone().into_bytes()));
        let schema = self.schema.clone();
        let locked: Vec<i64> = self.pool.run(deadline, Retry::Harmless, Urgency::Normal, move |connection, _| {
            let params: [Param<'_>; 4] = [
                (&ids, Type::INT8_ARRAY),
                (&tokens, Type::INT8_ARRAY),
                (&counts, Type::INT8_ARRAY),
                (&notes, Type::BYTEA_ARRAY),
            ];
            column(&schema.query_one(connection, "SELECT pgwake.record_progress($1, $2, $3, $4)", &params)?, 0)
        })?;
        let mut buffer = self.progress().0.lock();
        for (receipt, stored) in reports.iter().filter(|(receipt, _)| !locked.contains(&receipt.id)) {
            if buffer.get(receipt) == Some(stored) {
                buffer.remove(receipt);
            }
        }
        Ok(())
    }
}
