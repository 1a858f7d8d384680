//! The token, forged requests and read-only mode.

use std::io::{Read, Write};

use pgwake::{Broker, Dashboard, ErrorKind, State};

use crate::site::{BEARER, Site, TOKEN, encode};

fn sign_in(site: &Site) -> String {
    let reply = site.send("GET", &format!("/?token={TOKEN}"), "", "").is(303);
    format!("Cookie: other=1; {}\r\n", reply.header("Set-Cookie").split(';').next().unwrap())
}

#[test]
fn only_the_health_check_and_the_assets_need_no_token() {
    let site = Site::new();
    let id = site.dead("secret-queue", "secret-payload", "secret-error");
    for target in
        ["/", "/tasks", &format!("/task?id={id}"), &format!("/payload?id={id}"), "/metrics", "/purge-matching", "/x"]
    {
        for headers in ["", "Authorization: Bearer correct-hors\r\n", "Authorization: Bearer \r\n"] {
            site.send("GET", target, headers, "").is(401).lacks("secret");
        }
    }
    site.send("POST", &format!("/retry?id={id}"), "", "").is(401);
    site.send("GET", "/?token=wrong-horse", "", "").is(401).has("That is not the token").lacks("wrong-horse");
    assert_eq!(site.state(id), Some(State::Dead));
    site.send("GET", "/healthz", "", "").is(200).has("ok");
    site.send("GET", "/style.css", "", "").is(200);
}

#[test]
fn the_link_trades_the_token_for_a_cookie() {
    let site = Site::new();
    let reply = site.send("GET", &format!("/tasks?token={TOKEN}&queue=q"), "X-Forwarded-Proto: https\r\n", "").is(303);
    assert_eq!(reply.header("Location"), "./tasks?queue=q");
    assert!(reply.header("Set-Cookie").ends_with("; HttpOnly; SameSite=Lax; Secure") && !reply.head.contains(TOKEN));
    let page = site.send("GET", "/", &sign_in(&site), "").is(200).lacks(TOKEN);
    assert!(page.header("Content-Security-Policy").starts_with("default-src 'none'"));
    assert!(!format!("{:?}", site.dashboard).contains(TOKEN));
}

#[test]
fn a_change_needs_a_post_from_one_of_our_own_forms() {
    let site = Site::new();
    site.db.queue().enqueue("x").unwrap();
    let cookie = sign_in(&site);
    let page = site.send("GET", "/", &cookie, "").body;
    let form = format!("csrf={}", &page.split_once("name=\"csrf\" value=\"").unwrap().1[..64]);

    site.send("GET", &format!("/pause?queue=q&{form}"), &cookie, "").is(405);
    site.send("POST", "/pause?queue=q", &cookie, "").is(403);
    site.send("POST", "/pause?queue=q", &cookie, "csrf=guess").is(403);
    site.send("POST", "/pause?queue=q", &format!("{cookie}Sec-Fetch-Site: same-site\r\n"), &form).is(403);
    site.send("POST", "/pause?queue=q", &format!("{BEARER}Origin: http://other.test\r\n"), "").is(403);
    assert!(!site.db.queue().info().unwrap().is_paused());

    site.send("POST", "/pause?queue=q", &cookie, &form).is(303);
    assert!(site.db.queue().info().unwrap().is_paused());
}

#[test]
fn an_action_leads_back_only_to_our_own_pages() {
    let site = Site::new();
    for (back, location) in [("//other.test/", "./"), ("./tasks?a=\r\nX: 1", "./tasks?a=%0D%0AX%3A+1")] {
        assert_eq!(
            site.post(&format!("/pause?queue=q&back={}", encode(back)), "").is(303).header("Location"),
            location
        );
    }
}

#[test]
fn read_only_refuses_changes_and_offers_none() {
    let site = Site::with(|db| Dashboard::builder(db.builder()).read_only(true));
    let id = site.dead("q", "x", "boom");
    for target in
        [&format!("/retry?id={id}"), "/purge-matching?queue=q", "/pause?queue=q", "/set-limits?queue=q&concurrency=1"]
    {
        site.post(target, "").is(403).has("read-only");
    }
    for target in ["/", "/queue?name=q", "/tasks", "/failures", &format!("/task?id={id}")] {
        site.get(target).is(200).lacks("csrf").lacks("-matching");
    }
    assert_eq!((site.state(id), site.db.count("queue WHERE paused")), (Some(State::Dead), 0));
}

#[test]
fn tokens_are_random_or_checked() {
    let builder =
        Dashboard::builder(Broker::builder(&crate::support::server::Server::shared().url())).listen("127.0.0.1:0");
    let token = |dashboard: Dashboard| dashboard.link().split_once("token=").unwrap().1.to_owned();
    let [first, second] = [(); 2].map(|()| token(builder.clone().start().unwrap()));
    assert!(first.len() == 32 && first != second);
    assert_eq!(token(builder.clone().token("\u{feff} from-a-file\r\n").start().unwrap()), "from-a-file");
    for bad in ["", "short", "two words here"] {
        assert_eq!(builder.clone().token(bad).start().unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}

#[test]
fn proxies_and_clients_get_what_they_expect() {
    let site = Site::new();
    for headers in ["X-Forwarded-Proto: https, http\r\n", "X-Forwarded-Proto: http\r\nForwarded: for=a;proto=https\r\n"]
    {
        assert!(site.send("GET", &format!("/?token={TOKEN}"), headers, "").header("Set-Cookie").ends_with("; Secure"));
    }
    let id = site.dead("q", "secret", "boom");
    for prefix in ["/metrics", "/jobs/healthz/x", "/%6detrics"] {
        site.get(&format!("{prefix}/payload?id={id}")).is(404);
    }
    site.get(&format!("/jobs/payload?id={id}")).is(200);

    let mut stream = std::net::TcpStream::connect(site.dashboard.address()).unwrap();
    write!(stream, "POST /pause HTTP/1.1\r\n{BEARER}Expect: 100-continue\r\nContent-Length: 7\r\n\r\n").unwrap();
    let mut interim = [0; 25];
    stream.read_exact(&mut interim).unwrap();
    assert_eq!(&interim, b"HTTP/1.1 100 Continue\r\n\r\n");
    stream.write_all(b"queue=q").unwrap();
    crate::site::Reply::read(stream).is(303);
}
