//! The placeholders that stand for an input, or for a part of it as a path. They follow GNU parallel's.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placeholder {
    Input,
    WithoutExtension,
    BaseName,
    Directory,
    Stem,
}

impl Placeholder {
    pub const ALL: &[Self] = &[Self::Input, Self::WithoutExtension, Self::BaseName, Self::Directory, Self::Stem];

    pub const fn text(self) -> &'static str {
        match self {
            Self::Input => "{}",
            Self::WithoutExtension => "{.}",
            Self::BaseName => "{/}",
            Self::Directory => "{//}",
            Self::Stem => "{/.}",
        }
    }

    /// The environment variable that carries its value to a shell's script.
    pub const fn variable(self) -> &'static str {
        match self {
            Self::Input => "PGWAKE_INPUT",
            Self::WithoutExtension => "PGWAKE_INPUT_NO_EXTENSION",
            Self::BaseName => "PGWAKE_INPUT_BASENAME",
            Self::Directory => "PGWAKE_INPUT_DIRNAME",
            Self::Stem => "PGWAKE_INPUT_STEM",
        }
    }

    /// The one of `among` with which `text` starts.
    pub fn at_start(text: &[u8], among: &[Self]) -> Option<Self> {
        among.iter().copied().find(|placeholder| text.starts_with(placeholder.text().as_bytes()))
    }

    /// The first of `among` in `text`, and its position.
    pub fn find(text: &[u8], among: &[Self]) -> Option<(usize, Self)> {
        (0..text.len()).find_map(|at| Some((at, Self::at_start(&text[at..], among)?)))
    }

    pub fn of(self, input: &[u8]) -> Vec<u8> {
        Vec::from(match self {
            Self::Input => input,
            Self::WithoutExtension => without_extension(input),
            Self::BaseName => base_name(input),
            Self::Directory => directory(input),
            Self::Stem => without_extension(base_name(input)),
        })
    }
}

fn base_name(path: &[u8]) -> &[u8] {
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
