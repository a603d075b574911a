//! Keeps one path's pool of connections full.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use tokio::net::TcpSocket;
use tokio::sync::mpsc;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{sleep, timeout};

use super::identity::Identity;
use super::wire::Wire;
use super::{connection, socket};
use crate::engine::args::Path;
use crate::engine::frame::{Frame, Hello};
use crate::engine::send::pool_size;
use crate::engine::session::{End, Session};
use crate::os::names;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_RETRY: Duration = Duration::from_millis(50);
const LAST_RETRY: Duration = Duration::from_secs(1);
/// Connects go out in small batches, which the listener's backlog can take.
const BATCH: usize = 32;
const BATCH_EVERY: Duration = Duration::from_millis(4);
const LOOK_EVERY: Duration = Duration::from_millis(50);

static NEXT_ID: AtomicU64 = AtomicU64::new(0);

enum Event {
    /// TCP has connected, and measured this round trip.
    Reached(Duration),
    Joined,
    Failed(io::Error),
    Left,
}

#[derive(Clone, Copy)]
struct Ends {
    local: Option<SocketAddr>,
    remote: SocketAddr,
}

struct Dialler {
    identity: Arc<Identity>,
    session: Arc<Session>,
    path: usize,
    /// What `ends` was resolved from.
    resolved: Option<Path>,
    /// The first is in use, and the others are tried if it fails.
    ends: Vec<Ends>,
    began: Instant,
    rtt: Option<Duration>,
    pending: usize,
    joined: usize,
    /// Set while connects fail: then only one is tried at a time.
    backoff: Option<Duration>,
    not_before: Instant,
}

/// Runs until it is dropped, and its connections with it.
pub async fn keep_dialled(identity: Arc<Identity>, session: Arc<Session>, path: usize) {
    let mut state = session.state.subscribe();
    let (events, mut inbox) = mpsc::unbounded_channel();
    let mut tasks = JoinSet::new();
    let mut dialler = Dialler {
        identity,
        session,
        path,
        resolved: None,
        ends: Vec::new(),
        began: Instant::now(),
        rtt: None,
        pending: 0,
        joined: 0,
        backoff: None,
        not_before: Instant::now(),
    };
    loop {
        let mut pause = LOOK_EVERY;
        let calls = state.borrow_and_update().calls;
        if calls > 0 && Instant::now() >= dialler.not_before {
            match dialler.resolve().await {
                Ok(ends) => {
                    let lacking = dialler.lacking();
                    for _ in 0..lacking.min(BATCH) {
                        tasks.spawn(dialler.attempt(ends, events.clone()));
                    }
                    if lacking > BATCH || dialler.rtt.is_none() {
                        pause = BATCH_EVERY;
                    }
                }
                Err(error) => dialler.failed(&error),
            }
        }
        tokio::select! {
            () = sleep(pause) => {}
            _ = state.changed() => {}
        }
        while let Ok(event) = inbox.try_recv() {
            dialler.note(event);
        }
        while tasks.try_join_next().is_some() {}
    }
}

impl Dialler {
    fn lacking(&self) -> usize {
        if self.backoff.is_some() {
            return usize::from(self.pending == 0);
        }
        let asked = match &self.session.end {
            End::Sending(sending) => sending.pool(self.path),
            End::Receiving(receiving) => receiving.pool(self.path),
        };
        let size = asked.unwrap_or_else(|| {
            let state = self.session.state.borrow();
            let rate = state.link.rate_bps.bytes().min(state.path_rates[self.path]);
            let rtt = self
                .rtt
                .unwrap_or_else(|| pool_size::rtt_at_least(self.began.elapsed()));
            pool_size::size_for(rate, rtt)
        });
        // Other links, strangers and files need descriptors too.
        let most = socket::file_limit() / 3 / self.session.key.paths;
        size.min(most)
            .max(1)
            .saturating_sub(self.pending + self.joined)
    }

    fn note(&mut self, event: Event) {
        match event {
            Event::Reached(rtt) => self.rtt = Some(self.rtt.map_or(rtt, |known| known.min(rtt))),
            Event::Joined => {
                (self.pending, self.joined) = (self.pending - 1, self.joined + 1);
                if self.backoff.take().is_some() {
                    self.session.note_trouble(self.path, None);
                }
            }
            Event::Failed(error) => {
                self.pending -= 1;
                self.failed(&error);
            }
            Event::Left => self.joined -= 1,
        }
    }

    fn failed(&mut self, error: &io::Error) {
        self.session
            .note_trouble(self.path, Some(error.to_string()));
        let now = Instant::now();
        // A batch that fails together counts once.
        if self.pending == 0 || self.backoff.is_none() {
            let backoff = self
                .backoff
                .map_or(FIRST_RETRY, |last| (last * 2).min(LAST_RETRY));
            (self.backoff, self.not_before) = (Some(backoff), now + backoff);
        }
        if self.pending + self.joined == 0 && !self.ends.is_empty() {
            self.ends.remove(0);
        }
    }

    async fn resolve(&mut self) -> io::Result<Ends> {
        let path = self.session.state.borrow().link.paths[self.path].clone();
        if self.ends.is_empty() || self.resolved.as_ref() != Some(&path) {
            self.ends = pair(&path).await?;
            self.resolved = Some(path);
        }
        if self.pending + self.joined == 0 {
            self.began = Instant::now();
        }
        let ends = self.ends.first().copied();
        ends.ok_or_else(|| io::Error::other("`local` and `remote` are not both IPv4 or both IPv6"))
    }

    fn attempt(
        &mut self,
        ends: Ends,
        events: mpsc::UnboundedSender<Event>,
    ) -> impl Future<Output = ()> + use<> {
        self.pending += 1;
        let (identity, session) = (self.identity.clone(), self.session.clone());
        let (path, began) = (self.path, self.began);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        async move {
            let tell = |event| drop(events.send(event));
            let key = &session.key;
            let dial = async {
                let stream = timeout(CONNECT_TIMEOUT, connect(ends)).await;
                let stream = stream.map_err(|_| io::Error::other("nothing answers"))??;
                tell(Event::Reached(socket::counters(&stream).min_rtt));
                let tls = identity.dial(ends.remote.ip(), key.peer)?;
                let wire = timeout(HANDSHAKE_TIMEOUT, Wire::handshake(stream, tls)).await;
                let mut wire = wire.map_err(|_| io::Error::other("no engine answers"))??;
                let hello = Hello {
                    link: key.link.clone(),
                    dialler_sends: key.sends,
                    encrypt: key.encrypt,
                    paths: key.paths,
                    path,
                    connection: id,
                    dialling: began.elapsed(),
                };
                wire.writer
                    .write_frame(&Frame::Hello(hello))
                    .await
                    .map(|()| wire)
            };
            match dial.await {
                Ok(wire) => {
                    tell(Event::Joined);
                    connection::serve(&session, wire, id, path, began).await;
                    tell(Event::Left);
                }
                Err(error) => tell(Event::Failed(error)),
            }
        }
    }
}

/// Each address of the remote host, with a local address of its family if one is asked for.
async fn pair(path: &Path) -> io::Result<Vec<Ends>> {
    let mut locals = Vec::new();
    if let Some(local) = &path.local {
        locals.extend(resolve(local, 0).await?);
    }
    let with_local = |remote: SocketAddr| {
        let local = locals
            .iter()
            .copied()
            .find(|l| l.is_ipv4() == remote.is_ipv4());
        (local.is_some() || path.local.is_none()).then_some(Ends { local, remote })
    };
    let remotes = resolve(&path.remote, path.port).await?;
    Ok(remotes.into_iter().filter_map(with_local).collect())
}

async fn resolve(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    if let Ok(address) = host.parse() {
        return Ok(vec![SocketAddr::new(address, port)]);
    }
    let host = host.to_owned();
    spawn_blocking(move || names::resolve(&host, port)).await?
}

async fn connect(ends: Ends) -> io::Result<tokio::net::TcpStream> {
    let socket = match ends.remote {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => TcpSocket::new_v6()?,
    };
    socket::widen(&socket);
    if let Some(local) = ends.local {
        let explain = |e| {
            io::Error::other(format!(
                "cannot connect from {}: {e}; correct the link's `paths`",
                local.ip()
            ))
        };
        socket.bind(local).map_err(explain)?;
    }
    socket.connect(ends.remote).await
}
