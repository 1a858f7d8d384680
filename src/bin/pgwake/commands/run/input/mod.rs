//! Reads a run's inputs: lines, the rows of a table, or the combinations of lists. Each becomes one job's payload.
//!
//! | File | Job |
//! |---|---|
//! | `sweep.rs` | The lists after `:::`. |
//! | `table.rs` | Reads a table, and splits lines for `--colsep`. |
//! | `checker.rs` | Checks a table's header and rows. |
//! | `spreadsheet.rs` | Reads CSV as spreadsheets save it. |

mod checker;
mod spreadsheet;
mod sweep;
mod table;

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use pgwake::LocalServer;

use self::sweep::Sweep;
use self::table::Separator;
use crate::exit::Usage;
use crate::input::records::Records;
use crate::jobs::template::row::{self, Columns};
use crate::jobs::template::{Needs, Template};
use crate::output::{self, text};

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Input")]
pub struct InputOptions {
    /// Read the inputs from this file, one a line [default: standard input]
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// Split the input at NUL, and take the bytes as they are
    #[arg(short = '0', long, conflicts_with = "csv")]
    null: bool,
    /// Read a table as a spreadsheet saves it, whose columns are {1}, {2} and so on
    #[arg(long)]
    csv: bool,
    /// Split each input into columns at this character or regular expression; with --csv, name its separator
    #[arg(long, value_name = "TEXT", value_parser = Separator::parse, allow_hyphen_values = true)]
    colsep: Option<Separator>,
    /// The first row, or the first value after each :::, names the columns for {COLUMN}
    #[arg(long, num_args = 0..=1, value_name = ":", value_parser = [":"], default_missing_value = ":", hide_possible_values = true)]
    header: Option<String>,
    /// Give each job this many inputs
    #[arg(short = 'n', long, value_name = "N", conflicts_with = "header", value_parser = clap::value_parser!(u32).range(1..=100_000))]
    max_args: Option<u32>,
}

/// Where the inputs come from.
pub struct Source {
    origin: Origin,
    options: InputOptions,
    needs: Needs,
    columns: Columns,
}

enum Origin {
    File {
        file: File,
        name: String,
    },
    /// The rows have been checked and encoded, and wait in a temporary file.
    Table {
        file: File,
        name: String,
    },
    Sweep(Sweep),
}

/// The payloads of a run's jobs, in order.
pub struct Inputs {
    rows: Rows,
    name: String,
    columns: Columns,
    rows_per_job: usize,
    /// The highest column that the command names.
    width: usize,
    private_files: u64,
}

enum Rows {
    Lines(Records),
    Table(Records),
    Sweep(Sweep),
}

impl InputOptions {
    fn is_table(&self) -> bool {
        self.csv || self.colsep.is_some() || self.header.is_some()
    }

    /// Takes the lists after `:::` off `command`, and returns the template of the rest with the source of its inputs.
    /// A process that only joins a run has no source.
    pub fn open(&self, command: &mut Vec<OsString>, joins: bool) -> Result<(Template, Option<Source>)> {
        let sweep = Sweep::take_from(command, self.header.is_some())?;
        let columns = match self.header {
            Some(_) => Columns::Named,
            None if self.is_table() || self.max_args.is_some() || sweep.is_some() => Columns::Numbered,
            None => Columns::One,
        };
        let template = Template::appending(command, columns)?;
        if joins {
            return Ok((template, None));
        }
        let needs = template.needs();
        let origin = match sweep {
            Some(sweep) => {
                let is_alone = self.file.is_none() && !self.null && !self.csv && self.colsep.is_none();
                ensure!(
                    is_alone,
                    Usage("::: gives the inputs, so it cannot be combined with --file, -0, --csv or --colsep")
                );
                sweep.check(&needs, self.rows_per_job()).map_err(|error| Usage(error.to_string()))?;
                Origin::Sweep(sweep)
            }
            None => {
                let is_byte = self.colsep.as_ref().is_none_or(|separator| separator.byte().is_some());
                ensure!(is_byte || !self.csv, Usage("with --csv, --colsep must be one ASCII character, or \\t"));
                self.open_file()?
            }
        };
        Ok((template, Some(Source { origin, options: self.clone(), needs, columns }.check()?)))
    }

    fn open_file(&self) -> Result<Origin> {
        let (name, file) = match self.file.as_ref().filter(|path| path.as_os_str() != "-") {
            Some(path) => (path.display().to_string(), File::open(path)),
            None => ("standard input".into(), io::stdin().as_fd().try_clone_to_owned().map(File::from)),
        };
        let file = file.with_context(|| format!("cannot read {name}"))?;
        ensure!(!file.metadata()?.is_dir(), "cannot read {name}: it is a directory");
        if file.is_terminal() {
            output::say("reading inputs from the terminal, one a line; end them with Ctrl-D");
        }
        Ok(Origin::File { file, name })
    }

    fn rows_per_job(&self) -> usize {
        self.max_args.map_or(1, |count| count as usize)
    }

    fn records(&self, file: File) -> Result<Records> {
        if self.null {
            return Ok(Records::nul_separated(file));
        }
        // The decoder waits for three bytes, in case they are a byte-order mark. A first line of one character would
        // wait for the second line, so it is given a mark, which the decoder drops.
        let mut input = BufReader::new(file);
        let mark = if matches!(input.fill_buf()?, [0..0x80] | [0..0x80, _]) { "\u{feff}" } else { "" };
        Records::lines(mark.as_bytes().chain(input))
    }
}

impl Source {
    /// Reads a table or a regular file to its end, so that a bad line is found before any job starts.
    fn check(mut self) -> Result<Self> {
        if let Origin::File { file, name } = &self.origin
            && self.options.is_table()
        {
            let (file, remarks) =
                table::spool(file.try_clone()?, &self.options, &self.needs).with_context(|| name.clone())?;
            remarks.iter().for_each(|remark| output::say(format_args!("{name}: {remark}")));
            self.origin = Origin::Table { file, name: name.clone() };
        }
        // A table's rows have been checked, but not yet the jobs that -n makes of them.
        let file = match &self.origin {
            Origin::File { file, .. } if file.metadata()?.is_file() => file,
            Origin::Table { file, .. } if self.options.max_args.is_some() => file,
            _ => return Ok(self),
        };
        let (start, mut inputs) = ((&*file).stream_position()?, self.read()?);
        while inputs.next()?.is_some() {}
        (&*file).seek(SeekFrom::Start(start))?;
        Ok(self)
    }

    /// Blocks until the first bytes arrive.
    pub fn read(&self) -> Result<Inputs> {
        let (rows, name) = match &self.origin {
            Origin::File { file, name } => {
                let lines = self.options.records(file.try_clone()?).with_context(|| format!("cannot read {name}"))?;
                (Rows::Lines(lines), name.clone())
            }
            Origin::Table { file, name } => (Rows::Table(Records::nul_separated(file.try_clone()?)), name.clone()),
            Origin::Sweep(sweep) => (Rows::Sweep(sweep.clone()), ":::".into()),
        };
        let (rows_per_job, width) = (self.options.rows_per_job(), self.needs.width);
        Ok(Inputs { rows, name, columns: self.columns, rows_per_job, width, private_files: 0 })
    }
}

impl Inputs {
    pub fn next(&mut self) -> Result<Option<Vec<u8>>> {
        let mut rows = Vec::new();
        while rows.len() < self.rows_per_job {
            let Some(row) = self.next_row().with_context(|| self.name.clone())? else { break };
            // `find . | pgwake run -- gzip` lists the files of private servers too, and the jobs would destroy them.
            if self.names_private_file(&row) {
                self.private_files += 1;
            } else {
                rows.push(row);
            }
        }
        if rows.is_empty() {
            return Ok(None);
        }
        let payload = row::join(&rows);
        // An empty word in place of a missing value would turn `rm -r cache/{2}` into `rm -r cache/`.
        if self.rows_per_job > 1 || self.width > 1 {
            let (name, width, count) = (&self.name, self.width, self.columns.decode(&payload).len());
            ensure!(
                count >= width,
                "{name}: the command needs {width} values, and {} has {count}",
                text::excerpt(&payload)
            );
        }
        Ok(Some(payload))
    }

    fn next_row(&mut self) -> Result<Option<Vec<u8>>> {
        match &mut self.rows {
            Rows::Lines(lines) if self.columns != Columns::One => {
                Ok(lines.read()?.map(|line| row::encode(&[], [line])))
            }
            Rows::Lines(records) | Rows::Table(records) => records.read(),
            Rows::Sweep(sweep) => Ok(sweep.next()),
        }
    }

    fn names_private_file(&self, row: &[u8]) -> bool {
        // Most cells of a table are no paths, and asking the file system about each would slow a large one down.
        let may_be_path = |value: &&Vec<u8>| matches!(self.rows, Rows::Lines(_)) || value.contains(&b'/');
        let cells = self.columns.decode(row);
        cells
            .iter()
            .map(|cell| &cell.value)
            .filter(may_be_path)
            .any(|value| LocalServer::owns(OsStr::from_bytes(value)))
    }

    /// What the user should know about the input, once it has ended.
    pub fn remarks(&self) -> Vec<String> {
        let padded = if let Rows::Lines(lines) = &self.rows { lines.first_padded() } else { None };
        let padded =
            padded.map(|line| format!("{}: spaces at the ends of lines were kept, first on line {line}", self.name));
        let private = (self.private_files > 0).then(|| {
            format!("left out the paths in private servers' directories ({})", text::count(self.private_files))
        });
        padded.into_iter().chain(private).collect()
    }
}
