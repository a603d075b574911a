//! Frames over TLS over TCP. One task may read and write at the same time.
//!
//! With `encrypt = false` every frame still travels in TLS, and only a chunk's payload goes in
//! clear, right after the record that holds its header.

use std::cell::RefCell;
use std::io::{self, BufRead, ErrorKind, IoSlice, Write};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg};
use tokio::io::Interest;
use tokio::net::TcpStream;

use super::identity::Fingerprint;
use super::socket;
use crate::engine::chunk::CHUNK;
use crate::engine::frame::{Decoder, Frame, Received, violation};
use crate::engine::send::{Chunk, Payload};

const RECORD_HEADER: usize = 5;
const MAX_RECORD: usize = (16 << 10) + 256;

thread_local! {
    /// rustls reads 4 kB at a time. A buffer for each connection would never be in cache.
    static SCRATCH: RefCell<Vec<u8>> = RefCell::new(vec![0; CHUNK + MAX_RECORD]);
}

pub struct Wire {
    pub stream: Arc<TcpStream>,
    tls: Mutex<rustls::Connection>,
}

impl Wire {
    pub async fn handshake(stream: TcpStream, mut tls: rustls::Connection) -> io::Result<Self> {
        socket::tune(&stream)?;
        // A connection is given one chunk at a time, which is limit enough.
        tls.set_buffer_limit(None);
        let wire = Self {
            stream: stream.into(),
            tls: tls.into(),
        };
        while wire.tls.lock().is_handshaking() {
            wire.flush(SendFlags::empty()).await?;
            let record = wire.read_record().await?;
            wire.decrypt(&record, |_| Err(violation("data during the handshake")))?;
        }
        Ok(wire)
    }

    pub fn peer(&self) -> Option<Fingerprint> {
        Fingerprint::of_peer(&self.tls.lock())
    }

    pub async fn write_frame(&self, frame: &Frame) -> io::Result<()> {
        self.tls.lock().writer().write_all(&frame.encode())?;
        self.flush(SendFlags::empty()).await
    }

    pub async fn write_chunk(&self, chunk: Chunk) -> io::Result<()> {
        let Chunk { header, payload } = chunk;
        let (frame, len) = (Frame::Chunk(header).encode(), header.len as usize);
        let bytes = match &payload {
            Payload::Read(buffer) => &buffer[..len],
            Payload::Generated(bytes) => bytes,
            Payload::Clear(file, offset) => {
                self.tls.lock().writer().write_all(&frame)?;
                self.flush(SendFlags::MORE).await?;
                return socket::send_file(&self.stream, file, *offset, len).await;
            }
        };
        let parts = [IoSlice::new(&frame), IoSlice::new(bytes)];
        if self.tls.lock().writer().write_vectored(&parts)? < frame.len() + len {
            return Err(io::Error::other("TLS has closed"));
        }
        drop(payload);
        self.flush(SendFlags::empty()).await
    }

    /// Reads what has arrived. For streams that are TLS throughout.
    pub fn try_read(&self, decoder: &mut Decoder, out: &mut Vec<Received>) -> io::Result<()> {
        SCRATCH.with_borrow_mut(|scratch| {
            let mut count = 0;
            let read = self.stream.try_io(Interest::READABLE, || {
                count = some(rustix::io::read(&self.stream, &mut scratch[..])?)?;
                // A short read has emptied the socket, and saying so saves asking again.
                if count < scratch.len() {
                    return Err(ErrorKind::WouldBlock.into());
                }
                Ok(())
            });
            match read {
                Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error),
                _ => self.decrypt(&scratch[..count], |bytes| decode(decoder, bytes, out)),
            }
        })
    }

    /// Reads one record, and the clear payload that it may announce, and not a byte further.
    pub async fn read_step(
        &self,
        decoder: &mut Decoder,
        out: &mut Vec<Received>,
    ) -> io::Result<()> {
        self.read_frames(decoder, out).await?;
        if let Some(space) = decoder.payload_space() {
            let count = space.len();
            self.read_exact(space).await?;
            out.extend(decoder.payload_filled(count));
        }
        Ok(())
    }

    /// Reads one record.
    pub async fn read_frames(
        &self,
        decoder: &mut Decoder,
        out: &mut Vec<Received>,
    ) -> io::Result<()> {
        let record = self.read_record().await?;
        self.decrypt(&record, |bytes| decode(decoder, bytes, out))
    }

    async fn read_record(&self) -> io::Result<Vec<u8>> {
        let mut record = vec![0; RECORD_HEADER];
        self.read_exact(&mut record).await?;
        let len = usize::from(u16::from_be_bytes([record[3], record[4]]));
        if record[1] != 3 || len > MAX_RECORD {
            return Err(violation("something that is not TLS"));
        }
        record.resize(RECORD_HEADER + len, 0);
        self.read_exact(&mut record[RECORD_HEADER..]).await?;
        Ok(record)
    }

    async fn read_exact(&self, mut space: &mut [u8]) -> io::Result<()> {
        while !space.is_empty() {
            let read = || some(rustix::io::read(&self.stream, &mut *space)?);
            let count = self.stream.async_io(Interest::READABLE, read).await?;
            space = &mut space[count..];
        }
        Ok(())
    }

    fn decrypt(
        &self,
        mut bytes: &[u8],
        mut take: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut tls = self.tls.lock();
        while !bytes.is_empty() {
            some(tls.read_tls(&mut bytes)?)?;
            let mut plain = tls
                .process_new_packets()
                .map_err(explain)?
                .plaintext_bytes_to_read();
            while plain > 0 {
                let mut reader = tls.reader();
                let piece = reader.fill_buf()?;
                let count = piece.len();
                take(piece)?;
                reader.consume(count);
                plain -= count;
            }
        }
        Ok(())
    }

    async fn flush(&self, flags: SendFlags) -> io::Result<()> {
        while self.tls.lock().wants_write() {
            let write = || self.tls.lock().write_tls(&mut Flagged(&self.stream, flags));
            self.stream.async_io(Interest::WRITABLE, write).await?;
        }
        Ok(())
    }
}

fn decode(decoder: &mut Decoder, mut bytes: &[u8], out: &mut Vec<Received>) -> io::Result<()> {
    while let Some(received) = decoder.feed(&mut bytes)? {
        out.push(received);
    }
    Ok(())
}

fn some(count: usize) -> io::Result<usize> {
    match count {
        0 => Err(io::Error::new(
            ErrorKind::UnexpectedEof,
            "the other end hung up",
        )),
        _ => Ok(count),
    }
}

fn explain(error: rustls::Error) -> io::Error {
    io::Error::other(match error {
        rustls::Error::InvalidCertificate(_) => "an engine with another key answered".into(),
        rustls::Error::DecryptError => "data was altered on the way".into(),
        other => format!("TLS: {other}"),
    })
}

/// Writes to a socket with flags.
struct Flagged<'a>(&'a TcpStream, SendFlags);

impl Write for Flagged<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, parts: &[IoSlice]) -> io::Result<usize> {
        let flags = self.1 | SendFlags::NOSIGNAL;
        Ok(sendmsg(
            self.0,
            parts,
            &mut SendAncillaryBuffer::default(),
            flags,
        )?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
