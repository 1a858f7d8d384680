//! What pages and actions are given: their request, and what the dashboard keeps between requests.

use super::auth::Secrets;
use super::bulk::BulkRunner;
use super::memory::Tickets;
use super::params::{Params, Url};
use super::problem::Problem;
use crate::{Broker, BulkOperation, Cursor, FailureReport, Queue, TaskInfo};

/// What all requests share.
pub(super) struct Shared {
    pub bulk: BulkRunner,
    /// The dry runs behind the confirmations that are being shown.
    pub counts: Tickets<BulkOperation>,
    pub searches: Tickets<Search>,
    pub failures: Tickets<FailureReport>,
    pub secrets: Secrets,
    pub is_read_only: bool,
}

/// The search for one page of tasks. It takes several requests if few tasks match.
pub(super) struct Search {
    pub tasks: Vec<TaskInfo>,
    pub examined: u64,
    pub next: Option<Cursor>,
}

/// What a page or an action is given.
pub(super) struct Context<'a> {
    pub shared: &'a Shared,
    pub broker: &'a Broker,
    pub params: &'a Params,
    /// The page's own URL. For an action, it is that of the page to go back to.
    pub here: Url,
    /// Tells this page's forms from those of the same page at another time.
    pub once: String,
}

impl Context<'_> {
    /// Where a form of this page posts to make a change, once, and come back.
    pub fn form_target(&self, action: Url) -> Url {
        action.with("back", &self.here).with("once", &self.once)
    }

    /// The queue that the request names.
    pub fn queue(&self) -> Result<Queue, Problem> {
        Ok(self.broker.queue(self.params.require("queue")?)?)
    }
}
