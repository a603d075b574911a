//! `records_amend`: a volume's receipts get the evidence and the moves that the catalog knows now.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::audit::reader::Reader;
use crate::audit::receipt::{self, Claim, Intact, evidence_for};
use crate::error::{Code, Error, Result};
use crate::protocol::Call;
use crate::protocol::paths::Name;
use crate::store::damage::Flaw;
use crate::store::layout::receipts_directory;
use crate::store::receipts::Receipts;
use crate::store::receipts::excerpts::closed_since;
use crate::store::receipts::receipt::Fates;
use crate::store::settings::Store;
use crate::volume::key::Key;
use crate::volume::manifest::Manifest;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    store: Store,
    source: Name,
    volume: Name,
    files: Vec<Claim>,
    /// The keys that have moved, each with its new key.
    moved: Vec<(Key, Key)>,
}

#[derive(Serialize)]
pub struct Amended {
    /// False if a receipt could not be read this time.
    complete: bool,
}

pub fn amend(args: Args, call: &Call) -> Result<Amended> {
    let (store, check) = (&args.store, &|| call.check());
    let receipts = Receipts::lock(store, &args.source, check, call)?;
    let new_keys = HashMap::<_, _>::from_iter(args.moved);
    let change = |fates: &mut Fates, manifest: &Manifest| {
        fates.adopted = evidence_for(manifest, &args.files);
        let files = manifest.files.iter();
        let moved = files.filter_map(|f| Some((f.id, new_keys.get(&f.key)?.clone())));
        fates.moved = moved.collect();
    };
    let complete = revise_readable(store, &receipts, (&args.source, &args.volume), change, call)?;
    Ok(Amended { complete })
}

/// Changes what a volume's receipts say of its files, and fails if one can't be read.
pub fn revise(
    store: &Store,
    locked: &Receipts,
    (source, volume): (&str, &str),
    change: impl Fn(&mut Fates, &Manifest),
    call: &Call,
) -> Result<()> {
    if revise_readable(store, locked, (source, volume), change, call)? {
        return Ok(());
    }
    let message = format!("the receipt of {volume} can't be read; audit the site");
    Err(Error::permanent(Code::Receipt, message))
}

/// False if one could not be read this time.
fn revise_readable(
    store: &Store,
    locked: &Receipts,
    (source, volume): (&str, &str),
    change: impl Fn(&mut Fates, &Manifest),
    call: &Call,
) -> Result<bool> {
    let (access, reader) = (store.access(call)?, Reader::new(store, None, call)?);
    let mut complete = true;
    let own = locked.names().filter(|name| name.volume == volume);
    let own = Vec::from_iter(own.map(|name| name.text.as_str()));
    for (name, found) in own.iter().zip(receipt::read(&reader, source, &own)?) {
        let (mut summary, sealed) = match found {
            Ok(Intact { summary, sealed }) => (summary, sealed),
            // The audit reports a damaged one, and its repair writes it from the catalog.
            Err(damage) => {
                complete &= damage.flaw != Flaw::Unreadable;
                continue;
            }
        };
        let before = summary.fates.clone();
        change(&mut summary.fates, &sealed.manifest);
        if summary.fates == before {
            continue;
        }
        let mut modes = Vec::from_iter(sealed.manifest.files.iter().map(|file| file.mode));
        if let Some(top) = store.directory() {
            let path = receipts_directory(source) + name;
            let closed = closed_since(top, &path, &sealed.manifest, access)?;
            (modes.iter_mut().zip(closed)).for_each(|(mode, closed)| *mode &= !closed);
        }
        let sealed = (&sealed.manifest, &sealed.text[..]);
        locked.put(name, &summary, sealed, modes, access)?;
    }
    Ok(complete)
}
