//! Frames over TLS over TCP: the handshake, and then a reading and a writing half.
//!
//! With `encrypt = false` every frame still travels in TLS, and only a chunk's payload goes in
//! clear, right after the record that holds its header.

use std::cell::RefCell;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use rustix::net::{SendFlags, send};
use tokio::io::Interest;
use tokio::net::TcpStream;

use super::decoder::Decoder;
use super::identity::Fingerprint;
use super::record::{self, Records};
use super::socket;
use crate::engine::frame::{Frame, Received, violation};
use crate::engine::send::{Chunk, Payload};

thread_local! {
    /// Where chunks are encrypted. A buffer for each connection would never be in cache.
    static SEALED: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

pub struct Wire {
    pub peer: Fingerprint,
    pub writer: Writer,
    receiving: Records,
}

pub struct Writer {
    pub stream: Arc<TcpStream>,
    records: Records,
}

pub struct Reader {
    pub stream: Arc<TcpStream>,
    decoder: Decoder,
}

impl Wire {
    /// Reads record by record, so that rustls is given nothing from after the handshake.
    pub async fn handshake(stream: TcpStream, mut tls: rustls::Connection) -> io::Result<Self> {
        socket::tune(&stream)?;
        loop {
            let mut flight = Vec::new();
            while tls.wants_write() {
                tls.write_tls(&mut flight)?;
            }
            write_all(&stream, &flight, SendFlags::empty()).await?;
            if !tls.is_handshaking() {
                break;
            }
            let record = read_record(&stream).await?;
            let mut unread = &record[..];
            while !unread.is_empty() {
                some(tls.read_tls(&mut unread)?)?;
                tls.process_new_packets().map_err(explain)?;
            }
        }
        let peer = Fingerprint::of_peer(&tls).ok_or_else(|| violation("no key"))?;
        let (records, receiving) = record::split(tls)?;
        let stream = stream.into();
        Ok(Self {
            peer,
            writer: Writer { stream, records },
            receiving,
        })
    }

    /// Reads one frame without tying up a chunk's buffer, which a stranger must not be able to.
    pub async fn read_frame(&mut self) -> io::Result<Frame> {
        let mut record = read_record(&self.writer.stream).await?;
        Frame::decode(self.receiving.open(&mut record, 0)?)
    }

    /// `encrypt` says whether the payloads that come in are encrypted.
    pub fn split(self, encrypt: bool) -> (Reader, Writer) {
        let reader = Reader {
            stream: self.writer.stream.clone(),
            decoder: Decoder::new(self.receiving, encrypt),
        };
        (reader, self.writer)
    }
}

impl Writer {
    pub async fn write_frame(&mut self, frame: &Frame) -> io::Result<()> {
        let unsent = self.seal_and_try(frame, &[], SendFlags::empty())?;
        write_all(&self.stream, &unsent, SendFlags::empty()).await
    }

    pub async fn write_chunk(&mut self, Chunk { header, payload }: Chunk) -> io::Result<()> {
        let (frame, len) = (Frame::Chunk(header), header.len as usize);
        let unsent = match payload {
            Payload::Read(buffer) => {
                self.seal_and_try(&frame, &buffer[..len], SendFlags::empty())?
            }
            Payload::Generated(bytes) => self.seal_and_try(&frame, bytes, SendFlags::empty())?,
            Payload::Clear(file, offset) => {
                let unsent = self.seal_and_try(&frame, &[], SendFlags::MORE)?;
                write_all(&self.stream, &unsent, SendFlags::MORE).await?;
                return socket::send_file(&self.stream, &file, offset, len).await;
            }
        };
        write_all(&self.stream, &unsent, SendFlags::empty()).await
    }

    /// Gives what the socket didn't take at once, which is seldom anything.
    fn seal_and_try(
        &mut self,
        frame: &Frame,
        payload: &[u8],
        flags: SendFlags,
    ) -> io::Result<Vec<u8>> {
        SEALED.with_borrow_mut(|sealed| {
            sealed.clear();
            self.records.seal(&frame.encode(), sealed)?;
            self.records.seal(payload, sealed)?;
            match write(&self.stream, sealed, flags) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(sealed.clone()),
                written => Ok(sealed[written?..].to_vec()),
            }
        })
    }
}

impl Reader {
    /// Reads once, if the socket has anything.
    pub fn try_read(&mut self, out: &mut Vec<Received>) -> io::Result<()> {
        let mut count = 0;
        let read = self.stream.try_io(Interest::READABLE, || {
            let space = self.decoder.space();
            count = some(rustix::io::read(&self.stream, &mut *space)?)?;
            // A short read has emptied the socket, and saying so saves asking again.
            if count < space.len() {
                return Err(ErrorKind::WouldBlock.into());
            }
            Ok(())
        });
        match read {
            Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error),
            _ => self.decoder.advance(count, out),
        }
    }
}

async fn read_record(stream: &TcpStream) -> io::Result<Vec<u8>> {
    let mut header = [0; record::HEADER];
    read_exact(stream, &mut header).await?;
    let mut record = header.to_vec();
    record.resize(record::len(&header)?, 0);
    read_exact(stream, &mut record[record::HEADER..]).await?;
    Ok(record)
}

async fn read_exact(stream: &TcpStream, mut space: &mut [u8]) -> io::Result<()> {
    while !space.is_empty() {
        let read = || some(rustix::io::read(stream, &mut *space)?);
        let count = stream.async_io(Interest::READABLE, read).await?;
        space = &mut space[count..];
    }
    Ok(())
}

fn write(stream: &TcpStream, bytes: &[u8], flags: SendFlags) -> io::Result<usize> {
    Ok(send(stream, bytes, flags | SendFlags::NOSIGNAL)?)
}

async fn write_all(stream: &TcpStream, mut bytes: &[u8], flags: SendFlags) -> io::Result<()> {
    while !bytes.is_empty() {
        let count = stream
            .async_io(Interest::WRITABLE, || write(stream, bytes, flags))
            .await?;
        bytes = &bytes[count..];
    }
    Ok(())
}

fn some(count: usize) -> io::Result<usize> {
    match count {
        0 => Err(io::Error::new(
            ErrorKind::UnexpectedEof,
            "the other end closed the connection",
        )),
        _ => Ok(count),
    }
}

fn explain(error: rustls::Error) -> io::Error {
    io::Error::other(match error {
        rustls::Error::InvalidCertificate(_) => "an engine with another key answered".into(),
        other => format!("TLS: {other}"),
    })
}
