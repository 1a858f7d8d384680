//! The name under which this process appears to operators.

use std::sync::OnceLock;

/// The machine's name. The standard library has no call for it, so it is read from where the system shows it.
pub(crate) fn host_name() -> &'static str {
    static NAME: OnceLock<String> = OnceLock::new();
    NAME.get_or_init(|| {
        let name = std::fs::read_to_string("/proc/sys/kernel/hostname").ok();
        let name = name.or_else(|| ["HOSTNAME", "COMPUTERNAME"].into_iter().find_map(|key| std::env::var(key).ok()));
        // It is kept to ASCII, which every database encoding can store.
        name.map_or_else(|| "unknown".into(), |name| name.trim().escape_default().collect())
    })
}

/// `host:pid`, which every lease of this process records.
pub(crate) fn process_name() -> &'static str {
    static NAME: OnceLock<String> = OnceLock::new();
    NAME.get_or_init(|| format!("{}:{}", host_name(), std::process::id()))
}
