//! libpq's connection parameters: where each may come from, and which are ignored or refused.

use std::path::Path;

use super::conninfo::Parameters;
use super::{conninfo, service};
use crate::error::{Error, Result};

/// How the name of the directory starts that holds the socket of a `LocalServer`.
pub(crate) const PRIVATE_SOCKET_PREFIX: &str = "pgwake-local-";

/// The parameters that an environment variable can supply.
const VARIABLES: &[(&str, &str)] = &[
    ("application_name", "PGAPPNAME"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("dbname", "PGDATABASE"),
    ("gssencmode", "PGGSSENCMODE"),
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("min_protocol_version", "PGMINPROTOCOLVERSION"),
    ("options", "PGOPTIONS"),
    ("passfile", "PGPASSFILE"),
    ("password", "PGPASSWORD"),
    ("port", "PGPORT"),
    ("require_auth", "PGREQUIREAUTH"),
    ("requirepeer", "PGREQUIREPEER"),
    ("requiressl", "PGREQUIRESSL"),
    ("service", "PGSERVICE"),
    ("servicefile", "PGSERVICEFILE"),
    ("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION"),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION"),
    ("sslcert", "PGSSLCERT"),
    ("sslcertmode", "PGSSLCERTMODE"),
    ("sslcrl", "PGSSLCRL"),
    ("sslcrldir", "PGSSLCRLDIR"),
    ("sslkey", "PGSSLKEY"),
    ("sslmode", "PGSSLMODE"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslsni", "PGSSLSNI"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    ("user", "PGUSER"),
];

/// Parameters that have no effect here, and whose absence weakens nothing.
const IGNORED: &[&str] = &[
    // These are libpq's.
    "client_encoding",
    "gssdelegation",
    "gsslib",
    "krbsrvname",
    "load_balance_hosts",
    "max_protocol_version",
    "oauth_ca_file",
    "oauth_client_id",
    "oauth_client_secret",
    "oauth_issuer",
    "oauth_scope",
    "sslcompression",
    "sslkeylogfile",
    // These are added by Prisma, SQLAlchemy and Supabase for their own clients.
    "connection_limit",
    "max_connection_lifetime",
    "max_idle_connection_lifetime",
    "pgbouncer",
    "pool_timeout",
    "prepared_statement_cache_size",
    "schema",
    "socket_timeout",
    "statement_cache_size",
    "supa",
];

/// Parameters that ask for something that the driver cannot do. Each has the values that ask for nothing
/// and are therefore accepted, and the advice for any other value.
const RESTRICTED: &[(&str, &[&str], &str)] = &[
    ("gssencmode", &["disable", "prefer"], "use sslmode for encryption"),
    ("min_protocol_version", &["3.0"], "only protocol 3.0 is spoken"),
    ("replication", &["0", "false", "no", "off"], "a queue needs an ordinary connection"),
    ("require_auth", &[], "to insist on SCRAM, use channel_binding=require"),
    ("requirepeer", &[], "the owner of the server's process cannot be checked"),
    ("scram_client_key", &[], "give the password"),
    ("scram_server_key", &[], "give the password"),
    ("sslaccept", &["accept_invalid_certs"], "use sslmode=verify-full with sslrootcert"),
    ("sslidentity", &[], "use sslcert and sslkey"),
    ("target_session_attrs", &["any", "prefer-standby", "primary", "read-write"], "a queue needs to write"),
];

/// Gathers the parameters as libpq does: the string wins over its service, which wins over the variables.
pub(super) fn gather(text: &str, variable: impl Fn(&str) -> Option<String>, home: Option<&Path>) -> Result<Parameters> {
    let mut given = conninfo::parse(text)?;
    // The variables describe some other server. A `hostaddr` among them would send a private server's tasks there.
    let is_private = given.get("host").is_some_and(|host| {
        host.starts_with('/') && host.rsplit('/').next().is_some_and(|name| name.starts_with(PRIVATE_SOCKET_PREFIX))
    });
    let variable = |name: &str| variable(name).filter(|_| !is_private);
    let mut environment: Parameters =
        VARIABLES.iter().filter_map(|&(key, name)| Some((key.into(), variable(name)?))).collect();
    let mut take = |key: &str| given.remove(key).or(environment.remove(key)).filter(|value| !value.is_empty());
    let (name, file) = (take("service"), take("servicefile"));
    let from_service = match name {
        Some(name) => service::look_up(&name, file, home, variable("PGSYSCONFDIR"))?,
        None => Parameters::new(),
    };

    let mut all = Parameters::new();
    for mut layer in [environment, from_service, given] {
        // `requiressl=1` is the old spelling of `sslmode=require`.
        if layer.remove("requiressl").is_some_and(|value| value.trim().starts_with('1')) {
            layer.entry("sslmode".into()).or_insert("require".into());
        }
        all.extend(layer);
    }
    all.retain(|key, value| !value.is_empty() && !IGNORED.contains(&key.as_str()));
    for (alias, key) in [("fallback_application_name", "application_name"), ("keepalives_count", "keepalives_retries")]
    {
        if let Some(value) = all.remove(alias) {
            all.entry(key.into()).or_insert(value);
        }
    }
    Ok(all)
}

/// Checks what is left once the supported parameters have been taken out.
pub(super) fn refuse_unsupported(left: &Parameters) -> Result<()> {
    for (key, value) in left {
        let variable =
            VARIABLES.iter().find(|pair| pair.0 == key).map_or(String::new(), |pair| format!(" ({})", pair.1));
        let problem = match RESTRICTED.iter().find(|rule| rule.0 == key) {
            None => format!("the parameter {key:?} is unknown"),
            Some((_, [], advice)) => format!("the parameter {key}{variable} is not supported; {advice}"),
            Some((_, accepted, _)) if accepted.contains(&normalise(value).as_str()) => continue,
            Some((_, accepted, advice)) => format!("{key}{variable} must be one of: {}; {advice}", accepted.join(", ")),
        };
        return Err(Error::invalid(problem));
    }
    Ok(())
}

/// Normalises a value that is one of a fixed set of words.
pub(super) fn normalise(value: &str) -> String {
    value.trim().to_ascii_lowercase()
}
