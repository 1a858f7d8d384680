//! The load and the memory of the machine, or of the container that this process is in. It needs Linux.

use std::fs::{self, DirEntry};
use std::path::Path;

use anyhow::{Context, Result};

/// For each version of control groups: where its files are, those of its limits, that of its use, and the line of
/// `memory.stat` that counts the cache which the kernel would drop first.
const MEMORY_FILES: [(&str, &[&str], &str, &str); 2] = [
    ("sys/fs/cgroup", &["memory.max", "memory.high"], "memory.current", "inactive_file"),
    ("sys/fs/cgroup/memory", &["memory.limit_in_bytes"], "memory.usage_in_bytes", "total_inactive_file"),
];

/// The threads of other processes that are running or waiting for a core or a disk.
///
/// The load average counts the same threads, but it lags by a minute, in which far too many jobs would start. In a
/// container it is also the whole host's, whereas `/proc` lists only the container's processes.
pub fn load(proc: &Path) -> Result<usize> {
    let own = std::process::id();
    let is_other = |entry: &DirEntry| {
        entry.file_name().to_str().and_then(|pid| pid.parse::<u32>().ok()).is_some_and(|pid| pid != own)
    };
    // A process may end at any moment, and then has no files.
    let processes = fs::read_dir(proc)?.flatten().filter(is_other);
    let threads =
        processes.flat_map(|process| fs::read_dir(process.path().join("task")).into_iter().flatten().flatten());
    // The state follows the name, which is in parentheses and may hold any byte.
    let is_busy = |stat: &Vec<u8>| matches!(stat.rsplit(|&byte| byte == b')').next(), Some([b' ', b'R' | b'D', ..]));
    Ok(threads.filter_map(|thread| fs::read(thread.path().join("stat")).ok()).filter(is_busy).count())
}

/// The bytes that jobs can still take: the least of what the machine and each enclosing control group leave.
pub fn available_memory(root: &Path) -> Result<u64> {
    let of_machine = field(&fs::read_to_string(root.join("proc/meminfo"))?, "MemAvailable:");
    let mut available = of_machine.context("/proc/meminfo has no MemAvailable")?.saturating_mul(1024);
    for line in fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default().lines() {
        let (mount, limits, usage, cache) = match Vec::from_iter(line.splitn(3, ':'))[..] {
            [_, "", _] => MEMORY_FILES[0],
            [_, controllers, _] if controllers.split(',').any(|name| name == "memory") => MEMORY_FILES[1],
            _ => continue,
        };
        // A container may see only the top of this path, which is then its own group.
        let group = Path::new(line.splitn(3, ':').last().unwrap_or_default().trim_start_matches('/'));
        for directory in group.ancestors().map(|group| root.join(mount).join(group)) {
            let read = |name: &str| fs::read_to_string(directory.join(name)).unwrap_or_default();
            let Some(limit) = limits.iter().filter_map(|name| read(name).trim().parse::<u64>().ok()).min() else {
                continue;
            };
            let used = read(usage)
                .trim()
                .parse::<u64>()
                .unwrap_or(0)
                .saturating_sub(field(&read("memory.stat"), cache).unwrap_or(0));
            available = available.min(limit.saturating_sub(used));
        }
    }
    Ok(available)
}

/// The number after `name` in a file of lines such as `MemAvailable: 12 kB`.
fn field(text: &str, name: &str) -> Option<u64> {
    let mut words = text.lines().map(str::split_whitespace).find(|words| words.clone().next() == Some(name))?;
    words.nth(1)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tree(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
            fs::write(root.path().join(name), text).unwrap();
        }
        root
    }

    #[test]
    fn the_tightest_of_the_machine_and_its_control_groups_limits_the_memory() {
        let available = |files: &[(&str, &str)]| {
            let machine = [("proc/meminfo", "MemFree: 1 kB\nMemAvailable:   100 kB\n")];
            available_memory(tree(&[&machine, files].concat()).path()).unwrap()
        };
        assert_eq!(available(&[]), 102_400);
        let version_2 = [
            ("proc/self/cgroup", "0::/pod/app\n"),
            ("sys/fs/cgroup/pod/app/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/memory.max", "9000\n"),
            ("sys/fs/cgroup/pod/memory.current", "8000\n"),
            ("sys/fs/cgroup/pod/memory.stat", "active_file 5\ninactive_file 3000\n"),
        ];
        assert_eq!(available(&version_2), 4000);
        let version_1 = [
            ("proc/self/cgroup", "5:cpu:/docker/abc\n4:memory:/docker/abc\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "9000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "8000\n"),
        ];
        assert_eq!(available(&version_1), 1000);
    }

    #[test]
    fn the_load_is_the_busy_threads_of_other_processes() {
        let own = format!("{}/task/1/stat", std::process::id());
        let proc = tree(&[
            ("5000001/task/1/stat", "1 (a) R 0"),
            ("5000001/task/2/stat", "2 (a) D 0"),
            ("5000002/task/3/stat", "3 (odd) R name) S 0"),
            (&own, "4 (pgwake) R 0"),
        ]);
        assert_eq!(load(proc.path()).unwrap(), 2);
    }
}
