//! The password file, `~/.pgpass`.

use std::path::Path;

/// The password that the file gives for host, port, database and user.
pub(super) fn look_up(path: &Path, wanted: [&str; 4]) -> Option<String> {
    #[cfg(unix)]
    if std::os::unix::fs::MetadataExt::mode(&path.metadata().ok()?) & 0o077 != 0 {
        log::warn!("ignoring the password file {path:?}, as others can read it; chmod it to 0600");
        return None;
    }
    find(&std::fs::read_to_string(path).ok()?, wanted)
}

fn find(file: &str, wanted: [&str; 4]) -> Option<String> {
    let lines = file.trim_start_matches('\u{FEFF}').lines().map(str::trim_start);
    lines.filter(|line| !line.starts_with('#')).map(fields).find_map(|fields| {
        let matches = fields.iter().zip(wanted).all(|(field, wanted)| field == "*" || field == wanted);
        fields.into_iter().nth(4).filter(|_| matches)
    })
}

fn fields(line: &str) -> Vec<String> {
    let (mut fields, mut field) = (Vec::new(), String::new());
    let mut characters = line.chars();
    while let Some(c) = characters.next() {
        match c {
            '\\' => field.extend(characters.next()),
            ':' => fields.push(std::mem::take(&mut field)),
            _ => field.push(c),
        }
    }
    fields.push(field);
    fields
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_matching_line_wins() {
        let file = "\u{FEFF}db:5432:other:*:no\r\n\r\n# note\r\nshort:line\r\n db:*:app:ann:a\\:b\r\n*:*:*:*:last";
        assert_eq!(find(file, ["db", "5432", "app", "ann"]).unwrap(), "a:b");
        assert_eq!(find(file, ["db", "5432", "other", "ann"]).unwrap(), "no");
        assert_eq!(find(file, ["x", "1", "y", "z"]).unwrap(), "last");
        assert_eq!(find("db:1:a:b:c", ["db", "1", "a", "x"]), None);
    }
}
