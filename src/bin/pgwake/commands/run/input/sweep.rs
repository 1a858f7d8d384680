//! The lists after `:::`, whose every combination is an input. The last list changes fastest, as in GNU parallel.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Result, ensure};

use crate::exit::Usage;
use crate::jobs::template::{Needs, row};

#[derive(Clone)]
pub struct Sweep {
    /// It is empty without `--header`.
    names: Vec<String>,
    lists: Vec<Vec<OsString>>,
    /// The place in each list of the next combination, or `None` after the last.
    places: Option<Vec<usize>>,
}

impl Sweep {
    /// Removes the lists from the end of `command`, if it has any.
    pub fn take_from(command: &mut Vec<OsString>, has_header: bool) -> Result<Option<Self>> {
        let Some(start) = command.iter().position(|word| word == ":::") else { return Ok(None) };
        let words = command.split_off(start);
        ensure!(!command.is_empty(), Usage("the command is missing before :::"));
        ensure!(
            !words.iter().any(|word| [":::+", "::::", "::::+"].iter().any(|other| word == other)),
            Usage(":::+ and :::: are not supported; give files and linked lists as a table, with --file and --csv")
        );
        let mut lists = Vec::from_iter(words.split(|word| word == ":::").skip(1).map(Vec::from));
        // GNU parallel runs an empty list as one empty value, so an unset variable would start jobs with no input.
        ensure!(lists.iter().all(|list| list.len() > usize::from(has_header)), Usage("a list after ::: has no values"));
        let name = |list: &mut Vec<OsString>| list.remove(0).to_string_lossy().into_owned();
        let names = if has_header { lists.iter_mut().map(name).collect() } else { Vec::new() };
        Ok(Some(Self { names, places: Some(vec![0; lists.len()]), lists }))
    }

    /// Fails unless every job will have the values that the command names.
    pub fn check(&self, needs: &Needs, rows_per_job: usize) -> Result<()> {
        needs.check_header(&self.names)?;
        // The number of all combinations may not fit any integer, but its remainder does.
        let remainder = self.lists.iter().fold(1, |product, list| product * list.len() % rows_per_job);
        let fewest = self.lists.len() * if remainder == 0 { rows_per_job } else { remainder };
        ensure!(fewest >= needs.width, "the command has {{{}}}, but ::: gives a job only {fewest} values", needs.width);
        Ok(())
    }

    /// The payload of the next combination.
    pub fn next(&mut self) -> Option<Vec<u8>> {
        let mut places = self.places.take()?;
        let payload =
            row::encode(&self.names, self.lists.iter().zip(&places).map(|(list, &place)| list[place].as_bytes()));
        for (place, list) in places.iter_mut().zip(&self.lists).rev() {
            *place = (*place + 1) % list.len();
            if *place > 0 {
                self.places = Some(places);
                break;
            }
        }
        Some(payload)
    }
}
