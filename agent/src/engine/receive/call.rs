//! `engine_receive`: asks for one image, and makes it durable.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use ring::rand::{SecureRandom, SystemRandom};
use serde_json::{Value, json};

use super::Receiving;
use super::part::Part;
use super::receiver::{Incoming, Progress, TIMELINE_STEP};
use crate::engine::args::Move;
use crate::engine::chunk::{self, Chunks, Hasher, Secret};
use crate::engine::frame::Ticket;
use crate::engine::process::Caller;
use crate::engine::session::{End, Session, Sessions};
use crate::error::{Code, Error, Result};
use crate::spool::Slot;

static NEXT_TICKET: AtomicU64 = AtomicU64::new(0);

pub fn call(sessions: &Sessions, args: &Move, caller: &mut Caller) -> Result<Value> {
    let Move { link, transfer, .. } = args;
    let began = Instant::now();
    // Entered first, so that the connections are made while the file is.
    let membership = sessions.enter(link, false);
    let session = &membership.0;
    let End::Receiving(receiving) = &session.end else {
        unreachable!("the session was entered as its receiver");
    };
    let was_warm = receiving.receiver.lock().connections() > 0;
    sessions.admit_waiting();

    let mut part = None;
    if !transfer.memory {
        let slot = Slot {
            spool: args.spool.clone(),
            volume: transfer.volume.clone(),
            lease: transfer.lease,
        };
        part = Part::open(
            slot.claim(&caller.call)?,
            transfer,
            receiving.backlog.clone(),
        )?;
    }
    let ticket = NEXT_TICKET.fetch_add(1, Ordering::Relaxed);
    let incoming = incoming(args, part.as_ref())?;
    receiving.receiver.lock().add(ticket, incoming);

    let mut outcome = follow(session, receiving, ticket, args, part.as_mut(), caller);
    match part {
        Some(part) if outcome.is_ok() => outcome = part.finish(),
        Some(part) => {
            receiving.receiver.lock().remove(ticket, false);
            part.abandon();
        }
        None => {}
    }
    let mut receiver = receiving.receiver.lock();
    let incoming = receiver.remove(ticket, outcome.is_ok());
    let started = receiver.dialled.filter(|_| !was_warm).unwrap_or(began);
    let progress = incoming
        .map(|incoming| incoming.progress)
        .unwrap_or_default();
    outcome.map(|()| result(receiving, progress, started))
}

fn incoming(args: &Move, part: Option<&Part>) -> Result<Incoming> {
    let transfer = &args.transfer;
    let mut secret = Secret::default();
    SystemRandom::new().fill(&mut secret).map_err(|_| {
        Error::temporary(
            Code::EngineFailed,
            "the kernel gave no random bytes; try again",
        )
    })?;
    let missing = match part {
        Some(part) => part.missing(),
        None if transfer.memory => chunk::missing(transfer.size, &Chunks::new()),
        None => Chunks::new(),
    };
    Ok(Incoming {
        key: transfer.key(),
        size: transfer.size,
        secret,
        hasher: Hasher::new(args.link.encrypt, &secret).into(),
        missing,
        sink: part.map(|part| part.sink.clone()),
        whole: part.is_none() && !transfer.memory,
        owner: std::thread::current(),
        progress: Progress {
            timeline: args.timeline.then(BTreeMap::new),
            ..Progress::default()
        },
    })
}

/// Returns when every chunk has come, and the sender's call is known to be there to hear so.
fn follow(
    session: &Session,
    receiving: &Receiving,
    ticket: Ticket,
    args: &Move,
    mut part: Option<&mut Part>,
    caller: &mut Caller,
) -> Result<()> {
    let (began, stall, total) = (
        Instant::now(),
        args.link.stall_s.duration(),
        args.transfer.size,
    );
    loop {
        let bytes = {
            let receiver = receiving.receiver.lock();
            let Incoming {
                missing, progress, ..
            } = &receiver.incoming[&ticket];
            // A transfer that is queued behind others lives while the sender offers it.
            let alive = progress.moved.max(progress.offered.min(receiver.moved));
            let stalled = alive.unwrap_or(began).max(began).elapsed() > stall;
            if missing.is_empty() && (stalled || progress.moved.or(progress.offered).is_some()) {
                return Ok(());
            } else if stalled {
                let heard = progress.offered.is_some_and(|at| at.elapsed() < stall / 2);
                return Err(session.stalled(&args.link, receiver.connections(), heard));
            }
            total - chunk::bytes(total, missing)
        };
        caller.progress(|| json!({"bytes": bytes, "total": total}));
        part.as_deref_mut().map_or(Ok(()), Part::tend)?;
        caller.pause()?;
    }
}

fn result(receiving: &Receiving, progress: Progress, started: Instant) -> Value {
    let mut result = json!({
        "received_bytes": progress.received_bytes,
        "started_at": receiving.unix_seconds(started),
        "finished_at": receiving.unix_seconds(Instant::now()),
    });
    if let Some(timeline) = progress.timeline {
        let at = |step| receiving.unix_seconds(receiving.epoch.0 + TIMELINE_STEP * step);
        let entry = |(step, bytes)| json!([at(step), bytes]);
        result["timeline"] = timeline.into_iter().map(entry).collect();
    }
    result
}
