//! Bounds the chunks that wait for the disk, over all of an engine's transfers.

use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::sync::{Mutex, Notify};

use crate::transit::cut::CHUNK;

const LIMIT: usize = (128 << 20) / CHUNK;

#[derive(Default)]
pub struct Backlog {
    chunks: AtomicUsize,
    /// Connections queue here, so that a finished write wakes one of them and not a thousand.
    turn: Mutex<()>,
    freed: Notify,
}

impl Backlog {
    pub fn add(&self) {
        self.chunks.fetch_add(1, Ordering::Relaxed);
    }

    pub fn remove(&self, chunks: usize) {
        self.chunks.fetch_sub(chunks, Ordering::Relaxed);
        self.freed.notify_one();
    }

    pub fn is_disk_bound(&self) -> bool {
        self.chunks.load(Ordering::Relaxed) >= LIMIT * 3 / 4
    }

    /// Waits until a connection may read more.
    pub async fn room(&self) {
        let is_full = || self.chunks.load(Ordering::Relaxed) >= LIMIT;
        if is_full() {
            let _lock = self.turn.lock().await;
            while is_full() {
                self.freed.notified().await;
            }
        }
    }
}
