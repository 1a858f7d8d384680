//! Connects with the real `psql` and with `pgwake`, under the same strings, variables and files, and compares them.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use crate::harness::{BINARY, Ended, run};
use crate::support::server::{Server, give_to_server_user, programs};

/// Makes the certificates, keys, revocation lists, password files and service files that the cases name.
const FILES: &str = r#"
new="openssl req -new -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
for ca in ca stranger; do $new -x509 -days 2 -subj /CN=$ca -keyout $ca.key -out $ca.crt; done
issue() { # name, Common Name, extension
    $new -subj /CN=$2 -keyout $1.key -out request
    echo "$3" > extensions
    openssl x509 -req -in request -days 2 -CA ca.crt -CAkey ca.key -CAcreateserial ${3:+-extfile extensions} -out $1.crt
}
issue leaf ignored.test subjectAltName=DNS:db.test
issue common db.test basicConstraints=CA:false
issue bare db.test ''
issue carol carol ''
openssl pkey -in carol.key -outform DER -out carol.der
openssl pkcs8 -topk8 -nocrypt -in carol.key -outform DER -out carol.pk8
openssl pkcs8 -topk8 -in carol.key -passout pass:sesame -out carol.aes
openssl pkcs8 -topk8 -v2 des3 -in carol.key -passout pass:sesame -out carol.des3

printf '[ca]\ndefault_ca=d\n[d]\ndatabase=index\ncrlnumber=number\ndefault_md=sha256\ndefault_crl_days=2\n' > ca.cnf
: > index; echo 01 > number
ca="openssl ca -config ca.cnf -cert ca.crt -keyfile ca.key"
$ca -gencrl -out good.crl
$ca -gencrl -crl_lastupdate 20200101000000Z -crl_nextupdate 20200102000000Z -out expired.crl
$ca -revoke leaf.crt
$ca -gencrl -out revoked.crl
for name in good revoked; do mkdir $name.d; cp $name.crl $name.d; openssl rehash $name.d; done
mkdir -p empty.d home/.postgresql system

printf '# caf\351\r\n\\*:*:*:*:wrong\r\ndb.test:*:postgres:ann:pw\r\n*:*:*:%s:pw\r\n' "$(id -un)" > pgpass
printf '[app]\r\n# note\r\nuser=ann\r\npassword=pw\r\nsslmode=disable\r\n\r\n[broken]\r\nuser\r\n' > services
printf '[shared]\nuser=ann\npassword=pw\n' > system/pg_service.conf
cp pgpass open.pgpass; cp pgpass home/.pgpass; cp services home/.pg_service.conf
cp carol.crt home/.postgresql/postgresql.crt; cp carol.key home/.postgresql/postgresql.key
chmod 600 *.key carol.* pgpass home/.pgpass home/.postgresql/*; chmod 644 open.pgpass
"#;

/// What `HOME=home` stands for. psql 14 ignores `HOME`, so it is given the files by name.
const HOME_FILES: &str = "PGPASSFILE=home/.pgpass PGSERVICEFILE=home/.pg_service.conf \
                          PGSSLCERT=home/.postgresql/postgresql.crt PGSSLKEY=home/.postgresql/postgresql.key";

/// How a connection ends up.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Link {
    Tls,
    Plain,
    Refused,
}

use Link::{Plain, Refused, Tls};

struct Bench(Server);

impl Bench {
    fn start(certificate: &str, settings: &[&str]) -> Self {
        let server = Server::start(&[]);
        run(Command::new("sh").args(["-ec", FILES]).current_dir(server.directory())).exits(0);
        let me = run(Command::new("id").arg("-un")).exits(0).stdout;
        let roles = "CREATE ROLE carol LOGIN SUPERUSER; CREATE ROLE ann LOGIN SUPERUSER PASSWORD 'pw'";
        server.client().batch_execute(roles).unwrap();
        if me.trim() != "postgres" {
            let role = format!("CREATE ROLE \"{}\" LOGIN SUPERUSER PASSWORD 'pw'", me.trim());
            server.client().batch_execute(&role).unwrap();
        }
        pgwake::Broker::connect(&server.url()).unwrap().migrate().unwrap();
        // Each enqueue then records whether its own connection was encrypted.
        let probe = "CREATE FUNCTION public.link() RETURNS text RETURN \
                     (SELECT concat(session_user, ' ', ssl) FROM pg_stat_ssl WHERE pid = pg_backend_pid()); \
                     ALTER TABLE pgwake.work ADD COLUMN link text DEFAULT public.link()";
        server.client().batch_execute(probe).unwrap();
        server.authenticate(&[
            "host all postgres all trust",
            "hostssl all carol all cert",
            "host all carol all reject",
            "host all all all scram-sha-256",
        ]);
        let bench = Self(server);
        bench.present(certificate, settings);
        bench
    }

    fn present(&self, certificate: &str, settings: &[&str]) {
        let key = self.0.directory().join(format!("{certificate}.key"));
        std::fs::set_permissions(&key, PermissionsExt::from_mode(0o600)).unwrap();
        give_to_server_user(&key);
        let files = format!("ssl_cert_file = '../{certificate}.crt'\nssl_key_file = '../{certificate}.key'");
        self.0.configure(&[&["ssl = on", "ssl_ca_file = '../ca.crt'", &files], settings].concat());
        self.0.restart();
    }

    /// Runs a client in the server's directory. The variables lead to this server, and no name is ever looked up.
    fn client(&self, program: &Path, variables: &str) -> Command {
        let mut command = Command::new(program);
        command.env_clear().current_dir(self.0.directory()).env("HOME", self.0.directory());
        command.envs([("PGHOST", "db.test"), ("PGHOSTADDR", "127.0.0.1"), ("PGDATABASE", "postgres")]);
        command.envs([("PGUSER", "postgres"), ("PGSYSCONFDIR", "system")]).env("PGPORT", self.0.port().to_string());
        for (name, value) in variables.split_whitespace().map(|pair| pair.split_once('=').unwrap()) {
            if value.is_empty() {
                command.env_remove(name)
            } else {
                command.env(name, value)
            };
        }
        command
    }

    fn pgwake(&self, text: &str, variables: &str) -> Ended {
        run(self.client(BINARY.as_ref(), variables).args(["enqueue", "q", "x", "--database-url", text]))
    }

    /// Each case is a connection string, variables, and what both clients must arrive at, as the same user.
    #[track_caller]
    fn compare(&self, cases: &[(&str, &str, Link)]) {
        let (mut admin, mut differences) = (self.0.client(), Vec::new());
        let program = programs().join("psql");
        let ignores_home = run(Command::new(&program).arg("--version")).exits(0).stdout.contains("(PostgreSQL) 14.");
        for &(text, variables, expected) in cases {
            let mut psql =
                self.client(&program, if ignores_home && variables == "HOME=home" { HOME_FILES } else { variables });
            let psql = run(psql.args(["-XAtw", "-c", "SELECT public.link()", "-d", text]));
            let ours = self.pgwake(text, variables);
            let link = ours.stdout.trim().parse::<i64>().map_or(String::new(), |id| {
                admin.query_one("SELECT link FROM pgwake.work WHERE id = $1", &[&id]).unwrap().get(0)
            });
            let actual = link.rsplit_once(' ').map_or(Refused, |(_, ssl)| if ssl == "t" { Tls } else { Plain });
            if link != psql.stdout.trim() || actual != expected {
                differences.push(format!(
                    "{text:?} {variables:?}, expected {expected:?}\n psql {psql:?}\n ours {link:?} {ours:?}"
                ));
            }
        }
        assert!(differences.is_empty(), "{}", differences.join("\n"));
    }
}

#[test]
fn certificates_keys_and_revocation_lists_count_as_in_psql() {
    let bench = Bench::start("leaf", &[]);
    bench.compare(&[
        ("sslmode=disable", "", Plain),
        ("sslmode=allow", "", Plain),
        ("sslmode=prefer", "", Tls),
        ("sslcert=absent sslkey=absent", "", Tls),
        ("sslrootcert=absent", "", Tls),
        ("sslrootcert=stranger.crt", "", Plain),
        ("sslrootcert=ca.key", "", Plain),
        ("sslcert=carol.crt sslkey=absent", "", Plain),
        ("sslmode=require sslcert=absent sslrootcert=absent", "", Tls),
        ("sslmode=require sslcert=carol.crt sslkey=absent", "", Refused),
        ("sslmode=require sslrootcert=stranger.crt", "", Refused),
        ("sslmode=verify-ca", "", Refused),
        ("sslmode=verify-ca sslrootcert=absent", "", Refused),
        ("sslmode=verify-full sslrootcert=ca.crt sslsni=0", "", Tls),
        ("sslmode=verify-full sslrootcert=ca.crt host=ignored.test", "", Refused),
        ("sslmode=verify-ca sslrootcert=ca.crt sslcrl=good.crl", "", Tls),
        ("sslmode=verify-ca sslrootcert=ca.crt sslcrl=absent", "", Tls),
        ("sslmode=verify-ca sslrootcert=ca.crt sslcrl=expired.crl", "", Refused),
        ("sslmode=verify-ca sslrootcert=ca.crt sslcrl=revoked.crl", "", Refused),
        ("sslmode=verify-ca sslrootcert=ca.crt sslcrldir=good.d", "", Tls),
        ("sslmode=verify-ca sslrootcert=ca.crt", "PGSSLCRLDIR=revoked.d", Refused),
        ("sslmode=verify-ca sslrootcert=ca.crt sslcrldir=empty.d", "", Refused),
        ("user=carol", "", Refused),
        ("user=carol", "HOME=home", Tls),
        ("user=carol sslcert=carol.crt sslkey=carol.key", "", Tls),
        ("user=carol sslcert=carol.crt sslkey=carol.der", "", Tls),
        ("user=carol sslcert=carol.crt sslkey=carol.pk8", "", Tls),
        ("user=carol sslcert=carol.crt sslkey=carol.aes sslpassword=sesame", "", Tls),
        ("user=carol sslcert=carol.crt sslkey=carol.des3 sslpassword=sesame", "", Tls),
        ("user=carol sslcert=carol.crt sslkey=carol.aes sslpassword=wrong", "", Refused),
        ("user=carol sslcert=carol.crt sslkey=ca.key", "", Refused),
    ]);
    bench.pgwake("sslrootcert=stranger.crt", "").exits(0).says("warning: connecting without TLS");
    bench.pgwake("sslmode=require sslrootcert=absent", "").exits(0).says("sslrootcert \"absent\" does not exist");
    bench.pgwake("user=carol sslcert=carol.crt sslkey=carol.aes", "").exits(1).says("sslpassword");
}

#[test]
fn curves_versions_and_old_certificates_count_as_in_psql() {
    let bench = Bench::start("common", &["ssl_ecdh_curve = secp521r1"]);
    bench.compare(&[
        ("sslmode=prefer", "", Tls),
        ("sslmode=require ssl_min_protocol_version=TLSv1.3", "", Tls),
        ("sslmode=require ssl_max_protocol_version=TLSv1.2", "", Tls),
        ("ssl_min_protocol_version=TLSv1.3 ssl_max_protocol_version=TLSv1.2", "", Refused),
        ("sslmode=verify-full sslrootcert=ca.crt", "", Tls),
        ("sslmode=verify-full sslrootcert=ca.crt host=other.test", "", Refused),
        ("sslmode=verify-full sslrootcert=stranger.crt", "", Refused),
    ]);
    bench.present("bare", &["ssl_ecdh_curve = prime256v1", "ssl_max_protocol_version = 'TLSv1.2'"]);
    bench.compare(&[("sslmode=prefer", "", Tls), ("sslmode=require", "PGSSLMINPROTOCOLVERSION=TLSv1.3", Refused)]);
    bench.0.configure(&["ssl = off"]);
    bench.0.restart();
    bench.compare(&[
        ("sslrootcert=ca.key sslcert=absent", "", Plain),
        ("requiressl=1", "", Refused),
        ("postgres", "PGREQUIRESSL=1", Refused),
        ("postgres", "PGREQUIRESSL=1 PGSSLMODE=prefer", Plain),
    ]);
}

#[test]
fn passwords_services_and_parameters_count_as_in_psql() {
    let bench = Bench::start("leaf", &[]);
    bench.compare(&[
        ("user=ann", "", Refused),
        ("user=ann", "HOME=home", Tls),
        ("user=ann passfile=pgpass", "", Tls),
        ("user=ann passfile=pgpass password=wrong", "", Refused),
        ("user=ann passfile=pgpass host=other.test", "", Refused),
        ("user=ann", "PGPASSFILE=open.pgpass", Refused),
        ("passfile=pgpass", "PGUSER=", Tls),
        ("passfile=pgpass", "PGUSER= USER=stranger", Tls),
        ("service=app", "HOME=home", Plain),
        ("service=app sslmode=require", "PGSERVICEFILE=services", Tls),
        ("postgres", "PGSERVICE=app PGSERVICEFILE=services PGSSLMODE=require", Plain),
        ("postgres:///?service=shared", "PGSERVICEFILE=services", Tls),
        ("service=shared", "PGSERVICEFILE=absent", Refused),
        ("service=broken", "PGSERVICEFILE=services", Refused),
        ("service=absent", "PGSERVICEFILE=services", Refused),
        ("postgres:///?%75ser=ann&password=pw&ssl=true", "", Tls),
        ("krbsrvname=x gsslib=x gssencmode=disable sslcompression=0 replication=false client_encoding=UTF8", "", Tls),
        ("requirepeer=stranger target_session_attrs=prefer-standby fallback_application_name=x", "", Tls),
        ("keepalives=1 keepalives_idle=5 keepalives_interval=5 keepalives_count=2 tcp_user_timeout=9000", "", Tls),
        ("target_session_attrs=standby", "", Refused),
        ("options=-cno_such_setting=1", "", Refused),
        ("sslmod=require", "", Refused),
    ]);
    bench.pgwake("", "PGPASSFILE=open.pgpass").exits(0).says("warning: the password file").says("chmod it to 0600");
    bench
        .pgwake("user=ann passfile=pgpass host=other.test", "")
        .exits(1)
        .says("no line of \"pgpass\" matches other.test:");
    // psql refuses these, which Prisma and SQLAlchemy write.
    bench.pgwake("postgresql:///postgres?schema=public", "").exits(0);
    bench.pgwake("postgresql+psycopg2://ann:pw@/postgres", "").exits(0);
}
