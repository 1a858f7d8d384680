//! The options that say how many jobs may run: `--jobs`, `--load` and `--memfree`.

use anyhow::{Context, Result, ensure};

use super::count::{self, Jobs};

#[derive(clap::Args)]
pub struct ThrottleOptions {
    /// How many jobs to run at a time: 8, 50% of the cores, +2 or -1 beside them, or a file that holds one of these and
    /// may change [default: one for each core under run, and 1 under work]
    #[arg(short, long, value_name = "N", value_parser = Jobs::parse, allow_hyphen_values = true)]
    pub jobs: Option<Jobs>,
    /// Start no job while this many threads of the machine are busy: 6, or 80% of the cores
    #[arg(long, value_name = "N", value_parser = count::load, allow_hyphen_values = true)]
    pub load: Option<f64>,
    /// Start no job while less memory than this is available, such as 2G
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub memfree: Option<u64>,
}

impl ThrottleOptions {
    /// The number that `--jobs` gave at the start.
    pub fn jobs(&self) -> Option<usize> {
        self.jobs.as_ref().map(|jobs| jobs.count)
    }
}

/// Parses a size as GNU parallel does: `K`, `M`, `G` and `T` count in 1024s, and their lower case in 1000s.
fn size(text: &str) -> Result<u64> {
    let text = text.trim().trim_end_matches(['B', 'b']);
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let base: f64 = if unit.ends_with('i') || unit.starts_with(char::is_uppercase) { 1024.0 } else { 1000.0 };
    let unit = unit.trim_end_matches('i').to_ascii_lowercase();
    let power = ["", "k", "m", "g", "t", "p"].into_iter().zip(0..).find(|(known, _)| *known == unit);
    let bytes = number.trim().parse::<f64>().ok().zip(power).map(|(number, (_, power))| number * base.powi(power));
    let bytes = bytes.context("write a size such as 500M or 2G")?;
    ensure!(bytes >= 1e6, "less than a megabyte would hold nothing back; write a size such as 500M or 2G");
    Ok(bytes as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_mean_what_they_do_in_gnu_parallel() {
        for (text, bytes) in
            [("2G", 2 << 30), ("1.5m", 1_500_000), ("512 MiB", 512 << 20), ("1gi", 1 << 30), ("3GB", 3 << 30)]
        {
            assert_eq!(size(text).unwrap(), bytes, "{text}");
        }
        assert!(["", "4", "-1G", "1,5G", "2X", "50%", "nan"].iter().all(|text| size(text).is_err()));
    }
}
