//! The password file, `~/.pgpass`.

use std::io::ErrorKind;
use std::path::Path;

/// Returns the password that the file gives for host, port, database and user. The error says why the
/// file is ignored. A file that does not exist is no error.
pub(super) fn look_up(path: &Path, wanted: [&str; 4]) -> Result<Option<Vec<u8>>, String> {
    let metadata = match path.metadata() {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => return Ok(None),
        metadata => metadata.map_err(|error| error.to_string())?,
    };
    if !metadata.is_file() {
        return Err("it is not a plain file".into());
    }
    #[cfg(unix)]
    if std::os::unix::fs::MetadataExt::mode(&metadata) & 0o077 != 0 {
        return Err("others have access to it; chmod it to 0600".into());
    }
    let file = std::fs::read(path).map_err(|error| error.to_string())?;
    if file.contains(&0) {
        return Err("it is not UTF-8 text; save it as UTF-8".into());
    }
    Ok(find(&file, wanted))
}

/// Works on bytes, as libpq does, so that one line in another encoding does not spoil the others.
fn find(file: &[u8], wanted: [&str; 4]) -> Option<Vec<u8>> {
    let lines = file.split(|byte| matches!(byte, b'\n' | b'\r'));
    let lines = lines.map(|line| line.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(line).trim_ascii_start());
    lines.filter(|line| !line.starts_with(b"#")).find_map(|mut line| {
        for wanted in wanted {
            line = match (line.strip_prefix(b"*:"), take_field(line)) {
                (Some(rest), _) => rest,
                (None, (field, rest)) => rest.filter(|_| field == wanted.as_bytes())?,
            };
        }
        Some(take_field(line).0)
    })
}

/// Returns the first field without its escapes, and what follows its colon if it has one.
fn take_field(line: &[u8]) -> (Vec<u8>, Option<&[u8]>) {
    let (mut field, mut bytes) = (Vec::new(), line.iter());
    while let Some(&byte) = bytes.next() {
        match byte {
            b'\\' => field.push(bytes.next().copied().unwrap_or(byte)),
            b':' => return (field, Some(bytes.as_slice())),
            _ => field.push(byte),
        }
    }
    (field, None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_matching_line_wins() {
        let file =
            b"\xef\xbb\xbfdb:5432:other:*:no\r\n\r\n# caf\xe9\r\nshort:line\r\n db:*:app:ann:a\\:b\r\n*:*:*:*:last";
        assert_eq!(find(file, ["db", "5432", "app", "ann"]).unwrap(), b"a:b");
        assert_eq!(find(file, ["db", "5432", "other", "ann"]).unwrap(), b"no");
        assert_eq!(find(file, ["x", "1", "y", "z"]).unwrap(), b"last");
        assert_eq!(find(b"db:1:a:b:c", ["db", "1", "a", "x"]), None);
    }

    #[test]
    fn an_escaped_star_is_no_wildcard_and_a_final_backslash_is_kept() {
        assert_eq!(find(b"\\*:*:*:*:no\n*:*:*:*:end\\", ["db", "1", "a", "b"]).unwrap(), b"end\\");
    }
}
