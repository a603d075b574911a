//! A spool has one engine at a time, whatever the agent's build. Two would each send at a link's
//! whole rate, and only one could have the site's port.
//!
//! The engine that holds the singleton, an abstract socket, runs. Whoever connects to it asks the
//! engine to leave, and nothing is said. Every version must keep this, and the socket's name.

use std::io::ErrorKind;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use super::control::{address, is_ours};
use crate::error::{Context, Result};

const NAME: &[u8] = b"seat";
const RETRY_EVERY: Duration = Duration::from_millis(20);

/// None if an engine has it, which is then asked to leave.
pub fn attempt(spool: &Path) -> Result<Option<UnixListener>> {
    let address = address(spool, NAME)?;
    match UnixListener::bind_addr(&address) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => {
            drop(UnixStream::connect_addr(&address));
            Ok(None)
        }
        outcome => outcome
            .map(Some)
            .at("make a socket for the engine of", spool),
    }
}

/// Calls `leave` for each request. That returns only if the engine must stay.
pub fn answer(singleton: &UnixListener, leave: impl Fn()) {
    loop {
        match singleton.accept() {
            Ok((stream, _)) if is_ours(&stream) => leave(),
            _ => std::thread::sleep(RETRY_EVERY),
        }
    }
}
