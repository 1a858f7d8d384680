//! The connection parameters that configure TLS. They are checked also without the `tls` feature.

use std::path::{Path, PathBuf};

use super::conninfo::Parameters;
use super::keywords::normalise;
use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

/// The path that a parameter names, or libpq's default for it.
#[cfg_attr(not(feature = "tls"), expect(dead_code))]
pub(super) struct TlsFile {
    pub parameter: &'static str,
    pub path: PathBuf,
    pub is_default: bool,
}

#[cfg_attr(not(feature = "tls"), expect(dead_code))]
pub(super) struct TlsOptions {
    pub mode: SslMode,
    pub root: Option<TlsFile>,
    pub cert: Option<TlsFile>,
    pub key: Option<TlsFile>,
    pub key_password: Option<String>,
    pub crl: Option<TlsFile>,
    pub crl_directory: Option<TlsFile>,
    /// The allowed minor versions: 2 stands for TLS 1.2.
    pub versions: std::ops::RangeInclusive<u8>,
    pub send_server_name: bool,
}

impl TlsOptions {
    /// Takes the TLS parameters out of `given`.
    pub fn take(given: &mut Parameters, home: Option<&Path>) -> Result<Self> {
        let mode = take_mode(given)?;
        let min = take_version(given, "ssl_min_protocol_version")?.unwrap_or(2).max(2);
        let max = take_version(given, "ssl_max_protocol_version")?.unwrap_or(3);
        if max < min {
            return Err(Error::invalid(format!("ssl_max_protocol_version must be at least TLSv1.{min}")));
        }
        let send_cert = match given.remove("sslcertmode").as_deref().map(normalise).as_deref() {
            None | Some("allow") => true,
            Some("disable") => false,
            Some(_) => {
                return Err(Error::invalid(
                    "sslcertmode (PGSSLCERTMODE) must be allow or disable; require is not supported",
                ));
            }
        };
        let mut file = |parameter: &'static str, default: Option<&str>| match given.remove(parameter) {
            Some(path) => Some(TlsFile { parameter, path: path.into(), is_default: false }),
            None => Some(TlsFile { parameter, path: home?.join(".postgresql").join(default?), is_default: true }),
        };
        let crl_directory = file("sslcrldir", None);
        Ok(Self {
            mode,
            root: file("sslrootcert", Some("root.crt")),
            cert: file("sslcert", Some("postgresql.crt")).filter(|_| send_cert),
            key: file("sslkey", Some("postgresql.key")),
            crl: file("sslcrl", crl_directory.is_none().then_some("root.crl")),
            crl_directory,
            key_password: given.remove("sslpassword"),
            versions: min..=max,
            send_server_name: given.remove("sslsni").is_none_or(|value| value.trim().starts_with('1')),
        })
    }
}

fn take_mode(given: &mut Parameters) -> Result<SslMode> {
    let system_roots = given.get("sslrootcert").is_some_and(|root| root == "system");
    match given.remove("sslmode").as_deref().map(normalise).as_deref() {
        Some("verify-full") => Ok(SslMode::VerifyFull),
        None if system_roots => Ok(SslMode::VerifyFull),
        _ if system_roots => Err(Error::invalid("sslrootcert=system needs sslmode=verify-full")),
        Some("disable") => Ok(SslMode::Disable),
        Some("allow") => Ok(SslMode::Allow),
        Some("prefer") | None => Ok(SslMode::Prefer),
        Some("require") => Ok(SslMode::Require),
        Some("verify-ca") => Ok(SslMode::VerifyCa),
        Some(_) => Err(Error::invalid("sslmode must be disable, allow, prefer, require, verify-ca or verify-full")),
    }
}

fn take_version(given: &mut Parameters, key: &str) -> Result<Option<u8>> {
    let minor = |value: String| {
        let mut names = ["tlsv1", "tlsv1.1", "tlsv1.2", "tlsv1.3"].into_iter().zip(0..);
        let found = names.find(|(name, _)| *name == normalise(&value)).map(|(_, minor)| minor);
        found.ok_or_else(|| Error::invalid(format!("{key} must be TLSv1.2 or TLSv1.3")))
    };
    given.remove(key).map(minor).transpose()
}
