//! The pages in a real browser.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use pgwake::{Dashboard, NewTask, State};
use serde_json::json;

use crate::chromium::Browser;
use crate::driver::Driver;
use crate::pages::fill_with_hostile_text;
use crate::site::{HOSTILE, Site, TOKEN};
use crate::support::proxy::Proxy;
use crate::support::server::Server;

/// A reverse proxy that serves `target` under `/jobs/`, and drops every other request.
fn start_prefix_proxy(target: SocketAddr) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/jobs/", listener.local_addr().unwrap());
    let relay = move |mut client: TcpStream| {
        let mut start = [0; 11];
        client.read_exact(&mut start)?;
        let start = String::from_utf8_lossy(&start);
        let (method, rest) = start.split_once(" /jobs/").ok_or(std::io::ErrorKind::NotFound)?;
        let mut server = TcpStream::connect(target)?;
        write!(server, "{method} /{rest}")?;
        let (mut from, mut to) = (client.try_clone()?, server.try_clone()?);
        std::thread::spawn(move || std::io::copy(&mut from, &mut to));
        std::io::copy(&mut server, &mut client)?;
        client.shutdown(std::net::Shutdown::Both)
    };
    std::thread::spawn(move || {
        listener.incoming().flatten().for_each(|client| drop(std::thread::spawn(move || relay(client))))
    });
    url
}

#[test]
fn an_operator_works_by_keyboard_and_mouse_under_a_path_prefix() {
    let (site, mut browser) = (Site::new(), Browser::start());
    let dead = ["one", "two", "three"].map(|payload| site.dead("q", payload, "boom"));
    site.db.broker.queue("other").unwrap().enqueue("x").unwrap();
    let base = start_prefix_proxy(site.dashboard.address());
    browser.open(&base);
    browser.wait("document.activeElement.name == 'token'");
    browser.press(&format!("{TOKEN}\r"));
    browser.wait_for_text("Throughput");

    browser.press("2");
    browser.wait_for_text("4 tasks");
    browser.press("/ q \r");
    browser.wait_for_text("3 tasks");
    assert_eq!(browser.eval("location.href"), format!("{base}tasks?queue=q"));
    browser.press("jjx");
    browser.wait_for_text("1 selected");
    browser.click(".selected button");
    browser.wait_for_text("Retried 1 task.");
    assert_eq!(dead.map(|id| site.state(id).unwrap()), [State::Dead, State::Ready, State::Dead]);

    browser.click("#select-all");
    browser.click(".selected .danger");
    browser.wait_for_text("Cancel 3 tasks?");
    browser.click(".dialog a.button");
    browser.wait("$('#results')");
    browser.click("a[href^='./purge-matching']");
    browser.wait_for_text("Purge 3 tasks?");
    browser.click(".dialog button");
    browser.wait_for_text("Purged 3 tasks.");
    assert_eq!(site.db.count("tasks"), 1);

    browser.open(&format!("{base}queue?name=q"));
    browser.click("[name=concurrency]");
    browser.press("4\r");
    browser.wait_for_text("Saved the limits.");
    assert_eq!(site.db.queue().limits().unwrap().max_concurrency(), Some(4));
    assert_eq!(json!(browser.faults), json!([]));
}

#[test]
fn a_refresh_keeps_scroll_selection_and_typing_and_outlasts_an_outage() {
    let proxy = Proxy::start(Server::shared().port());
    let (site, mut browser) = (Site::with(|db| Dashboard::builder(db.builder_at(&proxy.url()))), Browser::start());
    let ids = site.db.queue().enqueue_many((0..40).map(|n| format!("payload {n}"))).unwrap();
    browser.open(&site.dashboard.link().replace("/?", "/tasks?"));
    browser.click(&format!("#task-{} input", ids[20].id()));
    browser.click("summary");
    browser.click("[name=tenant]");
    browser.press("half-ty");
    browser.eval("scrollTo(0, 600)");

    site.db.execute(&format!("DELETE FROM pgwake.work WHERE id IN ({}, {})", ids[20].id(), ids[30].id()));
    site.db.queue().enqueue("newcomer").unwrap();
    browser.wait_for_text("newcomer");
    let kept = "[scrollY, document.activeElement.value, document.activeElement.selectionStart, $('td :checked').value]";
    assert_eq!(browser.eval(kept), json!([600, "half-ty", 7, ids[20].id().to_string()]));
    assert_eq!(browser.eval("document.body.innerText.includes('payload 30')"), false);

    browser.eval(&format!(
        "document.activeElement.blur(); getSelection().selectAllChildren($('#task-{} code'))",
        ids[12].id()
    ));
    proxy.refuse();
    browser.wait("!$('#stale').hidden && $('#stale').innerText.includes('database is unreachable') && $('#results')");
    site.db.queue().enqueue(NewTask::new("urgent").priority(9)).unwrap();
    proxy.resume();
    browser.wait("$('#stale').hidden && $('tbody tr').innerText.includes('urgent')");
    assert_eq!(browser.eval("getSelection().toString().trim()"), "payload 12");

    // Selected text keeps its task on the page, which must then not claim to be live.
    site.db.execute(&format!("DELETE FROM pgwake.work WHERE id = {}", ids[12].id()));
    browser.wait_for_text("Selection held");
    browser.eval("getSelection().removeAllRanges()");
    browser.wait("!/Selection held|payload 12/.test(document.body.innerText)");

    browser.open(&format!("http://{}/task?id={}", site.dashboard.address(), ids[0].id()));
    site.db.execute(&format!("DELETE FROM pgwake.work WHERE id = {}", ids[0].id()));
    browser.wait("$('h1').innerText.includes('This task is done') && $('#stale').hidden");
    assert_eq!(json!(browser.faults), json!([]));
}

#[test]
fn every_page_fits_a_phone_in_the_dark_and_runs_no_stored_text() {
    let (site, mut browser) = (Site::new(), Browser::start());
    let pages = fill_with_hostile_text(&site);
    browser.open(&site.dashboard.link());
    let background = "getComputedStyle(document.body).backgroundColor";
    let light = browser.eval(background);
    browser.call(
        "Emulation.setEmulatedMedia",
        json!({ "features": [{ "name": "prefers-color-scheme", "value": "dark" }] }),
    );
    assert_ne!(browser.eval(background), light);

    browser.click("#queues tbody button");
    browser.wait_for_text("Resume");
    assert!(site.db.broker.queue(HOSTILE).unwrap().info().unwrap().is_paused());

    browser.resize(360, 700);
    for page in pages.iter().map(String::as_str).chain(["/workers"]) {
        browser.open(&format!("http://{}{page}", site.dashboard.address()));
        let checks = "[document.documentElement.scrollWidth <= innerWidth, !$('main img'), !$('#problem')]";
        assert_eq!(browser.eval(checks), json!([true, true, true]), "{page}");
    }
    browser.open(&format!("http://{}/tasks", site.dashboard.address()));
    assert_eq!(browser.eval("$('#sections a:last-child').getBoundingClientRect().right <= innerWidth"), true);
    browser.click("#select-all");
    browser.wait("$('td :checked')");
    assert_eq!(json!(browser.faults), json!([]));
}

#[test]
fn a_search_is_stopped_and_goes_on() {
    let (site, mut browser) = (Site::new(), Browser::start());
    site.db.queue().enqueue_many((0..25_000).map(|_| "hay").chain(["order 4711"])).unwrap();
    // The page's own requests wait at a gate, so that Stop comes while one is under way.
    let gate =
        "const send = fetch; window.sent = 0; const opened = new Promise((resolve) => window.open_gate = resolve);
                window.fetch = async (...request) => { sent++; await opened; return send(...request); }";
    browser.call("Page.addScriptToEvaluateOnNewDocument", json!({ "source": format!("{{ {gate} }}") }));
    browser.open(&site.dashboard.link().replace("/?", "/tasks?payload=4711&"));
    browser.wait("sent == 1 && $('.going-on')");
    browser.click("#stop");
    browser.eval("open_gate()");
    browser.wait("!$('.going-on')");
    assert_eq!(browser.eval("[sent, Boolean($('#go-on'))]"), json!([1, true]));
    browser.click("#go-on");
    browser.wait("$('tbody tr')?.innerText.includes('order 4711') && !$('#progress')");
}

#[test]
fn a_refresh_does_not_let_an_edited_form_undo_a_limit_that_was_saved_meanwhile() {
    let (site, mut browser) = (Site::new(), Browser::start());
    let set = |count| site.db.queue().set_limits(pgwake::Limits::new().concurrency(count)).unwrap();
    set(4);
    browser.open(&site.dashboard.link().replace("/?", "/queue?name=q&"));
    browser.click("[name=concurrency]");
    browser.press("5");
    set(6);
    site.db.queue().pause().unwrap();
    browser.wait_for_text("Resume");
    browser.press("\r");
    browser.wait_for_text("Someone else has changed concurrency to 6");
    assert_eq!(site.db.queue().limits().unwrap().max_concurrency(), Some(6));
}
