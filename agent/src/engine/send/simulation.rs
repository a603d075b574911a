//! A sender and a receiver on simulated paths, in simulated time.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::bottleneck::{Bottleneck, Tally};
use super::pacer::Pacer;
use super::queue::TransferId;
use super::sender::Sender;
use super::source::Source;
use crate::engine::frame::{ConnectionId, Frame};
use crate::engine::net::socket::Counters;
use crate::engine::net::{Connection, Orders, Outbound};
use crate::engine::receive::receiver::{Incoming, Progress, Receiver};
use crate::engine::receive::sink::Sink;
use crate::transit::cut::{CHUNK, Chunks, Cut};

const RATE: f64 = 50e6;
const MB: u64 = 1_000_000;

/// One connection. Like TCP it keeps the order, and has only so much in flight.
struct Pipe {
    path: usize,
    at_sender: Orders,
    at_receiver: Orders,
    /// With the millisecond of arrival.
    forth: VecDeque<(u64, Outbound)>,
    back: VecDeque<(u64, Outbound)>,
    /// When each chunk in flight frees its part of the window.
    window: VecDeque<u64>,
    draining: bool,
    dead: bool,
}

struct World {
    start: Instant,
    millis: u64,
    sender: Sender,
    receiver: Receiver,
    rtts: Vec<u64>,
    /// Chunks that a connection may have in flight.
    window: usize,
    pipes: BTreeMap<ConnectionId, Pipe>,
    dialled: ConnectionId,
    dead_path: Option<usize>,
    tickets: u64,
    /// Each image's number, with the millisecond in which it was whole.
    arrived: Vec<(u8, u64)>,
}

impl World {
    /// The paths share the rate equally.
    fn new(rtts: &[u64]) -> Self {
        let start = Instant::now();
        let pacer = Arc::new(Pacer::new(start, RATE).into());
        let rates = vec![RATE / rtts.len() as f64; rtts.len()];
        Self {
            start,
            millis: 0,
            sender: Sender::new(start, pacer, &rates),
            receiver: Receiver::new(start, rtts.len()),
            rtts: rtts.into(),
            window: 16,
            pipes: BTreeMap::new(),
            dialled: 0,
            dead_path: None,
            tickets: 0,
            arrived: Vec::new(),
        }
    }

    fn now(&self) -> Instant {
        self.start + Duration::from_millis(self.millis)
    }

    fn send(&mut self, image: u8, size: u64, priority: i64) -> TransferId {
        let source = Source::generated(size).into();
        self.sender
            .add([image; 32], priority, source, std::thread::current())
    }

    fn receive(&mut self, image: u8, size: u64, present: &Chunks) {
        let cut = Cut::plain(0, size);
        let incoming = Incoming {
            key: [image; 32],
            missing: present.gaps(&(0..cut.count())).collect(),
            sink: Sink::Pattern(cut).into(),
            whole: false,
            owner: std::thread::current(),
            progress: Progress::default(),
        };
        self.tickets += 1;
        self.receiver.add(self.tickets, incoming);
    }

    fn transfer(&mut self, image: u8, size: u64, priority: i64) -> TransferId {
        self.receive(image, size, &Chunks::new());
        self.send(image, size, priority)
    }

    fn run(&mut self, millis: u64) {
        (0..millis).for_each(|_| self.step());
    }

    /// Runs until the sender knows that the transfer is done, and gives the bytes that it sent.
    fn finish(&mut self, id: TransferId) -> u64 {
        while self.sender.queue.get(id).unwrap().outcome.is_none() {
            assert!(self.millis < 60_000, "the transfer hangs");
            self.step();
        }
        self.sender.queue.get(id).unwrap().sent_bytes
    }

    fn bottleneck(&self) -> Option<Bottleneck> {
        self.sender.tally.bottleneck_since(&Tally::default())
    }

    fn step(&mut self) {
        self.millis += 1;
        self.dial();
        while let Some(read) = self.sender.next_read() {
            self.sender.queue.finish_read(&read, read.perform());
        }
        self.sender.tick(self.now(), false);
        if self.millis.is_multiple_of(10) {
            self.receiver.report(false, false);
        }
        let mut pipes = std::mem::take(&mut self.pipes);
        pipes.retain(|&id, pipe| self.carry(id, pipe));
        self.pipes = pipes;
        let whole = self
            .receiver
            .incoming
            .iter()
            .find(|(_, each)| each.missing.is_empty());
        if let Some((&ticket, incoming)) = whole {
            self.arrived.push((incoming.key[0], self.millis));
            self.receiver.remove(ticket, true);
        }
    }

    fn dial(&mut self) {
        for path in (0..self.rtts.len()).filter(|&path| Some(path) != self.dead_path) {
            let state = &self.sender.paths[path];
            for _ in state.connections.len()..state.pool().unwrap_or(1) {
                self.dialled += 1;
                let (now, rtt) = (self.now(), Duration::from_millis(self.rtts[path]));
                let counters = move || Counters {
                    min_rtt: rtt,
                    ..Counters::default()
                };
                let (connection, at_sender) = Connection::new(self.dialled, path, counters);
                self.sender.join(now, connection);
                let (connection, at_receiver) = Connection::new(self.dialled, path, counters);
                self.receiver.join(connection, now);
                let pipe = Pipe {
                    path,
                    at_sender,
                    at_receiver,
                    forth: VecDeque::new(),
                    back: VecDeque::new(),
                    window: VecDeque::new(),
                    draining: false,
                    dead: false,
                };
                self.pipes.insert(self.dialled, pipe);
            }
        }
    }

    /// Tells whether the connection is still open.
    fn carry(&mut self, id: ConnectionId, pipe: &mut Pipe) -> bool {
        let (path, now, millis, rtt) = (pipe.path, self.now(), self.millis, self.rtts[pipe.path]);
        if pipe.at_sender.outbox.is_closed() {
            self.receiver.leave(path, id);
            return false;
        } else if pipe.dead || self.dead_path == Some(path) {
            return true;
        }
        while let Ok(outbound) = pipe.at_sender.outbox.try_recv() {
            if matches!(outbound, Outbound::Chunk(_)) {
                pipe.window.push_back(millis + rtt);
                pipe.draining = true;
            }
            pipe.forth.push_back((millis + rtt / 2, outbound));
        }
        while let Ok(outbound) = pipe.at_receiver.outbox.try_recv() {
            pipe.back.push_back((millis + rtt / 2, outbound));
        }
        pipe.window.retain(|&freed| freed > millis);
        if pipe.window.len() < self.window && std::mem::take(&mut pipe.draining) {
            self.sender.paths[path].connections.drained(id);
        }
        let due = |line: &mut VecDeque<(u64, Outbound)>| {
            line.front().filter(|(at, _)| *at <= millis)?;
            line.pop_front().map(|(_, outbound)| outbound)
        };
        while let Some(outbound) = due(&mut pipe.forth) {
            match outbound {
                Outbound::Frame(frame) => self.receiver.handle(now, path, id, frame).unwrap(),
                Outbound::Chunk(chunk) => drop(self.receiver.arrive(now, path, id, &chunk.header)),
            }
        }
        while let Some(Outbound::Frame(frame)) = due(&mut pipe.back) {
            self.sender.handle(now, path, frame).unwrap();
        }
        true
    }
}

#[test]
fn volumes_follow_each_other_in_order_and_without_a_gap() {
    let mut world = World::new(&[400]);
    let ids: Vec<_> = (0..5)
        .map(|image| world.transfer(image, 50 * MB, 0))
        .collect();
    assert!(ids.into_iter().all(|id| world.finish(id) == 50 * MB));
    for pair in world.arrived.windows(2) {
        assert_eq!(pair[1].0, pair[0].0 + 1);
        assert!(
            (990..=1010).contains(&(pair[1].1 - pair[0].1)),
            "{:?}",
            world.arrived
        );
    }
    assert_eq!(world.bottleneck(), None);
}

#[test]
fn a_higher_priority_overtakes_within_a_round_trip() {
    let mut world = World::new(&[200]);
    let slow = world.transfer(0, 200 * MB, 0);
    world.run(1000);
    world.transfer(1, 50 * MB, 1);
    assert_eq!(world.finish(slow), 200 * MB);
    assert!(
        matches!(world.arrived[..], [(1, ..=2210), (0, ..=5250)]),
        "{:?}",
        world.arrived
    );
}

#[test]
fn either_call_may_come_first_at_the_cost_of_one_round_trip() {
    for sender_first in [true, false] {
        let mut world = World::new(&[200]);
        let early = sender_first.then(|| world.send(0, 1, 0));
        if !sender_first {
            world.receive(0, 1, &Chunks::new());
        }
        world.run(2300);
        if sender_first {
            world.receive(0, 1, &Chunks::new());
        }
        let id = early.unwrap_or_else(|| world.send(0, 1, 0));
        world.finish(id);
        assert!(
            world.arrived[0].1 <= 2300 + 200 + 100 + 5,
            "{:?}",
            world.arrived
        );
    }
}

#[test]
fn only_what_the_receiver_lacks_is_sent() {
    let (mut world, size) = (World::new(&[20]), 100 * CHUNK as u64 + 5);
    world.receive(0, size, &Chunks::from_iter([0..40, 50..100]));
    let id = world.send(0, size, 0);
    assert_eq!(world.finish(id), 10 * CHUNK as u64 + 5);
}

#[test]
fn the_sender_starts_over_for_the_receivers_next_call() {
    let mut world = World::new(&[100]);
    let id = world.transfer(0, 100 * MB, 0);
    world.run(1000);
    world.receiver.remove(world.tickets, false);
    world.run(1000);
    let before = world.sender.queue.get(id).unwrap().sent_bytes;
    assert!(before < 55 * MB, "it went on sending to nobody: {before}");
    world.receive(0, 100 * MB, &Chunks::new());
    assert_eq!(world.finish(id), before + 100 * MB);
}

#[test]
fn a_stalled_connections_chunks_go_to_another() {
    let mut world = World::new(&[200]);
    let id = world.transfer(0, 100 * MB, 0);
    world.run(2000);
    world
        .pipes
        .values_mut()
        .take(3)
        .for_each(|pipe| pipe.dead = true);
    let resent = world.finish(id) - 100 * MB;
    assert!((1..5 * MB).contains(&resent), "{resent}");
    assert!(world.arrived[0].1 < 3000, "{:?}", world.arrived);
}

#[test]
fn unequal_paths_are_each_filled_by_a_pool_of_their_own() {
    let mut world = World::new(&[122, 125, 576]);
    let id = world.transfer(0, 500 * MB, 0);
    assert_eq!(world.finish(id), 500 * MB);
    assert!(world.arrived[0].1 < 10_500, "{:?}", world.arrived);
    let pools: Vec<_> = world
        .sender
        .paths
        .iter()
        .map(|path| path.connections.len())
        .collect();
    assert!(pools[2] > 4 * pools[0], "{pools:?}");
}

#[test]
fn the_other_paths_carry_on_when_one_dies() {
    let mut world = World::new(&[100, 100]);
    let id = world.transfer(0, 200 * MB, 0);
    world.run(2000);
    world.dead_path = Some(0);
    assert!(world.finish(id) < 210 * MB);
    // The second half goes at half the rate.
    assert!(world.arrived[0].1 < 6500, "{:?}", world.arrived);
    assert_eq!(world.bottleneck(), Some(Bottleneck::Network));
}

#[test]
fn the_pool_grows_until_small_windows_carry_the_rate() {
    let mut world = World::new(&[200]);
    world.window = 1;
    world.transfer(0, 2000 * MB, 0);
    world.run(20_000);
    let before = world.sender.tally;
    world.run(2000);
    assert!(world.sender.tally.delivered - before.delivered > 0.98 * 2.0 * RATE);
    assert!((77..130).contains(&world.sender.connections()));
}

#[test]
fn a_frame_from_the_wrong_end_is_refused() {
    let mut world = World::new(&[10]);
    let now = world.now();
    assert!(
        world
            .sender
            .handle(now, 0, Frame::Pool { size: 1 })
            .is_err()
    );
    assert!(
        world
            .receiver
            .handle(now, 0, 0, Frame::Done { ticket: 0 })
            .is_err()
    );
}
