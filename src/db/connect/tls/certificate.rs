//! Reads the parts of a certificate that libpq uses and rustls does not offer.

use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer};
use rustls::{CertificateError, RootCertStore};
use x509_cert::Certificate;
use x509_cert::der::Decode;
use x509_cert::der::oid::db::rfc4519::COMMON_NAME;
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;

/// Returns a certificate's public key. The certificate is parsed as a root, because only then does webpki accept
/// X.509 version 1, which `openssl x509 -req` made by default before OpenSSL 3.2.
pub(super) fn public_key(certificate: &CertificateDer<'_>) -> Result<SubjectPublicKeyInfoDer<'static>, rustls::Error> {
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

/// Whether the certificate's Common Name names `host`. As in libpq, that counts only if the certificate has no
/// alternative name of the host's type. PostgreSQL's manual shows how to make such certificates.
pub(super) fn common_name_matches(certificate: &CertificateDer<'_>, host: &ServerName<'_>) -> bool {
    let Ok(Certificate { tbs_certificate: certificate, .. }) = Certificate::from_der(certificate) else { return false };
    let Ok(alternatives) = certificate.get::<SubjectAltName>() else { return false };
    let has_type_of_host = |name: &GeneralName| match host {
        ServerName::IpAddress(_) => matches!(name, GeneralName::IpAddress(_)),
        _ => matches!(name, GeneralName::DnsName(_)),
    };
    if alternatives.is_some_and(|(_, names)| names.0.iter().any(has_type_of_host)) {
        return false;
    }
    let mut attributes = certificate.subject.0.iter().flat_map(|name| name.0.iter());
    let common_name = attributes.find(|attribute| attribute.oid == COMMON_NAME);
    let pattern = common_name.and_then(|attribute| std::str::from_utf8(attribute.value.value()).ok());
    pattern.is_some_and(|pattern| name_matches(pattern, &host.to_str()))
}

/// Whether an authority's certificate limits the names that it may certify. One that cannot be parsed counts as limited.
pub(super) fn constrains_names(authority: &CertificateDer<'_>) -> bool {
    let mut store = RootCertStore::empty();
    store.add(authority.clone()).is_err() || store.roots.iter().any(|root| root.name_constraints.is_some())
}

/// A leading `*.` stands for exactly one label.
fn name_matches(pattern: &str, host: &str) -> bool {
    match (pattern.strip_prefix("*."), host.split_once('.')) {
        (Some(domain), Some((_, host_domain))) => domain.eq_ignore_ascii_case(host_domain),
        _ => pattern.eq_ignore_ascii_case(host),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_stands_for_one_label() {
        let matches =
            ["db.Example.com", "a.db.example.com", "example.com"].map(|host| name_matches("*.example.com", host));
        assert_eq!(matches, [true, false, false]);
    }
}
