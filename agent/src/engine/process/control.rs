//! The private socket between agents and their node's engine, and how the engine is started.
//!
//! The socket has an abstract name, made from the user, the spool and the agent's build. It
//! belongs to one node even where nodes share a spool, has no limit on the spool's path, and
//! vanishes with the engine however that ends. Binding it elects who starts the engine. Having no
//! file, it has no permissions, so each end checks the other's user.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use rustix::net::sockopt::socket_peercred;
use rustix::process::geteuid;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::singleton;
use crate::engine::args::{Move, Open, SetRate, Warm};
use crate::error::{Code, Context, Error, Result};

const THIS_PROGRAM: &str = "/proc/self/exe";

#[derive(Serialize, Deserialize)]
pub enum Request {
    Open(Open),
    Warm(Warm),
    Send(Move),
    Receive(Move),
    SetRate(SetRate),
    Stop,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Event(Value),
    Outcome(Result<Value>),
}

pub fn write_line(mut stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    stream.write_all(&line)
}

pub fn is_ours(stream: &UnixStream) -> bool {
    socket_peercred(stream).is_ok_and(|peer| peer.uid == geteuid())
}

/// None if the spool has no engine.
pub fn connect(spool: &Path) -> Result<Option<UnixStream>> {
    match UnixStream::connect_addr(&address(spool, build()?.as_bytes())?) {
        Ok(stream) if is_ours(&stream) => Ok(Some(stream)),
        Ok(_) => Err(Error::permanent(
            Code::EngineFailed,
            format!(
                "another user's process holds the engine's socket for {}; `ss -xlp` shows which",
                spool.display()
            ),
        )),
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(None),
        Err(error) => Err(error).at("reach the engine of", spool),
    }
}

/// None if another agent is starting the engine at this moment, or another build's is running.
pub fn connect_or_start(spool: &Path) -> Result<Option<UnixStream>> {
    if let Some(stream) = connect(spool)? {
        return Ok(Some(stream));
    }
    let Some(singleton) = singleton::attempt(spool)? else {
        return Ok(None);
    };
    let address = address(spool, build()?.as_bytes())?;
    let listener = match UnixListener::bind_addr(&address) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => return Ok(None),
        outcome => outcome.at("make a socket for the engine of", spool)?,
    };
    let stream = UnixStream::connect_addr(&address).at("reach the engine of", spool)?;
    // The path gives the process its name, but an upgrade may have put another build there.
    let program = std::env::current_exe().ok().filter(|path| path.exists());
    Command::new(program.unwrap_or_else(|| THIS_PROGRAM.into()))
        .arg("engine")
        .arg(spool)
        .stdin(OwnedFd::from(listener))
        .stdout(OwnedFd::from(singleton))
        .stderr(Stdio::null())
        .status()
        .at("start the engine of", spool)?;
    Ok(Some(stream))
}

pub(super) fn address(spool: &Path, kind: &[u8]) -> Result<SocketAddr> {
    let resolved = spool.canonicalize().unwrap_or_else(|_| spool.into());
    let name = blake3::Hasher::new()
        .update(kind)
        .update(&geteuid().as_raw().to_le_bytes())
        .update(resolved.as_os_str().as_bytes())
        .finalize();
    SocketAddr::from_abstract_name(format!("shotrelay-engine-{name:.32}"))
        .at("name the engine of", spool)
}

fn build() -> Result<blake3::Hash> {
    static BUILD: OnceLock<Result<blake3::Hash>> = OnceLock::new();
    let hash = || {
        io::Result::Ok(
            blake3::Hasher::new()
                .update_reader(File::open(THIS_PROGRAM)?)?
                .finalize(),
        )
    };
    BUILD
        .get_or_init(|| hash().context(|| format!("read {THIS_PROGRAM}")))
        .clone()
}
