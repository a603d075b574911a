//! What two engines say to each other. A frame is postcard after two bytes of length, and a
//! `Chunk` frame is followed by its payload.
//!
//! Any frame may travel on any connection, be lost with it, or come twice. So each states a fact
//! that is harmless to repeat, and the sender repeats `Offer` until it hears `Done`.

use std::io;
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::transit::buffer::Buffer;
use crate::transit::chunk::Digest;

/// One TLS record.
pub const MAX_FRAME: usize = 16 << 10;
/// The most entries in a `Want` or a `Report`, which keeps them within that.
pub const MAX_ENTRIES: usize = 800;

/// Names a volume; see `Transfer::key`.
pub type Key = [u8; 32];
/// Names one call of the receiver. A later call has a higher one.
pub type Ticket = u64;
/// Chosen by the dialler.
pub type ConnectionId = u64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Frame {
    /// The dialler's first frame on each connection.
    Hello(Hello),

    /// The sender has this volume, and knows the receiver's call by this ticket. If it `waits`,
    /// it has sent all that its own site has so far.
    Offer {
        key: Key,
        ticket: Option<Ticket>,
        waits: bool,
    },
    /// The sender gives one chunk.
    Chunk(Header),
    /// The sender wants this many connections on the path that carries the frame.
    Pool { size: u32 },

    /// The receiver lacks these chunks.
    Want(Want),
    /// The receiver's call goes on.
    Waiting { ticket: Ticket },
    /// The receiver has synced the volume.
    Done { ticket: Ticket },
    /// The receiver's call ended without the volume.
    Gone { ticket: Ticket },
    /// The receiver had the image already.
    Whole { key: Key },
    /// The receiver acknowledges chunks.
    Report(Report),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    pub link: String,
    pub dialler_sends: bool,
    pub encrypt: bool,
    pub paths: usize,
    pub path: usize,
    pub connection: ConnectionId,
    /// How long ago the dialler began its first connect, so that a probe can count start-up.
    pub dialling: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Header {
    pub ticket: Ticket,
    pub index: u32,
    /// 0 if nothing of the chunk could be read.
    pub len: u32,
    /// A receiver learns the length of a layout from this.
    pub last: bool,
    pub digest: Digest,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Want {
    pub key: Key,
    pub ticket: Ticket,
    pub missing: Vec<Range<u32>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// How many sound chunks each of these connections has brought since it was made.
    pub counts: Vec<(ConnectionId, u64)>,
    pub disk_bound: bool,
    pub cpu_bound: bool,
}

impl Frame {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = postcard::to_extend(self, vec![0; 2]).expect("frames are plain data");
        let len = (bytes.len() - 2) as u16;
        bytes[..2].copy_from_slice(&len.to_le_bytes());
        bytes
    }

    pub fn decode(bytes: &[u8]) -> io::Result<Self> {
        match postcard::take_from_bytes(bytes.get(2..).unwrap_or_default()) {
            Ok((frame, [])) => Ok(frame),
            _ => Err(violation("a frame that cannot be read")),
        }
    }
}

pub enum Received {
    Frame(Frame),
    Chunk(Header, Buffer),
}

/// An error that costs the other end its connection.
pub fn violation(what: &str) -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        format!("the other end sent {what}"),
    )
}
