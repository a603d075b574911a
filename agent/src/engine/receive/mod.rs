//! The receiving end. `Receiver` keeps the accounts without I/O; `Receiving` gives it a clock and
//! a lock and checks the chunks; `call` follows one transfer for its caller.

mod backlog;
mod call;
pub(super) mod receiver;
mod round;
pub(super) mod sink;
mod writers;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;
use tokio::sync::Notify;

pub use self::backlog::Backlog;
pub use self::call::call;
use self::receiver::Receiver;
use super::args::Link;
use super::frame::{ConnectionId, Header, Received, violation};
use super::load;
use super::net::Connection;
use crate::transit::buffer::Buffer;

/// Acknowledging each chunk by itself would cost a fifth of the processor time.
const REPORT_EVERY: Duration = Duration::from_millis(10);

pub struct Receiving {
    pub backlog: Arc<Backlog>,
    receiver: Mutex<Receiver>,
    arrived: Notify,
    /// One moment on both clocks.
    epoch: (Instant, Duration),
}

impl Receiving {
    pub fn new(link: &Link, backlog: Arc<Backlog>) -> Self {
        let (now, unix) = (Instant::now(), SystemTime::now().duration_since(UNIX_EPOCH));
        Self {
            backlog,
            receiver: Receiver::new(now, link.paths.len()).into(),
            arrived: Notify::new(),
            epoch: (now, unix.unwrap_or_default()),
        }
    }

    pub async fn drive(self: Arc<Self>) {
        loop {
            // While the disk holds all connections up, the sender must still hear why.
            if !self.backlog.is_disk_bound() {
                self.arrived.notified().await;
            }
            tokio::time::sleep(REPORT_EVERY).await;
            self.receiver
                .lock()
                .report(self.backlog.is_disk_bound(), load::cpu_bound());
        }
    }

    pub fn join(&self, connection: Connection, dialled: Instant) {
        self.receiver.lock().join(connection, dialled);
    }

    pub fn leave(&self, path: usize, id: ConnectionId) {
        self.receiver.lock().leave(path, id);
    }

    pub fn pool(&self, path: usize) -> Option<usize> {
        self.receiver.lock().pool(path)
    }

    pub fn close(&self) {
        self.receiver.lock().close();
    }

    pub fn handle(&self, path: usize, id: ConnectionId, received: Received) -> io::Result<()> {
        match received {
            Received::Frame(frame) => self.receiver.lock().handle(Instant::now(), path, id, frame),
            Received::Chunk(header, buffer) => self.take_chunk(path, id, &header, buffer),
        }
    }

    fn take_chunk(
        &self,
        path: usize,
        id: ConnectionId,
        header: &Header,
        buffer: Buffer,
    ) -> io::Result<()> {
        // Hashing is done without the lock, so that it can use every core.
        let sink = self.receiver.lock().sink(header.ticket);
        let mismatch = || violation("a chunk that does not match its hash");
        let checked = sink
            .as_ref()
            .map(|sink| sink.check(header, &buffer).ok_or_else(mismatch));
        let shares = checked.transpose()?;
        // The lock is kept until the sink has the chunk, or the call could finish without it.
        let mut receiver = self.receiver.lock();
        if receiver.arrive(Instant::now(), path, id, header)
            && let Some((sink, shares)) = sink.zip(shares)
        {
            sink.put(header, buffer, shares);
        }
        self.arrived.notify_one();
        Ok(())
    }

    fn unix_seconds(&self, moment: Instant) -> f64 {
        let (instant, unix) = self.epoch;
        unix.as_secs_f64() + (moment - instant).as_secs_f64() - (instant - moment).as_secs_f64()
    }
}
