//! What a connection string means, with the `PG*` variables and libpq's defaults filled in.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use postgres::Config;
use postgres::config::SslNegotiation;

use super::conninfo::Parameters;
use super::tls_options::{SslMode, TlsOptions};
use super::{keywords, os_user};
use crate::error::{Error, Result};
use crate::time::CENTURY;

/// Parameters that the driver understands, with our defaults. The defaults detect a dead peer in about 20 s.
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

/// Where libpq's usual builds look for the local server. The password file calls these `localhost`.
pub(super) const SOCKET_DIRECTORIES: [&str; 2] = ["/var/run/postgresql", "/tmp"];

/// One server to try.
#[derive(Clone)]
pub(super) struct Host {
    pub config: Config,
    /// The host and port, or the socket's path, for messages.
    pub label: String,
    pub is_socket: bool,
    /// Whether traffic to it stays on this machine.
    pub is_local: bool,
    /// What to look for in the password file: the host, port, database and user.
    pub passfile_key: [String; 4],
}

/// A checked connection string.
pub(crate) struct Target {
    pub(super) hosts: Vec<Host>,
    pub(super) tls: TlsOptions,
    /// The password file. It is `None` if a password was given.
    pub(super) passfile: Option<PathBuf>,
    pub(super) connect_timeout: Duration,
    /// Whether nothing named a host, so that the default one is used.
    pub(super) has_default_host: bool,
}

impl Target {
    pub fn parse(text: &str) -> Result<Self> {
        Self::resolve(text, |name| std::env::var(name).ok(), std::env::home_dir().as_deref())
    }

    fn resolve(text: &str, variable: impl Fn(&str) -> Option<String>, home: Option<&Path>) -> Result<Self> {
        let mut given = keywords::gather(text, variable, home)?;
        let mut config = driver_config(&mut given)?;
        let connect_timeout = config.get_connect_timeout().map_or(CENTURY, |&timeout| timeout.min(CENTURY));
        // The driver's timeout is for the socket to one address, and must leave time for the name's next address.
        config.connect_timeout(connect_timeout / 2);
        let tls = TlsOptions::take(&mut given, home)?;
        if config.get_ssl_negotiation() == SslNegotiation::Direct && tls.mode < SslMode::Require {
            return Err(Error::invalid("sslnegotiation=direct needs sslmode=require, verify-ca or verify-full"));
        }
        let passfile = given.remove("passfile").map(PathBuf::from).or_else(|| Some(home?.join(".pgpass")));
        let passfile = passfile.filter(|_| config.get_password().is_none());
        let has_default_host = !given.contains_key("host") && !given.contains_key("hostaddr");
        let hosts = hosts(&mut given, &config)?;
        if !has_default_host && !hosts.iter().any(|host| host.is_socket) {
            // libpq applies this check only to Unix sockets.
            given.remove("requirepeer");
        }
        keywords::refuse_unsupported(&given)?;
        Ok(Self { hosts, tls, passfile, connect_timeout, has_default_host })
    }
}

fn driver_config(given: &mut Parameters) -> Result<Config> {
    let mut pairs = String::new();
    for &(key, default) in DRIVER {
        let Some(value) = given.remove(key).or(default.map(String::from)) else { continue };
        let is_text = matches!(key, "user" | "password" | "dbname" | "options" | "application_name");
        let value = if is_text { value } else { keywords::normalise(&value) };
        let pair = format!(" {key}='{}'", value.replace('\\', r"\\").replace('\'', r"\'"));
        pair.parse::<Config>().map_err(|_| Error::invalid(format!("the value of {key} is not valid")))?;
        pairs += &pair;
    }
    pairs.parse().map_err(|_| Error::invalid("its parameters are not valid"))
}

fn hosts(given: &mut Parameters, base: &Config) -> Result<Vec<Host>> {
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

    let user = base.get_user().map(String::from).or_else(os_user::name).unwrap_or_default();
    let host = |index: usize| -> Result<Host> {
        let item = |list: &[String], index: usize| list.get(index).filter(|item| !item.is_empty()).cloned();
        let port = item(&ports, if ports.len() == 1 { 0 } else { index }).unwrap_or_else(|| "5432".into());
        let port: u16 = port.parse().map_err(|_| Error::invalid("port must be a number up to 65535"))?;
        let address = item(&addresses, index);
        let name = item(&names, index).or(address.clone()).unwrap_or_else(|| default_host(port));
        let address: Option<IpAddr> = address
            .map(|text| text.parse().map_err(|_| Error::invalid("hostaddr must be an IP address")))
            .transpose()?;
        let is_socket = name.starts_with(['/', '@']) && address.is_none();
        let is_loopback = match address.or(name.parse().ok()) {
            Some(address) => address.to_canonical().is_loopback(),
            None => name.eq_ignore_ascii_case("localhost"),
        };

        let mut config = base.clone();
        match name.strip_prefix('@') {
            // A name in Linux's abstract namespace starts with NUL, which libpq spells as `@`.
            #[cfg(unix)]
            Some(abstract_name) if is_socket => config.host_path(format!("\0{abstract_name}")),
            _ => config.host(&name),
        };
        config.port(port);
        if let Some(address) = address {
            config.hostaddr(address);
        }
        let label = if is_socket { format!("the socket {name}/.s.PGSQL.{port}") } else { format!("{name}:{port}") };
        let name = if SOCKET_DIRECTORIES.contains(&name.as_str()) { "localhost".into() } else { name };
        let passfile_key = [name, port.to_string(), base.get_dbname().unwrap_or(&user).into(), user.clone()];
        Ok(Host { config, label, is_socket, is_local: is_socket || is_loopback, passfile_key })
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
    fn only_sockets_and_loopback_addresses_are_local() {
        let is_local = |text| resolve(text, &[]).unwrap().hosts[0].is_local;
        assert!(["host=/run/pg", "host=localhost", "host=::1", "host=db hostaddr=127.0.0.2"].into_iter().all(is_local));
        assert!(!["host=db", "host=192.0.2.1", "host=localhost hostaddr=192.0.2.1"].into_iter().any(is_local));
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
            ("schema=public&socket_timeout=5&pool_timeout=0", SslMode::Prefer),
            ("requiressl=1&sslcertmode=allow&gssdelegation=0&max_protocol_version=latest", SslMode::Require),
            ("sslrootcert=system", SslMode::VerifyFull),
            ("sslmode=allow&keepalives_count=3&gssencmode=disable", SslMode::Allow),
        ] {
            assert_eq!(resolve(&format!("postgres://u:p@h/d?{query}"), &[]).unwrap().tls.mode, mode, "{query}");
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
            ("service=main servicefile=/dev/null", "\"main\" is not defined"),
            ("require_auth=scram-sha-256", "require_auth"),
            ("host=/run/pg requirepeer=postgres", "requirepeer"),
            ("sslcertmode=require", "sslcertmode"),
            ("replication=database", "replication"),
            ("min_protocol_version=3.2", "min_protocol_version"),
            ("sslaccept=strict", "sslaccept"),
            ("ssl_max_protocol_version=TLSv1.1", "ssl_max_protocol_version"),
            ("sslnegotiation=direct", "sslmode=require"),
        ] {
            assert!(resolve(text, &[]).err().unwrap().to_string().contains(word), "{text}");
        }
    }
}
