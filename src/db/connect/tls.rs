//! TLS on rustls, with libpq's meaning of `sslmode` and its files.

mod certificate;
mod files;
mod p521;
mod verifier;

use std::sync::Arc;

use rustls::ClientConfig;
use rustls::sign::SingleCertAndKey;
use rustls::version::{TLS12, TLS13};
use tokio_postgres_rustls::MakeRustlsConnect;

use self::verifier::Verifier;
use super::tls_options::TlsOptions;
use super::warnings::Warnings;
use crate::error::{Error, ErrorKind, Result};

/// Connects, using TLS as `config` asks, and says whether TLS was used.
///
/// The files are read each time, so that renewed certificates take effect.
pub(super) fn connect(
    config: &postgres::Config,
    options: &TlsOptions,
    warnings: &Warnings,
) -> Result<(postgres::Client, bool)> {
    let mut provider = rustls::crypto::aws_lc_rs::default_provider();
    provider.kx_groups.push(&p521::P521);
    let provider = Arc::new(provider);
    let verifier = Arc::new(Verifier::new(options, provider.clone(), warnings)?);
    let identity = files::client_identity(options, &provider, warnings)?;
    let versions = [(3, &TLS13), (2, &TLS12)].into_iter().filter(|(minor, _)| options.versions.contains(minor));
    let builder = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&Vec::from_iter(versions.map(|(_, version)| version)))
        .map_err(|error| Error::caused_by(ErrorKind::InvalidInput, error))?
        .dangerous()
        .with_custom_certificate_verifier(verifier.clone());
    let mut tls = match identity {
        Some(identity) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity))),
        None => builder.with_no_client_auth(),
    };
    tls.alpn_protocols = vec![b"postgresql".to_vec()];
    tls.enable_sni = options.send_server_name;

    let client = config.connect(MakeRustlsConnect::new(tls)).map_err(classify)?;
    Ok((client, verifier.was_used()))
}

/// rustls's errors arrive as I/O errors, but waiting does not cure a refused certificate.
fn classify(error: postgres::Error) -> Error {
    let io = std::error::Error::source(&error).and_then(|source| source.downcast_ref::<std::io::Error>());
    if io.and_then(|io| io.get_ref()).is_some_and(|inner| inner.is::<rustls::Error>()) {
        return Error::caused_by(ErrorKind::Database, error);
    }
    crate::db::connection::classify(error)
}
