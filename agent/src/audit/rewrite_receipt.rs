//! `audit_receipt`: writes a volume's receipt again, from its image or from the catalog.

use std::collections::HashMap;

use blake3::Hash;
use serde::Deserialize;

use super::image;
use super::reader::Reader;
use super::receipt::{self, Claim, Sealed, evidence_for};
use crate::error::Result;
use crate::os::disk;
use crate::protocol::paths::Name;
use crate::protocol::{Call, Done};
use crate::store::backend::OwnFile;
use crate::store::damage::Flaw;
use crate::store::layout::{OWN, receipts_directory};
use crate::store::receipts::Receipts;
use crate::store::receipts::receipt::{Fates, ReceiptName};
use crate::store::settings::{Format, Store};
use crate::volume::hex_hash;
use crate::volume::key::Key;
use crate::volume::manifest::{Manifest, format_for};
use crate::volume::revision::Revision;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    store: Store,
    source: Name,
    source_url: String,
    campaign: Option<Key>,
    volume: Name,
    #[serde(with = "hex_hash")]
    manifest_hash: Hash,
    files: Vec<Revision>,
    fates: Fates,
}

pub fn receipt(args: Args, call: &Call) -> Result<Done> {
    let (store, check) = (&args.store, &|| call.check());
    let (format, access) = (store.known(call)?.store_format, store.access(call)?);
    let reader = Reader::new(store, None, call)?;
    let mut manifest = Manifest {
        format: format_for(&args.files),
        volume: args.volume.clone(),
        source: args.source.clone(),
        source_url: args.source_url,
        campaign: args.campaign,
        files: args.files,
    };
    manifest.check_limits()?;
    let (text, mut fates) = (manifest.to_bytes()?, args.fates);
    let mut sealed = Sealed { manifest, text };
    if format == Format::Volumes && blake3::hash(&sealed.text) != args.manifest_hash {
        let path = image::path(
            &args.source,
            sealed.manifest.campaign.as_ref(),
            &args.volume,
        );
        match image::manifest_in(&reader, path, &args.manifest_hash)? {
            Ok(inside) => {
                renumber(&mut fates, &sealed.manifest, &inside.manifest);
                sealed = inside;
            }
            // The offsets are lost with the image, so the receipt promises nothing.
            Err(damage) => {
                damage.proven()?;
                fates.failed = sealed.manifest.files.iter().map(|file| file.id).collect();
            }
        }
    }

    let lock = Receipts::lock(store, &args.source, check, call)?;
    let names = receipt::names(&reader, &args.source)?;
    let own = names.iter().filter(|name| name.volume == *args.volume);
    let own = Vec::from_iter(own.map(|name| name.text.as_str()));
    let directory = receipts_directory(&args.source);
    let mut damaged = Vec::new();
    for (name, found) in own.iter().zip(receipt::read(&reader, &args.source, &own)?) {
        if found.is_err_and(|damage| damage.flaw != Flaw::Unreadable) {
            let path = format!("{directory}{name}");
            let (source, volume, round) = (&args.source, &args.volume, &disk::random_id()?[..8]);
            let kept = format!("{OWN}/superseded/{source}/{volume}/receipt-{round}.jsonl");
            if !store.backend.set_aside(&path, &kept, access, check)? {
                damaged.push(path);
            }
        }
    }
    // Those that were just moved must not be opened again.
    let receipts = Receipts::list(store, &args.source, check)?;
    receipts.write((&sealed.manifest, &sealed.text), format, fates, access)?;
    // A damaged one that could not be removed, and has another name, becomes a copy of the new one.
    let written = directory + &ReceiptName::text(&sealed.manifest, &blake3::hash(&sealed.text));
    for path in damaged.into_iter().filter(|path| *path != written) {
        let text = store
            .backend
            .read_small(&written, check)?
            .unwrap_or_default();
        let modes = sealed.manifest.files.iter().map(|file| file.mode).collect();
        store
            .backend
            .write_own(&OwnFile { path, text, modes }, access, check)?;
    }
    drop(lock);
    Ok(Done {})
}

/// A catalog that was rebuilt has other ids than the manifest.
fn renumber(fates: &mut Fates, from: &Manifest, to: &Manifest) {
    let new: HashMap<_, _> = to.files.iter().map(|file| (&file.key, file.id)).collect();
    let pairs = from.files.iter();
    let new: HashMap<_, _> = pairs
        .filter_map(|file| Some((file.id, *new.get(&file.key)?)))
        .collect();
    for ids in [&mut fates.failed, &mut fates.evicted, &mut fates.hidden] {
        *ids = ids.iter().filter_map(|id| new.get(id).copied()).collect();
        ids.sort_unstable();
    }
    let moved = fates
        .moved
        .drain(..)
        .filter_map(|(id, key)| Some((*new.get(&id)?, key)));
    fates.moved = moved.collect();
    let evidence = HashMap::<_, _>::from_iter(fates.adopted.iter().copied());
    let claim = |f: &Revision| Claim(f.key.clone(), f.blake3, evidence.get(&f.id).copied());
    fates.adopted = evidence_for(to, &Vec::from_iter(from.files.iter().map(claim)));
}
