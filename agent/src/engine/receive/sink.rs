//! Writes chunks to `image.part`, gathering neighbours into large direct writes.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::IoSlice;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::backlog::Backlog;
use crate::engine::buffer::Buffer;
use crate::engine::chunk::{self, CHUNK, Chunks};
use crate::error::{Context, Error, Result};
use crate::os::direct_io::{self, BLOCK};

/// Chunks in one write.
const RUN: usize = 32;
const MAX_WRITERS: usize = 4;

pub struct Sink {
    file: File,
    path: PathBuf,
    size: u64,
    backlog: Arc<Backlog>,
    state: Mutex<State>,
    writer_left: Condvar,
}

#[derive(Default)]
struct State {
    pending: BTreeMap<u32, Buffer>,
    writers: usize,
    written: Chunks,
    /// A chunk has come since the last `nudge`.
    fed: bool,
    /// Write even what is too little for a whole run.
    flushing: bool,
    closed: bool,
    error: Option<Error>,
}

impl Sink {
    pub fn new(
        file: File,
        path: PathBuf,
        size: u64,
        written: Chunks,
        backlog: Arc<Backlog>,
    ) -> Self {
        let state = State {
            written,
            ..State::default()
        };
        Self {
            file,
            path,
            size,
            backlog,
            state: state.into(),
            writer_left: Condvar::new(),
        }
    }

    /// Never blocks; the backlog holds the connections back instead.
    pub fn put(self: &Arc<Self>, index: u32, mut buffer: Buffer) {
        let len = chunk::len(self.size, index);
        buffer[len..len.next_multiple_of(BLOCK)].fill(0);
        let mut state = self.state.lock();
        if !state.closed && state.pending.insert(index, buffer).is_none() {
            self.backlog.add();
            state.fed = true;
            self.hire(&mut state);
        }
    }

    /// Writes what has lingered since the last call, and reports a failed write.
    pub fn nudge(self: &Arc<Self>) -> Result<()> {
        let mut state = self.state.lock();
        state.flushing = !std::mem::take(&mut state.fed);
        self.hire(&mut state);
        state.error.clone().map_or(Ok(()), Err)
    }

    /// Writes what it has, and then never touches the file again.
    pub fn close(self: &Arc<Self>) -> Result<()> {
        let mut state = self.state.lock();
        (state.closed, state.flushing) = (true, true);
        self.hire(&mut state);
        self.writer_left
            .wait_while(&mut state, |state| state.writers > 0);
        state.error.clone().map_or(Ok(()), Err)
    }

    pub fn written(&self) -> Chunks {
        self.state.lock().written.clone()
    }

    pub fn sync(&self) -> Result<()> {
        self.file.sync_data().at("sync", &self.path)
    }

    /// Cuts off the padding of the last block.
    pub fn trim(&self) -> Result<()> {
        self.file.set_len(self.size).at("truncate", &self.path)
    }

    fn hire(self: &Arc<Self>, state: &mut State) {
        let runs = if state.flushing {
            state.pending.len()
        } else {
            state.pending.len() / RUN
        };
        while state.writers < runs.min(MAX_WRITERS) {
            state.writers += 1;
            let this = self.clone();
            tokio::task::spawn_blocking(move || this.write_while_due());
        }
    }

    fn write_while_due(&self) {
        let mut state = self.state.lock();
        while let Some((first, run)) = state.take_run() {
            let count = run.len();
            match MutexGuard::unlocked(&mut state, || self.write(first, run)) {
                Ok(()) => state.written.insert(first..first + count as u32),
                Err(error) => state.error = Some(error),
            }
            self.backlog.remove(count);
        }
        state.writers -= 1;
        self.writer_left.notify_all();
    }

    fn write(&self, first: u32, run: Vec<Buffer>) -> Result<()> {
        let padded = |index| chunk::len(self.size, index).next_multiple_of(BLOCK);
        let parts = (first..)
            .zip(&run)
            .map(|(index, buffer)| IoSlice::new(&buffer[..padded(index)]));
        let parts: Vec<_> = parts.collect();
        let written = rustix::io::pwritev(&self.file, &parts, chunk::offset(first)).unwrap_or(0);
        // Whatever one request didn't take is written the careful way, which also finds the error.
        for (index, part) in (first..).zip(&parts).skip(written / CHUNK) {
            direct_io::write_at(&self.file, part, chunk::offset(index)).at("write", &self.path)?;
        }
        Ok(())
    }
}

impl State {
    /// The lowest chunks, since their neighbours are the least likely to be still on the way.
    fn take_run(&mut self) -> Option<(u32, Vec<Buffer>)> {
        if self.pending.len() < RUN && !self.flushing {
            return None;
        }
        let first = *self.pending.first_key_value()?.0;
        let run = (first..)
            .take(RUN)
            .map_while(|index| self.pending.remove(&index));
        Some((first, run.collect()))
    }
}
