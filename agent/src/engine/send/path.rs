//! One path of a link, with its own rate, pool and backoff. It does no I/O, and is told the time.

use std::time::{Duration, Instant};

use super::backoff::{Backoff, Sample};
use super::bottleneck::{Bottleneck, Tally};
use super::connections::Connections;
use super::pacer::Pacer;
use super::pool_size::{Pool, Supply};
use super::queue::{Lack, Queue};
use super::source::Chunk;
use crate::engine::frame::{ConnectionId, Frame};
use crate::engine::net::Connection;
use crate::transit::cut::CHUNK;

const MIN_REVIEW: Duration = Duration::from_millis(100);
/// On a slow path a review waits this long for enough segments to judge loss by.
const MAX_REVIEW: Duration = Duration::from_secs(2);
const MIN_SEGMENTS: u32 = 400;
/// Allows for reports being batched, and for either end being off the processor.
const SLACK: Duration = Duration::from_millis(40);
/// A round trip above 1.5 times the path's own, and this much more, means a queue.
const QUEUE: Duration = Duration::from_millis(50);
const MIN_PATIENCE: Duration = Duration::from_secs(1);
/// Below this round trip, a late chunk says more about the processor than about its connection.
const DISTANT: Duration = Duration::from_millis(50);

/// Why a path can't take a chunk now.
#[derive(Clone, Copy, PartialEq)]
pub enum Block {
    /// For this long, and below the set rate if there is a cause.
    Rate(Duration, Option<Bottleneck>),
    Connections,
    /// Too much is unacknowledged.
    Window,
}

/// What is known of the two ends.
#[derive(Clone, Copy, Default)]
pub struct Ends {
    pub receiver_disk_bound: bool,
    pub cpu_bound: bool,
}

/// What happened since the last review. Times are in seconds.
#[derive(Default)]
struct Period {
    delivered: f64,
    segments: u32,
    retransmitted: u32,
    limited: f64,
    starved: f64,
    disk_bound: f64,
    cpu_bound: f64,
}

pub struct Path {
    pub connections: Connections,
    /// Bytes a second: the path's own rate, and the lower of that and the link's.
    pub own_rate: f64,
    set_rate: f64,
    pub rtt: Option<Duration>,
    /// From sending a chunk to hearing of it: the smoothed time, and the least.
    delay: Duration,
    least_delay: Option<Duration>,
    /// The share of connections that are repairing a loss, and so need another round trip.
    repairing: f64,
    pacer: Pacer,
    backoff: Backoff,
    pool: Pool,
    period: Period,
    reviewed: Instant,
    measured: Instant,
}

impl Path {
    pub fn new(now: Instant, own_rate: f64, link_rate: f64) -> Self {
        let set_rate = own_rate.min(link_rate);
        Self {
            connections: Connections::default(),
            own_rate,
            set_rate,
            rtt: None,
            delay: Duration::ZERO,
            least_delay: None,
            repairing: 0.0,
            pacer: Pacer::new(now, set_rate),
            backoff: Backoff::default(),
            pool: Pool::new(now),
            period: Period::default(),
            reviewed: now,
            measured: now,
        }
    }

    pub fn set_rate(&self) -> f64 {
        self.set_rate
    }

    /// None until the round trip is known.
    pub fn pool(&self) -> Option<usize> {
        Some(self.pool.size()).filter(|&size| size > 0)
    }

    pub fn join(&mut self, now: Instant, connection: Connection, queue: &mut Queue) {
        let rtt = connection.counters().min_rtt;
        if self.connections.len() == 0 {
            // A new connection's first chunk takes several windows.
            (self.rtt, self.delay, self.least_delay) = (Some(rtt), rtt * 3, None);
            self.pool.restart(now);
        }
        self.rtt = self.rtt.min(Some(rtt));
        self.connections.join(now, connection, queue);
    }

    pub fn block(&mut self, now: Instant) -> Option<Block> {
        if let Some(delay) = self.pacer.delay(now) {
            Some(Block::Rate(delay, self.backoff.cause()))
        } else if self.connections.in_flight() > self.window() {
            Some(Block::Window)
        } else {
            (!self.connections.has_free()).then_some(Block::Connections)
        }
    }

    /// Bounds what builds up on the way, or in the sockets of a receiver that can't keep up.
    fn window(&self) -> u64 {
        let rtt = self.rtt.max(self.least_delay).unwrap_or_default();
        let under_way = rtt.mul_f64(1.1 + self.repairing) + SLACK;
        let on_the_wire = self.pacer.rate() * under_way.as_secs_f64();
        (on_the_wire as u64).saturating_add((self.connections.not_free() * CHUNK) as u64)
    }

    pub fn send(&mut self, now: Instant, chunk: Chunk) {
        if self.connections.in_flight() == 0 {
            self.pool.restart(now);
        }
        self.pacer.spend(chunk.header.len);
        self.connections.send(now, chunk);
    }

    /// Gives the bytes that were newly acknowledged.
    pub fn acknowledge(
        &mut self,
        now: Instant,
        count: (ConnectionId, u64),
        queue: &mut Queue,
    ) -> f64 {
        let mut bytes = 0.0;
        self.connections
            .acknowledge(now, count, queue, |len, delay| {
                bytes += f64::from(len);
                self.delay = (self.delay * 63 + delay) / 64;
                self.least_delay = Some(self.least_delay.map_or(delay, |least| least.min(delay)));
            });
        self.period.delivered += bytes;
        bytes
    }

    /// Counts time in which a chunk was waiting for this path.
    pub fn spend(&mut self, seconds: f64, block: Option<Block>, ends: Ends) {
        match block {
            Some(Block::Rate(..)) => self.period.limited += seconds,
            Some(Block::Connections) => self.period.starved += seconds,
            Some(Block::Window) | None => {}
        }
        self.period.disk_bound += seconds * f64::from(ends.receiver_disk_bound);
        self.period.cpu_bound += seconds * f64::from(ends.cpu_bound);
    }

    /// The path's housekeeping, some twenty times a second.
    pub fn watch(
        &mut self,
        now: Instant,
        link_rate: f64,
        ends: Ends,
        queue: &mut Queue,
        tally: &mut Tally,
    ) {
        self.set_rate = self.own_rate.min(link_rate);
        if let Some(rtt) = self.rtt {
            let timeout = self.timeout(rtt, ends, queue);
            self.connections.sweep(now, timeout, queue);
            let due = now - self.measured >= rtt.max(MIN_REVIEW);
            let supply = if due {
                self.review(now, tally)
            } else {
                Supply::Unknown
            };
            self.resize(now, rtt, supply);
        }
        self.pacer.set_rate(now, self.backoff.rate(self.set_rate));
        self.pacer.allow_making_up(self.backoff.cause().is_none());
    }

    /// How long a connection may deliver nothing before its chunks go to another.
    fn timeout(&self, rtt: Duration, ends: Ends, queue: &Queue) -> Duration {
        let usual = (self.delay * 2 + rtt / 2).max(MIN_PATIENCE);
        if ends.receiver_disk_bound {
            // Everything is held up, and a second copy would only queue too.
            usual * 10
        } else if rtt >= DISTANT && queue.lack() == Some(Lack::Nothing) {
            // The path has nothing better to do than to cut the tail short.
            usual.min(self.delay.mul_f64(1.5) + SLACK * 3)
        } else {
            usual
        }
    }

    /// Adds the kernel's counts to the totals, and tells whether a queue is filling.
    pub fn measure(&mut self, tally: &mut Tally) -> bool {
        let measured = self.connections.measure();
        self.period.segments = self.period.segments.saturating_add(measured.segments);
        self.period.retransmitted = self
            .period
            .retransmitted
            .saturating_add(measured.retransmitted);
        tally.segments += f64::from(measured.segments);
        tally.retransmitted += f64::from(measured.retransmitted);
        measured.rtts.is_some_and(|(lowest, median)| {
            // The kernel forgets its minimum after some minutes, so a longer route shows here.
            if measured.segments >= MIN_SEGMENTS {
                self.rtt = Some(lowest);
            }
            median > lowest.mul_f64(1.5) + QUEUE
        })
    }

    fn review(&mut self, now: Instant, tally: &mut Tally) -> Supply {
        let queueing = self.measure(tally);
        self.measured = now;
        if self.period.segments < MIN_SEGMENTS && now - self.reviewed < MAX_REVIEW {
            return Supply::Unknown;
        }
        let seconds = (now - std::mem::replace(&mut self.reviewed, now)).as_secs_f64();
        let period = std::mem::take(&mut self.period);
        if period.delivered == 0.0 {
            // Idle or dead. Neither says what the path can carry.
            return Supply::Unknown;
        }
        let sample = Sample {
            delivered: period.delivered / seconds,
            loss: f64::from(period.retransmitted) / f64::from(period.segments.max(MIN_SEGMENTS)),
            queueing,
            receiver_disk_bound: period.disk_bound > seconds * 0.75,
            limited: period.limited > seconds / 2.0,
        };
        let rounds = seconds / self.rtt.unwrap_or_default().max(SLACK).as_secs_f64();
        self.repairing =
            (f64::from(period.retransmitted) / rounds / self.connections.len().max(1) as f64)
                .min(2.0);
        self.backoff.review(self.set_rate, &sample);
        let excused =
            self.backoff.is_recovering() || period.disk_bound + period.cpu_bound > seconds / 2.0;
        if period.starved == 0.0 {
            Supply::Ample
        } else if period.starved > seconds / 10.0 && !excused {
            Supply::Short
        } else {
            Supply::Unknown
        }
    }

    fn resize(&mut self, now: Instant, rtt: Duration, supply: Supply) {
        let before = self.pool.size();
        self.pool
            .review(now, self.backoff.rate(self.set_rate), rtt, supply);
        if self.pool.size() != before {
            self.announce_pool();
        }
        self.connections.shrink_to(self.pool.size() * 5 / 4 + 2);
    }

    pub fn announce_pool(&mut self) {
        if let Some(size) = self.pool() {
            self.connections.say(Frame::Pool { size: size as u32 });
        }
    }
}
