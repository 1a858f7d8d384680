//! TLS against a real server. The certificates are made with the `openssl` program.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::sync::OnceLock;

use pgwake::{Broker, ErrorKind};

use crate::support::db::{Db, await_listening};
use crate::support::server::{Server, give_to_server_user};
use crate::support::tour::tour;
use crate::support::{LONG, ms};

fn openssl(server: &Server, arguments: &str) {
    let output = Command::new("openssl").args(arguments.split(' ')).current_dir(server.directory()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

/// Makes `name.crt` and `name.key` in the server's directory. Without an issuer it is a self-signed authority.
fn certify(server: &Server, name: &str, issuer: Option<&str>) {
    let extensions = format!("subjectAltName=DNS:db.test\nbasicConstraints=critical,CA:{}", issuer.is_none());
    std::fs::write(server.directory().join("extensions"), extensions).unwrap();
    openssl(
        server,
        &format!(
            "req -new -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN={name} -keyout {name}.key -out request"
        ),
    );
    let signer =
        issuer.map_or(format!("-signkey {name}.key"), |ca| format!("-CA {ca}.crt -CAkey {ca}.key -CAcreateserial"));
    openssl(server, &format!("x509 -req -in request -days 2 -extfile extensions {signer} -out {name}.crt"));
    let key = server.directory().join(format!("{name}.key"));
    std::fs::set_permissions(&key, PermissionsExt::from_mode(0o600)).unwrap();
    give_to_server_user(&key);
}

/// A server for `db.test` that presents `certificate`.
fn start(certificate: &str) -> Server {
    let server = Server::start(&[]);
    for (name, issuer) in [("ca", None), ("stranger", None), ("leaf", Some("ca")), ("carol", Some("ca"))] {
        certify(&server, name, issuer);
    }
    let roles = "CREATE ROLE carol LOGIN; CREATE ROLE sealed LOGIN PASSWORD 'pw'; CREATE ROLE bare LOGIN";
    server.client().batch_execute(roles).unwrap();
    server.authenticate(&[
        "hostssl all carol all cert",
        "hostssl all sealed all scram-sha-256",
        "hostnossl all carol,sealed all reject",
        "hostssl all bare all reject",
    ]);
    let files = format!("ssl_cert_file = '../{certificate}.crt'\nssl_key_file = '../{certificate}.key'");
    server.configure(&["ssl = on", "ssl_ca_file = '../ca.crt'", &files]);
    server.restart();
    server
}

fn server() -> &'static Server {
    static SERVER: OnceLock<Server> = OnceLock::new();
    SERVER.get_or_init(|| start("leaf"))
}

/// `~` in `extra` stands for the server's directory. The host's name is never looked up.
fn string(server: &Server, extra: &str) -> String {
    let extra = extra.replace('~', server.directory().to_str().unwrap());
    format!("host=db.test hostaddr=127.0.0.1 port={} user=postgres dbname=postgres {extra}", server.port())
}

/// Whether the connection is encrypted, by the library's word and the server's.
#[track_caller]
fn encrypts(server: &Server, extra: &str) -> bool {
    let broker = Broker::connect(&string(server, extra)).unwrap();
    let sql = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
    let encrypted = broker.open_client().unwrap().query_one(sql, &[]).unwrap().get(0);
    assert_eq!(broker.health().unwrap().is_encrypted(), encrypted);
    encrypted
}

#[track_caller]
fn refused(server: &Server, extra: &str, words: &str) {
    let error = Broker::builder(&string(server, extra)).grace(LONG).connect().unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::Database | ErrorKind::InvalidInput), "{error:?}");
    assert!(error.to_string().contains(words), "{extra}: {error}");
}

#[test]
fn each_mode_encrypts_as_in_libpq() {
    for extra in ["sslmode=disable", "sslmode=allow", "sslmode=prefer user=bare"] {
        assert!(!encrypts(server(), extra), "{extra}");
    }
    for extra in [
        "",
        "sslmode=allow user=sealed password=pw",
        "sslmode=prefer",
        "sslmode=require",
        "sslmode=require channel_binding=require user=sealed password=pw",
        "sslmode=verify-ca sslrootcert=~/ca.crt",
        "sslmode=verify-full sslrootcert=~/ca.crt",
    ] {
        assert!(encrypts(server(), extra), "{extra}");
    }
}

#[test]
fn only_verify_full_checks_the_host_name() {
    assert!(encrypts(server(), "host=other.test sslmode=verify-ca sslrootcert=~/ca.crt"));
    refused(server(), "host=other.test sslmode=verify-full sslrootcert=~/ca.crt", "not valid for name");
}

#[test]
fn an_unknown_authority_is_refused() {
    for mode in ["require", "verify-ca", "verify-full"] {
        refused(server(), &format!("sslmode={mode} sslrootcert=~/stranger.crt"), "UnknownIssuer");
    }
    refused(server(), "host=other.test sslmode=verify-ca sslrootcert=~/stranger.crt", "UnknownIssuer");
    refused(server(), "sslmode=verify-full sslrootcert=~/absent.crt", "absent.crt");
    refused(server(), "sslmode=verify-full sslrootcert=~/ca.key", "sslrootcert");
}

#[test]
fn a_self_signed_certificate_can_be_its_own_root() {
    let server = start("stranger");
    assert!(encrypts(&server, "sslmode=require"));
    assert!(encrypts(&server, "sslmode=verify-full sslrootcert=~/stranger.crt"));
    assert!(encrypts(&server, "host=other.test sslmode=verify-ca sslrootcert=~/stranger.crt"));
    refused(&server, "host=other.test sslmode=verify-full sslrootcert=~/stranger.crt", "not valid for name");
    refused(&server, "sslmode=verify-ca sslrootcert=~/ca.crt", "certificate");
}

#[test]
fn a_certificate_without_extensions_serves_the_modes_that_check_nothing() {
    let server = start("leaf");
    openssl(&server, "req -new -nodes -newkey rsa:2048 -subj /CN=db.test -keyout leaf.key -out request");
    openssl(&server, "x509 -req -in request -days 2 -CA ca.crt -CAkey ca.key -out leaf.crt");
    give_to_server_user(&server.directory().join("leaf.key"));
    server.restart();
    assert!(encrypts(&server, "sslmode=prefer"));
    assert!(encrypts(&server, "sslmode=require"));
    refused(&server, "sslmode=verify-ca sslrootcert=~/stranger.crt", "certificate");
}

#[test]
fn a_client_certificate_logs_in() {
    assert!(encrypts(server(), "user=carol sslmode=require sslcert=~/carol.crt sslkey=~/carol.key"));
    refused(server(), "user=carol sslmode=require", "certificate");
    refused(server(), "user=carol sslmode=require sslcert=~/leaf.crt sslkey=~/leaf.key", "authentication failed");
    refused(server(), "user=carol sslmode=require sslcert=~/carol.crt sslkey=~/leaf.key", "sslcert");
}

#[test]
fn a_demand_for_tls_is_never_downgraded() {
    let root = server().directory().join("ca.crt");
    for mode in ["require", "verify-ca", "verify-full"] {
        refused(Server::shared(), &format!("sslmode={mode} sslrootcert={}", root.display()), "does not support TLS");
    }
    refused(server(), "sslmode=require user=bare", "pg_hba.conf");
    assert!(!encrypts(Server::shared(), "sslmode=prefer"));
}

#[test]
fn a_handshake_that_worked_before_is_worth_another_try() {
    let server = start("leaf");
    let broker = Broker::builder(&string(&server, "sslmode=require")).timeout(ms(50)).grace(LONG).connect().unwrap();
    server.configure(&["ssl = off"]);
    server.restart();
    let error = broker.open_client().err().unwrap();
    assert!(error.is_transient() && error.to_string().contains("does not support TLS"), "{error:?}");
}

#[test]
fn a_lenient_mode_reports_the_overload_behind_a_refusal() {
    let server = start("leaf");
    server.client().batch_execute("ALTER ROLE sealed CONNECTION LIMIT 0").unwrap();
    let builder =
        Broker::builder(&string(&server, "sslmode=allow user=sealed password=pw")).timeout(ms(50)).grace(LONG);
    assert_eq!(builder.connect_lazy().unwrap().open_client().err().unwrap().kind(), ErrorKind::Overloaded);
}

#[test]
fn everything_works_over_tls() {
    let db = Db::on(server());
    let text = string(server(), "sslmode=verify-full sslrootcert=~/ca.crt application_name=tour");
    let broker = db.builder_at(&text).connect().unwrap();
    await_listening(&broker);
    tour(&broker);
    let sql =
        "SELECT bool_and(ssl) FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE application_name ^@ 'tour'";
    assert!(db.value::<bool>(sql));
}
