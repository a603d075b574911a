//! `audit_receipt`: writes a volume's receipt anew, from its image or from the catalog.

use std::collections::HashMap;

use blake3::Hash;
use rustix::fs::syncfs;
use serde::Deserialize;

use super::reader::Shelf;
use super::receipt::{self, Sealed};
use super::{Flaw, image};
use crate::error::{Context, Result};
use crate::os::beneath::Beneath;
use crate::os::disk;
use crate::os::permissions::Access;
use crate::protocol::paths::Name;
use crate::protocol::{Call, Done};
use crate::spool::read_rate::Throttle;
use crate::store::receipts::Receipts;
use crate::store::receipts::receipt::{Fates, ReceiptName};
use crate::store::settings::Format;
use crate::store::{OWN, Place, Store, receipts_directory};
use crate::volume::key::Key;
use crate::volume::manifest::{FORMAT, Manifest, Revision, hex_hash};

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
    let shelf = Shelf::new(store, Throttle::open(None)?, call);
    let mut manifest = Manifest {
        format: FORMAT,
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
        match image::manifest_in(&shelf, path, &args.manifest_hash)? {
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

    let turn = Receipts::lock(store, &args.source, check, call)?;
    let names = receipt::names(&shelf, &args.source)?;
    let own = names.iter().filter(|name| name.volume == *args.volume);
    let own = Vec::from_iter(own.map(|name| name.text.as_str()));
    let directory = receipts_directory(&args.source);
    let mut damaged = Vec::new();
    for (name, found) in own.iter().zip(receipt::read(&shelf, &args.source, &own)?) {
        if found.is_err_and(|damage| damage.flaw != Flaw::Unreadable) {
            let path = format!("{directory}{name}");
            let (source, volume, round) = (&args.source, &args.volume, &disk::random_id()?[..8]);
            let kept = format!("{OWN}/superseded/{source}/{volume}/receipt-{round}.jsonl");
            set_aside(&shelf, &path, &kept, access)?;
            damaged.push(path);
        }
    }
    // Those that were just moved must not be opened again.
    let receipts = Receipts::list(store, &args.source, check)?;
    receipts.write((&sealed.manifest, &sealed.text), format, fates, access)?;
    if let Place::S3(bucket) = &store.place {
        // Nothing can be removed there, so a damaged one of another name becomes a copy.
        let name = ReceiptName::text(&sealed.manifest, &blake3::hash(&sealed.text));
        let (client, written) = (bucket.client(check), format!("{directory}{name}"));
        for path in damaged.iter().filter(|&path| *path != written) {
            client.write_small(path, &client.read_small(&written)?.unwrap_or_default())?;
        }
    }
    drop(turn);
    Ok(Done {})
}

/// A catalog that was rebuilt has other ids than the manifest.
fn renumber(fates: &mut Fates, from: &Manifest, to: &Manifest) {
    let new: HashMap<_, _> = to.files.iter().map(|file| (&file.key, file.id)).collect();
    let pairs = from.files.iter();
    let new: HashMap<_, _> = pairs
        .filter_map(|file| Some((file.id, *new.get(&file.key)?)))
        .collect();
    for ids in [&mut fates.failed, &mut fates.hidden] {
        *ids = ids.iter().filter_map(|id| new.get(id).copied()).collect();
        ids.sort_unstable();
    }
}

fn set_aside(shelf: &Shelf, path: &str, kept: &str, access: Access) -> Result<()> {
    match &shelf.store.place {
        Place::Directory(top) => {
            let store = disk::open(top)?;
            let (mut from, mut to) = (Beneath::new(&store), Beneath::own(&store, access));
            let moved = from.rename(path.as_bytes(), &mut to, kept.as_bytes());
            moved.at("supersede", &top.join(path))?;
            syncfs(&store).at("sync", top)
        }
        Place::S3(bucket) => {
            let check = || shelf.call.check();
            let client = bucket.client(&check);
            client.write_small(kept, &client.read_small(path)?.unwrap_or_default())
        }
    }
}
