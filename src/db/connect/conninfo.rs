//! Splits a connection string, URL or key=value, into its parameters.
//!
//! Errors here never quote the string: in a malformed one, any part may be the password.

use std::collections::BTreeMap;

use crate::error::{Error, Result};

pub(super) type Parameters = BTreeMap<String, String>;

pub(super) fn parse(text: &str) -> Result<Parameters> {
    let text = text.trim_start_matches('\u{FEFF}').trim();
    if text.contains('\0') {
        return Err(Error::invalid("it contains NUL"));
    }
    let is_plain_name = |text: &str| text.chars().all(|c| c.is_alphanumeric() || matches!(c, '_' | '-'));
    match text.split_once("://") {
        // SQLAlchemy adds the name of its driver to the scheme, as in `postgresql+psycopg2`.
        Some((scheme, rest)) if !scheme.contains('=') => match scheme.to_ascii_lowercase().split('+').next() {
            Some("postgres" | "postgresql") => parse_url(rest),
            _ => Err(Error::invalid("a URL must start with postgres:// or postgresql://")),
        },
        // `psql app` means the database of that name.
        None if !text.is_empty() && is_plain_name(text) => Ok([("dbname".into(), text.into())].into()),
        _ => parse_pairs(text),
    }
}

fn parse_url(url: &str) -> Result<Parameters> {
    let mut parameters = Parameters::new();
    let mut set = |key: &str, value: &str| -> Result<()> {
        if !value.is_empty() {
            parameters.insert(percent_decode(key)?.trim().to_ascii_lowercase(), percent_decode(value)?);
        }
        Ok(())
    };

    let before_path = url.split('/').next().unwrap_or_default();
    let (user_info, rest) = before_path.rfind('@').map_or(("", url), |at| (&url[..at], &url[at + 1..]));
    let (user, password) = user_info.split_once(':').unwrap_or((user_info, ""));
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (authority, database) = rest.split_once('/').unwrap_or((rest, ""));
    let stray_at = || Error::invalid("it has a stray @; in a user or password, write / as %2F and @ as %40");
    if database.contains('@') {
        return Err(stray_at());
    }

    let (hosts, ports): (Vec<_>, Vec<_>) = authority.split(',').map(split_host).collect::<Result<_>>()?;
    set("user", user)?;
    set("password", password)?;
    set("host", &hosts.join(","))?;
    if ports.iter().any(|port| !port.is_empty()) {
        set("port", &ports.join(","))?;
    }
    set("dbname", database)?;
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        match pair.split_once('=') {
            Some((key, _)) if key.contains('@') => return Err(stray_at()),
            Some(("ssl", "true")) => set("sslmode", "require")?,
            // This is how SQLAlchemy's asyncpg driver spells `sslmode`.
            Some(("ssl", mode)) => set("sslmode", mode)?,
            Some((key, value)) => set(key, value)?,
            None => return Err(Error::invalid("a parameter after the ? has no =")),
        }
    }
    Ok(parameters)
}

fn split_host(address: &str) -> Result<(&str, &str)> {
    let Some(bracketed) = address.trim().strip_prefix('[') else {
        return Ok(address.split_once(':').unwrap_or((address, "")));
    };
    let (host, port) = bracketed.split_once(']').ok_or_else(|| Error::invalid("an IPv6 address has no closing ]"))?;
    Ok((host, port.strip_prefix(':').unwrap_or(port)))
}

fn percent_decode(text: &str) -> Result<String> {
    let mut pieces = text.split('%');
    let mut bytes = pieces.next().unwrap_or_default().as_bytes().to_vec();
    for piece in pieces {
        let hex = piece.get(..2).filter(|hex| hex.bytes().all(|digit| digit.is_ascii_hexdigit()));
        let byte = hex.and_then(|hex| u8::from_str_radix(hex, 16).ok()).filter(|&byte| byte != 0);
        bytes.push(byte.ok_or_else(|| Error::invalid("it has a % that encodes no character; write % as %25"))?);
        bytes.extend(piece.bytes().skip(2));
    }
    String::from_utf8(bytes).map_err(|_| Error::invalid("its percent-encoded text is not UTF-8"))
}

fn parse_pairs(mut text: &str) -> Result<Parameters> {
    let mut parameters = Parameters::new();
    while !text.is_empty() {
        let is_key = |key: &str| !key.is_empty() && key.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_');
        let (key, rest) = text.split_once('=').filter(|(key, _)| is_key(key.trim_end())).ok_or_else(|| {
            Error::invalid("expected postgres://user:password@host/database, or key=value pairs with 'quoted blanks'")
        })?;
        let (value, rest) = take_value(rest.trim_start())?;
        parameters.insert(key.trim_end().to_ascii_lowercase(), value);
        text = rest.trim_start();
    }
    Ok(parameters)
}

/// Reads one value, bare or in single quotes, and returns it with what follows.
fn take_value(text: &str) -> Result<(String, &str)> {
    let quoted = text.starts_with('\'');
    let mut characters = text[usize::from(quoted)..].chars();
    let mut value = String::new();
    loop {
        match characters.next() {
            None if quoted => return Err(Error::invalid("a quoted value has no closing '")),
            Some('\\') => value.extend(characters.next()),
            Some(c) if if quoted { c != '\'' } else { !c.is_whitespace() } => value.push(c),
            _ => return Ok((value, characters.as_str())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flat(text: &str) -> String {
        parse(text).unwrap().iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join("|")
    }

    #[test]
    fn urls_and_pairs_as_people_type_them_agree() {
        for text in [
            "postgres://ann:p%40ss%20w@db:5433/app?sslmode=require",
            "\u{FEFF}  PostgreSQL://ann:p@ss%20w@db:5433/app?SSLMODE=require&\r\n",
            "postgresql+asyncpg://ann:p%40ss%20w@db:5433/app?ssl=require",
            "postgres:///app?host=db&port=5433&user=ann&password=p%40ss%20w&ssl=true",
            "host=db port = 5433\r\n\r\n USER=ann password='p@ss w' dbname=app sslmode=require ",
            r"host=db port=5433 user=ann password=p@ss\ w dbname='app' sslmode=require",
        ] {
            assert_eq!(flat(text), "dbname=app|host=db|password=p@ss w|port=5433|sslmode=require|user=ann", "{text}");
        }
    }

    #[test]
    fn hosts_may_be_several_or_ipv6_or_sockets() {
        assert_eq!(flat("postgres://a:1,[::1]:2,c"), "host=a,::1,c|port=1,2,");
        assert_eq!(flat("postgres://%2Frun%2Fpg/app"), "dbname=app|host=/run/pg");
        assert_eq!(flat("postgres://"), "");
        assert_eq!(flat("my_app"), "dbname=my_app");
        assert_eq!(flat("password=a://b"), "password=a://b");
    }

    #[test]
    fn malformed_strings_are_refused_without_being_quoted() {
        for text in [
            "mysql://ann:secret@db",
            "postgres://ann:12/secret@db/app",
            "postgres://ann:12/x?secret@db/app?a=b",
            "postgres://ann:secret%zz@db",
            "postgres://ann:secret%00@db",
            "postgres://ann:secret@[::1/app",
            "password=my secret",
            "password='secret",
            "ann:secret@db/app?sslmode=require",
        ] {
            assert!(!parse(text).unwrap_err().to_string().contains("secret"), "{text}");
        }
    }

    #[test]
    fn no_string_panics() {
        let mut rng = fastrand::Rng::with_seed(1);
        let pieces = ["postgres://", "%", "4", "é", "@", ":", "/", "?", "=", "&", "'", "\\", " ", "[", "]", ",", "a"];
        let accepted = (0..20_000)
            .map(|_| (0..rng.usize(..9)).map(|_| pieces[rng.usize(..pieces.len())]).collect::<String>())
            .filter(|text| parse(text).is_ok());
        assert!(accepted.count() > 100);
    }
}
