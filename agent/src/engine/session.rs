//! A session is one direction of one link between two engines. It outlives calls, which is what
//! keeps connections warm.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;

use super::args::{Link, Rate};
use super::net::{self, Fingerprint, Identity};
use super::receive::{Backlog, Receiving};
use super::send::{Pacer, Sending};
use crate::error::{Code, Error};

/// All that the two ends' calls must agree on for their connections to meet.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct SessionKey {
    pub link: String,
    pub peer: Fingerprint,
    pub sends: bool,
    pub dials: bool,
    pub encrypt: bool,
    pub paths: usize,
}

pub enum End {
    Sending(Arc<Sending>),
    Receiving(Arc<Receiving>),
}

pub struct Session {
    pub key: SessionKey,
    pub end: End,
    /// Its receivers are woken when a call comes or the session closes.
    pub state: watch::Sender<State>,
    /// Why each path last lost a connection or failed to make one.
    trouble: Mutex<Vec<Option<String>>>,
}

pub struct State {
    /// As the newest call gave it.
    pub link: Link,
    pub path_rates: Vec<f64>,
    pub calls: usize,
    last_call: Instant,
    closed: bool,
}

impl Session {
    pub async fn closed(&self) {
        let _ = self.state.subscribe().wait_for(|state| state.closed).await;
    }

    pub fn note_trouble(&self, path: usize, trouble: Option<String>) {
        self.trouble.lock()[path] = trouble;
    }

    /// The error of a call that has waited for `stall_s`.
    pub fn stalled(&self, link: &Link, connections: usize, heard: bool) -> Error {
        let trouble = self.trouble.lock();
        let describe = |(path, trouble): (_, &Option<String>)| match trouble {
            Some(trouble) => format!("{path} ({trouble})"),
            None => format!("{path}"),
        };
        let paths: Vec<_> = link.paths.iter().zip(&*trouble).map(describe).collect();
        let (what, advice) = match (connections, heard) {
            (0, _) => (
                "no connection",
                "check the site's `address` and `port`, and that firewalls let TCP through to them",
            ),
            (_, false) => (
                "no answer",
                "check that the other end's task is running, and the network between the sites",
            ),
            (_, true) => (
                "no progress",
                "check the network between the sites, and the disks at both ends",
            ),
        };
        Error::temporary(
            Code::LinkDown,
            format!(
                "link {}: {what} for {:?} at {}; {advice}",
                link.name,
                link.stall_s.duration(),
                paths.join(", ")
            ),
        )
    }
}

/// A call's part in a session, which stays open and connected while it has one.
pub struct Membership(pub Arc<Session>);

impl Drop for Membership {
    fn drop(&mut self) {
        self.0.state.send_if_modified(|state| {
            state.calls -= 1;
            state.last_call = Instant::now();
            false
        });
    }
}

pub struct Sessions {
    identity: Arc<Identity>,
    open: Mutex<HashMap<SessionKey, Arc<Session>>>,
    opened: Notify,
    /// By link, not by session: one rate holds although the other end's engine is replaced.
    pacers: Mutex<HashMap<String, Arc<Mutex<Pacer>>>>,
    /// For each link, the rate with the highest serial number so far.
    newest_rates: Mutex<HashMap<String, (u64, Rate)>>,
    backlog: Arc<Backlog>,
}

impl Sessions {
    pub fn new(identity: Arc<Identity>) -> Self {
        Self {
            identity,
            open: Mutex::default(),
            opened: Notify::new(),
            pacers: Mutex::default(),
            newest_rates: Mutex::default(),
            backlog: Arc::default(),
        }
    }

    pub fn enter(&self, link: &Link, sends: bool) -> Membership {
        let key = SessionKey {
            link: link.name.clone(),
            peer: link.peer,
            sends,
            dials: link.dial,
            encrypt: link.encrypt,
            paths: link.paths.len(),
        };
        let session = {
            let mut open = self.open.lock();
            let session = open
                .entry(key)
                .or_insert_with_key(|key| self.start(key, link));
            session.state.send_modify(|state| {
                state.link = link.clone();
                state.path_rates = link.path_rates();
                state.calls += 1;
            });
            session.clone()
        };
        self.set_rate(&link.name, link.rate_bps, link.rate_serial);
        Membership(session)
    }

    /// Lets in the connections that came before the call. The call does this once it has
    /// registered its transfer.
    pub fn admit_waiting(&self) {
        self.opened.notify_waiters();
    }

    /// Waits until a call has opened the session.
    pub async fn find(&self, key: &SessionKey) -> Arc<Session> {
        loop {
            let opened = self.opened.notified();
            if let Some(session) = self.open.lock().get(key) {
                return session.clone();
            }
            opened.await;
        }
    }

    pub fn set_rate(&self, link: &str, mut rate: Rate, rate_serial: Option<u64>) {
        let mut newest_rates = self.newest_rates.lock();
        if let Some(rate_serial) = rate_serial {
            let newest = newest_rates
                .entry(link.into())
                .or_insert((rate_serial, rate));
            if rate_serial > newest.0 {
                *newest = (rate_serial, rate);
            }
            rate = newest.1;
        }
        if let Some(pacer) = self.pacers.lock().get(link) {
            pacer.lock().set_rate(Instant::now(), rate.bytes());
        }
        for session in self.open.lock().values().filter(|s| s.key.link == link) {
            session
                .state
                .send_modify(|state| state.link.rate_bps = rate);
        }
    }

    pub fn close_idle(&self, idle: Duration) {
        self.open.lock().retain(|_, session| {
            !session.state.send_if_modified(|state| {
                state.closed = state.calls == 0 && state.last_call.elapsed() >= idle;
                state.closed
            })
        });
    }

    fn start(&self, key: &SessionKey, link: &Link) -> Arc<Session> {
        let now = Instant::now();
        let mut tasks = JoinSet::new();
        let end = if key.sends {
            let mut pacers = self.pacers.lock();
            let pacer = pacers.entry(link.name.clone());
            let pacer =
                pacer.or_insert_with(|| Arc::new(Pacer::new(now, link.rate_bps.bytes()).into()));
            let sending = Arc::new(Sending::new(link, pacer.clone()));
            tasks.spawn(sending.clone().drive());
            End::Sending(sending)
        } else {
            let receiving = Arc::new(Receiving::new(link, self.backlog.clone()));
            tasks.spawn(receiving.clone().drive());
            End::Receiving(receiving)
        };
        let session = Arc::new(Session {
            key: key.clone(),
            end,
            state: watch::Sender::new(State {
                link: link.clone(),
                path_rates: link.path_rates(),
                calls: 0,
                last_call: now,
                closed: false,
            }),
            trouble: vec![None; key.paths].into(),
        });
        for path in (0..key.paths).filter(|_| key.dials) {
            tasks.spawn(net::keep_dialled(
                self.identity.clone(),
                session.clone(),
                path,
            ));
        }
        let watched = session.clone();
        tokio::spawn(async move {
            watched.closed().await;
            tasks.shutdown().await;
            match &watched.end {
                End::Sending(sending) => sending.close(),
                End::Receiving(receiving) => receiving.close(),
            }
        });
        session
    }
}
