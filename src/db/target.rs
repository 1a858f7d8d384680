//! What a connection string means, with the `PG*` variables and libpq's defaults filled in.

use std::path::{Path, PathBuf};
use std::time::Duration;

use postgres::Config;
use postgres::config::SslNegotiation;

use super::conninfo::{self, Parameters};
use super::passfile;
use crate::error::{Error, Result};
use crate::time::CENTURY;

/// The parameters that a variable can supply.
const VARIABLES: &[(&str, &str)] = &[
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("passfile", "PGPASSFILE"),
    ("service", "PGSERVICE"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("gssencmode", "PGGSSENCMODE"),
    ("sslmode", "PGSSLMODE"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("sslcrl", "PGSSLCRL"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    // Checks that we cannot make. They are read so that they are refused, rather than left out unseen.
    ("require_auth", "PGREQUIREAUTH"),
    ("requirepeer", "PGREQUIREPEER"),
    ("requiressl", "PGREQUIRESSL"),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION"),
    ("sslcertmode", "PGSSLCERTMODE"),
    ("sslcrldir", "PGSSLCRLDIR"),
];

/// Parameters that the driver understands, with our defaults. These notice a dead peer in about 20 s.
const DRIVER: &[(&str, Option<&str>)] = &[
    ("user", None),
    ("password", None),
    ("dbname", None),
    ("options", None),
    ("application_name", Some("pgwake")),
    ("channel_binding", None),
    ("sslnegotiation", None),
    ("connect_timeout", Some("5")),
    ("keepalives", None),
    ("keepalives_idle", Some("10")),
    ("keepalives_interval", Some("3")),
    ("keepalives_retries", None),
    ("tcp_user_timeout", Some("20000")),
];

/// Parameters that make no difference here: libpq's own, and hints that providers add for other clients.
const IGNORED: &[&str] = &[
    "client_encoding",
    "connection_limit",
    "gssencmode",
    "load_balance_hosts",
    "pgbouncer",
    "pool_timeout",
    "sslcompression",
    "sslsni",
    "supa",
];

/// Where libpq's usual builds look for the local server. The password file calls these `localhost`.
const SOCKET_DIRECTORIES: [&str; 2] = ["/var/run/postgresql", "/tmp"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

/// The files that TLS uses, where they are named or exist by default.
#[derive(Debug, Default)]
#[cfg_attr(not(feature = "tls"), expect(dead_code))]
pub(super) struct SslFiles {
    pub root: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub crl: Option<PathBuf>,
}

/// One server to try.
#[derive(Clone)]
pub(super) struct Host {
    pub config: Config,
    /// Host and port, for messages.
    pub label: String,
    pub is_socket: bool,
}

/// A checked connection string.
pub(crate) struct Target {
    pub(super) hosts: Vec<Host>,
    pub(super) ssl_mode: SslMode,
    #[cfg_attr(not(feature = "tls"), expect(dead_code))]
    pub(super) ssl_files: SslFiles,
    pub(super) connect_timeout: Duration,
}

impl Target {
    pub fn parse(text: &str) -> Result<Self> {
        Self::resolve(text, |name| std::env::var(name).ok(), std::env::home_dir().as_deref())
    }

    fn resolve(text: &str, variable: impl Fn(&str) -> Option<String>, home: Option<&Path>) -> Result<Self> {
        let mut given = conninfo::parse(text)?;
        for &(key, name) in VARIABLES {
            if let Some(value) = variable(name) {
                given.entry(key.into()).or_insert(value);
            }
        }
        given.retain(|_, value| !value.is_empty());
        for (alias, key) in
            [("fallback_application_name", "application_name"), ("keepalives_count", "keepalives_retries")]
        {
            if let Some(value) = given.remove(alias) {
                given.entry(key.into()).or_insert(value);
            }
        }

        refuse_unsupported(&mut given)?;
        let mut config = driver_config(&mut given)?;
        let connect_timeout = config.get_connect_timeout().map_or(CENTURY, |&timeout| timeout.min(CENTURY));
        // The driver's is for the socket to one address, and must leave time for the name's next address.
        config.connect_timeout(connect_timeout / 2);
        let (ssl_mode, ssl_files) = ssl(&mut given, home)?;
        if config.get_ssl_negotiation() == SslNegotiation::Direct && ssl_mode < SslMode::Require {
            return Err(Error::invalid("sslnegotiation=direct needs sslmode=require, verify-ca or verify-full"));
        }
        let passfile = given.remove("passfile").map(PathBuf::from).or_else(|| Some(home?.join(".pgpass")));
        let hosts = hosts(&mut given, &config, passfile.as_deref())?;
        if let Some(key) = given.keys().find(|key| !IGNORED.contains(&key.as_str())) {
            let name =
                VARIABLES.iter().find(|pair| pair.0 == key).map_or(String::new(), |pair| format!(" ({})", pair.1));
            return Err(Error::invalid(format!("the parameter {key:?}{name} is unknown or not supported")));
        }
        Ok(Self { hosts, ssl_mode, ssl_files, connect_timeout })
    }
}

fn keyword(value: &str) -> String {
    value.trim().to_ascii_lowercase()
}

fn refuse_unsupported(given: &mut Parameters) -> Result<()> {
    let problem = if given.contains_key("service") {
        "service files (service, PGSERVICE) are not supported; give the parameters themselves"
    } else if given.get("gssencmode").is_some_and(|mode| keyword(mode) == "require") {
        "gssencmode=require is not supported; use sslmode"
    } else {
        match given.remove("target_session_attrs").as_deref().map(keyword).as_deref() {
            None | Some("any" | "read-write" | "primary") => return Ok(()),
            Some(_) => "target_session_attrs must be any, read-write or primary, since a queue needs to write",
        }
    };
    Err(Error::invalid(problem))
}

fn driver_config(given: &mut Parameters) -> Result<Config> {
    let mut pairs = String::new();
    for &(key, default) in DRIVER {
        let Some(value) = given.remove(key).or(default.map(String::from)) else { continue };
        let is_text = matches!(key, "user" | "password" | "dbname" | "options" | "application_name");
        let value = if is_text { value } else { keyword(&value) };
        let pair = format!(" {key}='{}'", value.replace('\\', r"\\").replace('\'', r"\'"));
        pair.parse::<Config>().map_err(|_| Error::invalid(format!("the value of {key} is not valid")))?;
        pairs += &pair;
    }
    pairs.parse().map_err(|_| Error::invalid("its parameters are not valid"))
}

fn ssl(given: &mut Parameters, home: Option<&Path>) -> Result<(SslMode, SslFiles)> {
    let system_roots = given.get("sslrootcert").is_some_and(|root| root == "system");
    let mode = match given.remove("sslmode").as_deref().map(keyword).as_deref() {
        Some("verify-full") => SslMode::VerifyFull,
        None if system_roots => SslMode::VerifyFull,
        _ if system_roots => return Err(Error::invalid("sslrootcert=system needs sslmode=verify-full")),
        Some("disable") => SslMode::Disable,
        Some("allow") => SslMode::Allow,
        Some("prefer") | None => SslMode::Prefer,
        Some("require") => SslMode::Require,
        Some("verify-ca") => SslMode::VerifyCa,
        Some(_) => {
            return Err(Error::invalid("sslmode must be disable, allow, prefer, require, verify-ca or verify-full"));
        }
    };
    let mut file = |key: &str, default: &str| {
        let default = || Some(home?.join(".postgresql").join(default)).filter(|path| path.exists());
        given.remove(key).map(PathBuf::from).or_else(default)
    };
    let files = SslFiles {
        root: file("sslrootcert", "root.crt"),
        cert: file("sslcert", "postgresql.crt"),
        key: file("sslkey", "postgresql.key"),
        crl: file("sslcrl", "root.crl"),
    };
    Ok((mode, files))
}

fn hosts(given: &mut Parameters, base: &Config, passfile: Option<&Path>) -> Result<Vec<Host>> {
    let mut list = |key: &str| -> Vec<String> {
        given.remove(key).map_or_else(Vec::new, |list| list.split(',').map(|item| item.trim().into()).collect())
    };
    let (names, addresses, ports) = (list("host"), list("hostaddr"), list("port"));
    let count = names.len().max(addresses.len()).max(1);
    if ![names.len(), addresses.len()].iter().all(|&n| n == 0 || n == count)
        || (ports.len() > 1 && ports.len() != count)
    {
        return Err(Error::invalid("host, hostaddr and port must list the same number of items"));
    }

    let host = |index: usize| -> Result<Host> {
        let item = |list: &[String], index: usize| list.get(index).filter(|item| !item.is_empty()).cloned();
        let port = item(&ports, if ports.len() == 1 { 0 } else { index }).unwrap_or_else(|| "5432".into());
        let port: u16 = port.parse().map_err(|_| Error::invalid("port must be a number up to 65535"))?;
        let address = item(&addresses, index);
        let name = item(&names, index).or(address.clone()).unwrap_or_else(|| default_host(port));
        let is_socket = name.starts_with('/') && address.is_none();

        let mut config = base.clone();
        config.host(&name).port(port);
        if let Some(address) = address {
            config.hostaddr(address.parse().map_err(|_| Error::invalid("hostaddr must be an IP address"))?);
        }
        if let (None, Some(passfile)) = (base.get_password(), passfile) {
            let login = std::env::var("USER").unwrap_or_default();
            let user = base.get_user().unwrap_or(&login);
            let name = if SOCKET_DIRECTORIES.contains(&name.as_str()) { "localhost" } else { &name };
            let wanted = [name, &port.to_string(), base.get_dbname().unwrap_or(user), user];
            if let Some(password) = passfile::look_up(passfile, wanted) {
                config.password(password);
            }
        }
        Ok(Host { config, label: format!("{name}:{port}"), is_socket })
    };
    (0..count).map(host).collect()
}

/// The local server's socket, or else `localhost`.
fn default_host(port: u16) -> String {
    let has_socket = |directory: &&str| Path::new(directory).join(format!(".s.PGSQL.{port}")).exists();
    SOCKET_DIRECTORIES.into_iter().find(has_socket).unwrap_or("localhost").into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(text: &str, variables: &[(&str, &str)]) -> Result<Target> {
        Target::resolve(text, |name| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into()), None)
    }

    #[test]
    fn variables_fill_in_what_the_string_leaves_out() {
        let variables = [("PGHOST", "env"), ("PGPORT", "6000"), ("PGUSER", "bob"), ("PGPASSWORD", r"it's \ ok")];
        let target = resolve("postgres://ann@/app", &variables).unwrap();
        let Host { config, label, .. } = &target.hosts[0];
        assert_eq!((label.as_str(), config.get_user()), ("env:6000", Some("ann")));
        assert_eq!(config.get_password(), Some(&br"it's \ ok"[..]));
        assert_eq!(config.get_application_name(), Some("pgwake"));
    }

    #[test]
    fn a_variable_that_asks_for_a_check_we_lack_is_refused_by_name() {
        assert!(resolve("", &[("PGREQUIREPEER", "postgres")]).err().unwrap().to_string().contains("PGREQUIREPEER"));
    }

    #[test]
    fn a_silent_address_leaves_time_for_the_next() {
        let target = resolve("host=a connect_timeout=8", &[]).unwrap();
        assert_eq!(target.hosts[0].config.get_connect_timeout(), Some(&(target.connect_timeout / 2)));
        assert_eq!(target.connect_timeout, Duration::from_secs(8));
    }

    #[test]
    fn each_host_gets_its_port() {
        let labels = |text| resolve(text, &[]).unwrap().hosts.into_iter().map(|host| host.label).collect::<Vec<_>>();
        assert_eq!(labels("postgres://a:1,b/app"), ["a:1", "b:5432"]);
        assert_eq!(labels("host=a,b port=7"), ["a:7", "b:7"]);
    }

    #[test]
    fn what_providers_write_is_accepted() {
        for (query, mode) in [
            ("sslmode=require&channel_binding=require&options=endpoint%3Dep-1", SslMode::Require),
            ("pgbouncer=true&connection_limit=1", SslMode::Prefer),
            ("sslmode=Verify-Full&sslrootcert=ca.pem&target_session_attrs=read-write", SslMode::VerifyFull),
            ("sslrootcert=system", SslMode::VerifyFull),
            ("sslmode=allow&keepalives_count=3&gssencmode=disable", SslMode::Allow),
        ] {
            assert_eq!(resolve(&format!("postgres://u:p@h/d?{query}"), &[]).unwrap().ssl_mode, mode, "{query}");
        }
    }

    #[test]
    fn a_bad_parameter_is_named() {
        for (text, word) in [
            ("host=a sslmod=require", "\"sslmod\""),
            ("host=a sslmode=yes", "sslmode"),
            ("host=a port=http", "port"),
            ("host=a,b,c port=1,2", "port"),
            ("connect_timeout=soon", "connect_timeout"),
            ("sslrootcert=system sslmode=require", "verify-full"),
            ("target_session_attrs=standby", "target_session_attrs"),
            ("gssencmode=require", "gssencmode"),
            ("service=main", "service"),
            ("sslnegotiation=direct", "sslmode=require"),
        ] {
            assert!(resolve(text, &[]).err().unwrap().to_string().contains(word), "{text}");
        }
    }
}
