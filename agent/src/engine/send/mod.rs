//! The sending end. `Sender` decides everything without I/O; `Sending` gives it a clock, a lock
//! and threads to read with; `call` follows one transfer for its caller.

mod backoff;
mod bottleneck;
mod call;
mod connections;
mod pacer;
mod path;
pub mod pool_size;
mod queue;
mod sender;
#[cfg(test)]
mod simulation;
mod source;

use std::io;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::Notify;

use self::queue::Read;
use self::sender::Sender;
use super::args::Link;
use super::frame::{ConnectionId, Received, violation};
use super::load;
use super::net::Connection;

pub use self::call::call;
pub use self::pacer::Pacer;
pub use self::source::{Chunk, generated};

pub struct Sending {
    sender: Mutex<Sender>,
    wake: Notify,
}

impl Sending {
    pub fn new(link: &Link, pacer: Arc<Mutex<Pacer>>) -> Self {
        let sender = Sender::new(Instant::now(), pacer, &link.path_rates());
        Self {
            sender: sender.into(),
            wake: Notify::new(),
        }
    }

    pub async fn drive(self: Arc<Self>) {
        loop {
            let (pause, reads) = {
                let mut sender = self.sender.lock();
                let pause = sender.tick(Instant::now(), load::cpu_bound());
                (
                    pause,
                    Vec::from_iter(std::iter::from_fn(|| sender.next_read())),
                )
            };
            for read in reads {
                if read.blocks() {
                    let this = self.clone();
                    tokio::task::spawn_blocking(move || this.read(&read));
                } else {
                    self.read(&read);
                }
            }
            let _ = tokio::time::timeout(pause, self.wake.notified()).await;
        }
    }

    fn read(&self, read: &Read) {
        let chunks = read.perform();
        self.change(|sender, _| sender.queue.finish_read(read, chunks));
    }

    pub fn join(&self, connection: Connection) {
        self.change(|sender, now| sender.join(now, connection));
    }

    pub fn leave(&self, path: usize, id: ConnectionId) {
        self.change(|sender, _| sender.leave(path, id));
    }

    pub fn drained(&self, path: usize, id: ConnectionId) {
        self.change(|sender, _| sender.paths[path].connections.drained(id));
    }

    pub fn handle(&self, path: usize, received: Received) -> io::Result<()> {
        match received {
            Received::Frame(frame) => self.change(|sender, now| sender.handle(now, path, frame)),
            Received::Chunk(..) => Err(violation("a chunk to the sender")),
        }
    }

    pub fn pool(&self, path: usize) -> Option<usize> {
        self.sender.lock().paths[path].pool()
    }

    pub fn close(&self) {
        for path in &mut self.sender.lock().paths {
            path.connections = connections::Connections::default();
        }
    }

    fn change<T>(&self, change: impl FnOnce(&mut Sender, Instant) -> T) -> T {
        let mut sender = self.sender.lock();
        let outcome = change(&mut sender, Instant::now());
        if !sender.is_pacing() {
            self.wake.notify_one();
        }
        outcome
    }
}
