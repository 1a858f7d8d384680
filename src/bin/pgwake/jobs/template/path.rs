//! The parts of a path that a placeholder can stand for. They follow GNU parallel's.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Whole,
    WithoutExtension,
    BaseName,
    Directory,
    Stem,
}

impl Part {
    /// Splits the text between a placeholder's braces, such as `2/.`, into the column and the part that it asks for.
    pub fn split_off(inside: &str) -> (&str, Self) {
        let suffixes =
            [("//", Self::Directory), ("/.", Self::Stem), ("/", Self::BaseName), (".", Self::WithoutExtension)];
        let split = suffixes.into_iter().find_map(|(suffix, part)| Some((inside.strip_suffix(suffix)?, part)));
        split.unwrap_or((inside, Self::Whole))
    }

    pub fn of(self, path: &[u8]) -> &[u8] {
        match self {
            Self::Whole => path,
            Self::WithoutExtension => without_extension(path),
            Self::BaseName => base_name(path),
            Self::Directory => directory(path),
            Self::Stem => without_extension(base_name(path)),
        }
    }
}

pub fn base_name(path: &[u8]) -> &[u8] {
    path.rsplit(|&byte| byte == b'/').next().unwrap_or(path)
}

fn without_extension(path: &[u8]) -> &[u8] {
    match path.iter().rposition(|byte| b"./".contains(byte)) {
        Some(dot) if path[dot] == b'.' => &path[..dot],
        _ => path,
    }
}

/// What `dirname` prints.
fn directory(path: &[u8]) -> &[u8] {
    fn without_final_slashes(path: &[u8]) -> &[u8] {
        &path[..path.iter().rposition(|&byte| byte != b'/').map_or(0, |last| last + 1)]
    }
    let trimmed = without_final_slashes(path);
    match without_final_slashes(&trimmed[..trimmed.len() - base_name(trimmed).len()]) {
        [] if path.starts_with(b"/") => b"/",
        [] => b".",
        parent => parent,
    }
}
