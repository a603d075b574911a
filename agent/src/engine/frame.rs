//! What two engines say to each other. A frame is a 16-bit length and that many bytes of
//! postcard; a `Chunk` frame is followed by its payload.
//!
//! Any frame may travel on any connection, be lost with it, or come twice. So each states a fact
//! that is harmless to repeat, and the sender repeats `Offer` until it hears `Done`.

use std::io;
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::buffer::Buffer;
use super::chunk::{CHUNK, Digest, Secret};

/// The most entries in a `Want` or a `Report`, which keeps them within a frame.
pub const MAX_ENTRIES: usize = 3000;
const PREFIX: usize = size_of::<u16>();

/// Names an image; see `Transfer::key`.
pub type Key = [u8; 32];
/// Names one call of the receiver. A later call has a higher one.
pub type Ticket = u64;
/// Chosen by the dialler.
pub type ConnectionId = u64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Frame {
    /// The dialler's first frame on each connection.
    Hello(Hello),

    /// The sender has this image, and knows the receiver's call by this ticket.
    Offer { key: Key, ticket: Option<Ticket> },
    /// The sender gives one chunk.
    Chunk(Header),
    /// The sender wants this many connections on the path that carries the frame.
    Pool { size: u32 },

    /// The receiver lacks these chunks.
    Want(Want),
    /// The receiver's call goes on.
    Waiting { ticket: Ticket },
    /// The receiver has synced the image.
    Done { ticket: Ticket },
    /// The receiver's call ended without the image.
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
    pub len: u32,
    pub digest: Digest,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Want {
    pub key: Key,
    pub ticket: Ticket,
    pub secret: Secret,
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
        let mut bytes = postcard::to_extend(self, vec![0; PREFIX]).expect("frames are plain data");
        let len = u16::try_from(bytes.len() - PREFIX).expect("lists are cut at MAX_ENTRIES");
        bytes[..PREFIX].copy_from_slice(&len.to_le_bytes());
        bytes
    }
}

pub enum Received {
    Frame(Frame),
    Chunk(Header, Buffer),
}

/// Cuts a stream into frames. It holds at most one frame and one chunk, whatever it is fed.
#[derive(Default)]
pub struct Decoder {
    frame: Vec<u8>,
    payload: Option<Payload>,
}

struct Payload {
    header: Header,
    buffer: Buffer,
    filled: usize,
}

impl Decoder {
    /// Takes bytes from the front of `input` until something is complete or none are left.
    pub fn feed(&mut self, input: &mut &[u8]) -> io::Result<Option<Received>> {
        while !input.is_empty() {
            let complete = if let Some(space) = self.payload_space() {
                let bytes = take(input, space.len());
                space[..bytes.len()].copy_from_slice(bytes);
                self.payload_filled(bytes.len())
            } else {
                self.frame.extend(take(input, self.lacking()));
                self.parse()?
            };
            if complete.is_some() {
                return Ok(complete);
            }
        }
        Ok(None)
    }

    /// Where the rest of a chunk goes, for a caller that can read straight into it.
    pub fn payload_space(&mut self) -> Option<&mut [u8]> {
        let payload = self.payload.as_mut()?;
        Some(&mut payload.buffer[payload.filled..payload.header.len as usize])
    }

    pub fn payload_filled(&mut self, count: usize) -> Option<Received> {
        self.payload.as_mut()?.filled += count;
        let whole = self
            .payload
            .take_if(|p| p.filled == p.header.len as usize)?;
        Some(Received::Chunk(whole.header, whole.buffer))
    }

    fn lacking(&self) -> usize {
        let len = self
            .frame
            .first_chunk()
            .copied()
            .map_or(0, u16::from_le_bytes);
        PREFIX + usize::from(len) - self.frame.len()
    }

    fn parse(&mut self) -> io::Result<Option<Received>> {
        if self.lacking() > 0 {
            return Ok(None);
        }
        let Ok((frame, [])) = postcard::take_from_bytes(&self.frame[PREFIX..]) else {
            return Err(violation("a frame that cannot be read"));
        };
        self.frame.clear();
        self.frame.shrink_to(64);
        let Frame::Chunk(header) = frame else {
            return Ok(Some(Received::Frame(frame)));
        };
        if !(1..=CHUNK).contains(&(header.len as usize)) {
            return Err(violation("a chunk of an impossible length"));
        }
        self.payload = Some(Payload {
            header,
            buffer: Buffer::take(),
            filled: 0,
        });
        Ok(None)
    }
}

fn take<'a>(input: &mut &'a [u8], most: usize) -> &'a [u8] {
    let (front, rest) = input.split_at(most.min(input.len()));
    *input = rest;
    front
}

/// An error that costs the other end its connection.
pub fn violation(what: &str) -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        format!("the other end sent {what}"),
    )
}

#[cfg(test)]
mod tests;
