//! One running s5cmd, which may have an object flowing in or out through a pipe.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::io::Errno;

use super::Client;
use crate::child::Child;
use crate::error::{Code, Context, Error, Kind, Result};
use crate::s5cmd::{self, Complaint, Refusal};

/// s5cmd waits for ever on a connection that has gone quiet. It shows nothing of an object or a
/// part until that is whole, so this is long.
const STALL: Duration = Duration::from_secs(300);
const LOOK_EVERY: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 100_000_000,
};

pub struct Process<'a> {
    client: Client<'a>,
    child: Child,
    heard: Instant,
}

impl<'a> Process<'a> {
    pub fn command(client: Client, words: &[&str]) -> Result<Command> {
        let login = &client.bucket.login;
        let mut command = Child::command(&login.s5cmd, &login.env)?;
        command.args(s5cmd::FLAGS);
        command.args(["--log", "info", "--numworkers", "64"]);
        command.args(&login.flags).args(words);
        Ok(command)
    }

    pub fn start(client: Client<'a>, command: Command, output: Option<Stdio>) -> Result<Self> {
        (client.check)()?;
        Ok(Self {
            client,
            child: Child::spawn_to(command, output)?,
            heard: Instant::now(),
        })
    }

    /// Waits for its end, and gives `report` each line that is no error.
    pub fn finish(&mut self, mut report: impl FnMut(&str)) -> Result<Vec<Refusal>> {
        let mut refusals = Vec::new();
        loop {
            self.check()?;
            let (lines, status) = self.child.watch(Duration::from_millis(100))?;
            for line in lines {
                self.heard = Instant::now();
                match s5cmd::complaint(&line, &s5cmd::STORE) {
                    None => report(&line),
                    Some(Complaint::Object(refusal)) if refusal.code == Code::S3Denied => {
                        return Err(Error::permanent(
                            Code::S3Refused,
                            format!(
                                "{}: {}; let the store's credentials list, get and put objects there",
                                self.client.bucket, refusal.reason
                            ),
                        ));
                    }
                    Some(Complaint::Object(refusal)) => refusals.push(refusal),
                    Some(Complaint::General(error)) => {
                        let mend = match error.kind {
                            Kind::Passing => "; check the network and store_endpoint_url",
                            _ => "",
                        };
                        let message = format!("{}: {error}{mend}", self.client.bucket);
                        return Err(Error::new(error.kind, error.code, message));
                    }
                }
            }
            match status {
                Some(status) if !status.success() && refusals.is_empty() => {
                    let output = self.child.tail();
                    let last = output.lines().last().unwrap_or_default();
                    return Err(Error::passing(
                        Code::S3Unavailable,
                        format!("s5cmd ended ({status}): {last}"),
                    ));
                }
                Some(_) => return Ok(refusals),
                None => {}
            }
        }
    }

    fn check(&self) -> Result<()> {
        (self.client.check)()?;
        if self.heard.elapsed() < STALL {
            return Ok(());
        }
        Err(Error::passing(
            Code::S3Unavailable,
            format!(
                "{} has not answered for {STALL:?}; check the network and store_endpoint_url",
                self.client.bucket
            ),
        ))
    }

    fn wait_for(&mut self, pipe: &impl AsFd, wish: PollFlags) -> io::Result<()> {
        self.heard = Instant::now();
        loop {
            self.check().map_err(io::Error::other)?;
            match poll(&mut [PollFd::new(pipe, wish)], Some(&LOOK_EVERY)) {
                Ok(0) | Err(Errno::INTR) => {}
                outcome => return Ok(outcome.map(drop)?),
            }
        }
    }
}

/// s5cmd holds this many parts in memory at once.
const CONCURRENCY: &str = "4";

/// In MiB. S3 takes 10,000 parts.
fn part_size(size: u64) -> String {
    (size.div_ceil(9000 << 20)).max(16).to_string()
}

/// The bytes of one object. A failure is an error, and never looks like their end.
pub struct Download<'a> {
    process: Process<'a>,
    pipe: PipeReader,
    ended: bool,
}

impl<'a> Download<'a> {
    pub fn open(client: Client<'a>, path: &str) -> Result<Result<Self, Refusal>> {
        let (url, part) = (client.url(path), part_size(0));
        let words = ["cat", "--raw", "-c", CONCURRENCY, "-p", &part, &url];
        let (pipe, writer) = io::pipe().context(|| "make a pipe")?;
        let command = Process::command(client, &words)?;
        let mut process = Process::start(client, command, Some(writer.into()))?;
        let waited = process.wait_for(&pipe, PollFlags::IN);
        let waiting = waited.and_then(|()| Ok(rustix::io::ioctl_fionread(&pipe)?));
        let ended = waiting.context(|| format!("read {url}"))? == 0;
        if ended && let Some(refusal) = process.finish(|_| {})?.pop() {
            return Ok(Err(refusal));
        }
        Ok(Ok(Self {
            process,
            pipe,
            ended,
        }))
    }
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.ended || buffer.is_empty() {
            return Ok(0);
        }
        self.process.wait_for(&self.pipe, PollFlags::IN)?;
        let count = self.pipe.read(buffer)?;
        if count == 0 {
            if let Some(refusal) = self.process.finish(|_| {}).map_err(io::Error::other)?.pop() {
                let message = format!("{}: {}", self.process.client.bucket, refusal.reason);
                return Err(io::Error::other(Error::passing(
                    Code::S3Unavailable,
                    message,
                )));
            }
            self.ended = true;
        }
        Ok(count)
    }
}

/// An object in the making. It appears only if `finish` is called.
pub struct Upload<'a> {
    /// Before the pipe, so that it is killed first: it would take the pipe's end for the object's.
    process: Process<'a>,
    pipe: PipeWriter,
}

impl<'a> Upload<'a> {
    pub fn open(client: Client<'a>, path: &str, size: u64) -> Result<Self> {
        let (url, part) = (client.url(path), part_size(size));
        let words = ["pipe", "--raw", "-c", CONCURRENCY, "-p", &part, &url];
        let (reader, pipe) = io::pipe().context(|| "make a pipe")?;
        fcntl_setfl(&pipe, OFlags::NONBLOCK).context(|| "make a pipe")?;
        let mut command = Process::command(client, &words)?;
        command.stdin(reader);
        let process = Process::start(client, command, None)?;
        Ok(Self { process, pipe })
    }

    /// Sends all of `content`, which must have `size` bytes.
    pub fn finish(mut self, content: &mut dyn Read, size: u64) -> Result<Option<Refusal>> {
        let mut content = io::BufReader::with_capacity(1 << 20, content);
        match io::copy(&mut content, &mut self) {
            // s5cmd has given up, and says why.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
            Ok(count) if count != size => {
                let message = format!("an upload has {count} bytes and not {size}; try again");
                return Err(Error::passing(Code::S3Unavailable, message));
            }
            outcome => drop(outcome.context(|| "upload an object")?),
        }
        let Self { mut process, pipe } = self;
        drop(pipe);
        Ok(process.finish(|_| {})?.pop())
    }
}

impl Write for Upload<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.process.wait_for(&self.pipe, PollFlags::OUT)?;
        self.pipe.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
