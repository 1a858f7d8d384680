//! The pages. Each reads a bounded number of rows, however long the queues are, except that a run's inputs are counted.

mod failures;
mod groups;
mod overview;
mod queue;
mod runs;
mod schedules;
mod steps;
mod task;
mod tasks;
mod tenant;
mod workers;

pub(super) use self::groups::group_info;
pub(super) use self::steps::resolve;
pub(super) use self::task::{download, task_info};
use super::context::Context;
use super::params::{Params, Url};
use super::problem::Problem;
use super::view::Page;

type Render = fn(&Context<'_>) -> Result<Page, Problem>;

/// Names and ids are in the query and never in the path, where a proxy would rewrite a name such as `a/../b`.
const PAGES: [(&str, Render); 12] = [
    ("", overview::page),
    ("queue", queue::page),
    ("tenant", tenant::page),
    ("tasks", tasks::page),
    ("task", task::page),
    ("failures", failures::page),
    ("workers", workers::page),
    ("schedules", schedules::page),
    ("groups", groups::list),
    ("group", groups::page),
    ("runs", runs::list),
    ("run", runs::page),
];

pub(super) fn find(route: &str) -> Option<Render> {
    PAGES.into_iter().find(|(other, _)| *other == route).map(|(_, render)| render)
}

/// The URL of the page at `route`, if there is one, without any secret.
pub(super) fn url(route: &str, params: &Params) -> Option<Url> {
    let (route, _) = PAGES.into_iter().find(|(other, _)| *other == route)?;
    Some(Url::to(route).with_params(params).without("token").without("csrf").without("ticket"))
}
