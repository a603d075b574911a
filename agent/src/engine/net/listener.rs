//! The data port, and the lobby where a connection stays until it has shown whose it is.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::identity::Identity;
use super::wire::Wire;
use super::{connection, socket};
use crate::engine::args::Listen;
use crate::engine::frame::{Frame, Hello, violation};
use crate::engine::session::{SessionKey, Sessions};
use crate::error::{Code, Error, Result};
use crate::os::names;

const BACKLOG: i32 = 4096;
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a connection may wait for the call that it belongs to.
const CALL_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_LOBBY: usize = 4096;
/// Bytes that a waiting connection may send. A peer sends only offers before it is answered.
const MAX_UNASKED: i32 = 32 << 10;
/// How long an engine that is just leaving may take to free the port.
const PORT_PATIENCE: Duration = Duration::from_secs(1);
const RETRY_EVERY: Duration = Duration::from_millis(20);

pub struct Listeners {
    door: Arc<Door>,
    bound: HashMap<SocketAddr, JoinHandle<()>>,
    port: u16,
}

struct Door {
    identity: Arc<Identity>,
    sessions: Arc<Sessions>,
    lobby: Mutex<Lobby>,
}

impl Listeners {
    pub fn new(identity: Arc<Identity>, sessions: Arc<Sessions>) -> Self {
        let lobby = Lobby::new(MAX_LOBBY.min(socket::file_limit() / 2)).into();
        Self {
            door: Arc::new(Door {
                identity,
                sessions,
                lobby,
            }),
            bound: HashMap::new(),
            port: 0,
        }
    }

    /// Listens at these addresses too, and gives the port.
    pub fn open(&mut self, listen: &Listen) -> Result<u16> {
        if listen.bind.is_empty() {
            return Err(Error::permanent(
                Code::CannotListen,
                "`bind` needs at least one address",
            ));
        }
        let mut port = if listen.port == 0 {
            self.port
        } else {
            listen.port
        };
        for host in &listen.bind {
            let addresses = places(host).map_err(|error| {
                Error::permanent(
                    Code::CannotListen,
                    format!("cannot resolve {host:?}: {error}; correct the site's `bind`"),
                )
            })?;
            // A name may also have addresses of a family that the node lacks.
            let mut outcome = Err(ErrorKind::AddrNotAvailable.into());
            for mut address in addresses {
                address.set_port(port);
                match self.listen(address) {
                    Ok(bound) => (port, outcome) = (bound, Ok(())),
                    Err(error) if error.kind() == ErrorKind::AddrInUse => {
                        return Err(explain(host, port, &error));
                    }
                    Err(error) => outcome = outcome.or(Err(error)),
                }
            }
            outcome.map_err(|error| explain(host, port, &error))?;
        }
        self.port = port;
        Ok(port)
    }

    fn listen(&mut self, address: SocketAddr) -> io::Result<u16> {
        if self.bound.keys().any(|&bound| covers(bound, address)) {
            return Ok(address.port());
        }
        // The kernel refuses a wildcard beside single addresses, and it serves them anyway.
        for (_, task) in self.bound.extract_if(|&bound, _| covers(address, bound)) {
            task.abort();
        }
        let deadline = Instant::now() + PORT_PATIENCE;
        let listener = loop {
            match bind(address) {
                Err(error) if error.kind() == ErrorKind::AddrInUse && Instant::now() < deadline => {
                    std::thread::sleep(RETRY_EVERY);
                }
                outcome => break outcome?,
            }
        };
        let address = listener.local_addr()?;
        self.bound
            .insert(address, tokio::spawn(self.door.clone().accept(listener)));
        Ok(address.port())
    }
}

/// Where to listen, so that a peer that dials `host` gets through.
fn places(host: &str) -> io::Result<Vec<SocketAddr>> {
    let found = names::resolve(host, 0)?;
    let means_loopback = host.parse::<IpAddr>().is_ok() || host.contains("localhost");
    if means_loopback || !found.iter().any(|address| address.ip().is_loopback()) {
        return Ok(found);
    }
    // Debian gives a node's own name the address 127.0.1.1. Only the peers know the real one.
    Ok(vec![
        (Ipv4Addr::UNSPECIFIED, 0).into(),
        (Ipv6Addr::UNSPECIFIED, 0).into(),
    ])
}

fn covers(wide: SocketAddr, narrow: SocketAddr) -> bool {
    let wildcard = wide.ip().is_unspecified() && wide.is_ipv4() == narrow.is_ipv4();
    wide.port() == narrow.port() && (wildcard || wide.ip() == narrow.ip())
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(
        Domain::for_address(address),
        Type::STREAM.nonblocking(),
        None,
    )?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    socket::widen(&socket);
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}

fn explain(host: &str, port: u16, error: &io::Error) -> Error {
    match error.kind() {
        // It passes when the holder is the engine of the version before an upgrade.
        ErrorKind::AddrInUse => Error::temporary(
            Code::CannotListen,
            format!(
                "port {port} is in use at {host}; stop what holds it, or change the site's `port`"
            ),
        ),
        ErrorKind::PermissionDenied => Error::permanent(
            Code::CannotListen,
            format!(
                "the agent's user may not listen on port {port}; set the site's `port` above 1023"
            ),
        ),
        _ => Error::permanent(
            Code::CannotListen,
            format!(
                "cannot listen at {host}: {error}; set the site's `bind` to an address of this node, \
             or to 0.0.0.0 behind NAT"
            ),
        ),
    }
}

impl Door {
    async fn accept(self: Arc<Self>, listener: TcpListener) {
        loop {
            match listener.accept().await {
                Ok((stream, from)) => {
                    let entry = self.lobby.lock().enter(from.ip());
                    tokio::spawn(self.clone().receive(stream, entry));
                }
                // Out of descriptors, most likely. The backlog keeps the connection meanwhile.
                Err(_) => sleep(RETRY_EVERY).await,
            }
        }
    }

    async fn receive(self: Arc<Self>, stream: TcpStream, mut entry: Entry) {
        let introduce = async {
            let (wire, hello) = timeout(HELLO_TIMEOUT, self.greet(stream))
                .await
                .ok()?
                .ok()?;
            let key = SessionKey {
                link: hello.link.clone(),
                peer: wire.peer,
                sends: !hello.dialler_sends,
                dials: false,
                encrypt: hello.encrypt,
                paths: hello.paths,
            };
            let session = tokio::select! {
                biased;
                found = timeout(CALL_TIMEOUT, self.sessions.find(&key)) => found.ok()?,
                () = socket::piled_up(&wire.writer.stream, MAX_UNASKED) => return None,
            };
            Some((session, wire, hello))
        };
        let introduced = tokio::select! {
            introduced = introduce => introduced,
            _ = &mut entry.evicted => None,
        };
        self.lobby.lock().leave(entry.from, entry.number);
        if let Some((session, wire, hello)) = introduced {
            // Time spent waiting here for the call is not part of the start-up.
            let now = Instant::now();
            let taken = hello
                .dialling
                .saturating_add(socket::counters(&wire.writer.stream).min_rtt / 2);
            let dialled = now.checked_sub(taken).unwrap_or(now);
            connection::serve(&session, wire, hello.connection, hello.path, dialled).await;
        }
    }

    async fn greet(&self, stream: TcpStream) -> io::Result<(Wire, Hello)> {
        let mut wire = Wire::handshake(stream, self.identity.accept()?).await?;
        match wire.read_frame().await? {
            Frame::Hello(hello) if hello.path < hello.paths => Ok((wire, hello)),
            _ => Err(violation("no greeting")),
        }
    }
}

/// Bounds what strangers can hold. When it is full, the address with the most entries loses its
/// oldest, so a crowd at one address never displaces a peer at another.
struct Lobby {
    capacity: usize,
    taken: usize,
    entered: u64,
    entries: HashMap<IpAddr, BTreeMap<u64, oneshot::Sender<()>>>,
}

struct Entry {
    from: IpAddr,
    number: u64,
    evicted: oneshot::Receiver<()>,
}

impl Lobby {
    fn new(capacity: usize) -> Self {
        Self {
            capacity,
            taken: 0,
            entered: 0,
            entries: HashMap::new(),
        }
    }

    fn enter(&mut self, from: IpAddr) -> Entry {
        if self.taken >= self.capacity
            && let Some((&crowd, entries)) =
                self.entries.iter().max_by_key(|(_, entries)| entries.len())
            && let Some((&oldest, _)) = entries.first_key_value()
        {
            self.leave(crowd, oldest);
        }
        let (held, evicted) = oneshot::channel();
        (self.taken, self.entered) = (self.taken + 1, self.entered + 1);
        self.entries
            .entry(from)
            .or_default()
            .insert(self.entered, held);
        Entry {
            from,
            number: self.entered,
            evicted,
        }
    }

    fn leave(&mut self, from: IpAddr, number: u64) {
        if let Some(entries) = self.entries.get_mut(&from) {
            self.taken -= usize::from(entries.remove(&number).is_some());
            if entries.is_empty() {
                self.entries.remove(&from);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use oneshot::error::TryRecvError;

    use super::*;

    #[test]
    fn a_crowd_at_one_address_only_displaces_itself() {
        let mut lobby = Lobby::new(4);
        let mut peer = lobby.enter([192, 0, 2, 1].into());
        let mut crowd: Vec<_> = (0..100)
            .map(|_| lobby.enter([192, 0, 2, 2].into()))
            .collect();
        crowd.retain_mut(|entry| entry.evicted.try_recv() == Err(TryRecvError::Empty));
        assert_eq!(
            crowd.iter().map(|entry| entry.number).collect::<Vec<_>>(),
            [99, 100, 101]
        );
        assert_eq!(peer.evicted.try_recv(), Err(TryRecvError::Empty));
    }
}
