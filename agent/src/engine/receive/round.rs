//! One request of the receiver for chunks, under a ticket of its own.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use serde_json::json;

use super::Receiving;
use super::receiver::{Incoming, Progress};
use super::sink::Sink;
use crate::engine::args::Move;
use crate::engine::frame::{Key, Ticket};
use crate::engine::process::Caller;
use crate::engine::session::Session;
use crate::error::Result;
use crate::transit::cut::{Chunks, Cut};

static NEXT_TICKET: AtomicU64 = AtomicU64::new(0);

/// The receiving end, as one call sees it.
#[derive(Clone, Copy)]
pub struct Asking<'a> {
    pub session: &'a Session,
    pub receiving: &'a Receiving,
    pub args: &'a Move,
}

/// The sender hears that it goes on until it is finished or dropped.
pub struct Round<'a> {
    asking: Asking<'a>,
    ticket: Ticket,
}

impl<'a> Asking<'a> {
    /// Without `missing`, the sender is told that the image was there already.
    pub fn ask(self, key: Key, missing: Option<Chunks>, sink: Arc<Sink>) -> Round<'a> {
        let incoming = Incoming {
            key,
            whole: missing.is_none(),
            missing: missing.unwrap_or_default(),
            sink,
            owner: std::thread::current(),
            progress: Progress {
                timeline: self.args.timeline.then(BTreeMap::new),
                ..Progress::default()
            },
        };
        let mut receiver = self.receiving.receiver.lock();
        let ticket = NEXT_TICKET.fetch_add(1, Ordering::Relaxed);
        receiver.add(ticket, incoming);
        Round {
            asking: self,
            ticket,
        }
    }
}

impl Round<'_> {
    /// Returns when every chunk has come, and the sender's call is known to be there to hear so.
    /// With a `cut`, it reports progress. `tend` is called several times a second.
    pub fn follow(
        &self,
        cut: Option<&Cut>,
        caller: &mut Caller,
        tend: impl Fn() -> Result<()>,
    ) -> Result<()> {
        let Asking {
            session,
            receiving,
            args,
        } = self.asking;
        let (began, stall) = (Instant::now(), args.link.stall_s.duration());
        loop {
            let lacking = {
                let receiver = receiving.receiver.lock();
                let Incoming {
                    missing, progress, ..
                } = &receiver.incoming[&self.ticket];
                // A transfer that is queued behind others lives while the sender offers it.
                let alive = progress.moved.max(progress.offered.min(receiver.moved));
                let stalled = alive.unwrap_or(began).max(began).elapsed() > stall;
                if missing.is_empty() && (stalled || progress.moved.or(progress.offered).is_some())
                {
                    return Ok(());
                } else if stalled {
                    let heard = progress.offered.is_some_and(|at| at.elapsed() < stall / 2);
                    return Err(session.stalled(&args.link, receiver.connections(), heard));
                }
                cut.map(|cut| (cut.bytes(missing.iter()), cut.travelling_size()))
            };
            if let Some((lacking, total)) = lacking {
                caller.progress(|| json!({"bytes": total - lacking, "total": total}));
            }
            tend()?;
            caller.pause(false)?;
        }
    }

    /// Tells the sender that all is durable.
    pub fn finish(self) -> Progress {
        let incoming = self
            .asking
            .receiving
            .receiver
            .lock()
            .remove(self.ticket, true);
        incoming
            .map(|incoming| incoming.progress)
            .unwrap_or_default()
    }
}

impl Drop for Round<'_> {
    fn drop(&mut self) {
        let mut receiver = self.asking.receiving.receiver.lock();
        if receiver.incoming.contains_key(&self.ticket) {
            receiver.remove(self.ticket, false);
        }
    }
}
