//! Which revisions a store holds and where, by its receipts. `find` asks that for a shot.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::{Deserialize, Serialize};

use super::receipts::Receipts;
use super::settings::{Format, Store};
use super::volumes::image_path;
use crate::beneath::Beneath;
use crate::error::{Error, Result};
use crate::key::Key;
use crate::paths::Name;
use crate::protocol::{Call, Check};
use crate::source::kind_of;
use crate::volume::entry::Entry;
use crate::volume::manifest::{FileKind, Revision};
use crate::volume::names;

/// A revision in a store.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Held {
    /// In a store of volumes, its offset is that in the image.
    pub file: Revision,
    /// Of its image or of itself, below `<store>/<source>/`. None if it follows from the key.
    pub path: Option<Key>,
}

/// Where a directory store has, or would have, a revision.
pub fn stored_path(shown: &mut Beneath, file: &Revision) -> rustix::io::Result<Vec<u8>> {
    if file.kind == FileKind::Directory {
        return Ok(file
            .key
            .strip_suffix(b"/")
            .map(names::path)
            .unwrap_or_default());
    }
    let (plain, clash) = (names::path(&file.key), names::clash_path(&file.key));
    let taken = shown.stat(&plain)?.as_ref().and_then(kind_of) == Some(FileKind::Directory);
    Ok(if taken && shown.stat(&clash)?.is_some() {
        clash
    } else {
        plain
    })
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    store: Store,
    source: Name,
    shot: i64,
}

#[derive(Serialize)]
pub struct Found {
    files: Vec<Held>,
}

pub fn find(args: Args, call: &Call) -> Result<Found> {
    let (format, check) = (args.store.existing(call)?.store_format, || call.check());
    let receipts = Receipts::list(&args.store, &args.source, &check)?;
    let of_shot = receipts.read(
        |name| name.may_have(args.shot),
        |_, receipt| {
            let (published_at, mut manifest) = (receipt.summary.published_at, receipt.held()?);
            manifest.files.retain(|file| file.shot == Some(args.shot));
            manifest.files.shrink_to_fit();
            Ok((published_at, manifest))
        },
    )?;
    let mut manifests = of_shot.into_iter().collect::<Result<Vec<_>>>()?;
    // Of two copies of one revision, the later was sent to mend the earlier.
    manifests.sort_by(|a, b| (a.0, &a.1.volume).cmp(&(b.0, &b.1.volume)));
    let mut newest = BTreeMap::<Key, Held>::new();
    for (_, manifest) in manifests {
        let image = image_path(manifest.campaign.as_ref(), &manifest.volume);
        let path = (format == Format::Volumes).then(|| Key(image.into()));
        for file in manifest.files {
            let other = newest.get(&file.key);
            if other.is_none_or(|other| other.file.sequence <= file.sequence) {
                let path = path.clone();
                newest.insert(file.key.clone(), Held { file, path });
            }
        }
    }
    let mut files: Vec<_> = newest.into_values().collect();
    // Two catalogs may have given out the same id.
    (1..)
        .zip(&mut files)
        .for_each(|(id, held)| held.file.id = id);
    Ok(Found { files })
}

/// Where the store has `pack`'s entries. Those that no receipt of a store of volumes knows are
/// not returned.
pub fn locate(
    store: &Store,
    format: Format,
    source: &str,
    entries: &[Entry],
    check: Check,
) -> Result<Vec<Held>> {
    let known = |entry: &Entry| {
        entry.blake3.is_some() && (format == Format::Files || entry.volume.is_some())
    };
    if let Some(entry) = entries
        .iter()
        .find(|entry| entry.file.kind != FileKind::Directory && !known(entry))
    {
        return Err(Error::permanent(format!(
            "bad arguments for pack: {:?} needs blake3 and volume to be read from a store",
            entry.file.key
        )));
    }
    if format == Format::Files {
        let held = entries.iter().map(|entry| Held {
            file: entry.file.clone(),
            path: entry.path.clone(),
        });
        return Ok(held.collect());
    }

    let volumes: HashSet<&str> = entries.iter().flat_map(|e| e.volume.as_deref()).collect();
    let by_key: HashMap<_, _> = entries.iter().map(|e| (&e.file.key, e)).collect();
    let found = Receipts::list(store, source, check)?.read(
        |name| volumes.contains(&*name.volume),
        |_, receipt| {
            let (published_at, manifest) = (receipt.summary.published_at, receipt.held()?);
            let image = image_path(manifest.campaign.as_ref(), &manifest.volume);
            let held = manifest.files.iter().filter_map(|stored| {
                let entry = by_key.get(&stored.key)?;
                let (file, offset) = (entry.file.clone(), stored.offset);
                (entry.volume.as_ref() == Some(&manifest.volume)).then(|| Held {
                    file: Revision { offset, ..file },
                    path: Some(Key(image.clone().into())),
                })
            });
            Ok((published_at, held.collect::<Vec<_>>()))
        },
    )?;
    // A damaged receipt costs only its files. Of a volume that was packed anew, the last counts.
    let mut found: Vec<_> = found.into_iter().flatten().collect();
    found.sort_by_key(|(published_at, _)| *published_at);
    let held = found.into_iter().flat_map(|(_, held)| held);
    let by_id: BTreeMap<_, _> = held.map(|held| (held.file.id, held)).collect();
    Ok(by_id.into_values().collect())
}
