//! A job's process, in a group of its own, with pipes that never block the worker.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, ioctl_fionbio, ioctl_fionread};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};
use signal_hook::consts::{SIGTTIN, SIGTTOU};

use super::groups::{Groups, Registration, Suspensions};
use crate::jobs::streams::capture::Stream;

/// The most that is read from a pipe at a time.
const READ_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Status {
    Running,
    /// The kernel stopped it for using the terminal, which only the foreground process group may do.
    WantsTerminal,
    Exited,
}

/// Dropping it before [`reap`](Self::reap) kills the group.
pub struct Child<'a> {
    process: std::process::Child,
    /// `None` once the process is reaped.
    registration: Option<Registration<'a>>,
    stdin: Option<File>,
    unsent: &'a [u8],
    outputs: Vec<(Stream, File)>,
}

impl<'a> Child<'a> {
    /// Without `input`, standard input is `/dev/null`. Also returns the worker's suspensions so far.
    pub fn spawn(
        groups: &'a Groups,
        command: &mut Command,
        input: Option<&'a [u8]>,
    ) -> io::Result<(Self, Suspensions)> {
        command.stdin(input.map_or_else(Stdio::null, |_| Stdio::piped())).stdout(Stdio::piped()).stderr(Stdio::piped());
        let (mut process, registration, suspensions) = groups.spawn(command)?;
        let stdin = process.stdin.take().map(file);
        let outputs =
            [(Stream::Out, process.stdout.take().map(file)), (Stream::Error, process.stderr.take().map(file))];
        let outputs = outputs.into_iter().filter_map(|(stream, pipe)| Some((stream, pipe?))).collect();
        let mut child =
            Self { process, registration: Some(registration), stdin, unsent: input.unwrap_or_default(), outputs };
        child.stdin.iter().try_for_each(|stdin| ioctl_fionbio(stdin, true))?;
        child.feed();
        Ok((child, suspensions))
    }

    /// Waits up to `time` for the pipes, feeds the input, and returns the output that is there.
    pub fn exchange(&mut self, time: Duration) -> io::Result<Vec<(Stream, Vec<u8>)>> {
        let outputs = self.outputs.iter().map(|(_, pipe)| PollFd::new(pipe, PollFlags::IN));
        let mut pipes = Vec::from_iter(outputs.chain(self.stdin.iter().map(|pipe| PollFd::new(pipe, PollFlags::OUT))));
        let exit = (self.is_silent() && !time.is_zero()).then(|| self.exit_notice()).flatten();
        pipes.extend(exit.iter().map(|exit| PollFd::new(exit, PollFlags::IN)));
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

    /// A descriptor that becomes readable when the process exits, where the system has such descriptors.
    fn exit_notice(&self) -> Option<OwnedFd> {
        #[cfg(target_os = "linux")]
        return rustix::process::pidfd_open(Pid::from_child(&self.process), rustix::process::PidfdFlags::empty()).ok();
        #[cfg(not(target_os = "linux"))]
        None
    }

    /// A process that has exited stays a zombie, so that its id cannot be reused for another group.
    pub fn status(&self) -> io::Result<Status> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        Ok(match waitid(WaitId::Pid(Pid::from_child(&self.process)), options)? {
            Some(status) if matches!(status.stopping_signal(), Some(SIGTTIN | SIGTTOU)) => Status::WantsTerminal,
            Some(status) if status.exited() || status.killed() || status.dumped() => Status::Exited,
            _ => Status::Running,
        })
    }

    pub fn signal_group(&self, signal: Signal) {
        // The call fails only when the group has no process left.
        _ = kill_process_group(Pid::from_child(&self.process), signal);
    }

    /// Closes the pipes, and leaves alone whatever else is in the group.
    pub fn reap(mut self) -> io::Result<ExitStatus> {
        self.registration = None;
        self.process.wait()
    }
}

impl Drop for Child<'_> {
    fn drop(&mut self) {
        if let Some(registration) = self.registration.take() {
            self.signal_group(Signal::KILL);
            drop(registration);
            // The process may have left its group. If the worker may not kill it, waiting could last for ever.
            drop(self.process.kill().and_then(|()| self.process.wait()));
        }
    }
}

fn file(pipe: impl Into<OwnedFd>) -> File {
    pipe.into().into()
}
