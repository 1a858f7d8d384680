//! TLS on rustls, with libpq's meaning of `sslmode` and its files.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature_with_raw_key};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::target::{SslFiles, SslMode};
use crate::error::{Error, ErrorKind, Result};

/// Connects, using TLS as `config` asks, and says whether TLS was used.
///
/// The files are read each time, so that renewed certificates take effect.
pub(super) fn connect(config: &postgres::Config, mode: SslMode, files: &SslFiles) -> Result<(postgres::Client, bool)> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let verifier = Arc::new(Verifier::new(mode, files, provider.clone())?);
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|error| Error::caused_by(ErrorKind::InvalidInput, error))?
        .dangerous()
        .with_custom_certificate_verifier(verifier.clone());
    let mut tls = match (&files.cert, &files.key) {
        (None, _) => builder.with_no_client_auth(),
        (Some(_), None) => return Err(Error::invalid("sslcert needs an sslkey")),
        (Some(cert), Some(key)) => {
            let private = PrivateKeyDer::from_pem_slice(&read("sslkey", key)?)
                .map_err(|_| bad_file("sslkey", key, "it holds no unencrypted PEM private key"))?;
            let chain = read_all("sslcert", cert)?;
            builder.with_client_auth_cert(chain, private).map_err(|error| bad_file("sslcert", cert, error))?
        }
    };
    tls.alpn_protocols = vec![b"postgresql".to_vec()];

    let client = config.connect(MakeRustlsConnect::new(tls)).map_err(classify)?;
    Ok((client, verifier.used.load(Relaxed)))
}

/// A refused certificate, or a server without TLS, is not cured by waiting as a broken link is.
fn classify(error: postgres::Error) -> Error {
    let io = std::error::Error::source(&error).and_then(|source| source.downcast_ref::<std::io::Error>());
    if io.and_then(|io| io.get_ref()).is_some_and(|inner| inner.is::<rustls::Error>()) {
        return Error::caused_by(ErrorKind::Database, error);
    }
    super::connection::classify(error)
}

fn bad_file(parameter: &str, path: &Path, problem: impl std::fmt::Display) -> Error {
    Error::invalid(format!("cannot use {parameter} {path:?}: {problem}"))
}

fn read(parameter: &str, path: &Path) -> Result<Vec<u8>> {
    let text = std::fs::read_to_string(path).map_err(|error| bad_file(parameter, path, error))?;
    Ok(text.trim_start_matches('\u{FEFF}').into())
}

fn read_all<T: PemObject>(parameter: &str, path: &Path) -> Result<Vec<T>> {
    match T::pem_slice_iter(&read(parameter, path)?).collect::<Result<Vec<_>, _>>() {
        Ok(items) if items.is_empty() => Err(bad_file(parameter, path, "it holds nothing of that kind in PEM form")),
        items => items.map_err(|error| bad_file(parameter, path, error)),
    }
}

/// A certificate's key. It is read as a root's would be, since only then does webpki take X.509 version 1,
/// which `openssl x509 -req` long made by default, and which the modes that check nothing must accept.
fn public_key(certificate: &CertificateDer<'_>) -> Result<SubjectPublicKeyInfoDer<'static>, rustls::Error> {
    const SEQUENCE: u8 = 0x30;

    let mut store = RootCertStore::empty();
    store.add(certificate.clone())?;
    let contents = &*store.roots.first().ok_or(CertificateError::BadEncoding)?.subject_public_key_info;
    let header = match u16::try_from(contents.len()).map_err(|_| CertificateError::BadEncoding)?.to_be_bytes() {
        [0, short @ ..0x80] => vec![SEQUENCE, short],
        [0, low] => vec![SEQUENCE, 0x81, low],
        [high, low] => vec![SEQUENCE, 0x82, high, low],
    };
    Ok([&header, contents].concat().into())
}

/// Checks as much as the mode asks: nothing, the chain, or the chain and the host name.
#[derive(Debug)]
struct Verifier {
    chain: Option<Arc<WebPkiServerVerifier>>,
    roots: Vec<CertificateDer<'static>>,
    check_name: bool,
    provider: Arc<CryptoProvider>,
    used: AtomicBool,
}

impl Verifier {
    fn new(mode: SslMode, files: &SslFiles, provider: Arc<CryptoProvider>) -> Result<Self> {
        let check_name = mode == SslMode::VerifyFull;
        let mut verifier = Self { chain: None, roots: Vec::new(), check_name, provider, used: false.into() };
        let root = match &files.root {
            // As in libpq, a root certificate makes the weaker modes verify the chain too.
            Some(root) => root,
            None if mode < SslMode::VerifyCa => return Ok(verifier),
            None => {
                return Err(Error::invalid(
                    "verifying the server needs sslrootcert: the file of its certificate authority, \
                     or sslrootcert=system for the public ones",
                ));
            }
        };
        verifier.roots = match root == Path::new("system") {
            true => rustls_native_certs::load_native_certs().certs,
            false => read_all("sslrootcert", root)?,
        };
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(verifier.roots.iter().cloned());
        let revoked = files.crl.as_ref().map_or(Ok(Vec::new()), |crl| read_all("sslcrl", crl))?;
        let chain =
            WebPkiServerVerifier::builder_with_provider(store.into(), verifier.provider.clone()).with_crls(revoked);
        verifier.chain = Some(chain.build().map_err(|error| bad_file("sslrootcert", root, error))?);
        Ok(verifier)
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        use CertificateError::{NotValidForName, NotValidForNameContext, Other};
        use rustls::Error::InvalidCertificate;

        self.used.store(true, Relaxed);
        let Some(chain) = &self.chain else { return Ok(ServerCertVerified::assertion()) };
        let verdict = match chain.verify_server_cert(leaf, intermediates, name, ocsp, now) {
            // A self-signed certificate may be its own root in libpq. webpki checks its dates, and then
            // refuses it for being an authority's.
            Err(InvalidCertificate(Other(_))) if self.roots.iter().any(|root| root == leaf) => {
                rustls::client::verify_server_name(&leaf.try_into()?, name)
            }
            verdict => verdict.map(drop),
        };
        match verdict {
            // The name is checked last, so the chain is good.
            Err(InvalidCertificate(NotValidForName | NotValidForNameContext { .. })) if !self.check_name => {}
            verdict => verdict?,
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.provider.signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let algorithms = &self.provider.signature_verification_algorithms;
        verify_tls13_signature_with_raw_key(message, &public_key(certificate)?, signature, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}
