//! Connection strings and passwords, against a server that asks for one.

use std::os::unix::fs::PermissionsExt;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use pgwake::postgres::NoTls;
use pgwake::{Broker, ErrorKind};

use crate::support::alone::{alone_with, whole_log};
use crate::support::db::await_listening;
use crate::support::proxy::Proxy;
use crate::support::server::Server;
use crate::support::{LONG, eventually, ms};

const PASSWORD: &str = "s3cret @:/?#%&='é";
const ENCODED: &str = "s3cret%20%40%3A%2F%3F%23%25%26%3D%27%C3%A9";

fn server() -> &'static Server {
    static SERVER: OnceLock<Server> = OnceLock::new();
    SERVER.get_or_init(|| {
        let server = Server::start(&[]);
        let roles = format!("CREATE ROLE ann LOGIN PASSWORD $${PASSWORD}$$; CREATE ROLE bob LOGIN PASSWORD 'first'");
        server.client().batch_execute(&roles).unwrap();
        server.authenticate(&["host all ann,bob all scram-sha-256", "local all ann scram-sha-256"]);
        server.restart();
        server
    })
}

/// The user, database and application name, and whether the link is a Unix socket.
fn identity(text: &str) -> String {
    let sql =
        "SELECT concat_ws('|', user, current_catalog, current_setting('application_name'), inet_client_addr() IS NULL)";
    Broker::connect(text).unwrap().open_client().unwrap().query_one(sql, &[]).unwrap().get(0)
}

#[test]
fn urls_pairs_and_sockets_all_connect() {
    let (port, directory) = (server().port(), server().directory().to_str().unwrap());
    let quoted = PASSWORD.replace('\'', r"\'");
    for (text, over_socket) in [
        (format!(" postgresql://ann:{ENCODED}@127.0.0.1:{port}/postgres?pgbouncer=true\n"), 'f'),
        (format!("host=127.0.0.1 port={port} user=ann password='{quoted}' dbname=postgres"), 'f'),
        (format!("host={directory} port={port} user=ann password='{quoted}' dbname=postgres sslmode=require"), 't'),
        (format!("postgres://ann:{ENCODED}@{}:{port}/postgres", directory.replace('/', "%2F")), 't'),
        (format!("postgres:///postgres?host={directory}&port={port}&user=ann&password={ENCODED}"), 't'),
    ] {
        assert_eq!(identity(&text), format!("ann|postgres|pgwake client|{over_socket}"), "{text}");
    }
}

#[test]
fn variables_supply_what_the_string_leaves_out() {
    alone_with(
        |process| {
            let port = server().port();
            process.env("PGPORT", port.to_string()).envs([
                ("PGHOST", "127.0.0.1"),
                ("PGUSER", "ann"),
                ("PGPASSWORD", PASSWORD),
                ("PGDATABASE", "postgres"),
                ("PGAPPNAME", "shop"),
            ]);
            port
        },
        |_| {
            assert_eq!(identity(""), "ann|postgres|shop client|f");
            assert_eq!(identity("user=postgres application_name=till"), "postgres|postgres|till client|f");
        },
    );
}

#[test]
fn the_password_file_is_read() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("127.0.0.1:*:*:ann:{}\n", PASSWORD.replace(':', r"\:"))).unwrap();
    std::fs::set_permissions(&file, PermissionsExt::from_mode(0o600)).unwrap();
    let text = format!("{}?user=ann&passfile={}", server().url(), file.path().display());
    assert!(identity(&text).starts_with("ann|"));

    let (port, socket) = (server().port(), server().directory().display());
    std::fs::write(&file, format!("{socket}:*:*:ann:{}\n", PASSWORD.replace(':', r"\:"))).unwrap();
    let text = format!("host={socket} port={port} user=ann dbname=postgres passfile={}", file.path().display());
    assert!(identity(&text).starts_with("ann|"));
}

#[test]
fn what_waiting_cannot_cure_fails_the_connect_and_is_named() {
    for (query, kind, words) in [
        ("user=ann&password=wrong", ErrorKind::Database, "password authentication failed"),
        ("user=ann", ErrorKind::Database, "password"),
        ("dbname=absent", ErrorKind::Database, "\"absent\" does not exist"),
        ("sslmod=require", ErrorKind::InvalidInput, "\"sslmod\""),
    ] {
        let error = Broker::builder(&format!("{}?{query}", server().url())).grace(LONG).connect().unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(words), "{query}: {error:?}");
    }
}

#[test]
fn a_connector_can_rotate_the_password() {
    let proxy = Proxy::start(server().port());
    let vault = Arc::new(Mutex::new("first"));
    let password = vault.clone();
    let builder = Broker::builder(&format!("{}?user=bob", proxy.url()));
    let broker = builder.connector(move |config| Ok(config.clone().password(*password.lock()).connect(NoTls)?));
    let broker = broker.connect().unwrap();
    assert!(!broker.health().unwrap().is_encrypted());

    server().client().batch_execute("ALTER ROLE bob PASSWORD 'second'").unwrap();
    proxy.cut();
    assert_eq!(broker.health().unwrap_err().sqlstate(), Some("28P01"));
    *vault.lock() = "second";
    eventually("the new password is used", || broker.health().is_ok());
    await_listening(&broker);
}

#[test]
fn passwords_stay_out_of_errors_logs_and_debug() {
    alone_with(
        |_| server().port(),
        |port| {
            let proxy = Proxy::start(port);
            let url =
                |password: &str, rest: &str| format!("postgres://ann:{password}@127.0.0.1:{}/{rest}", proxy.port());
            let mut said = String::new();
            for bad in [url("s3cret", "postgres"), url(ENCODED, "absent"), url(ENCODED, "x?y=z"), url("s3cret%", "")] {
                let error = Broker::builder(&bad).grace(LONG).connect().unwrap_err();
                said += &format!("{error} {error:?} {:?}", std::error::Error::source(&error));
            }
            let good = url(ENCODED, "postgres");
            let builder = Broker::builder(&good).listener_url(&good).timeout(ms(100));
            let broker = builder.clone().connect().unwrap();
            await_listening(&broker);
            proxy.refuse();
            eventually("the listener fails", || broker.polling_reason().is_some());
            said += &format!("{builder:?} {broker:?} {:?} {:?}", broker.queue("q"), broker.polling_reason());
            said += &format!("{:?} {:?} {}", broker.health(), builder.connect(), whole_log());
            assert!(said.contains("not reachable yet") && !said.contains("s3cret"), "{said}");
        },
    );
}

#[test]
fn only_without_the_feature_is_a_demand_for_tls_refused_with_the_cure() {
    for mode in ["require", "verify-ca", "verify-full"] {
        let url = format!("{}?sslmode={mode}", server().url());
        for builder in [Broker::builder(&url), Broker::builder(&server().url()).listener_url(&url)] {
            let error = builder.connect_lazy().err();
            let names_the_cure = error.as_ref().is_some_and(|error| {
                error.kind() == ErrorKind::InvalidInput && error.to_string().contains("\"tls\" feature")
            });
            assert_eq!(names_the_cure, cfg!(not(feature = "tls")), "{error:?}");
        }
    }
}

#[test]
fn a_connector_without_tls_cannot_downgrade_a_demand_for_it() {
    let builder = Broker::builder(&format!("{}?sslmode=require", server().url())).grace(LONG);
    let error = builder.connector(|config| Ok(config.connect(NoTls)?)).connect().unwrap_err();
    assert!(error.to_string().contains("TLS"), "{error}");
}

#[test]
fn a_changed_password_file_takes_effect_at_the_next_connection() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "*:*:*:*:stale ").unwrap();
    let text = format!("{}?user=ann&passfile={}", server().url(), file.path().display());
    let broker = Broker::builder(&text).connect_lazy().unwrap();
    let error = broker.open_client().err().unwrap();
    assert!(
        error.to_string().contains("the password came from") && error.to_string().contains("spaces around"),
        "{error}"
    );
    std::fs::write(&file, format!("*:*:*:*:{}", PASSWORD.replace(':', r"\:"))).unwrap();
    broker.open_client().unwrap();
}

#[test]
fn an_unreachable_server_is_named_by_what_was_tried() {
    let failure = |builder: pgwake::BrokerBuilder| {
        builder.timeout(ms(1)).grace(LONG).connect_lazy().unwrap().health().unwrap_err().to_string()
    };
    let directory = tempfile::tempdir().unwrap();
    let error = failure(Broker::builder(&format!("host={} hostaddr='' port=7", directory.path().display())));
    assert!(error.contains(&format!("the socket {}/.s.PGSQL.7", directory.path().display())), "{error}");
    // The connector stands in for the default server, which the test does not own.
    let error = failure(Broker::builder("host='' hostaddr=''").connector(|_| Err("it is down".into())));
    assert!(error.contains("no host was given") && error.contains("PGHOST"), "{error}");
}

#[cfg(target_os = "linux")]
#[test]
fn an_abstract_socket_connects() {
    let (server, name) = (Server::start(&[]), format!("@pgwake-test-{}", fastrand::u64(..)));
    server.configure(&[&format!("unix_socket_directories = '{name}'")]);
    server.restart();
    assert!(identity(&format!("host={name} port={} user=postgres", server.port())).ends_with("|t"));
}
