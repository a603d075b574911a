//! The agent's side of the engine's operations: each is handed to the engine process.

use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::args::{Move, Open, SetRate, Stop, Warm};
use super::process::control::{self, Reply, Request};
use crate::error::{Code, Context, Error, Result};
use crate::protocol::Call;

const POLL_EVERY: Duration = Duration::from_millis(100);
/// How long a cancelled call waits for the engine to write what it has and free the slot.
const GRACE: Duration = Duration::from_secs(3);
/// An engine may be leaving just as a call reaches it.
const OPEN_ATTEMPTS: usize = 5;
/// How long another build's engine gets to leave.
const OTHER_ENGINE_WAIT: Duration = Duration::from_secs(1);

pub fn open(args: Open, call: &Call) -> Result<Value> {
    let spool = args.spool.clone();
    crate::spool::make(&spool)?;
    let request = Request::Open(args);
    for _ in 0..OPEN_ATTEMPTS {
        let deadline = Instant::now() + OTHER_ENGINE_WAIT;
        let stream = call.wait_for(|| {
            let is_late = Instant::now() > deadline;
            match control::connect_or_start(&spool)? {
                None if is_late => Err(Error::temporary(Code::EngineOccupied, format!(
                    "the engine of another version still has work in {}; try again when that is \
                     done",
                    spool.display()
                ))),
                stream => Ok(stream),
            }
        })?;
        if let Some(result) = ask(&stream, &request, call)? {
            return Ok(result);
        }
    }
    Err(Error::temporary(
        Code::EngineFailed,
        format!(
            "the engine of {} ends as soon as it starts; check the node's memory and its limits on \
         processes and open files",
            spool.display()
        ),
    ))
}

pub fn warm(args: Warm, call: &Call) -> Result<Value> {
    args.link.check()?;
    transfer(&args.spool.clone(), &Request::Warm(args), call)
}

pub fn send(args: Move, call: &Call) -> Result<Value> {
    args.check()?;
    transfer(&args.spool.clone(), &Request::Send(args), call)
}

pub fn receive(args: Move, call: &Call) -> Result<Value> {
    args.check()?;
    transfer(&args.spool.clone(), &Request::Receive(args), call)
}

pub fn rate(args: SetRate, call: &Call) -> Result<Value> {
    if let Some(stream) = control::connect(&args.spool)? {
        ask(&stream, &Request::SetRate(args), call)?;
    }
    Ok(json!({}))
}

pub fn stop(args: Stop, call: &Call) -> Result<Value> {
    if let Some(mut stream) = control::connect(&args.spool)?
        && let Some(result) = ask(&stream, &Request::Stop, call)?
    {
        // The socket closes when the engine has gone, or at once if it stays.
        let _ = stream.set_read_timeout(Some(GRACE));
        let _ = stream.read(&mut [0]);
        return Ok(result);
    }
    Ok(json!({"stopped": true}))
}

/// Starts no engine, because the other end would not know a new one's key.
fn transfer(spool: &Path, request: &Request, call: &Call) -> Result<Value> {
    let gone = |what| {
        Error::temporary(
            Code::EngineFailed,
            format!(
                "the engine of {} {what}; try again, and check the node's memory if this repeats",
                spool.display()
            ),
        )
    };
    let stream = control::connect(spool)?.ok_or_else(|| gone("is not running"))?;
    ask(&stream, request, call)?.ok_or_else(|| gone("ended during the transfer"))
}

/// Passes the engine's events on, and gives its result, or None if it hung up without one.
fn ask(stream: &UnixStream, request: &Request, call: &Call) -> Result<Option<Value>> {
    let talking = || "talk to the engine";
    stream.set_read_timeout(Some(POLL_EVERY)).context(talking)?;
    if control::write_line(stream, request).is_err() {
        return Ok(None);
    }
    let (mut reader, mut line, mut cancelled) = (BufReader::new(stream), Vec::new(), None);
    loop {
        if let Err(error) = call.check() {
            let _ = stream.shutdown(Shutdown::Write);
            if cancelled.get_or_insert_with(Instant::now).elapsed() > GRACE {
                return Err(error);
            }
        }
        match reader.read_until(b'\n', &mut line) {
            Ok(_) if line.ends_with(b"\n") => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => continue,
            _ => return call.check().map(|()| None),
        }
        match serde_json::from_slice(&std::mem::take(&mut line)).context(talking)? {
            Reply::Event(event) => call.event(&event),
            Reply::Outcome(outcome) => return outcome.map(Some),
        }
    }
}
