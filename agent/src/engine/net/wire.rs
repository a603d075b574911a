//! Frames over TLS over TCP: the handshake, and then a reading and a writing half.
//!
//! With `encrypt = false` every frame still travels in TLS, and only a chunk's payload goes in
//! clear, right after the record that holds its header.

use std::cell::RefCell;
use std::io::{self, BufRead, ErrorKind, IoSlice, Write};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::net::{SendFlags, send};
use socket2::SockRef;
use tokio::io::Interest;
use tokio::net::TcpStream;

use super::decoder::{self, Decoder, RECORD_HEADER};
use super::identity::Fingerprint;
use super::socket;
use crate::engine::frame::{Frame, Received, violation};
use crate::engine::send::Chunk;
use crate::transit::cut::CHUNK;

thread_local! {
    /// What sockets are read into. A buffer for each connection would never be in cache.
    static ARRIVED: RefCell<Box<[u8]>> = RefCell::new(vec![0; 2 * CHUNK].into());
}

pub struct Wire {
    pub peer: Fingerprint,
    pub writer: Writer,
}

#[derive(Clone)]
pub struct Writer {
    pub stream: Arc<TcpStream>,
    /// Both halves are in one task, so nobody ever waits for it.
    tls: Arc<Mutex<rustls::Connection>>,
}

pub struct Reader {
    pub stream: Arc<TcpStream>,
    tls: Arc<Mutex<rustls::Connection>>,
    decoder: Decoder,
}

impl Wire {
    /// Reads record by record, so that the decoder can begin at the start of one.
    pub async fn handshake(stream: TcpStream, mut tls: rustls::Connection) -> io::Result<Self> {
        socket::tune(&stream)?;
        tls.set_buffer_limit(None);
        let writer = Writer {
            stream: stream.into(),
            tls: Arc::new(tls.into()),
        };
        writer.flush(0).await?;
        while writer.tls.lock().is_handshaking() {
            writer.read_record().await?;
            writer.flush(0).await?;
        }
        let peer = Fingerprint::of_peer(&writer.tls.lock()).ok_or_else(|| violation("no key"))?;
        Ok(Self { peer, writer })
    }

    /// Reads one frame without tying up a chunk's buffer, which a stranger must not be able to.
    pub async fn read_frame(&mut self) -> io::Result<Frame> {
        self.writer.read_record().await?;
        let mut tls = self.writer.tls.lock();
        let text = tls.reader().fill_buf()?.to_vec();
        tls.reader().consume(text.len());
        Frame::decode(&text)
    }

    /// `encrypt` says whether the payloads that come in are encrypted.
    pub fn split(self, encrypt: bool) -> (Reader, Writer) {
        let Writer { stream, tls } = self.writer.clone();
        let decoder = Decoder::new(encrypt);
        (
            Reader {
                stream,
                tls,
                decoder,
            },
            self.writer,
        )
    }
}

impl Writer {
    pub async fn write_frame(&mut self, frame: &Frame) -> io::Result<()> {
        self.tls.lock().writer().write_all(&frame.encode())?;
        self.flush(0).await
    }

    pub async fn write_chunk(&mut self, chunk: Chunk, encrypt: bool) -> io::Result<()> {
        self.tls
            .lock()
            .writer()
            .write_all(&Frame::Chunk(chunk.header).encode())?;
        if encrypt || chunk.is_empty() {
            self.tls.lock().writer().write_all(&chunk)?;
            drop(chunk);
            return self.flush(0).await;
        }
        self.flush(libc::MSG_MORE).await?;
        let mut bytes = &chunk[..];
        while !bytes.is_empty() {
            let write = || Ok(send(&self.stream, bytes, SendFlags::NOSIGNAL)?);
            bytes = &bytes[self.stream.async_io(Interest::WRITABLE, write).await?..];
        }
        Ok(())
    }

    async fn flush(&self, flags: libc::c_int) -> io::Result<()> {
        while self.tls.lock().wants_write() {
            let write = || self.tls.lock().write_tls(&mut Flagged(&self.stream, flags));
            self.stream.async_io(Interest::WRITABLE, write).await?;
        }
        Ok(())
    }

    async fn read_record(&self) -> io::Result<()> {
        let mut header = [0; RECORD_HEADER];
        read_exact(&self.stream, &mut header).await?;
        let mut record = header.to_vec();
        record.resize(RECORD_HEADER + decoder::record_body(&header)?, 0);
        read_exact(&self.stream, &mut record[RECORD_HEADER..]).await?;
        decoder::give(&mut self.tls.lock(), &record)
    }
}

struct Flagged<'a>(&'a TcpStream, libc::c_int);

impl Write for Flagged<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, parts: &[IoSlice]) -> io::Result<usize> {
        SockRef::from(self.0).send_vectored_with_flags(parts, self.1 | libc::MSG_NOSIGNAL)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Reader {
    /// Reads once, if the socket has anything.
    pub fn try_read(&mut self, out: &mut Vec<Received>) -> io::Result<()> {
        ARRIVED.with_borrow_mut(|space| {
            let mut count = 0;
            let read = self.stream.try_io(Interest::READABLE, || {
                count = some(rustix::io::read(&self.stream, &mut **space)?)?;
                // A short read has emptied the socket, and saying so saves asking again.
                if count < space.len() {
                    return Err(ErrorKind::WouldBlock.into());
                }
                Ok(())
            });
            match read {
                Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error),
                _ => self
                    .decoder
                    .feed(&mut self.tls.lock(), &space[..count], out),
            }
        })
    }
}

async fn read_exact(stream: &TcpStream, mut space: &mut [u8]) -> io::Result<()> {
    while !space.is_empty() {
        let read = || some(rustix::io::read(stream, &mut *space)?);
        let count = stream.async_io(Interest::READABLE, read).await?;
        space = &mut space[count..];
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
