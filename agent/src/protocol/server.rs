//! Reads lines, starts and cancels calls, and leaves when the caller is gone.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use rustix::process::{Resource, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::ask;
use super::call::{Call, send};
use crate::error::{Code, Context, Error, Result};

const PROTOCOL: u32 = 6;
/// It has room for the largest shot.
const MAX_LINE: u64 = 512 << 20;
const SILENCE: Duration = Duration::from_secs(30);
/// How long cancelled calls get to tidy up before the process ends under them.
const GRACE: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Line {
    id: Option<u64>,
    op: Option<String>,
    args: Option<Box<RawValue>>,
    cancel: Option<u64>,
    answer: Option<u64>,
    result: Option<Box<RawValue>>,
    environment: Option<HashMap<String, String>>,
}

/// What the thread that reads stdin tells the main one.
enum Input {
    /// Some bytes. A long line on a slow connection keeps heartbeats out, but isn't silence.
    Bytes,
    Line(Result<Line>),
}

/// Runs the operation with this name on these arguments.
type Dispatch = fn(&str, &str, &Call) -> Result<Box<RawValue>>;

pub fn serve(dispatch: Dispatch) -> Result<()> {
    send(&serde_json::json!({"protocol": PROTOCOL, "version": env!("CARGO_PKG_VERSION")}));
    raise_file_limit();
    return_large_buffers();
    // SAFETY: no other thread runs yet. If a login has left this ignored, no child can be awaited.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
    let (sender, inputs) = mpsc::channel();
    let reading = thread::Builder::new().spawn(move || read_lines(&sender));
    reading.context(|| "start a thread")?;
    let calls = Calls::default();
    let outcome = answer(&inputs, &calls, dispatch);
    calls.stop();
    outcome
}

/// Many calls, deep trees, s5cmd and one long link each need more than the usual 1,024 files.
pub fn raise_file_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    let wanted = limit.maximum.unwrap_or(u64::MAX).min(65_536);
    limit.current = limit.current.map(|current| current.max(wanted));
    let _ = setrlimit(Resource::Nofile, limit);
}

/// Left to itself, glibc keeps a freed buffer in each of its arenas, of which a core has eight.
fn return_large_buffers() {
    // SAFETY: these only tune the allocator, and no other thread runs yet.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 << 20);
    }
}

fn answer(inputs: &mpsc::Receiver<Input>, calls: &Calls, dispatch: Dispatch) -> Result<()> {
    let (mut timeout, mut is_first) = (Duration::MAX, true);
    loop {
        let line = match inputs.recv_timeout(timeout) {
            Ok(Input::Bytes) => continue,
            Ok(Input::Line(line)) => line?,
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
            Err(RecvTimeoutError::Timeout) => {
                return Err(Error::temporary(
                    Code::AgentLost,
                    format!(
                        "the caller was silent for {SILENCE:?}; check the network to this node"
                    ),
                ));
            }
        };
        let was_first = std::mem::take(&mut is_first);
        if let Some(variables) = line.environment {
            if !was_first {
                return Err(Error::bad_request("the environment must be the first line"));
            }
            for (name, value) in variables {
                // SAFETY: no call has started, and the only other thread just reads stdin.
                unsafe { std::env::set_var(name, value) };
            }
            continue;
        }
        if let (Some(number), Some(result)) = (line.answer, line.result) {
            ask::answer(number, result);
            continue;
        }
        match (line.id, line.op, line.cancel) {
            (Some(id), Some(op), None) => calls.start(id, op, line.args, dispatch)?,
            (None, None, Some(id)) => calls.running().get(&id).map_or((), Call::cancel),
            (None, None, None) => timeout = SILENCE,
            _ => {
                return Err(Error::bad_request(
                    "a line must be a call, a cancel, an answer or a heartbeat",
                ));
            }
        }
    }
}

fn read_lines(inputs: &mpsc::Sender<Input>) {
    struct Noticed<'a>(&'a mpsc::Sender<Input>);
    impl Read for Noticed<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
            let count = std::io::stdin().read(buffer)?;
            let _ = self.0.send(Input::Bytes);
            Ok(count)
        }
    }
    let mut stdin = BufReader::with_capacity(1 << 16, Noticed(inputs));
    loop {
        let mut text = Vec::new();
        let line = match stdin.by_ref().take(MAX_LINE).read_until(b'\n', &mut text) {
            Ok(_) if text.ends_with(b"\n") => serde_json::from_slice(&text).map_err(|error| {
                Error::bad_request(format!("not a line of the protocol: {error}"))
            }),
            Ok(count) if count as u64 == MAX_LINE => Err(Error::too_large(format!(
                "a line is over the limit of {} MiB; lower `volume_size`",
                MAX_LINE >> 20
            ))),
            // The caller has gone, perhaps in the middle of a line.
            _ => return,
        };
        let last = line.is_err();
        if inputs.send(Input::Line(line)).is_err() || last {
            return;
        }
    }
}

#[derive(Clone, Default)]
struct Calls(Arc<Mutex<HashMap<u64, Call>>>);

impl Calls {
    fn running(&self) -> MutexGuard<'_, HashMap<u64, Call>> {
        self.0.lock()
    }

    fn start(
        &self,
        id: u64,
        op: String,
        args: Option<Box<RawValue>>,
        dispatch: Dispatch,
    ) -> Result<()> {
        let call = Call::new(Some(id));
        if self.running().contains_key(&id) {
            return Err(Error::bad_request(format!(
                "call {id} is still running; use a new id"
            )));
        }
        self.running().insert(id, call.clone());
        let calls = self.clone();
        let work = move || {
            let args = args.as_deref().map_or("{}", RawValue::get);
            let outcome = without_panic(&op, || dispatch(&op, args, &call));
            calls.running().remove(&id);
            reply(id, outcome);
        };
        // Only this call fails. Those that are running may still finish.
        if let Err(error) = thread::Builder::new().spawn(work) {
            self.running().remove(&id);
            reply(id, Err(error).context(|| "start a thread"));
        }
        Ok(())
    }

    fn stop(&self) {
        self.running().values().for_each(Call::cancel);
        let deadline = Instant::now() + GRACE;
        // Each call's thread holds a clone until it has replied.
        while Arc::strong_count(&self.0) > 1 && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(2));
        }
    }
}

fn without_panic<T>(op: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text
            .or(panic.downcast_ref::<&str>().copied())
            .unwrap_or("a panic");
        Err(Error::permanent(
            Code::Bug,
            format!("{op} met a bug in the agent, please report it: {text}"),
        ))
    })
}

fn reply(id: u64, outcome: Result<Box<RawValue>>) {
    #[derive(Serialize)]
    #[serde(untagged)]
    enum Reply {
        Result { id: u64, result: Box<RawValue> },
        Error { id: u64, error: Error },
    }
    send(&match outcome {
        Ok(result) => Reply::Result { id, result },
        Err(error) => Reply::Error { id, error },
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error_with_its_message() {
        let error = without_panic::<()>("pack", || panic!("out of {}", 7)).unwrap_err();
        assert!(error.message.contains("out of 7"), "{error}");
    }
}
