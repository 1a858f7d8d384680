//! Commands as a user can paste them into a shell.

use std::os::unix::ffi::OsStrExt;

use crate::database::{Database, local};

/// Quotes `word` for a POSIX shell, unless it needs no quotes.
pub fn quote(word: impl AsRef<[u8]>) -> Vec<u8> {
    let word = word.as_ref();
    if !word.is_empty() && word.iter().all(|byte| byte.is_ascii_alphanumeric() || b"%+,-./:=@_".contains(byte)) {
        return word.into();
    }
    let pieces = Vec::from_iter(word.split(|&byte| byte == b'\''));
    [b"'", &pieces.join(&br"'\''"[..])[..], b"'"].concat()
}

fn quote_text(word: impl AsRef<[u8]>) -> String {
    String::from_utf8_lossy(&quote(word)).into()
}

/// It errs towards `false`: an escape could hide the word "password", and a colon before `@` may start one.
fn has_no_password(url: &str) -> bool {
    let before_host = url.rsplit_once('@').map_or("", |(before, _)| before);
    !url.to_ascii_lowercase().contains("pass")
        && !url.contains('%')
        && !before_host.replacen("://", "", 1).contains(':')
}

/// Writes the commands that messages suggest, so that they reach the same database and schema as this one.
pub struct Hints {
    program: String,
}

impl Hints {
    pub fn new(database: &Database) -> Self {
        let mut program = String::from("pgwake");
        if let Some(directory) = local::directory(database) {
            program += &format!(" --local {}", quote_text(directory.as_os_str().as_bytes()));
        } else if let Some(url) = &database.database_url
            && std::env::var("DATABASE_URL").as_ref() != Ok(url)
        {
            program +=
                &format!(" --database-url {}", if has_no_password(url) { quote_text(url) } else { "URL".into() });
        }
        if database.schema != std::env::var("PGWAKE_SCHEMA").unwrap_or_else(|_| "pgwake".into()) {
            program += &format!(" --schema={}", quote_text(&database.schema));
        }
        Self { program }
    }

    pub fn list_dead(&self, queue: &str) -> String {
        match queue.starts_with('-') {
            true => format!("{} list --state dead -- {}", self.program, quote_text(queue)),
            false => format!("{} list {} --state dead", self.program, quote_text(queue)),
        }
    }

    /// `action` is a subcommand of `pgwake runs`.
    pub fn of_run(&self, action: &str, name: &str) -> String {
        format!("{} runs {action} {}{}", self.program, if name.starts_with('-') { "-- " } else { "" }, quote_text(name))
    }

    pub fn retry(&self, queue: &str) -> String {
        format!("{} retry --queue{}{}", self.program, if queue.starts_with('-') { '=' } else { ' ' }, quote_text(queue))
    }

    pub fn resume(&self, queue: &str) -> String {
        format!("{} resume {}{}", self.program, if queue.starts_with('-') { "-- " } else { "" }, quote_text(queue))
    }
}
