//! `engine_send`: queues one image, and follows it to the end.

use std::time::Instant;

use serde_json::{Value, json};

use super::Sending;
use super::queue::{Outgoing, TransferId};
use super::sender::Sender;
use super::source::Source;
use crate::engine::args::Move;
use crate::engine::process::Caller;
use crate::engine::session::{End, Session, Sessions};
use crate::error::Result;
use crate::spool::IMAGE;

pub fn call(sessions: &Sessions, args: &Move, caller: &mut Caller) -> Result<Value> {
    let Move { link, transfer, .. } = args;
    let source = if transfer.memory {
        Source::generated(transfer.size, link.encrypt)?
    } else {
        let image = args.spool.join(&transfer.volume).join(IMAGE);
        Source::image(&image, transfer.size, link.encrypt)?
    };
    let membership = sessions.enter(link, true);
    let session = &membership.0;
    let End::Sending(sending) = &session.end else {
        unreachable!("the session was entered as its sender");
    };
    let id = sending.change(|sender, _| {
        sender.configure(&link.path_rates(), link.stall_s.duration());
        sender.add(
            transfer.key(),
            transfer.priority,
            source,
            std::thread::current(),
        )
    });
    sessions.admit_waiting();
    let outcome = follow(session, sending, id, args, caller);
    sending.change(|sender, _| sender.queue.remove(id));
    outcome
}

fn follow(
    session: &Session,
    sending: &Sending,
    id: TransferId,
    args: &Move,
    caller: &mut Caller,
) -> Result<Value> {
    let began = Instant::now();
    let mut last_event = (began, sending.sender.lock().tally);
    loop {
        {
            let mut sender = sending.sender.lock();
            if let Some(outcome) = own(&sender, id).outcome.clone() {
                sender.measure();
                return outcome.map(|()| result(&sender, id, began));
            }
            let (transfer, stall) = (own(&sender, id), args.link.stall_s.duration());
            if alive_at(&sender, transfer)
                .unwrap_or(began)
                .max(began)
                .elapsed()
                > stall
            {
                let heard = transfer
                    .heard
                    .is_some_and(|heard| heard.elapsed() < stall / 2);
                return Err(session.stalled(&args.link, sender.connections(), heard));
            }
        }
        caller.progress(|| {
            let sender = sending.sender.lock();
            let (then, before) = std::mem::replace(&mut last_event, (Instant::now(), sender.tally));
            let delivered = sender.tally.delivered - before.delivered;
            json!({
                "bytes": own(&sender, id).bytes(),
                "total": args.transfer.size,
                "rate_bps": (delivered * 8.0 / then.elapsed().as_secs_f64().max(1.0)) as u64,
                "connections": sender.connections(),
                "rtt_ms": rtt_ms(&sender),
                "bottleneck": sender.tally.bottleneck_since(&before),
            })
        });
        caller.pause()?;
    }
}

fn own(sender: &Sender, id: TransferId) -> &Outgoing {
    sender
        .queue
        .get(id)
        .expect("only its own call removes a transfer")
}

/// A transfer that is queued behind others, or being synced, lives while the receiver answers.
fn alive_at(sender: &Sender, transfer: &Outgoing) -> Option<Instant> {
    let excused = if transfer.is_syncing() {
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
