//! Checks the server's certificate as far as `sslmode` asks: not at all, its chain, or its chain and its name.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{CertificateError, DigitallySignedStruct, RootCertStore, SignatureScheme};
use x509_cert::spki::SubjectPublicKeyInfoRef;

use super::certificate::{common_name_matches, constrains_names, public_key};
use super::files::revocation_lists;
use crate::db::connect::tls_options::{SslMode, TlsOptions};
use crate::db::connect::warnings::Warnings;
use crate::error::{Error, Result};

#[derive(Debug)]
pub(super) struct Verifier {
    /// This is `None` if the chain is not checked.
    chain: Option<Arc<WebPkiServerVerifier>>,
    roots: Vec<CertificateDer<'static>>,
    check_name: bool,
    provider: Arc<CryptoProvider>,
    used: AtomicBool,
}

impl Verifier {
    pub fn new(options: &TlsOptions, provider: Arc<CryptoProvider>, warnings: &Warnings) -> Result<Self> {
        let (must_verify, check_name) = (options.mode >= SslMode::VerifyCa, options.mode == SslMode::VerifyFull);
        let mut verifier = Self { chain: None, roots: Vec::new(), check_name, provider, used: false.into() };
        // As in libpq, a root certificate that exists makes the weaker modes verify the chain too.
        let root = options.root.as_ref().filter(|root| (must_verify && !root.is_default) || root.is_present(warnings));
        let root = match root {
            Some(root) => root,
            None if !must_verify => return Ok(verifier),
            None => {
                return Err(Error::invalid(
                    "verifying the server needs sslrootcert: the file of its certificate authority, \
                     or sslrootcert=system for the public ones",
                ));
            }
        };
        verifier.roots = match root.path == Path::new("system") {
            true => rustls_native_certs::load_native_certs().certs,
            false => root.read_pem()?,
        };
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(verifier.roots.iter().cloned());
        let lists = revocation_lists(options, warnings)?;
        let builder = WebPkiServerVerifier::builder_with_provider(store.into(), verifier.provider.clone());
        let chain = builder.with_crls(lists).enforce_revocation_expiration().build();
        verifier.chain = Some(chain.map_err(|error| root.error(error))?);
        Ok(verifier)
    }

    /// Whether a handshake took place. Under `sslmode=prefer`, the server may have declined TLS.
    pub fn was_used(&self) -> bool {
        self.used.load(Relaxed)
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
        let result = match chain.verify_server_cert(leaf, intermediates, name, ocsp, now) {
            // libpq lets a self-signed certificate be its own root. webpki checks its dates, and then refuses
            // it for being an authority's certificate.
            Err(InvalidCertificate(Other(_))) if self.roots.contains(leaf) => {
                rustls::client::verify_server_name(&leaf.try_into()?, name)
            }
            result => result.map(drop),
        };
        // webpki applies an authority's name constraints only to alternative names, so under such
        // constraints the Common Name is not trusted.
        let has_common_name =
            || common_name_matches(leaf, name) && !self.roots.iter().chain(intermediates).any(constrains_names);
        match result {
            // The name is checked last, so this error means that the chain is good.
            Err(InvalidCertificate(NotValidForName | NotValidForNameContext { .. }))
                if !self.check_name || has_common_name() => {}
            result => result?,
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let supported = &self.provider.signature_verification_algorithms;
        verify_tls12_signature(message, certificate, signature, supported).or_else(|error| {
            // That function refuses X.509 version 1, so the signature is also checked against the bare key.
            let key = public_key(certificate)?;
            let key = SubjectPublicKeyInfoRef::try_from(&*key).or(Err(CertificateError::BadEncoding))?;
            let mut algorithms =
                supported.mapping.iter().filter(|pair| pair.0 == signature.scheme).flat_map(|pair| pair.1);
            let key = key.subject_public_key.raw_bytes();
            match algorithms.any(|algorithm| algorithm.verify_signature(key, message, signature.signature()).is_ok()) {
                true => Ok(HandshakeSignatureValid::assertion()),
                false => Err(error),
            }
        })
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
