//! One authenticated connection at work for its session.

use std::io;
use std::time::Instant;

use tokio::sync::{mpsc, oneshot};

use super::batching::Distant;
use super::socket::{self, Counters};
use super::wire::{Reader, Wire, Writer};
use crate::engine::frame::{ConnectionId, Frame};
use crate::engine::send::Chunk;
use crate::engine::session::{End, Session};

pub enum Outbound {
    Frame(Frame),
    Chunk(Chunk),
}

/// A session's handle on a connection. It does no I/O itself; dropping it closes the connection.
pub struct Connection {
    pub id: ConnectionId,
    pub path: usize,
    outbox: mpsc::UnboundedSender<Outbound>,
    counters: Box<dyn Fn() -> Counters + Send>,
    _held: oneshot::Sender<()>,
}

/// The other side of a `Connection`.
pub struct Orders {
    pub outbox: mpsc::UnboundedReceiver<Outbound>,
    pub dropped: oneshot::Receiver<()>,
}

impl Connection {
    pub fn new(
        id: ConnectionId,
        path: usize,
        counters: impl Fn() -> Counters + Send + 'static,
    ) -> (Self, Orders) {
        let (sender, outbox) = mpsc::unbounded_channel();
        let (held, dropped) = oneshot::channel();
        let connection = Self {
            id,
            path,
            outbox: sender,
            counters: Box::new(counters),
            _held: held,
        };
        (connection, Orders { outbox, dropped })
    }

    /// What a dying connection loses is sent again when it leaves its session.
    pub fn send(&self, outbound: Outbound) {
        let _ = self.outbox.send(outbound);
    }

    pub fn say(&self, frame: Frame) {
        self.send(Outbound::Frame(frame));
    }

    pub fn counters(&self) -> Counters {
        (self.counters)()
    }
}

/// Serves `session` until the connection fails or the session drops it. `dialled` is when the
/// dialler began to connect the path.
pub async fn serve(session: &Session, wire: Wire, id: ConnectionId, path: usize, dialled: Instant) {
    let (reader, writer) = wire.split(session.key.encrypt || session.key.sends);
    let stream = reader.stream.clone();
    let _distant = Distant::new(socket::counters(&stream).min_rtt);
    let (connection, mut orders) = Connection::new(id, path, move || socket::counters(&stream));
    match &session.end {
        End::Sending(sending) => sending.join(connection),
        End::Receiving(receiving) => receiving.join(connection, dialled),
    }
    let outcome = tokio::select! {
        biased;
        _ = &mut orders.dropped => Ok(()),
        outcome = write(session, writer, id, path, &mut orders.outbox) => outcome,
        outcome = read(session, reader, id, path) => outcome,
    };
    if let Err(error) = outcome {
        session.note_trouble(path, Some(error.to_string()));
    }
    match &session.end {
        End::Sending(sending) => sending.leave(path, id),
        End::Receiving(receiving) => receiving.leave(path, id),
    }
}

async fn write(
    session: &Session,
    mut writer: Writer,
    id: ConnectionId,
    path: usize,
    outbox: &mut mpsc::UnboundedReceiver<Outbound>,
) -> io::Result<()> {
    while let Some(outbound) = outbox.recv().await {
        match outbound {
            Outbound::Frame(frame) => writer.write_frame(&frame).await?,
            Outbound::Chunk(chunk) => {
                writer.write_chunk(chunk, session.key.encrypt).await?;
                socket::drained(&writer.stream).await?;
                if let End::Sending(sending) = &session.end {
                    sending.drained(path, id);
                }
            }
        }
    }
    Ok(())
}

async fn read(
    session: &Session,
    mut reader: Reader,
    id: ConnectionId,
    path: usize,
) -> io::Result<()> {
    let mut arrived = Vec::new();
    loop {
        reader.stream.readable().await?;
        if let End::Receiving(receiving) = &session.end {
            receiving.backlog.room().await;
        }
        reader.try_read(&mut arrived)?;
        for received in arrived.drain(..) {
            match &session.end {
                End::Sending(sending) => sending.handle(path, received)?,
                End::Receiving(receiving) => receiving.handle(path, id, received)?,
            }
        }
        // A socket that is never empty must not keep the others waiting.
        tokio::task::coop::consume_budget().await;
    }
}
