//! The receiving end of a session: it asks for chunks and acknowledges them. It does no I/O, and
//! is told the time.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::thread::Thread;
use std::time::{Duration, Instant};

use super::sink::Sink;
use crate::engine::frame::{
    ConnectionId, Frame, Header, Key, MAX_ENTRIES, Report, Ticket, Want, violation,
};
use crate::engine::net::Connection;
use crate::engine::send::pool_size;
use crate::transit::cut::{self, Chunks};

pub const TIMELINE_STEP: Duration = Duration::from_millis(100);
/// How many finished tickets are remembered, for a sender that missed `Done`.
const REMEMBERED: usize = 4096;

pub struct Incoming {
    pub key: Key,
    pub missing: Chunks,
    pub sink: Arc<Sink>,
    /// The image was there before the call, which only waits to tell the sender so.
    pub whole: bool,
    /// The call's thread, which is woken when nothing is missing.
    pub owner: Thread,
    pub progress: Progress,
}

#[derive(Default)]
pub struct Progress {
    pub received_bytes: u64,
    /// When the sender last offered the volume, and last brought a new part of it.
    pub offered: Option<Instant>,
    pub moved: Option<Instant>,
    /// Bytes by `TIMELINE_STEP` since the receiver's epoch, if they are asked for.
    pub timeline: Option<BTreeMap<u32, u64>>,
}

#[derive(Default)]
struct Path {
    /// Each connection, with the number of chunks that it has brought.
    connections: HashMap<ConnectionId, (Connection, u64)>,
    unreported: BTreeSet<ConnectionId>,
    /// The connection that was heard last is the likeliest to be alive.
    latest: Option<ConnectionId>,
    pool: Option<usize>,
}

impl Path {
    fn say(&self, frame: Frame) {
        let latest = self.latest.and_then(|id| self.connections.get(&id));
        if let Some((connection, _)) = latest.or_else(|| self.connections.values().next()) {
            connection.say(frame);
        }
    }
}

pub struct Receiver {
    pub incoming: BTreeMap<Ticket, Incoming>,
    /// When the dialler began to make the present connections.
    pub dialled: Option<Instant>,
    /// When a chunk of any transfer last came.
    pub moved: Option<Instant>,
    epoch: Instant,
    paths: Vec<Path>,
    finished: VecDeque<Ticket>,
}

impl Receiver {
    pub fn new(epoch: Instant, paths: usize) -> Self {
        Self {
            incoming: BTreeMap::new(),
            dialled: None,
            moved: None,
            epoch,
            paths: (0..paths).map(|_| Path::default()).collect(),
            finished: VecDeque::new(),
        }
    }

    pub fn connections(&self) -> usize {
        self.paths.iter().map(|path| path.connections.len()).sum()
    }

    pub fn pool(&self, path: usize) -> Option<usize> {
        self.paths[path].pool
    }

    pub fn sink(&self, ticket: Ticket) -> Option<Arc<Sink>> {
        Some(self.incoming.get(&ticket)?.sink.clone())
    }

    pub fn add(&mut self, ticket: Ticket, incoming: Incoming) {
        if let Some(want) = incoming.want(ticket) {
            self.say(&want);
        }
        self.incoming.insert(ticket, incoming);
    }

    /// Takes no more chunks for `ticket`, and tells the sender whether the volume is `durable`.
    pub fn remove(&mut self, ticket: Ticket, durable: bool) -> Option<Incoming> {
        if durable {
            self.finished.truncate(REMEMBERED);
            self.finished.push_front(ticket);
        }
        self.say(&self.verdict(ticket));
        self.incoming.remove(&ticket)
    }

    pub fn join(&mut self, connection: Connection, dialled: Instant) {
        if self.connections() == 0 {
            self.dialled = Some(dialled);
        }
        let path = &mut self.paths[connection.path];
        if path.connections.is_empty() {
            let wants = self
                .incoming
                .iter()
                .filter_map(|(&ticket, each)| each.want(ticket));
            wants.for_each(|want| connection.say(want));
        }
        path.connections.insert(connection.id, (connection, 0));
    }

    pub fn leave(&mut self, path: usize, id: ConnectionId) {
        self.paths[path].connections.remove(&id);
    }

    pub fn close(&mut self) {
        self.paths
            .iter_mut()
            .for_each(|path| path.connections.clear());
    }

    pub fn handle(
        &mut self,
        now: Instant,
        path: usize,
        id: ConnectionId,
        frame: Frame,
    ) -> io::Result<()> {
        self.paths[path].latest = Some(id);
        match frame {
            Frame::Offer { key, ticket, waits } => {
                if let Some(answer) = self.answer(now, key, ticket, waits) {
                    self.paths[path].say(answer);
                }
            }
            Frame::Pool { size } => {
                self.paths[path].pool = Some(pool_size::MAX_SIZE.min(size as usize))
            }
            _ => return Err(violation("a frame that only a receiver may send")),
        }
        Ok(())
    }

    fn answer(
        &mut self,
        now: Instant,
        key: Key,
        known: Option<Ticket>,
        waits: bool,
    ) -> Option<Frame> {
        let newest = self
            .incoming
            .iter_mut()
            .rev()
            .find(|(_, each)| each.key == key);
        let Some((&ticket, incoming)) = newest else {
            return known.map(|ticket| self.verdict(ticket));
        };
        incoming.progress.offered = Some(now);
        if waits {
            incoming.progress.moved = Some(now);
        }
        if incoming.whole {
            incoming.owner.unpark();
            Some(Frame::Whole { key })
        } else if known == Some(ticket) {
            Some(Frame::Waiting { ticket })
        } else {
            incoming.want(ticket)
        }
    }

    fn verdict(&self, ticket: Ticket) -> Frame {
        if self.finished.contains(&ticket) {
            Frame::Done { ticket }
        } else {
            Frame::Gone { ticket }
        }
    }

    /// Counts a chunk whose digest was right, and tells whether it is new and wanted.
    pub fn arrive(&mut self, now: Instant, path: usize, id: ConnectionId, header: &Header) -> bool {
        let path = &mut self.paths[path];
        if let Some((_, count)) = path.connections.get_mut(&id) {
            *count += 1;
            path.unreported.insert(id);
            path.latest = Some(id);
        }
        self.moved = Some(now);
        let incoming = self.incoming.get_mut(&header.ticket);
        let Some(incoming) = incoming.filter(|each| each.missing.contains(&header.index)) else {
            return false;
        };
        incoming.missing.remove(match header.last {
            true => header.index..u32::MAX,
            false => cut::one(header.index),
        });
        let progress = &mut incoming.progress;
        progress.received_bytes += u64::from(header.len);
        progress.moved = Some(now);
        if let Some(timeline) = &mut progress.timeline {
            let step = (now - self.epoch).div_duration_f64(TIMELINE_STEP) as u32;
            *timeline.entry(step).or_default() += u64::from(header.len);
        }
        if incoming.missing.is_empty() {
            incoming.owner.unpark();
        }
        true
    }

    /// Acknowledges what has come since the last report, each path on its own connections.
    pub fn report(&mut self, disk_bound: bool, cpu_bound: bool) {
        for path in &mut self.paths {
            let ids = std::iter::from_fn(|| path.unreported.pop_first()).take(MAX_ENTRIES);
            let counts: Vec<_> = ids
                .filter_map(|id| Some((id, path.connections.get(&id)?.1)))
                .collect();
            if disk_bound || !counts.is_empty() {
                path.say(Frame::Report(Report {
                    counts,
                    disk_bound,
                    cpu_bound,
                }));
            }
        }
    }

    /// On every path, since any of them may be dead.
    fn say(&self, frame: &Frame) {
        self.paths.iter().for_each(|path| path.say(frame.clone()));
    }
}

impl Incoming {
    fn want(&self, ticket: Ticket) -> Option<Frame> {
        let mut missing: Vec<Range<u32>> = self.missing.iter().take(MAX_ENTRIES).cloned().collect();
        // If the gaps are too many to list, the last one reaches over the rest.
        if let (Some(listed), Some(last)) = (missing.last_mut(), self.missing.last()) {
            listed.end = last.end;
        }
        (!self.whole).then_some(Frame::Want(Want {
            key: self.key,
            ticket,
            missing,
        }))
    }
}
