//! Turns a connection's bytes into frames and chunks. It does no I/O.
//!
//! The socket is read straight into the buffer that goes to the disk, and decrypting moves each
//! record forward over the headers before it. Whatever it is fed, a decoder holds one buffer.

use std::io;

use super::record::{self, Records};
use crate::engine::buffer::{Buffer, SPARE};
use crate::engine::chunk::CHUNK;
use crate::engine::frame::{Frame, Header, Received, violation};

/// More than a chunk's header, and little to move if a clear payload follows it.
const PEEK: usize = 256;

pub struct Decoder {
    records: Records,
    encrypt: bool,
    /// Only while it holds something.
    buffer: Option<Buffer>,
    /// The chunk that is arriving, and how much of it is at the front of the buffer.
    chunk: Option<Header>,
    filled: usize,
    /// The bytes in the buffer that are yet to be decoded.
    start: usize,
    end: usize,
}

impl Decoder {
    pub fn new(records: Records, encrypt: bool) -> Self {
        Self {
            records,
            encrypt,
            buffer: None,
            chunk: None,
            filled: 0,
            start: 0,
            end: 0,
        }
    }

    /// Where to put the next bytes. It is never empty.
    pub fn space(&mut self) -> &mut [u8] {
        let buffer = self.buffer.get_or_insert_with(Buffer::take).with_spare();
        if self.start - self.filled > SPARE / 2 {
            buffer.copy_within(self.start..self.end, self.filled);
            (self.start, self.end) = (self.filled, self.filled + self.end - self.start);
        }
        let most = match self.chunk {
            _ if self.encrypt => buffer.len(),
            Some(header) => header.len as usize + PEEK,
            None => self.end + PEEK,
        };
        &mut buffer[self.end..most]
    }

    /// `count` bytes were put in `space`.
    pub fn advance(&mut self, count: usize, out: &mut Vec<Received>) -> io::Result<()> {
        self.end += count;
        while self.start < self.end && self.step(out)? {}
        if self.start == self.end && self.filled == 0 {
            (self.buffer, self.start, self.end) = (None, 0, 0);
        }
        Ok(())
    }

    /// Decodes a record or a piece of clear payload, if all of it is there.
    fn step(&mut self, out: &mut Vec<Received>) -> io::Result<bool> {
        let buffer = self.buffer.get_or_insert_with(Buffer::take).with_spare();
        let lacking = self.chunk.map(|header| header.len as usize - self.filled);
        if let Some(lacking) = lacking.filter(|_| !self.encrypt) {
            let count = lacking.min(self.end - self.start);
            if self.start > self.filled {
                buffer.copy_within(self.start..self.end, self.filled);
                self.end -= self.start - self.filled;
            }
            self.filled += count;
            self.start = self.filled;
        } else {
            let header = buffer[self.start..self.end].first_chunk();
            let Some(len) = header.map(record::len).transpose()? else {
                return Ok(false);
            };
            // What is left of a chunk, and one record's overhead, always fit in the buffer.
            if lacking.is_some_and(|lacking| len > lacking + PEEK) {
                return Err(violation("more than the chunk that it announced"));
            } else if self.start + len > self.end {
                return Ok(false);
            }
            let record = &mut buffer[self.filled..self.start + len];
            let content = self.records.open(record, self.start - self.filled)?;
            self.start += len;
            match lacking {
                Some(lacking) if content.len() <= lacking => self.filled += content.len(),
                Some(_) => return Err(violation("more than the chunk that it announced")),
                None => match Frame::decode(content)? {
                    Frame::Chunk(header) if (1..=CHUNK).contains(&(header.len as usize)) => {
                        self.chunk = Some(header);
                    }
                    Frame::Chunk(_) => return Err(violation("a chunk of an impossible length")),
                    frame => out.push(Received::Frame(frame)),
                },
            }
        }
        self.hand_over(out);
        Ok(true)
    }

    /// Gives the buffer away if its chunk is whole, and keeps what came after it.
    fn hand_over(&mut self, out: &mut Vec<Received>) {
        if let Some(header) = self
            .chunk
            .take_if(|header| header.len as usize == self.filled)
            && let Some(mut whole) = self.buffer.take()
        {
            let rest = &whole.with_spare()[self.start..self.end];
            (self.filled, self.start, self.end) = (0, 0, rest.len());
            if !rest.is_empty() {
                self.buffer.insert(Buffer::take()).with_spare()[..rest.len()].copy_from_slice(rest);
            }
            out.push(Received::Chunk(header, whole));
        }
    }
}

#[cfg(test)]
mod fuzz;
