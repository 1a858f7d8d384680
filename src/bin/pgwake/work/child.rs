//! A child process in a group of its own, with pipes that never block us.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, ioctl_fionbio, ioctl_fionread};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};

use super::printer::Stream;

/// The most that is read from a pipe at a time.
const READ_BYTES: u64 = 1 << 20;

/// Dropping it before [`reap`](Self::reap) kills the group.
pub struct Child<'a> {
    process: std::process::Child,
    is_reaped: bool,
    stdin: Option<File>,
    unsent: &'a [u8],
    outputs: Vec<(Stream, File)>,
}

impl<'a> Child<'a> {
    pub fn spawn(command: &mut Command, input: &'a [u8]) -> io::Result<Self> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        let mut process = command.spawn()?;
        let stdin = process.stdin.take().map(file);
        let outputs =
            [(Stream::Out, process.stdout.take().map(file)), (Stream::Error, process.stderr.take().map(file))];
        let outputs = outputs.into_iter().filter_map(|(stream, pipe)| Some((stream, pipe?))).collect();
        let mut child = Self { process, is_reaped: false, stdin, unsent: input, outputs };
        child.stdin.iter().try_for_each(|stdin| ioctl_fionbio(stdin, true))?;
        child.feed();
        Ok(child)
    }

    /// Waits up to `time` for the pipes, feeds the input, and returns the output that is there.
    pub fn exchange(&mut self, time: Duration) -> io::Result<Vec<(Stream, Vec<u8>)>> {
        let outputs = self.outputs.iter().map(|(_, pipe)| PollFd::new(pipe, PollFlags::IN));
        let mut pipes = Vec::from_iter(outputs.chain(self.stdin.iter().map(|pipe| PollFd::new(pipe, PollFlags::OUT))));
        match poll(&mut pipes, Some(&Timespec::try_from(time).map_err(io::Error::other)?)) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        let ready = Vec::from_iter(pipes.iter().map(|pipe| !pipe.revents().is_empty()));
        self.feed();

        let mut pieces = Vec::new();
        for ((stream, pipe), is_ready) in std::mem::take(&mut self.outputs).into_iter().zip(ready) {
            if is_ready {
                // A pipe that is ready with nothing in it has no writer left.
                let bytes @ 1.. = ioctl_fionread(&pipe)?.min(READ_BYTES) else { continue };
                let mut piece = vec![0; bytes as usize];
                (&pipe).read_exact(&mut piece)?;
                pieces.push((stream, piece));
            }
            self.outputs.push((stream, pipe));
        }
        Ok(pieces)
    }

    /// Writes what the pipe takes, and closes it at the end. The child is free not to read.
    fn feed(&mut self) {
        let Some(stdin) = &mut self.stdin else { return };
        match stdin.write(self.unsent) {
            Ok(written) if written < self.unsent.len() => self.unsent = &self.unsent[written..],
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Ok(_) | Err(_) => self.stdin = None,
        }
    }

    /// Whether every process has closed both output pipes.
    pub fn is_silent(&self) -> bool {
        self.outputs.is_empty()
    }

    /// It stays a zombie, so that its number still names the group and nothing else.
    pub fn has_exited(&self) -> io::Result<bool> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        Ok(waitid(WaitId::Pid(Pid::from_child(&self.process)), options)?.is_some())
    }

    pub fn signal_group(&self, signal: Signal) {
        // It fails when nobody is left to signal.
        _ = kill_process_group(Pid::from_child(&self.process), signal);
    }

    /// Closes the pipes, and leaves alone whatever else is in the group.
    pub fn reap(mut self) -> io::Result<ExitStatus> {
        self.is_reaped = true;
        self.process.wait()
    }
}

impl Drop for Child<'_> {
    fn drop(&mut self) {
        if !self.is_reaped {
            self.signal_group(Signal::KILL);
            // It may have left its group. One that we may not kill is not waited for.
            drop(self.process.kill().and_then(|()| self.process.wait()));
        }
    }
}

fn file(pipe: impl Into<OwnedFd>) -> File {
    pipe.into().into()
}
