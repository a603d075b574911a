//! The agent's call as the engine sees it.

use std::io::Read;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::control::{Reply, write_line};
use crate::error::{Context, Result};
use crate::protocol::Call;

const PROGRESS_EVERY: Duration = Duration::from_secs(1);
const POLL_EVERY: Duration = Duration::from_millis(100);
/// An agent that was frozen must not keep the call, and so the slot, for ever.
const WRITE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Caller<'a> {
    stream: &'a UnixStream,
    pub call: Call,
    progressed: Option<Instant>,
}

impl<'a> Caller<'a> {
    /// The call is cancelled when the agent closes its end, or dies.
    pub fn new(stream: &'a UnixStream) -> Result<Self> {
        let watching = || "watch the agent";
        stream
            .set_write_timeout(Some(WRITE_TIMEOUT))
            .context(watching)?;
        let call = Call::detached();
        let mut watched = stream.try_clone().context(watching)?;
        let (cancelled, owner) = (call.clone(), thread::current());
        let watch = move || {
            let _ = watched.read_exact(&mut [0]);
            cancelled.cancel();
            owner.unpark();
        };
        thread::Builder::new()
            .spawn(watch)
            .context(|| "start a thread")?;
        Ok(Self {
            stream,
            call,
            progressed: None,
        })
    }

    /// Sends the first event, and then at most one a second.
    pub fn progress(&mut self, event: impl FnOnce() -> Value) {
        if self
            .progressed
            .is_none_or(|last| last.elapsed() >= PROGRESS_EVERY)
        {
            self.progressed = Some(Instant::now());
            if write_line(self.stream, &Reply::Event(event())).is_err() {
                self.call.cancel();
            }
        }
    }

    /// Sleeps until the thread is unparked with news, or it is time to look anyway.
    pub fn pause(&self, eager: bool) -> Result<()> {
        thread::park_timeout(if eager { POLL_EVERY / 5 } else { POLL_EVERY });
        self.call.check()
    }
}
