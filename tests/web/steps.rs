//! The steps on a task's page.

use pgwake::State;

use crate::site::{HOSTILE, Site};
use crate::support::NEVER;
use crate::support::db::fetch;

#[test]
fn a_tasks_page_lists_its_steps_and_resolves_its_promise() {
    let site = Site::new();
    let id = site.db.queue().enqueue("x").unwrap().id();
    let task = fetch(&site.db.queue());
    task.step_bytes(HOSTILE, |_| anyhow::Ok(b"ch_17".into())).unwrap();
    task.step_wait_bytes("paid", HOSTILE, NEVER).unwrap_err();
    task.release(NEVER).unwrap();

    let page = site
        .get(&format!("/task?id={id}"))
        .is(200)
        .has("ch_17")
        .has("waits for a promise")
        .lacks(HOSTILE)
        .lacks("Run now");
    site.post(&page.link("/resolve?"), "value=paid+in+full").is(303).has("Resolved");
    assert_eq!(site.state(id), Some(State::Ready));
    site.get(&format!("/task?id={id}")).is(200).has("paid in full").lacks("/resolve?");
    site.post(&page.link("/resolve?"), "").is(303).has("has a value already");
}
