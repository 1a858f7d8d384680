//! The token, and the session cookie and form token that are derived from it.
//!
//! Nothing is stored, so all dashboards with the same token accept each other's cookies and forms.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::http::Request;
use crate::{Error, ErrorKind, Result};

const TOKEN_LENGTHS: std::ops::RangeInclusive<usize> = 8..=512;

/// How long a sign-in lasts. The cookie holds its signed end, so a copy of it expires too.
const SESSION_TIME: Duration = Duration::from_secs(12 * 3600);

pub(super) fn random_token() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes)
        .map_err(|error| Error::new(ErrorKind::Unavailable, format!("cannot make a random token: {error}")))?;
    Ok(hex(&bytes))
}

/// Returns the token without the byte-order mark and the line end that a file of secrets may add.
pub(super) fn check_token(token: &str) -> Result<String> {
    let token = token.trim_start_matches('\u{feff}').trim();
    if !TOKEN_LENGTHS.contains(&token.len()) || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Error::invalid("the dashboard's token must be 8 to 512 visible ASCII characters, with no spaces"));
    }
    Ok(token.into())
}

pub(super) struct Secrets {
    /// Keyed with the token.
    mac: Hmac<Sha256>,
    token: String,
    /// Browsers share cookies between ports, so dashboards with different tokens need different names.
    cookie_name: String,
    form_token: String,
}

impl Secrets {
    pub fn new(token: &str) -> Result<Self> {
        let mac =
            Hmac::<Sha256>::new_from_slice(token.as_bytes()).map_err(|error| Error::invalid(error.to_string()))?;
        let derive = |purpose: &str| hex(&mac.clone().chain_update(purpose).finalize().into_bytes());
        let cookie_name = format!("pgwake_{:.8}", derive("cookie name"));
        Ok(Self { cookie_name, form_token: derive("form"), token: token.into(), mac })
    }

    pub fn is_token(&self, given: &str) -> bool {
        // A `+` in a token that was pasted into a link without encoding arrives as a space.
        self.equal(&given.trim().replace(' ', "+"), &self.token)
    }

    pub fn is_signed_in(&self, request: &Request) -> bool {
        self.has_bearer_token(request)
            || request.cookies(&self.cookie_name).any(|given| self.is_session(given, SystemTime::now()))
    }

    fn session(&self, end: u64) -> String {
        format!("{end}.{}", hex(&self.mac.clone().chain_update(format!("session {end}")).finalize().into_bytes()))
    }

    fn is_session(&self, given: &str, now: SystemTime) -> bool {
        let end = given.split('.').next().and_then(|end| end.parse().ok());
        end.is_some_and(|end| unix_seconds(now) < end && self.equal(given, &self.session(end)))
    }

    /// Whether a signed-in request comes from one of the dashboard's own forms, or from a script.
    pub fn may_change(&self, request: &Request) -> bool {
        // A proxy may add the bearer token to a browser's requests, but a browser's POST always has an origin.
        let is_script = self.has_bearer_token(request) && request.header("origin").is_none();
        let has_form_token = request.params.get("csrf").is_some_and(|given| self.equal(given, &self.form_token));
        let is_from_here = request.header("sec-fetch-site").is_none_or(|site| matches!(site, "same-origin" | "none"));
        is_from_here && (is_script || has_form_token)
    }

    pub fn form_token(&self) -> &str {
        &self.form_token
    }

    /// The value of `Set-Cookie`. It names no path, so the browser limits it to the dashboard's prefix.
    pub fn session_cookie(&self, request: &Request) -> String {
        // `Strict` would withhold the cookie when someone follows a link in an alert.
        format!(
            "{}={}; HttpOnly; SameSite=Lax{}",
            self.cookie_name,
            self.session(unix_seconds(SystemTime::now() + SESSION_TIME)),
            if request.is_https() { "; Secure" } else { "" }
        )
    }

    fn has_bearer_token(&self, request: &Request) -> bool {
        let credentials = request.header("authorization").and_then(|value| value.split_once(' '));
        credentials.is_some_and(|(scheme, token)| scheme.eq_ignore_ascii_case("bearer") && self.is_token(token))
    }

    /// Compares in a time that reveals nothing about `secret`.
    fn equal(&self, given: &str, secret: &str) -> bool {
        self.mac.clone().chain_update(given).finalize() == self.mac.clone().chain_update(secret).finalize()
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn unix_seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_session_ends_and_its_end_cannot_be_edited() {
        let (secrets, at) = (Secrets::new("correct-horse").unwrap(), |secs| UNIX_EPOCH + Duration::from_secs(secs));
        let session = secrets.session(1000);
        assert!(secrets.is_session(&session, at(999)) && !secrets.is_session(&session, at(1000)));
        assert!(!secrets.is_session(&session.replacen("1000", "2000", 1), at(999)));
    }
}
