//! Reads certificates, keys and revocation lists, in the forms that libpq takes.

use std::fmt::Display;
use std::io::ErrorKind;
use std::path::Path;

use pkcs8::{EncryptedPrivateKeyInfo, SecretDocument};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

use super::certificate::public_key;
use crate::db::connect::tls_options::{TlsFile, TlsOptions};
use crate::db::connect::warnings::Warnings;
use crate::error::{Error, Result};

impl TlsFile {
    pub(super) fn error(&self, problem: impl Display) -> Error {
        Error::invalid(format!("cannot use {} {:?}: {problem}", self.parameter, self.path))
    }

    /// libpq goes on without most files that are missing. So does this, with a warning if the file was named.
    pub(super) fn is_present(&self, warnings: &Warnings) -> bool {
        let is_missing = match self.path.metadata() {
            Ok(_) => false,
            // A service may have a home directory that it cannot enter.
            Err(_) if self.is_default => true,
            Err(error) => matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory),
        };
        if is_missing && !self.is_default {
            warnings.once(format!("{} {:?} does not exist, and is ignored", self.parameter, self.path));
        }
        !is_missing
    }

    pub(super) fn read_pem<T: PemObject>(&self) -> Result<Vec<T>> {
        self.read_pem_at(&self.path)
    }

    fn read_pem_at<T: PemObject>(&self, path: &Path) -> Result<Vec<T>> {
        match T::pem_slice_iter(&self.read(path)?).collect::<Result<Vec<_>, _>>() {
            Ok(items) if items.is_empty() => Err(self.error("it holds nothing of that kind in PEM form")),
            items => items.map_err(|error| self.error(error)),
        }
    }

    fn read(&self, path: &Path) -> Result<Vec<u8>> {
        let bytes = std::fs::read(path).map_err(|error| self.error(error))?;
        Ok(bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&bytes).into())
    }
}

/// Loads the client's certificate and key, if there is a certificate.
pub(super) fn client_identity(
    options: &TlsOptions,
    provider: &CryptoProvider,
    warnings: &Warnings,
) -> Result<Option<CertifiedKey>> {
    let Some(cert) = options.cert.as_ref().filter(|cert| cert.is_present(warnings)) else { return Ok(None) };
    let key = options.key.as_ref().ok_or_else(|| cert.error("it needs an sslkey"))?;
    let chain: Vec<CertificateDer<'static>> = cert.read_pem()?;
    let private = private_key(&key.read(&key.path)?, options.key_password.as_deref()).map_err(|why| key.error(why))?;
    let signer = provider.key_provider.load_private_key(private).map_err(|error| key.error(error))?;
    // rustls's own comparison would refuse a certificate of X.509 version 1, which the server accepts.
    let certified = chain.first().map(public_key).transpose().map_err(|error| cert.error(error))?;
    if signer.public_key().is_some_and(|public| Some(public) != certified) {
        return Err(cert.error(format_args!("it does not match sslkey {:?}", key.path)));
    }
    Ok(Some(CertifiedKey::new(chain, signer)))
}

/// Decodes a key in PEM or DER form. One in PKCS #8 may be encrypted.
fn private_key(bytes: &[u8], password: Option<&str>) -> Result<PrivateKeyDer<'static>, &'static str> {
    const BEGIN: &str = "-----BEGIN ENCRYPTED PRIVATE KEY-----";
    const END: &str = "-----END ENCRYPTED PRIVATE KEY-----";

    let text = String::from_utf8_lossy(bytes);
    if text.contains("Proc-Type: 4,ENCRYPTED") {
        return Err("it is encrypted in OpenSSL's traditional format; convert it with `openssl pkcs8 -topk8`");
    }
    let section = text.find(BEGIN).zip(text.find(END)).and_then(|(start, end)| text.get(start..end + END.len()));
    let document = section.and_then(|section| SecretDocument::from_pem(section).ok()).map(|(_, document)| document);
    if let Ok(encrypted) = EncryptedPrivateKeyInfo::try_from(document.as_ref().map_or(bytes, SecretDocument::as_bytes))
    {
        let password = password.ok_or("it is encrypted; give its password as sslpassword")?;
        let key = encrypted.decrypt(password).or(Err("sslpassword does not decrypt it"))?;
        return Ok(PrivateKeyDer::Pkcs8(key.as_bytes().to_vec().into()));
    }
    let key = PrivateKeyDer::from_pem_slice(bytes).or_else(|_| PrivateKeyDer::try_from(bytes.to_vec()));
    key.or(Err("it holds no private key in PEM or DER form"))
}

/// Loads `sslcrl`, and the lists in `sslcrldir`, which `openssl rehash` gives names such as `1a2b3c4d.r0`.
pub(super) fn revocation_lists(
    options: &TlsOptions,
    warnings: &Warnings,
) -> Result<Vec<CertificateRevocationListDer<'static>>> {
    let file = options.crl.as_ref().filter(|file| file.is_present(warnings));
    let mut lists = file.map_or(Ok(Vec::new()), TlsFile::read_pem)?;
    let Some(directory) = &options.crl_directory else { return Ok(lists) };
    for entry in std::fs::read_dir(&directory.path).map_err(|error| directory.error(error))? {
        let path = entry.map_err(|error| directory.error(error))?.path();
        let number = path.extension().and_then(|extension| extension.to_str()?.strip_prefix('r'));
        if number.is_some_and(|number| number.parse::<u32>().is_ok()) {
            lists.extend(directory.read_pem_at(&path)?);
        }
    }
    if lists.is_empty() {
        return Err(directory.error("it holds no revocation list; run `openssl rehash` on it"));
    }
    Ok(lists)
}
