//! The name of the operating system's user, which is the default name of the database's user.

/// Returns the name of the process's effective user. `$USER` is unset under cron and in containers, and
/// can be stale after `su`, so it serves only for users that `/etc/passwd` does not list.
pub(super) fn name() -> Option<String> {
    from_passwd().or_else(|| ["USER", "LOGNAME", "USERNAME"].into_iter().find_map(|name| std::env::var(name).ok()))
}

#[cfg(unix)]
fn from_passwd() -> Option<String> {
    use std::os::unix::fs::MetadataExt;

    // The standard library has no `geteuid`, but a new pipe belongs to the effective user.
    let pipe = std::os::fd::OwnedFd::from(std::io::pipe().ok()?.0);
    let id = std::fs::File::from(pipe).metadata().ok()?.uid().to_string();
    let passwd = std::fs::read("/etc/passwd").ok()?;
    let passwd = String::from_utf8_lossy(&passwd);
    let entry = passwd.lines().find(|line| line.split(':').nth(2) == Some(&id))?;
    entry.split(':').next().map(String::from)
}

#[cfg(not(unix))]
fn from_passwd() -> Option<String> {
    None
}
