//! Gives a transfer's chunks to its inlet, gathering neighbours into large writes.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::backlog::Backlog;
use crate::error::{Error, Result};
use crate::transit::chunk::Chunk;
use crate::transit::cut::Chunks;
use crate::transit::inlet::Inlet;
use crate::transit::tree::Share;

/// Chunks in one write.
const RUN: usize = 32;
/// With this many waiting, the lowest go without their missing neighbours.
const MAX_PENDING: usize = 4 * RUN;
const MAX_WRITERS: usize = 4;

pub struct Writers {
    pub inlet: Arc<Inlet>,
    backlog: Arc<Backlog>,
    state: Mutex<State>,
    writer_left: Condvar,
}

#[derive(Default)]
struct State {
    pending: BTreeMap<u32, (Chunk, Vec<Share>)>,
    writers: usize,
    written: Chunks,
    /// Chunks below this have waited long enough, and those below the next will have at a `nudge`.
    overdue: u32,
    soon_overdue: u32,
    closed: bool,
    error: Option<Error>,
}

impl Writers {
    pub fn new(inlet: Arc<Inlet>, backlog: Arc<Backlog>) -> Self {
        Self {
            inlet,
            backlog,
            state: Mutex::default(),
            writer_left: Condvar::new(),
        }
    }

    /// Never blocks; the backlog holds the connections back instead.
    pub fn put(self: &Arc<Self>, chunk: Chunk, shares: Vec<Share>) {
        let mut state = self.state.lock();
        if !state.closed && state.pending.insert(chunk.index, (chunk, shares)).is_none() {
            self.backlog.add();
            self.hire(&mut state);
        }
    }

    /// Writes what has lingered since the last call, and reports a failed write.
    pub fn nudge(self: &Arc<Self>) -> Result<()> {
        let mut state = self.state.lock();
        let end = state
            .pending
            .last_key_value()
            .map_or(0, |(last, _)| last + 1);
        state.overdue = std::mem::replace(&mut state.soon_overdue, end);
        self.hire(&mut state);
        state.error.clone().map_or(Ok(()), Err)
    }

    /// Writes what it has, and then never touches the disk again. Gives all that it has written.
    pub fn close(self: &Arc<Self>) -> Result<Chunks> {
        let mut state = self.state.lock();
        (state.closed, state.overdue) = (true, u32::MAX);
        self.hire(&mut state);
        self.writer_left
            .wait_while(&mut state, |state| state.writers > 0);
        state.error.clone().map_or(Ok(state.written.clone()), Err)
    }

    fn hire(self: &Arc<Self>, state: &mut State) {
        let runs = state.due().map_or(0, |_| state.pending.len().div_ceil(RUN));
        while state.writers < runs.min(MAX_WRITERS) {
            state.writers += 1;
            let this = self.clone();
            tokio::task::spawn_blocking(move || this.write_while_due());
        }
    }

    fn write_while_due(&self) {
        let mut state = self.state.lock();
        while let Some((mut run, shares)) = state.take_run() {
            let range = run[0].index..run[0].index + run.len() as u32;
            let write = move || self.inlet.write(&mut run, &shares.concat());
            match MutexGuard::unlocked(&mut state, write) {
                Ok(()) => state.written.insert(range.clone()),
                Err(error) => _ = state.error.get_or_insert(error),
            }
            self.backlog.remove(range.len());
        }
        state.writers -= 1;
        self.writer_left.notify_all();
    }
}

impl State {
    /// The lowest chunk, if it should go now. Its neighbours are the least likely to be on the way.
    fn due(&self) -> Option<u32> {
        let first = *self.pending.first_key_value()?.0;
        let is_full_run = || self.pending.keys().nth(RUN - 1) == Some(&(first + RUN as u32 - 1));
        (first < self.overdue || self.pending.len() >= MAX_PENDING || is_full_run())
            .then_some(first)
    }

    fn take_run(&mut self) -> Option<(Vec<Chunk>, Vec<Vec<Share>>)> {
        let first = self.due()?;
        let run = (first..)
            .take(RUN)
            .map_while(|index| self.pending.remove(&index));
        Some(run.unzip())
    }
}
