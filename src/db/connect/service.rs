//! The connection service files, `~/.pg_service.conf` and the system's `pg_service.conf`.
//!
//! Errors here never quote a line, because it may hold a password.

use std::path::{Path, PathBuf};

use super::conninfo::Parameters;
use crate::error::{Error, Result};

/// Where the packages of Debian, of the PostgreSQL project and of others keep the system's file.
const SYSTEM_DIRECTORIES: [&str; 4] = ["/etc/postgresql-common", "/etc/sysconfig/pgsql", "/etc/postgresql", "/etc"];

/// Returns the parameters of the service `name`, from the first file that defines it.
///
/// `named_file` replaces the user's file, and must exist. `system_directory` replaces the usual ones.
pub(super) fn look_up(
    name: &str,
    named_file: Option<String>,
    home: Option<&Path>,
    system_directory: Option<String>,
) -> Result<Parameters> {
    let user_file =
        named_file.map(PathBuf::from).or_else(|| Some(home?.join(".pg_service.conf")).filter(|path| path.exists()));
    let directories = system_directory.as_deref().map_or(SYSTEM_DIRECTORIES.to_vec(), |directory| vec![directory]);
    let system_files = directories.iter().map(|directory| Path::new(directory).join("pg_service.conf"));
    let files = Vec::from_iter(user_file.into_iter().chain(system_files.filter(|path| path.exists())));
    for path in &files {
        let bytes = std::fs::read(path).map_err(|error| Error::invalid(error.to_string()));
        let found = bytes.and_then(|bytes| find(&bytes, name));
        if let Some(parameters) = found.map_err(|error| error.context(format_args!("the service file {path:?}")))? {
            return Ok(parameters);
        }
    }
    Err(Error::invalid(match files.is_empty() {
        true => format!("the service {name:?} is not defined, as there is no ~/.pg_service.conf or PGSERVICEFILE"),
        false => format!("the service {name:?} is not defined in {files:?}"),
    }))
}

fn find(file: &[u8], name: &str) -> Result<Option<Parameters>> {
    if file.contains(&0) {
        return Err(Error::invalid("it is not UTF-8 text; save it as UTF-8"));
    }
    let mut found: Option<Parameters> = None;
    for (line, number) in String::from_utf8_lossy(file).replace("\r\n", "\n").split(['\r', '\n']).zip(1..) {
        let bad_line = |problem: &str| Error::invalid(format!("line {number} {problem}"));
        let line = line.trim_start_matches('\u{FEFF}').trim();
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        match (line.strip_prefix('['), &mut found) {
            (Some(_), Some(_)) => break,
            (Some(header), None) => {
                found = header.split_once(']').filter(|(section, _)| section.trim() == name).map(|_| Parameters::new());
            }
            (None, None) => {}
            (None, Some(_)) if line.contains('\u{FFFD}') => {
                return Err(bad_line("is not UTF-8 text; save the file as UTF-8"));
            }
            (None, Some(_)) if line.starts_with("ldap") => {
                return Err(bad_line("is an LDAP lookup, which is not supported"));
            }
            (None, Some(parameters)) => {
                let is_key = |key: &str| key.trim_end().bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_');
                let pair = line.split_once('=').filter(|(key, _)| is_key(key));
                let (key, value) = pair.ok_or_else(|| bad_line("is not of the form key=value"))?;
                // libpq refuses `key = value`, but keeps a space after a bare `key=` as part of the value.
                let value = if key.ends_with(char::is_whitespace) { value.trim_start() } else { value };
                let key = key.trim_end().to_ascii_lowercase();
                if key == "service" || key == "servicefile" {
                    return Err(bad_line("refers to another service, which is not allowed"));
                }
                parameters.entry(key).or_insert(value.into());
            }
        }
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_section_is_read_however_it_was_saved() {
        let expected = Parameters::from([("host".into(), "db".into()), ("password".into(), "a=b #c".into())]);
        for file in [
            &b"[other]\nhost=no\n[app]\nhost=db\nhost=later\npassword=a=b #c\n[next]\nport=1"[..],
            b"# note\r[app]\rhost=db\rpassword=a=b #c\r",
            b"\xef\xbb\xbf[app] \r\n\r\n# caf\xe9\r\n  HOST = db \r\npassword=a=b #c\r\n",
        ] {
            assert_eq!(find(file, "app").unwrap().unwrap(), expected);
            assert_eq!(find(file, "ap").unwrap(), None);
        }
    }

    #[test]
    fn a_bad_line_is_named_by_its_number_and_never_quoted() {
        for line in [&b"secret"[..], b"password:secret=1", b"service=secret", b"ldap://secret", b"password=secret\xe9"]
        {
            let error = find(&[b"[app]\n", line].concat(), "app").unwrap_err().to_string();
            assert!(error.contains("line 2") && !error.contains("secret"), "{error}");
        }
    }
}
