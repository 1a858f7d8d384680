//! Numbers that may be given relative to the cores, in GNU parallel's spelling.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

const MAX_JOBS: f64 = 10_000.0;

/// The value of `--jobs`.
#[derive(Clone)]
pub struct Jobs {
    pub count: usize,
    /// The file that the count came from, and that may change it.
    pub file: Option<PathBuf>,
}

impl Jobs {
    pub fn parse(text: &str) -> Result<Self> {
        if relative(text, 1).is_some() || !Path::new(text).is_file() {
            return Ok(Self { count: jobs(text, cores())?, file: None });
        }
        Ok(Self { count: read(text.as_ref())?.context("the file is empty")?, file: Some(text.into()) })
    }
}

/// The count in a file, or `None` if the file is blank.
pub fn read(file: &Path) -> Result<Option<usize>> {
    let mut text = String::new();
    File::open(file)?.take(100).read_to_string(&mut text)?;
    (!text.trim().is_empty()).then(|| jobs(&text, cores())).transpose()
}

pub fn load(text: &str) -> Result<f64> {
    relative(text, cores()).filter(|&load| load > 0.0).context("write a load above 0, such as 6 or 80%")
}

/// It counts only the cores that a container's quota or `taskset` leaves.
fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

fn jobs(text: &str, cores: usize) -> Result<usize> {
    let count = relative(text, cores).filter(|count| *count > 0.0 && (count.fract() == 0.0 || text.contains('%')));
    let count = count.context("write a whole number from 1, 50%, +2 or -1, or the name of a file that holds one")?;
    ensure!(count <= MAX_JOBS, "at most 10,000 jobs can run at a time");
    Ok(count.ceil() as usize)
}

fn relative(text: &str, cores: usize) -> Option<f64> {
    let number =
        |text: &str| text.parse::<f64>().ok().filter(|_| text.bytes().all(|c| c.is_ascii_digit() || c == b'.'));
    let (text, cores) = (text.trim(), cores as f64);
    match (text.strip_suffix('%'), text.strip_prefix('+'), text.strip_prefix('-')) {
        (Some(percent), ..) => Some(number(percent)? * cores / 100.0),
        (_, Some(more), _) => Some(cores + number(more)?),
        (.., Some(fewer)) => Some((cores - number(fewer)?).max(1.0)),
        _ => number(text),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_of_jobs_may_be_relative_to_the_cores() {
        let counts = ["3", "50%", "1%", "250%", "+2", "+0", "-1", "-9", " 4\n"].map(|text| jobs(text, 6).unwrap());
        assert_eq!(counts, [3, 3, 1, 15, 8, 6, 5, 1, 4]);
        assert!(["0", "0%", "1.5", "-50%", "1e2", "10001", "four", ""].iter().all(|text| jobs(text, 6).is_err()));
    }
}
