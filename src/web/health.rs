//! `/healthz`. It needs no token, so it reveals no details, and asks the database at most once a second.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::http::Response;
use super::status::Status;
use crate::Broker;

const CACHE_TIME: Duration = Duration::from_secs(1);

/// How long a request waits for another's check.
const MAX_WAIT: Duration = Duration::from_secs(2);

/// When the last check ended, and whether it passed.
#[derive(Default)]
pub(super) struct HealthCheck(Mutex<Option<(Instant, bool)>>);

impl HealthCheck {
    pub fn respond(&self, broker: &Broker) -> Response {
        match self.is_healthy(broker) {
            true => Response::text(Status::Ok, "ok"),
            false => Response::text(Status::Unavailable, "the database or its schema is unavailable"),
        }
    }

    fn is_healthy(&self, broker: &Broker) -> bool {
        let Some(mut last) = self.0.try_lock_for(MAX_WAIT) else { return false };
        if let Some((_, passed)) = last.filter(|(at, _)| at.elapsed() < CACHE_TIME) {
            return passed;
        }
        let passed = broker.health().is_ok_and(|health| health.schema_problem().is_none());
        *last = Some((Instant::now(), passed));
        passed
    }
}
