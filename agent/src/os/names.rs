//! Host names, as the node's own programs resolve them.
//!
//! A static program crashes if it loads the node's NSS modules, so the node's `getent` is asked.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// A link opens thousands of connections at once, and S3 is asked many times a second.
const KEPT: Duration = Duration::from_secs(5);

type Answer = Arc<Mutex<Option<(Instant, Vec<IpAddr>)>>>;

/// At least one address. It may block for as long as DNS takes.
pub fn resolve(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    static ANSWERS: Mutex<BTreeMap<String, Answer>> = Mutex::new(BTreeMap::new());
    if let Ok(address) = host.parse::<IpAddr>() {
        return Ok(vec![(address, port).into()]);
    }
    let answer = ANSWERS.lock().entry(host.into()).or_default().clone();
    let mut answer = answer.lock();
    let addresses = match &*answer {
        Some((at, addresses)) if at.elapsed() < KEPT => addresses,
        _ => {
            let found = ask(host)?;
            &answer.insert((Instant::now(), found)).1
        }
    };
    if addresses.is_empty() {
        let message = format!("this node knows no host {host}");
        return Err(io::Error::new(ErrorKind::HostUnreachable, message));
    }
    Ok(addresses.iter().map(|&ip| (ip, port).into()).collect())
}

fn ask(host: &str) -> io::Result<Vec<IpAddr>> {
    let mut getent = Command::new("getent");
    match getent.args(["ahosts", host]).stdin(Stdio::null()).output() {
        // A bare container has no getent, and no modules either.
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let found = (host, 0).to_socket_addrs().into_iter().flatten();
            Ok(found.map(|address| address.ip()).collect())
        }
        output => Ok(addresses_in(&String::from_utf8_lossy(&output?.stdout))),
    }
}

/// getent names each address once for each kind of socket.
fn addresses_in(output: &str) -> Vec<IpAddr> {
    let lines = output.lines().filter(|line| line.contains(" STREAM"));
    let first_words = lines.filter_map(|line| line.split_whitespace().next());
    first_words.flat_map(str::parse).collect()
}

/// Keeps glibc from loading a module. Call it before any thread is started.
pub fn load_no_modules() {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    {
        use std::ffi::{c_char, c_int};
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
        }
        // std looks the account up if HOME is not set.
        for (database, services) in [(c"hosts", c"files dns"), (c"passwd", c"files")] {
            // SAFETY: both are strings that last, and no other thread runs yet.
            unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
        }
    }
}
