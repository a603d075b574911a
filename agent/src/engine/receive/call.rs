//! `engine_receive`: asks for one volume, and makes it durable.

use std::fs;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use serde_json::{Value, json};

use super::Receiving;
use super::receiver::{Progress, TIMELINE_STEP};
use super::round::{Asking, Round};
use super::sink::Sink;
use super::writers::Writers;
use crate::engine::args::{Content, Move, Transfer};
use crate::engine::process::Caller;
use crate::engine::session::{End, Sessions};
use crate::error::{Code, Context, Error, Kind, Result};
use crate::os::{direct_io, disk};
use crate::spool::{Claim, Slot};
use crate::store::landing;
use crate::transit::ahead;
use crate::transit::cut::{CHUNK, Cut};
use crate::transit::inlet::{Inlet, Subject};
use crate::transit::layout::{self, Layout, Place};
use crate::volume::image::Image;
use crate::volume::manifest::MAX_MANIFEST;
use crate::volume::seal::seal;

pub fn call(sessions: &Sessions, args: &Move, caller: &mut Caller) -> Result<Value> {
    let began = Instant::now();
    // Entered first, so that the connections are made while the files are.
    let membership = sessions.enter(&args.link, false);
    let session = &membership.0;
    let End::Receiving(receiving) = &session.end else {
        unreachable!("the session was entered as its receiver");
    };
    let was_warm = receiving.receiver.lock().connections() > 0;
    sessions.admit_waiting();

    let progress = receive(
        Asking {
            session,
            receiving,
            args,
        },
        caller,
    )?;
    let dialled = receiving.receiver.lock().dialled;
    Ok(result(
        receiving,
        progress,
        dialled.filter(|_| !was_warm).unwrap_or(began),
    ))
}

fn receive(asking: Asking, caller: &mut Caller) -> Result<Progress> {
    let (args, transfer) = (asking.args, &asking.args.transfer);
    let without_disk = |missing, caller: &mut Caller| {
        let cut = || Cut::plain(0, transfer.size);
        let round = asking.ask(transfer.key(), missing, Sink::Pattern(cut()).into());
        round
            .follow(Some(&cut()), caller, || Ok(()))
            .map(|()| round.finish())
    };
    if transfer.content == Content::Generated {
        return without_disk(Some(Cut::plain(0, transfer.size).all()), caller);
    }
    let slot = Slot {
        spool: args.spool.clone(),
        volume: transfer.volume.clone(),
        lease: transfer.lease,
    };
    let claim = &slot.claim(&caller.call)?;
    if has_image(claim, transfer)? {
        return without_disk(None, caller);
    }
    let layout = (transfer.content != Content::Plain).then(|| fetch_layout(asking, claim, caller));
    let layout = layout.transpose()?;
    let (cut, size) = match &layout {
        None => (
            Cut::plain(0, transfer.size),
            direct_io::round_up(transfer.size),
        ),
        Some(layout) => (layout.cut(), layout.manifest.data_end()),
    };
    let subject = Subject {
        slot: claim.directory(),
        name: &transfer.hash,
        cut: cut.into(),
        size,
    };
    if let Some((drafts, layout)) = args.drafts.as_ref().zip(layout) {
        let folder = drafts.make_room(subject.cut.travelling_size())?;
        let adding = ahead::Round::begin(&folder, &layout.manifest.files, &caller.call)?;
        let inlet = subject.open_ahead(&folder, &layout)?;
        let round = fill(asking, &inlet, claim, caller)?;
        inlet.finish()?;
        adding.end(&subject.cut, &inlet.journal, &layout.omitted.reused)?;
        return Ok(round.finish());
    }
    let wish = landing::wish(args.landing.as_ref(), &transfer.volume);
    subject.take_in(&wish, |inlet| {
        let round = fill(asking, inlet, claim, caller)?;
        inlet.finish()?;
        if inlet.place == Place::Spool {
            finish_image(claim, transfer)?;
        }
        Ok(round.finish())
    })
}

/// Whether an earlier call has left the finished image.
fn has_image(claim: &Claim, transfer: &Transfer) -> Result<bool> {
    let path = claim.image();
    let Some(found) = disk::if_found(fs::metadata(&path)).at("read", &path)? else {
        return Ok(false);
    };
    let has_manifest = match blake3::Hash::from_hex(&transfer.hash).map(|h| Image::open(&path, &h))
    {
        _ if transfer.content == Content::Plain => true,
        Ok(Err(error)) if error.kind != Kind::Damaged => return Err(error),
        opened => matches!(opened, Ok(Ok(_))),
    };
    if has_manifest && found.len() == transfer.size {
        // Whoever renamed it may have been killed before this.
        return disk::sync(claim.directory()).map(|()| true);
    }
    disk::remove_file(&path).map(|()| false)
}

/// The caller's hash vouches for it.
fn fetch_layout(asking: Asking, claim: &Claim, caller: &mut Caller) -> Result<Layout> {
    let (slot, transfer) = (claim.directory(), &asking.args.transfer);
    if let Some(layout) = layout::read(slot, &transfer.hash)? {
        return Ok(layout);
    }
    let sink = Arc::new(Sink::Text(Mutex::default()));
    let any = Cut::plain(0, MAX_MANIFEST + CHUNK as u64).all();
    let round = asking.ask(transfer.text_key(), Some(any), sink.clone());
    round.follow(None, caller, || claim.check())?;
    layout::clear(slot)?;
    if let Sink::Text(text) = &*sink {
        layout::write(slot, &text.lock())?;
    }
    round.finish();
    layout::insist(slot, &transfer.hash)
}

/// Asks for what is missing. Only then does it read what earlier calls have written, so that a
/// link that often breaks still makes progress.
fn fill<'a>(
    asking: Asking<'a>,
    inlet: &Arc<Inlet>,
    claim: &Claim,
    caller: &mut Caller,
) -> Result<Round<'a>> {
    let (cut, mut earlier) = (&inlet.draft.cut, inlet.earlier()?);
    let mut missing = cut.travelling();
    earlier.iter().for_each(|run| missing.remove(run.clone()));
    loop {
        let writers = Arc::new(Writers::new(
            inlet.clone(),
            asking.receiving.backlog.clone(),
        ));
        let sink = Sink::Disk(writers.clone()).into();
        let round = asking.ask(asking.args.transfer.key(), Some(missing.clone()), sink);
        let followed = round.follow(Some(cut), caller, || {
            claim.check().and_then(|()| writers.nudge())
        });
        let written = writers.close();
        if followed.and(written)? != missing {
            let message = "the transfer ended with chunks unwritten; try again";
            return Err(Error::temporary(Code::EngineFailed, message));
        }
        missing = inlet.find_damaged(&std::mem::take(&mut earlier), &|| claim.check())?;
        if missing.is_empty() {
            return Ok(round);
        }
    }
}

/// A volume that is not sealed yet stays a draft, and `publish` completes it.
fn finish_image(claim: &Claim, transfer: &Transfer) -> Result<()> {
    let (part, image) = (claim.part(), claim.image());
    match transfer.content {
        Content::Plain => {
            let trimmed = direct_io::create(&part).and_then(|file| file.set_len(transfer.size));
            trimmed.at("truncate", &part).and_then(|()| claim.finish())
        }
        Content::Manifest => {
            let manifest = layout::insist(claim.directory(), &transfer.hash)?.manifest;
            let text = manifest.to_bytes()?;
            seal(&[], (&manifest, &text), (&part, &image), &|| claim.check())
        }
        Content::Layout | Content::Generated => Ok(()),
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
