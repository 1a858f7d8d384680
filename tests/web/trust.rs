//! Double clicks, Back and Enter in a real browser, beside a running worker.

use pgwake::{NewTask, Schedule, State, Task, Worker};
use serde_json::json;

use crate::chromium::Browser;
use crate::driver::Driver;
use crate::firefox::Firefox;
use crate::nginx::Nginx;
use crate::site::{Site, TOKEN};
use crate::support::NEVER;

#[test]
fn each_click_acts_once_on_what_was_chosen() {
    let (site, mut browser) = (Site::new(), Browser::start());
    let link = site.dashboard.link();
    act_once(&site, &mut browser, &link);
    assert_eq!(json!(browser.faults), json!([]));
}

#[test]
#[ignore = "./dev browsers runs it"]
fn the_same_holds_in_firefox_behind_nginx_with_tls_and_a_prefix() {
    let (site, mut browser) = (Site::new(), Firefox::start());
    let nginx = Nginx::start(site.dashboard.address());
    act_once(&site, &mut browser, &format!("{}?token={TOKEN}", nginx.url));
    let cookies = browser.call("GetCookies", json!({}));
    assert_eq!([&cookies[0]["secure"], &cookies[0]["path"]], [&json!(true), &json!("/jobs")]);
}

fn act_once(site: &Site, browser: &mut impl Driver, link: &str) {
    let (broker, base) = (&site.db.broker, link.split_once('?').unwrap().0);
    let busy = broker.queue("busy").unwrap();
    let _worker = Worker::builder(&busy).start(|_: &Task| Err("always".into())).unwrap();
    busy.enqueue_many((0..20).map(|_| "x")).unwrap();
    let dead = ["one", "two", "three", "four"].map(|payload| site.dead("q", payload, "boom"));
    browser.open(link);

    // Back brings no tick onto another task, and no value into the filter. Enter on a tick does nothing.
    browser.open(&format!("{base}tasks?queue=q&state=dead"));
    browser.click(&format!("#task-{} input", dead[2]));
    browser.press("\r");
    browser.click(&format!("#task-{} a.id", dead[0]));
    browser.wait_for_text("Failed attempts");
    site.dead("q", "five", "boom");
    browser.eval("history.back()");
    browser.wait_for_text("5 tasks");
    assert_eq!(browser.eval("$('td :checked')"), json!(null));
    browser.click("[name=job]");
    browser.press("typo\r");
    browser.wait_for_text("No tasks here");
    browser.eval("history.back()");
    browser.wait("$('tbody tr') && $('[name=job]').value == ''");
    assert_eq!(site.state(dead[2]), Some(State::Dead));

    browser.click("a[href^='./purge-matching']");
    browser.wait_for_text("Purge 5 tasks?");
    let later = site.dead("q", "six", "boom");
    let point = browser.point(".dialog button");
    browser.double_click_at(point);
    browser.wait_for_text("Purged 5 tasks.");
    assert_eq!(site.state(later), Some(State::Dead));

    for n in 0..30 {
        let task = site.db.queue().envelope(NewTask::new(format!("tick {n}")));
        broker.set_schedule(&format!("schedule {n:02}"), Schedule::every(NEVER), task).unwrap();
    }
    browser.open(&format!("{base}schedules"));
    for (route, notice, label) in [("run", "Enqueued task", "Run now"), ("pause", "Paused schedule 20", "Resume")] {
        let point = browser.point(&format!("tr:nth-child(21) form[action^='./{route}-schedule'] button"));
        let scroll = browser.eval("scrollY");
        browser.double_click_at(point);
        browser.wait_for_text(notice);
        assert_eq!(browser.eval("[scrollY, document.activeElement.innerText]"), json!([scroll, label]));
    }
    assert_eq!(site.db.count("tasks WHERE queue = 'q' AND state = 'ready'"), 1);
    assert_eq!(site.db.count("schedule WHERE paused"), 1);

    site.db.queue().enqueue_many((0..25_000).map(|_| "hay").chain(["order 4711"])).unwrap();
    browser.open(&format!("{base}tasks?payload=4711"));
    browser.wait("$('tbody tr')?.innerText.includes('order 4711') && !$('#progress')");
}
