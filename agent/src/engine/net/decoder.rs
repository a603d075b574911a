//! Turns a connection's bytes into frames and chunks. It does no I/O.
//!
//! Whatever it is fed, a decoder holds at most one frame and one chunk.

use std::io::{self, BufRead, ErrorKind};

use crate::engine::frame::{Frame, Header, MAX_FRAME, Received, violation};
use crate::transit::buffer::Buffer;
use crate::transit::cut::CHUNK;

pub const RECORD_HEADER: usize = 5;
const MAX_RECORD_BODY: usize = (16 << 10) + 256;

/// The length of what follows a TLS record's header.
pub fn record_body(header: &[u8; RECORD_HEADER]) -> io::Result<usize> {
    match usize::from(u16::from_be_bytes([header[3], header[4]])) {
        len @ 1..=MAX_RECORD_BODY if header[1] == 3 => Ok(len),
        _ => Err(violation("something that is not TLS")),
    }
}

/// Gives rustls these bytes, which reach over the end of no record.
pub fn give(tls: &mut rustls::Connection, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        if tls.read_tls(&mut bytes)? == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
    }
    let processed = tls.process_new_packets().map_err(|error| match error {
        rustls::Error::InvalidCertificate(_) => "an engine with another key answered".into(),
        rustls::Error::DecryptError => "data was altered on the way".into(),
        other => format!("TLS: {other}"),
    });
    processed.map(drop).map_err(io::Error::other)
}

#[derive(Default)]
pub struct Decoder {
    /// Payloads are inside TLS. Otherwise each follows the record that ends its header.
    encrypt: bool,
    /// The start of a record's header, or else what is left of its body.
    header: Vec<u8>,
    body_left: usize,
    /// The start of a frame, with its length.
    frame: Vec<u8>,
    /// The chunk that is arriving, and how much of it is there.
    chunk: Option<(Header, Buffer, usize)>,
}

impl Decoder {
    pub fn new(encrypt: bool) -> Self {
        Self {
            encrypt,
            ..Self::default()
        }
    }

    pub fn feed(
        &mut self,
        tls: &mut rustls::Connection,
        mut bytes: &[u8],
        out: &mut Vec<Received>,
    ) -> io::Result<()> {
        while !bytes.is_empty() {
            if !self.encrypt && self.chunk.is_some() {
                self.take(&mut bytes, out)?;
            } else if self.body_left > 0 {
                let body = front(&mut bytes, self.body_left);
                self.body_left -= body.len();
                give(tls, body)?;
                self.take_decrypted(tls, out)?;
            } else {
                let lacking = RECORD_HEADER - self.header.len();
                self.header.extend(front(&mut bytes, lacking));
                if let Some(header) = self.header.first_chunk() {
                    self.body_left = record_body(header)?;
                    give(tls, header)?;
                    self.header.clear();
                }
            }
        }
        Ok(())
    }

    fn take_decrypted(
        &mut self,
        tls: &mut rustls::Connection,
        out: &mut Vec<Received>,
    ) -> io::Result<()> {
        let mut reader = tls.reader();
        while let Ok(mut text @ [_, ..]) = reader.fill_buf() {
            let len = text.len();
            while !text.is_empty() {
                self.take(&mut text, out)?;
            }
            reader.consume(len);
        }
        Ok(())
    }

    /// Takes from `bytes` what belongs to the frame or chunk that is arriving.
    fn take(&mut self, bytes: &mut &[u8], out: &mut Vec<Received>) -> io::Result<()> {
        if let Some((header, buffer, filled)) = &mut self.chunk {
            let part = front(bytes, header.len as usize - *filled);
            buffer[*filled..][..part.len()].copy_from_slice(part);
            *filled += part.len();
        } else {
            let whole = |frame: &[u8]| {
                2 + frame
                    .first_chunk()
                    .map_or(0, |&len| u16::from_le_bytes(len) as usize)
            };
            let lacking = whole(&self.frame) - self.frame.len();
            self.frame.extend(front(bytes, lacking));
            if whole(&self.frame) > MAX_FRAME {
                return Err(violation("a frame of an impossible length"));
            } else if self.frame.len() == whole(&self.frame) {
                match Frame::decode(&self.frame)? {
                    Frame::Chunk(header) if header.len as usize <= CHUNK => {
                        self.chunk = Some((header, Buffer::take(), 0));
                    }
                    Frame::Chunk(_) => return Err(violation("a chunk of an impossible length")),
                    frame => out.push(Received::Frame(frame)),
                }
                self.frame.clear();
            }
        }
        let whole = self
            .chunk
            .take_if(|(header, _, filled)| header.len as usize == *filled);
        out.extend(whole.map(|(header, buffer, _)| Received::Chunk(header, buffer)));
        Ok(())
    }
}

/// Takes up to `most` bytes off the front.
fn front<'a>(bytes: &mut &'a [u8], most: usize) -> &'a [u8] {
    bytes.split_off(..most.min(bytes.len())).unwrap_or_default()
}

#[cfg(test)]
mod fuzz;
