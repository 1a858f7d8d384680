//! What every kind of step does first and last: it finds its place in the journal, and counts against the limits.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use super::info::StepKind;
use crate::bounds::{MAX_NAME_BYTES, check_name};
use crate::error::{Error, ErrorKind, Result};
use crate::lease::{Entries, Receipt, Stop, StoredStep, Task};

/// The most steps of one task.
pub const MAX_STEPS: usize = 10_000;

/// The most bytes in the values of all of a task's steps: 64 MiB.
pub const MAX_STEP_BYTES: usize = 64 << 20;

/// One call of a step under one claim.
#[derive(Clone)]
pub(super) struct Call {
    pub receipt: Receipt,
    pub name: String,
    /// How many steps of the same name the attempt called before it.
    pub occurrence: i32,
}

impl Call {
    /// The key for an outside service. `origin` is the id of the enqueue that gave the task its payload. The time of the
    /// enqueue keeps apart the tasks of two databases that share the service.
    pub fn key(&self, origin: i64, created_at: SystemTime) -> String {
        let micros = created_at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros();
        // This is FNV-1a. The standard library's hasher may change between releases, and a key must not.
        let name = self
            .name
            .bytes()
            .fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
        format!("{origin}-{micros:x}-{name:016x}-{}", self.occurrence)
    }
}

impl Task {
    /// Runs `body` as the next step called `name`. It is given the step if an earlier attempt finished it.
    pub(super) fn call_step<T>(
        &self,
        name: &str,
        kind: StepKind,
        body: impl FnOnce(Call, Option<StoredStep>) -> Result<T>,
    ) -> Result<T> {
        let result = self.begin_step(name, kind).and_then(|(call, finished)| body(call, finished));
        result.map_err(|error| {
            if error.kind() == ErrorKind::LeaseLost {
                self.lease.request_stop(Stop::LeaseLost);
            }
            in_step(name, error)
        })
    }

    fn begin_step(&self, name: &str, kind: StepKind) -> Result<(Call, Option<StoredStep>)> {
        check_name("a step's name", name, MAX_NAME_BYTES)?;
        self.journal.check_outside_step()?;
        if self.journal.is_in_bulk() {
            return Err(Error::invalid("a BulkHandler cannot use steps, since one task's wait would stop the others"));
        }
        let mut entries = self.journal.lock();
        if entries.is_suspended {
            return Err(Error::suspended());
        }
        // The call is counted before anything can fail, so that the later ones have the same numbers in every attempt.
        let calls = entries.calls.entry(name.into()).or_default();
        let occurrence = std::mem::replace(calls, calls.saturating_add(1));
        entries.steps += 1;
        check_totals(entries.steps, entries.bytes)?;

        let steps = self.stored_steps(&mut entries)?;
        let stored = steps.remove(&(name.into(), occurrence));
        check_not_passed(stored.is_none() && steps.keys().any(|(other, later)| other == name && *later > occurrence))?;
        stored.as_ref().map_or(Ok(()), |step| check_kind(&step.kind, kind))?;
        let finished = stored.filter(|step| step.is_finished);
        match &finished {
            Some(step) => entries.bytes += step.value.as_ref().map_or(0, Vec::len),
            None => self.check_not_stopped(&mut entries)?,
        }
        Ok((Call { receipt: self.lease.receipt, name: name.into(), occurrence }, finished))
    }

    fn stored_steps<'a>(&self, entries: &'a mut Entries) -> Result<&'a mut HashMap<(String, i32), StoredStep>> {
        let has_steps =
            self.messages.iter().filter_map(|message| message.details.as_ref()).any(|details| details.has_steps);
        if let Some(store) = self.store().filter(|_| has_steps && entries.stored.is_none()) {
            entries.stored = Some(store.load_steps(self.lease.receipt)?);
        }
        Ok(entries.stored.get_or_insert_default())
    }

    /// A holder that has been asked to stop begins no new step. At a shutdown its task is given back, as if suspended.
    fn check_not_stopped(&self, entries: &mut Entries) -> Result<()> {
        let Err(stop) = self.lease.sleep(Duration::ZERO) else { return Ok(()) };
        entries.is_suspended = stop == Stop::Shutdown;
        let kind = match stop {
            Stop::Shutdown => ErrorKind::Suspended,
            Stop::Timeout => ErrorKind::Timeout,
            Stop::LeaseLost => ErrorKind::LeaseLost,
        };
        Err(Error::caused_by(kind, stop))
    }

    pub(super) fn key_of(&self, call: &Call) -> String {
        let origin = self.messages.first().and_then(|message| message.details.as_ref()?.origin);
        call.key(origin.unwrap_or(self.id().get()), self.created_at())
    }

    pub(super) fn check_fits(&self, value: &[u8]) -> Result<()> {
        check_totals(0, self.journal.lock().bytes + value.len())
    }

    pub(super) fn count_stored(&self, value: &[u8]) {
        let mut entries = self.journal.lock();
        entries.bytes += value.len();
        entries.has_advanced = true;
    }
}

pub(super) fn in_step(name: &str, error: Error) -> Error {
    error.context(format_args!("step {name:?}"))
}

pub(super) fn check_kind(stored: &str, called: StepKind) -> Result<()> {
    match stored == called.as_str() {
        true => Ok(()),
        false => Err(Error::invalid(format!(
            "it is stored as a {stored}, but was called as a {}; give it a new name",
            called.as_str()
        ))),
    }
}

/// A call that failed, and that a stored call of the same name followed, must fail again. A loop that retries a step would
/// otherwise run it a second time after it had succeeded.
pub(super) fn check_not_passed(is_passed: bool) -> Result<()> {
    match is_passed {
        true => Err(Error::caused_by(
            ErrorKind::Callback,
            "it failed in an earlier attempt, which went on to a later step of this name; to retry it, give it a name of its own",
        )),
        false => Ok(()),
    }
}

pub(super) fn check_totals(steps: usize, bytes: usize) -> Result<()> {
    if steps > MAX_STEPS {
        Err(Error::invalid(format!("a task can have at most {MAX_STEPS} steps; continue in a follow-up")))
    } else if bytes > MAX_STEP_BYTES {
        Err(Error::invalid(format!(
            "the values of a task's steps must have at most {MAX_STEP_BYTES} bytes (64 MiB) in all"
        )))
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A task that is in flight at an upgrade must get the key that the earlier release gave it.
    #[test]
    fn the_form_of_a_key_is_fixed() {
        let call = Call { receipt: Receipt { id: 17, token: 5 }, name: "a".into(), occurrence: 2 };
        assert_eq!(call.key(17, SystemTime::UNIX_EPOCH + Duration::from_secs(1)), "17-f4240-af63dc4c8601ec8c-2");
    }
}
