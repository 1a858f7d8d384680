//! Finds out why a program does not start.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

/// The path that runs this program again. On Linux it works even after an upgrade has replaced the file.
pub fn own_executable() -> io::Result<PathBuf> {
    let link = Path::new("/proc/self/exe");
    if link.exists() { Ok(link.into()) } else { std::env::current_exe() }
}

/// The path of `program` if it is a text file. Shells and `xargs` give such a file to `sh` when it has no `#!` line.
pub fn script_path(program: &OsStr) -> Option<PathBuf> {
    find(program).filter(|path| first_line(path).is_some_and(|line| !line.contains(&0)))
}

/// Explains a "no such file" error for a program that does exist.
pub fn missing_interpreter(program: &OsStr) -> Option<String> {
    let line = first_line(&find(program)?)?;
    let interpreter = String::from_utf8_lossy(line.strip_prefix(b"#!")?);
    Some(match interpreter.ends_with('\r') {
        true => "its #! line ends in a carriage return; save it with LF line endings".into(),
        false => format!("its #! line names {:?}", interpreter.trim()),
    })
}

fn find(program: &OsStr) -> Option<PathBuf> {
    if program.as_bytes().contains(&b'/') {
        return Some(program.into());
    }
    let directories = std::env::var_os("PATH")?;
    let mut paths = std::env::split_paths(&directories).map(|directory| directory.join(program));
    paths.find(|path| path.is_file() && access(path, Access::EXEC_OK).is_ok())
}

fn first_line(path: &Path) -> Option<Vec<u8>> {
    let mut start = Vec::new();
    File::open(path).ok()?.take(256).read_to_end(&mut start).ok()?;
    start.split(|&byte| byte == b'\n').next().map(Vec::from)
}
