//! The sending end of a session: it deals the queue's chunks to the paths, at the link's rate.
//! It does no I/O, and is told the time.

use std::io;
use std::sync::Arc;
use std::thread::Thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::bottleneck::{Bottleneck, Tally};
use super::pacer::Pacer;
use super::path::{Block, Ends, Path};
use super::queue::{Lack, Queue, Read, TransferId};
use super::source::Source;
use crate::engine::frame::{ConnectionId, Frame, Key, Report, violation};
use crate::engine::net::Connection;
use crate::transit::cut::CHUNK;

const WATCH_EVERY: Duration = Duration::from_millis(50);
const IDLE_WATCH_EVERY: Duration = Duration::from_secs(1);
const OFFER_EVERY: Duration = Duration::from_secs(1);
/// What the receiver says of itself is believed for this long.
const REPORT_LIFE: Duration = Duration::from_millis(300);
/// Seconds of data that are read ahead, within bounds in chunks.
const READ_AHEAD: f64 = 0.016;
const MIN_READ_AHEAD: usize = 16;
const MAX_READ_AHEAD: usize = 512;

/// Why dealing stopped.
#[derive(Clone, Copy, PartialEq)]
enum Wait {
    Work,
    /// The link's own rate.
    Rate,
    For(Bottleneck),
}

pub struct Sender {
    pub queue: Queue,
    pub paths: Vec<Path>,
    pub tally: Tally,
    /// When the receiver last acknowledged anything.
    pub progressed: Option<Instant>,
    pacer: Arc<Mutex<Pacer>>,
    rate: f64,
    /// The path that is asked first.
    turn: usize,
    wait: Wait,
    blocks: Vec<Option<Block>>,
    ends: Ends,
    report: Option<(Instant, Ends)>,
    offer_every: Duration,
    ticked: Instant,
    watched: Instant,
    offered: Instant,
}

impl Sender {
    pub fn new(now: Instant, pacer: Arc<Mutex<Pacer>>, path_rates: &[f64]) -> Self {
        let rate = pacer.lock().rate();
        Self {
            queue: Queue::default(),
            paths: path_rates
                .iter()
                .map(|&own| Path::new(now, own, rate))
                .collect(),
            tally: Tally::default(),
            progressed: None,
            pacer,
            rate,
            turn: 0,
            wait: Wait::Work,
            blocks: vec![None; path_rates.len()],
            ends: Ends::default(),
            report: None,
            offer_every: OFFER_EVERY,
            ticked: now,
            watched: now,
            offered: now,
        }
    }

    pub fn add(
        &mut self,
        key: Key,
        priority: i64,
        source: Arc<Source>,
        owner: Thread,
    ) -> TransferId {
        let (id, offer) = self.queue.add(key, priority, source, owner);
        self.paths
            .iter_mut()
            .for_each(|path| path.connections.say(offer.clone()));
        id
    }

    /// Offers also show both ends that the other's call lives, so a short `stall` needs more.
    pub fn configure(&mut self, path_rates: &[f64], stall: Duration) {
        self.offer_every = OFFER_EVERY.min(stall / 4);
        for (path, &rate) in self.paths.iter_mut().zip(path_rates) {
            path.own_rate = rate;
        }
    }

    pub fn connections(&self) -> usize {
        self.paths.iter().map(|path| path.connections.len()).sum()
    }

    /// Of the longest path.
    pub fn rtt(&self) -> Option<Duration> {
        self.paths.iter().filter_map(|path| path.rtt).max()
    }

    /// Whether the next tick is due soon whatever happens, and could do nothing sooner.
    pub fn is_pacing(&self) -> bool {
        self.wait == Wait::Rate && self.paths.len() == 1
    }

    pub fn join(&mut self, now: Instant, connection: Connection) {
        let path = &mut self.paths[connection.path];
        path.join(now, connection, &mut self.queue);
        if path.connections.len() == 1 {
            self.queue
                .offers()
                .for_each(|offer| path.connections.say(offer));
        }
    }

    pub fn leave(&mut self, path: usize, id: ConnectionId) {
        self.paths[path].connections.leave(id, &mut self.queue);
    }

    pub fn handle(&mut self, now: Instant, path: usize, frame: Frame) -> io::Result<()> {
        match frame {
            Frame::Want(want) => self.queue.want(now, want),
            Frame::Waiting { ticket } => self.queue.waiting(now, ticket),
            Frame::Done { ticket } => self.queue.done(ticket),
            Frame::Gone { ticket } => self.queue.gone(ticket),
            Frame::Whole { key } => self.queue.whole(&key),
            Frame::Report(report) => self.take_report(now, path, report),
            _ => return Err(violation("a frame that only a sender may send")),
        }
        Ok(())
    }

    fn take_report(&mut self, now: Instant, path: usize, report: Report) {
        let ends = Ends {
            receiver_disk_bound: report.disk_bound,
            cpu_bound: report.cpu_bound,
        };
        self.report = Some((now, ends));
        for count in report.counts {
            self.tally.delivered += self.paths[path].acknowledge(now, count, &mut self.queue);
            self.progressed = Some(now);
        }
    }

    pub fn next_read(&mut self) -> Option<Read> {
        let depth = (self.rate * READ_AHEAD) as usize / CHUNK;
        self.queue
            .next_read(depth.clamp(MIN_READ_AHEAD, MAX_READ_AHEAD))
    }

    /// Brings the count of retransmissions up to date.
    pub fn measure(&mut self) {
        for path in &mut self.paths {
            path.measure(&mut self.tally);
        }
    }

    /// Does what is due, and says how soon to call again if nothing happens before.
    pub fn tick(&mut self, now: Instant, cpu_bound: bool) -> Duration {
        self.account(now);
        let report = self.report.filter(|(at, _)| now - *at < REPORT_LIFE);
        self.ends = report.map(|(_, ends)| ends).unwrap_or_default();
        self.ends.cpu_bound |= cpu_bound;
        self.rate = self.pacer.lock().rate();
        if now - self.watched >= WATCH_EVERY {
            self.watch(now);
        }
        let pause;
        (self.wait, pause) = self.deal(now);
        let longest = if self.queue.is_empty() {
            IDLE_WATCH_EVERY
        } else {
            WATCH_EVERY
        };
        pause.map_or(longest, |pause| pause.min(longest))
    }

    fn account(&mut self, now: Instant) {
        let seconds = (now - std::mem::replace(&mut self.ticked, now)).as_secs_f64();
        let cause = match self.wait {
            Wait::Work => return,
            Wait::Rate => None,
            Wait::For(cause) => Some(cause),
        };
        let rate = self.rate.min(self.paths.iter().map(Path::set_rate).sum());
        self.tally.spend(seconds, rate, cause);
        for (path, &block) in self.paths.iter_mut().zip(&self.blocks) {
            path.spend(seconds, block, self.ends);
        }
    }

    fn watch(&mut self, now: Instant) {
        self.watched = now;
        let repeat = now - self.offered >= self.offer_every && !self.queue.is_empty();
        for path in &mut self.paths {
            path.watch(now, self.rate, self.ends, &mut self.queue, &mut self.tally);
            if repeat {
                self.offered = now;
                self.queue
                    .offers()
                    .for_each(|offer| path.connections.say(offer));
                path.announce_pool();
            }
        }
    }

    fn deal(&mut self, now: Instant) -> (Wait, Option<Duration>) {
        let pacer = self.pacer.clone();
        let mut pacer = pacer.lock();
        loop {
            self.blocks.fill(None);
            if let Some(lack) = self.queue.lack() {
                return (self.wait_for_queue(&lack), None);
            }
            let link_delay = pacer.delay(now);
            for (block, path) in self.blocks.iter_mut().zip(&mut self.paths) {
                *block = path.block(now);
            }
            let count = self.paths.len();
            let mut turns = (self.turn..self.turn + count).map(|turn| turn % count);
            let Some(open) = turns.find(|&path| self.blocks[path].is_none()) else {
                return self.wait_for_paths();
            };
            if link_delay.is_some() {
                return (Wait::Rate, link_delay);
            }
            if let Some(chunk) = self.queue.pop(&self.tally) {
                pacer.spend(chunk.header.len);
                self.tally.sent += f64::from(chunk.header.len);
                self.paths[open].send(now, chunk);
                self.turn = open + 1;
            }
        }
    }

    fn wait_for_queue(&self, lack: &Lack) -> Wait {
        match lack {
            Lack::Reading if !self.ends.cpu_bound => Wait::For(Bottleneck::SenderDisk),
            Lack::Reading | Lack::Generating => Wait::For(Bottleneck::Cpu),
            Lack::Syncing => Wait::For(Bottleneck::ReceiverDisk),
            Lack::Nothing => Wait::Work,
        }
    }

    fn wait_for_paths(&self) -> (Wait, Option<Duration>) {
        let cause = |block: &Block| match block {
            Block::Rate(_, cause) => *cause,
            _ if self.ends.receiver_disk_bound => Some(Bottleneck::ReceiverDisk),
            _ if self.ends.cpu_bound => Some(Bottleneck::Cpu),
            _ => Some(Bottleneck::Network),
        };
        let delay = |block: &Block| match block {
            Block::Rate(delay, _) => Some(*delay),
            _ => None,
        };
        let blocks = || self.blocks.iter().flatten();
        let wait = blocks().find_map(cause).map_or(Wait::Rate, Wait::For);
        (wait, blocks().filter_map(delay).min())
    }
}
