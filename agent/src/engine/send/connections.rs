//! The sender's connections on one path: which is free, and what each has in flight.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::queue::Queue;
use super::source::Chunk;
use crate::engine::frame::{ConnectionId, Frame, Ticket};
use crate::engine::net::socket::Counters;
use crate::engine::net::{Connection, Outbound};

/// A connection that has been stalled for this long is closed, and the dialler makes another.
const CLOSE_AFTER: Duration = Duration::from_secs(8);

struct Flight {
    ticket: Ticket,
    index: u32,
    len: u32,
    sent: Instant,
}

struct ConnectionState {
    connection: Connection,
    flights: VecDeque<Flight>,
    acknowledged: u64,
    /// When it was last given a chunk while it had none, or last delivered one.
    moved: Instant,
    /// Its flights were put back in the queue, and it gets no more until they have all arrived.
    stalled: bool,
    /// TCP has sent all that it was given.
    drained: bool,
    /// It is closed as soon as its flights have arrived.
    retiring: bool,
    counters: Counters,
}

/// What the kernel counted over all connections since it was last asked.
#[derive(Default)]
pub struct Measured {
    pub segments: u32,
    pub retransmitted: u32,
    /// Over the connections that sent something: the lowest round trip ever, and the median now.
    pub rtts: Option<(Duration, Duration)>,
}

#[derive(Default)]
pub struct Connections {
    states: BTreeMap<ConnectionId, ConnectionState>,
    /// Taking turns keeps every connection's window open.
    free: VecDeque<ConnectionId>,
    spoke_on: ConnectionId,
    /// Bytes, without those of stalled connections.
    in_flight: u64,
}

impl Connections {
    pub fn len(&self) -> usize {
        self.states.len()
    }

    pub fn in_flight(&self) -> u64 {
        self.in_flight
    }

    pub fn not_free(&self) -> usize {
        self.states.len() - self.free.len()
    }

    pub fn has_free(&self) -> bool {
        !self.free.is_empty()
    }

    pub fn join(&mut self, now: Instant, connection: Connection, queue: &mut Queue) {
        let id = connection.id;
        self.leave(id, queue);
        self.free.push_back(id);
        let state = ConnectionState {
            counters: connection.counters(),
            connection,
            flights: VecDeque::new(),
            acknowledged: 0,
            moved: now,
            stalled: false,
            drained: true,
            retiring: false,
        };
        self.states.insert(id, state);
    }

    pub fn leave(&mut self, id: ConnectionId, queue: &mut Queue) {
        if let Some(mut state) = self.states.remove(&id) {
            self.free.retain(|&free| free != id);
            self.in_flight -= state.give_up(queue);
        }
    }

    pub fn drained(&mut self, id: ConnectionId) {
        if let Some(state) = self.states.get_mut(&id) {
            state.drained = true;
            if !state.stalled && !state.retiring {
                self.free.push_back(id);
            }
        }
    }

    /// Gives the chunk to the connection that has been free for longest. There must be one.
    pub fn send(&mut self, now: Instant, chunk: Chunk) {
        let state = self
            .free
            .pop_front()
            .and_then(|id| self.states.get_mut(&id));
        let state = state.expect("a free connection is in the list");
        if state.flights.is_empty() {
            state.moved = now;
        }
        state.drained = false;
        state.flights.push_back(Flight {
            ticket: chunk.header.ticket,
            index: chunk.header.index,
            len: chunk.header.len,
            sent: now,
        });
        self.in_flight += u64::from(chunk.header.len);
        state.connection.send(Outbound::Chunk(chunk));
    }

    /// Each frame goes on another connection, so that a dead one can't swallow the repeats too.
    pub fn say(&mut self, frame: Frame) {
        let after = self.spoke_on.saturating_add(1);
        let turns = || self.states.range(after..).chain(self.states.range(..after));
        let sound = turns().find(|(_, state)| !state.stalled && !state.retiring);
        if let Some((&id, state)) = sound.or_else(|| turns().next()) {
            state.connection.say(frame);
            self.spoke_on = id;
        }
    }

    /// Connection `id` has brought `count` chunks in all. `arrived` is told each new one's length
    /// and how long it took.
    pub fn acknowledge(
        &mut self,
        now: Instant,
        (id, count): (ConnectionId, u64),
        queue: &mut Queue,
        mut arrived: impl FnMut(u32, Duration),
    ) {
        let Some(state) = self.states.get_mut(&id) else {
            return;
        };
        while state.acknowledged < count
            && let Some(flight) = state.flights.pop_front()
        {
            (state.acknowledged, state.moved) = (state.acknowledged + 1, now);
            if !state.stalled {
                self.in_flight -= u64::from(flight.len);
            }
            queue.acknowledge(now, flight.ticket, flight.index);
            arrived(flight.len, now - flight.sent);
        }
        if state.stalled && state.flights.is_empty() {
            state.stalled = false;
            if state.drained && !state.retiring {
                self.free.push_back(id);
            }
        }
    }

    /// Gives the chunks of connections that have delivered nothing for `timeout` to the others,
    /// and closes those that stay stalled or have retired.
    pub fn sweep(&mut self, now: Instant, timeout: Duration, queue: &mut Queue) {
        let mut changed = false;
        self.states.retain(|_, state| {
            if state.flights.is_empty() {
                return !state.retiring;
            }
            let silent = now - state.moved;
            if silent > timeout && !state.stalled {
                self.in_flight -= state.give_up(queue);
                changed = true;
            }
            !state.stalled || silent < timeout + CLOSE_AFTER
        });
        if changed {
            self.free
                .retain(|id| self.states.get(id).is_some_and(|state| !state.stalled));
        }
    }

    /// Retires free connections until no more than `size` stay.
    pub fn shrink_to(&mut self, size: usize) {
        let staying = self.states.values().filter(|state| !state.retiring).count();
        for _ in size..staying {
            if let Some(state) = self.free.pop_back().and_then(|id| self.states.get_mut(&id)) {
                state.retiring = true;
            }
        }
    }

    pub fn measure(&mut self) -> Measured {
        let (mut measured, mut lowest, mut present) = (Measured::default(), Duration::MAX, vec![]);
        for state in self.states.values_mut() {
            let now = state.connection.counters();
            let before = std::mem::replace(&mut state.counters, now);
            if now.segments != before.segments {
                let add = |sum: u32, now: u32, before| sum.saturating_add(now.wrapping_sub(before));
                measured.segments = add(measured.segments, now.segments, before.segments);
                measured.retransmitted = add(
                    measured.retransmitted,
                    now.retransmitted,
                    before.retransmitted,
                );
                lowest = lowest.min(now.min_rtt);
                present.push(now.smoothed_rtt);
            }
        }
        present.sort_unstable();
        measured.rtts = present
            .get(present.len() / 2)
            .map(|&median| (lowest, median));
        measured
    }
}

impl ConnectionState {
    /// Puts its flights back in the queue, once, and gives their bytes.
    fn give_up(&mut self, queue: &mut Queue) -> u64 {
        if std::mem::replace(&mut self.stalled, true) {
            return 0;
        }
        let put_back = |flight: &Flight| {
            queue.put_back(flight.ticket, flight.index);
            u64::from(flight.len)
        };
        self.flights.iter().map(put_back).sum()
    }
}
