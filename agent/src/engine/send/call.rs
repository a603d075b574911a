//! `engine_send`: queues one volume, and follows it to the end.

use std::sync::Arc;
use std::time::Instant;

use serde_json::{Value, json};

use super::Sending;
use super::queue::{Outgoing, TransferId};
use super::sender::Sender;
use super::source::Source;
use crate::engine::args::{Content, Move};
use crate::engine::process::Caller;
use crate::engine::session::{End, Session, Sessions};
use crate::error::Result;
use crate::spool::IMAGE;
use crate::transit::outlet::Outlet;

pub fn call(sessions: &Sessions, args: &Move, caller: &mut Caller) -> Result<Value> {
    let Move { link, transfer, .. } = args;
    let slot = args.spool.join(&transfer.volume);
    let (text, data) = match transfer.content {
        Content::Generated => (None, Source::generated(transfer.size)),
        Content::Plain => (
            None,
            Source::of(Outlet::plain(&slot.join(IMAGE), Some(transfer.size))?),
        ),
        Content::Layout | Content::Manifest => {
            let (text, data) = Outlet::open(&slot, &transfer.hash)?;
            (Some(Source::of(text)), Source::of(data))
        }
    };
    let data = Arc::new(data);
    let membership = sessions.enter(link, true);
    let session = &membership.0;
    let End::Sending(sending) = &session.end else {
        unreachable!("the session was entered as its sender");
    };
    let ids = sending.change(|sender, _| {
        sender.configure(&link.path_rates(), link.stall_s.duration());
        let mut add =
            |key, priority, source| sender.add(key, priority, source, std::thread::current());
        // The text overtakes all data, so that the link has no pause between volumes.
        let text = text.map(|text| add(transfer.text_key(), i64::MAX, text.into()));
        (add(transfer.key(), transfer.priority, data.clone()), text)
    });
    sessions.admit_waiting();
    let outcome = follow(session, sending, ids, &data, args, caller);
    sending.change(|sender, _| {
        ids.1
            .into_iter()
            .chain([ids.0])
            .for_each(|id| sender.queue.remove(id))
    });
    outcome
}

fn follow(
    session: &Session,
    sending: &Sending,
    (id, text): (TransferId, Option<TransferId>),
    source: &Source,
    args: &Move,
    caller: &mut Caller,
) -> Result<Value> {
    let began = Instant::now();
    let mut last_event = (began, sending.sender.lock().tally);
    loop {
        let awaited = {
            let mut sender = sending.sender.lock();
            if let Some(outcome) = own(&sender, id).outcome.clone() {
                sender.measure();
                return outcome.map(|()| result(&sender, id, began));
            }
            let both = || text.into_iter().chain([id]).map(|id| own(&sender, id));
            both()
                .filter_map(|one| one.outcome.clone())
                .collect::<Result<()>>()?;
            let alive = both().filter_map(|one| alive_at(&sender, one));
            let stall = args.link.stall_s.duration();
            if alive.fold(began, Instant::max).elapsed() > stall {
                let heard = both()
                    .filter_map(|one| one.heard)
                    .any(|at| at.elapsed() < stall / 2);
                return Err(session.stalled(&args.link, sender.connections(), heard));
            }
            own(&sender, id).awaited()
        };
        if let (Some((wanted, queued)), Some(outlet)) = (&awaited, &source.outlet) {
            let ready = outlet.ready(wanted, *queued, &|| caller.call.check())?;
            sending.change(|sender, now| sender.queue.supply(now, id, &ready));
        }
        caller.progress(|| {
            let sender = sending.sender.lock();
            let (then, before) = std::mem::replace(&mut last_event, (Instant::now(), sender.tally));
            let delivered = sender.tally.delivered - before.delivered;
            json!({
                "bytes": own(&sender, id).bytes(),
                "total": source.cut.travelling_size(),
                "rate_bps": (delivered * 8.0 / then.elapsed().as_secs_f64().max(1.0)) as u64,
                "connections": sender.connections(),
                "rtt_ms": rtt_ms(&sender),
                "bottleneck": sender.tally.bottleneck_since(&before),
            })
        });
        caller.pause(awaited.is_some())?;
    }
}

fn own(sender: &Sender, id: TransferId) -> &Outgoing {
    sender
        .queue
        .get(id)
        .expect("only its own call removes a transfer")
}

/// A transfer that is queued behind others, awaits its data or is being synced lives while the receiver answers.
fn alive_at(sender: &Sender, transfer: &Outgoing) -> Option<Instant> {
    let excused = if transfer.is_idle() {
        transfer.heard
    } else {
        transfer.heard.min(sender.progressed)
    };
    transfer.progressed.max(excused)
}

fn result(sender: &Sender, id: TransferId, began: Instant) -> Value {
    let transfer = own(sender, id);
    let before = transfer.first_sent.unwrap_or(sender.tally);
    json!({
        "sent_bytes": transfer.sent_bytes,
        "seconds": began.elapsed().as_secs_f64(),
        "rtt_ms": rtt_ms(sender),
        "connections": sender.connections(),
        "retransmitted": sender.tally.retransmitted_since(&before),
        "bottleneck": sender.tally.bottleneck_since(&before),
    })
}

fn rtt_ms(sender: &Sender) -> f64 {
    sender.rtt().unwrap_or_default().as_micros() as f64 / 1e3
}
