//! The one queue of chunks that all of a link's connections pull from. It does no I/O: it says
//! what to read, and is given what was read.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::thread::Thread;
use std::time::Instant;

use super::bottleneck::Tally;
use super::source::{Chunk, Source};
use crate::engine::frame::{Frame, Key, Ticket, Want};
use crate::error::{Code, Error, Result};
use crate::transit::cut::{self, Chunks};
use crate::transit::outlet::Outlet;

/// Chunks in one request to the disk, and requests at a time.
const MAX_RUN: usize = 16;
const MAX_READS: usize = 8;

pub type TransferId = u64;

pub struct Outgoing {
    pub id: TransferId,
    key: Key,
    priority: i64,
    source: Arc<Source>,
    /// The call's thread, which is woken when there is an `outcome`.
    owner: Thread,
    grant: Option<Grant>,
    pub outcome: Option<Result<()>>,
    pub sent_bytes: u64,
    /// When the receiver last spoke of this transfer, and last acknowledged a part of it.
    pub heard: Option<Instant>,
    pub progressed: Option<Instant>,
    /// The session's totals when the first chunk went.
    pub first_sent: Option<Tally>,
}

/// The state of a transfer that the receiver has asked for.
struct Grant {
    ticket: Ticket,
    /// This site doesn't have these yet. They hold up no other transfer.
    awaited: Chunks,
    /// Chunks go from `unread` over `ready` to a connection, and back if that fails them.
    unread: Chunks,
    reading: usize,
    ready: BTreeMap<u32, Chunk>,
    unacknowledged: Chunks,
}

/// A run of chunks for a blocking thread to read.
pub struct Read {
    id: TransferId,
    ticket: Ticket,
    run: Range<u32>,
    source: Arc<Source>,
}

impl Read {
    pub fn blocks(&self) -> bool {
        self.source.outlet.is_some()
    }

    pub fn perform(&self) -> Result<Vec<Chunk>> {
        self.source.read(self.run.clone(), self.ticket)
    }
}

/// What the queue is doing when it has no chunk ready.
#[derive(PartialEq)]
pub enum Lack {
    Reading,
    Generating,
    /// Everything has arrived, and the receiver is making it durable.
    Syncing,
    Nothing,
}

impl Outgoing {
    /// Bytes that the receiver is known to have.
    pub fn bytes(&self) -> u64 {
        let cut = &self.source.cut;
        self.grant.as_ref().map_or(0, |grant| {
            cut.travelling_size() - cut.bytes(grant.unacknowledged.iter())
        })
    }

    /// The chunks that this site lacks, if any, and how many others are still to be sent.
    pub fn awaited(&self) -> Option<(Chunks, usize)> {
        let grant = self
            .grant
            .as_ref()
            .filter(|grant| !grant.awaited.is_empty())?;
        let unread: usize = grant.unread.iter().map(Range::len).sum();
        Some((
            grant.awaited.clone(),
            unread + grant.reading + grant.ready.len(),
        ))
    }

    /// The receiver has all that this site has.
    pub fn is_idle(&self) -> bool {
        let is_idle = |grant: &Grant| grant.unacknowledged == grant.awaited;
        self.grant.as_ref().is_some_and(is_idle)
    }

    fn is_syncing(&self) -> bool {
        self.grant
            .as_ref()
            .is_some_and(|grant| grant.unacknowledged.is_empty())
    }

    fn ticket(&self) -> Option<Ticket> {
        self.grant.as_ref().map(|grant| grant.ticket)
    }

    fn offer(&self) -> Frame {
        Frame::Offer {
            key: self.key,
            ticket: self.ticket(),
            waits: self.is_idle(),
        }
    }

    fn end(&mut self, outcome: Result<()>) {
        self.grant = None;
        self.outcome.get_or_insert(outcome);
        self.owner.unpark();
    }
}

#[derive(Default)]
pub struct Queue {
    /// By falling priority, and then by arrival.
    transfers: Vec<Outgoing>,
    added: TransferId,
    reads: usize,
}

impl Queue {
    pub fn add(
        &mut self,
        key: Key,
        priority: i64,
        source: Arc<Source>,
        owner: Thread,
    ) -> (TransferId, Frame) {
        if let Some(older) = self.by_key(&key) {
            older.end(Err(Error::temporary(
                Code::EngineFailed,
                "a newer call is sending this volume over this link",
            )));
        }
        self.added += 1;
        let transfer = Outgoing {
            id: self.added,
            key,
            priority,
            source,
            owner,
            grant: None,
            outcome: None,
            sent_bytes: 0,
            heard: None,
            progressed: None,
            first_sent: None,
        };
        let offer = transfer.offer();
        let place = self
            .transfers
            .partition_point(|other| other.priority >= priority);
        self.transfers.insert(place, transfer);
        (self.added, offer)
    }

    pub fn get(&self, id: TransferId) -> Option<&Outgoing> {
        self.transfers.iter().find(|transfer| transfer.id == id)
    }

    pub fn remove(&mut self, id: TransferId) {
        self.transfers.retain(|transfer| transfer.id != id);
    }

    pub fn is_empty(&self) -> bool {
        self.transfers.is_empty()
    }

    pub fn offers(&self) -> impl Iterator<Item = Frame> {
        self.transfers
            .iter()
            .filter(|t| t.outcome.is_none())
            .map(Outgoing::offer)
    }

    pub fn want(&mut self, now: Instant, want: Want) {
        let Some(transfer) = self.by_key(&want.key) else {
            return;
        };
        transfer.heard = Some(now);
        if transfer.ticket() < Some(want.ticket) {
            // A long list of gaps ends with one that also reaches over omitted chunks.
            let cut = &transfer.source.cut;
            let missing = &cut.within(want.missing) & &cut.travelling();
            let (mut unread, mut awaited) = (missing.clone(), Chunks::new());
            if !transfer
                .source
                .outlet
                .as_ref()
                .is_none_or(Outlet::is_always_ready)
            {
                std::mem::swap(&mut unread, &mut awaited);
                transfer.owner.unpark();
            }
            transfer.progressed = Some(now);
            transfer.grant = Some(Grant {
                ticket: want.ticket,
                awaited,
                unread,
                reading: 0,
                ready: BTreeMap::new(),
                unacknowledged: missing,
            });
        }
    }

    /// This site has these chunks now.
    pub fn supply(&mut self, now: Instant, id: TransferId, chunks: &Chunks) {
        let Some(transfer) = self.transfers.iter_mut().find(|t| t.id == id) else {
            return;
        };
        if transfer.is_idle() {
            transfer.progressed = Some(now);
        }
        if let Some(grant) = &mut transfer.grant {
            for run in Vec::from_iter(grant.awaited.intersection(chunks)) {
                grant.awaited.remove(run.clone());
                grant.unread.insert(run);
            }
        }
    }

    pub fn waiting(&mut self, now: Instant, ticket: Ticket) {
        if let Some(transfer) = self.by_ticket(ticket) {
            transfer.heard = Some(now);
        }
    }

    pub fn done(&mut self, ticket: Ticket) {
        if let Some(transfer) = self.by_ticket(ticket) {
            transfer.end(Ok(()));
        }
    }

    pub fn whole(&mut self, key: &Key) {
        if let Some(transfer) = self.by_key(key) {
            transfer.end(Ok(()));
        }
    }

    /// The transfer waits for the receiver's next call.
    pub fn gone(&mut self, ticket: Ticket) {
        if let Some(transfer) = self.by_ticket(ticket) {
            transfer.grant = None;
        }
    }

    pub fn acknowledge(&mut self, now: Instant, ticket: Ticket, index: u32) {
        if let Some(transfer) = self.by_ticket(ticket)
            && let Some(grant) = &mut transfer.grant
        {
            transfer.progressed = Some(now);
            grant.unacknowledged.remove(cut::one(index));
            // It may have been put back, and then have arrived after all.
            grant.unread.remove(cut::one(index));
            grant.ready.remove(&index);
        }
    }

    /// The chunk is read again, which spares keeping all that is in flight in memory.
    pub fn put_back(&mut self, ticket: Ticket, index: u32) {
        if let Some(grant) = self.by_ticket(ticket).and_then(|t| t.grant.as_mut())
            && grant.unacknowledged.contains(&index)
        {
            grant.unread.insert(cut::one(index));
        }
    }

    /// What to read next, to have `depth` chunks ahead of the connections.
    pub fn next_read(&mut self, depth: usize) -> Option<Read> {
        let run_len = (depth / 2).clamp(1, MAX_RUN);
        let (mut ahead, mut next) = (0, None);
        for transfer in &mut self.transfers {
            let Some(grant) = &mut transfer.grant else {
                continue;
            };
            ahead += grant.reading + grant.ready.len();
            if next.is_some() {
                // Transfers that were overtaken don't keep their memory without bound.
                while ahead > 2 * depth
                    && let Some((index, _)) = grant.ready.pop_last()
                {
                    grant.unread.insert(cut::one(index));
                    ahead -= 1;
                }
            } else if ahead + run_len > depth || self.reads >= MAX_READS {
                return None;
            } else if let Some(first) = grant.unread.first() {
                let run = first.start..first.end.min(first.start + run_len as u32);
                grant.unread.remove(run.clone());
                grant.reading += run.len();
                self.reads += 1;
                next = Some(Read {
                    id: transfer.id,
                    ticket: grant.ticket,
                    run,
                    source: transfer.source.clone(),
                });
            }
        }
        next
    }

    pub fn finish_read(&mut self, read: &Read, chunks: Result<Vec<Chunk>>) {
        self.reads -= 1;
        let Some(transfer) = self.by_ticket(read.ticket).filter(|t| t.id == read.id) else {
            return;
        };
        match (chunks, &mut transfer.grant) {
            (Ok(mut chunks), Some(grant)) => {
                grant.reading = grant.reading.saturating_sub(read.run.len());
                chunks.retain(|chunk| grant.unacknowledged.contains(&chunk.header.index));
                grant
                    .ready
                    .extend(chunks.into_iter().map(|chunk| (chunk.header.index, chunk)));
            }
            (chunks, _) => transfer.end(chunks.map(drop)),
        }
    }

    /// None if a chunk is ready.
    pub fn lack(&self) -> Option<Lack> {
        let mut lack = Lack::Nothing;
        for transfer in &self.transfers {
            let Some(grant) = &transfer.grant else {
                continue;
            };
            if !grant.ready.is_empty() {
                return None;
            } else if grant.reading > 0 || !grant.unread.is_empty() {
                // Those behind it wait too, or the order would depend on the disk's whims.
                let generated = transfer.source.outlet.is_none();
                return Some(if generated {
                    Lack::Generating
                } else {
                    Lack::Reading
                });
            } else if transfer.is_syncing() {
                lack = Lack::Syncing;
            }
        }
        Some(lack)
    }

    pub fn pop(&mut self, tally: &Tally) -> Option<Chunk> {
        self.transfers.iter_mut().find_map(|transfer| {
            let (_, chunk) = transfer.grant.as_mut()?.ready.pop_first()?;
            transfer.sent_bytes += u64::from(chunk.header.len);
            transfer.first_sent.get_or_insert(*tally);
            Some(chunk)
        })
    }

    fn by_key(&mut self, key: &Key) -> Option<&mut Outgoing> {
        self.transfers
            .iter_mut()
            .find(|t| t.key == *key && t.outcome.is_none())
    }

    fn by_ticket(&mut self, ticket: Ticket) -> Option<&mut Outgoing> {
        self.transfers
            .iter_mut()
            .find(|transfer| transfer.ticket() == Some(ticket))
    }
}
