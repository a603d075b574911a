//! Other programs, run so that neither they nor their children outlive the call or the agent.
//!
//! Each runs in a process group of its own, led by a guard: a second copy of the agent that
//! waits for a pipe to close and then kills the group. The kernel closes that pipe however the
//! agent ends. A parent-death signal alone would not reach grandchildren, such as rsync's ssh.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::process::{self, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use rustix::process::{
    Pid, Signal, getpgrp, getpid, kill_process_group, set_parent_process_death_signal,
};

use crate::error::{Code, Context, Error, Result};
use crate::protocol::paths::expand_home;

const TAIL: usize = 4096;
const MAX_LINE: u64 = 64 << 10;
const POLL_EVERY: Duration = Duration::from_millis(5);

/// Changes to the agent's own environment. None removes a variable.
pub type Environment = BTreeMap<String, Option<String>>;

/// The body of the guard process.
pub fn guard() -> Result<()> {
    if getpgrp() != getpid() {
        return Err(Error::bad_request(
            "a guard must lead its own process group",
        ));
    }
    let _ = io::copy(&mut io::stdin(), &mut io::sink());
    kill_process_group(getpid(), Signal::KILL).context(|| "stop the process group")
}

/// A running program. Dropping it kills its whole group.
///
/// Keep it on the thread that spawned it: the parent-death signal comes when that thread ends.
pub struct Child {
    process: process::Child,
    group: Group,
    lines: Receiver<Vec<u8>>,
    tail: Vec<u8>,
}

struct Group(process::Child);

impl Group {
    fn kill(&self) {
        // The guard is not yet reaped, so its number can't belong to anyone else.
        let _ = kill_process_group(Pid::from_child(&self.0), Signal::KILL);
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.kill();
        let _ = self.0.wait();
    }
}

impl Child {
    /// `program` is a name on the PATH, or a path.
    pub fn command(program: &str, env: &Environment) -> Result<Command> {
        let mut path = expand_home(program);
        if program.contains('/') {
            path = std::path::absolute(&path).at("find", &path)?;
        }
        let mut command = Command::new(path);
        for (name, value) in env {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        command.stdin(Stdio::null());
        Ok(command)
    }

    pub fn spawn(mut command: Command) -> Result<Self> {
        let mut guard = Command::new("/proc/self/exe");
        guard.arg0("shotrelay-agent").arg("guard").process_group(0);
        guard
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let group = Group(guard.spawn().context(|| "start a guard process")?);

        let (output, writer) = io::pipe().context(|| "make a pipe")?;
        let watched = writer.try_clone().context(|| "make a pipe")?;
        command.stdout(watched).stderr(writer);
        command.process_group(group.0.id() as i32);
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe {
            command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?));
        }
        let program = command.get_program().display().to_string();
        let process = command.spawn().map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => Error::permanent(
                Code::ProgramMissing,
                format!(
                    "the program {program} is missing on this node; install it, or correct its path"
                ),
            ),
            _ if error.raw_os_error() == Some(rustix::io::Errno::NOEXEC.raw_os_error()) => {
                Error::permanent(
                    Code::ProgramMissing,
                    format!("{program} is not a program for this node; replace it"),
                )
            }
            _ => Error::io(format!("start {program}"), &error),
        })?;

        let (sender, lines) = mpsc::sync_channel(1024);
        let reading = std::thread::Builder::new().spawn(move || {
            let mut output = BufReader::new(output);
            loop {
                let mut line = Vec::new();
                let read = output.by_ref().take(MAX_LINE).read_until(b'\n', &mut line);
                if !matches!(read, Ok(1..)) || sender.send(line).is_err() {
                    return;
                }
            }
        });
        let child = Self {
            process,
            group,
            lines,
            tail: Vec::new(),
        };
        reading.map(|_| child).context(|| "start a thread")
    }

    /// Waits up to `period` for the program to end. Returns the lines that it wrote meanwhile,
    /// to stdout or stderr, and its status if it has ended.
    pub fn watch(&mut self, period: Duration) -> Result<(Vec<String>, Option<ExitStatus>)> {
        let (mut lines, mut status, mut deadline) = (Vec::new(), None, Instant::now() + period);
        while Instant::now() < deadline {
            if status.is_none() {
                status = self.process.try_wait().context(|| "wait for a program")?;
                if status.is_some() {
                    // Its children would hold the pipe open. One that left the group still may.
                    self.group.kill();
                    deadline = Instant::now() + Duration::from_secs(2);
                }
            }
            match self.lines.recv_timeout(POLL_EVERY) {
                Ok(line) => {
                    self.tail.extend(&line);
                    self.tail.drain(..self.tail.len().saturating_sub(TAIL));
                    lines.push(String::from_utf8_lossy(&line).into_owned());
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) if status.is_some() => break,
                Err(RecvTimeoutError::Disconnected) => std::thread::sleep(POLL_EVERY),
            }
        }
        Ok((lines, status))
    }

    /// The last 4 kB of its output.
    pub fn tail(&self) -> String {
        String::from_utf8_lossy(&self.tail).into_owned()
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.group.kill();
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
