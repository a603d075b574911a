//! Which revisions a store holds and where, by its receipts and shot records. `find` asks that
//! for a shot.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::os::beneath::{self, Beneath};
use crate::os::disk;
use crate::os::stat::{FileKind, kind_of};
use crate::protocol::paths::Name;
use crate::protocol::{Call, Check};
use crate::store::layout::image_path;
use crate::store::receipts::Receipts;
use crate::store::settings::{Format, Store};
use crate::store::shots::record::Record;
use crate::store::shots::records::Records;
use crate::store::stored::{Held, stored_path};
use crate::volume::checksum::Evidence;
use crate::volume::entry::Entry;
use crate::volume::key::Key;
use crate::volume::revision::Revision;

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
    /// Those whose files are an exact set.
    folders: Vec<Key>,
    /// Those of which only the size is known to be the source's.
    by_size: BTreeSet<Key>,
}

pub fn find(args: Args, call: &Call) -> Result<Found> {
    let (format, check) = (args.store.existing(call)?.store_format, || call.check());
    let records = Records::of_shots(&args.store, &args.source, [Some(args.shot)], &check)?;
    let records = records.newest().readable().read(|_| true, Ok)?;
    let records = records.into_iter().collect::<Result<Vec<_>>>()?;
    let mut folders = Vec::from_iter(records.iter().map(|record| record.folder.clone()));
    folders.sort();
    // After the records, so that it has the receipts of all that they name.
    let receipts = Receipts::list(&args.store, &args.source, &check)?;
    let of_shot = receipts.read(
        |name| name.may_have(args.shot),
        |_, mut receipt| {
            let hidden = std::mem::take(&mut receipt.summary.fates.hidden);
            let adopted = receipt.summary.fates.adopted.iter();
            let by_size = adopted.filter(|(_, evidence)| *evidence == Evidence::Size);
            let by_size = HashSet::<_>::from_iter(by_size.map(|&(id, _)| id));
            let moved =
                HashMap::<_, _>::from_iter(std::mem::take(&mut receipt.summary.fates.moved));
            let (published_at, mut manifest) = (receipt.summary.published_at, receipt.held()?);
            manifest.files.retain(|file| file.shot == Some(args.shot));
            let files = manifest.files.iter();
            let moves = Vec::from_iter(
                files.filter_map(|f| Some((identity(f), moved.get(&f.id)?.clone()))),
            );
            let evidence = manifest.files.iter();
            let evidence = evidence.map(|file| (identity(file), by_size.contains(&file.id)));
            let evidence = Vec::from_iter(evidence);
            manifest.files.retain(|file| {
                hidden.binary_search(&file.id).is_err()
                    && !folders.iter().any(|folder| file.key.starts_with(folder))
            });
            manifest.files.shrink_to_fit();
            Ok((published_at, manifest, evidence, moves))
        },
    )?;
    let mut manifests = of_shot.into_iter().collect::<Result<Vec<_>>>()?;
    // Of two copies of one revision, the later was sent to fix the earlier.
    manifests.sort_by(|a, b| (a.0, &a.1.volume).cmp(&(b.0, &b.1.volume)));
    let mut newest = BTreeMap::<Key, Held>::new();
    let (mut unproven, mut moved) = (HashMap::new(), HashMap::new());
    for (_, manifest, evidence, moves) in manifests {
        unproven.extend(evidence);
        moved.extend(moves);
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
    let mut files = recorded(&receipts, format, records)?;
    if format == Format::Volumes {
        receipts.find_lenders(newest.values_mut())?;
    }
    files.extend(newest.into_values());
    // A file that has moved within its shot is given once, under its new key.
    let sequences = files
        .iter()
        .map(|Held { file, .. }| (file.key.clone(), file.sequence));
    let sequences = HashMap::<_, _>::from_iter(sequences);
    files.retain(|Held { file, .. }| {
        let successor = moved
            .get(&identity(file))
            .and_then(|key| sequences.get(key));
        successor.is_none_or(|&sequence| sequence <= file.sequence)
    });
    folders.retain(|folder| files.iter().any(|held| held.file.key.starts_with(folder)));
    files.sort_by(|a, b| a.file.key.cmp(&b.file.key));
    let revisions = files.iter().map(|held| &held.file);
    let by_size = revisions.filter(|file| unproven.get(&identity(file)) == Some(&true));
    let by_size = by_size.map(|file| file.key.clone()).collect();
    narrow_modes(&args.store, &args.source, &mut files)?;
    // Two catalogs may have given out the same id.
    (1..)
        .zip(&mut files)
        .for_each(|(id, held)| held.file.id = id);
    Ok(Found {
        files,
        folders,
        by_size,
    })
}

fn identity(file: &Revision) -> (Key, u64, blake3::Hash) {
    (file.key.clone(), file.sequence, file.blake3)
}

/// A receipt has the mode that a file had when it was packed, but the copy follows the source.
/// In S3 it has none, and is private like any object that needs credentials.
fn narrow_modes(store: &Store, source: &str, files: &mut [Held]) -> Result<()> {
    let shown = match store.directory() {
        Some(top) => beneath::enter(disk::open(top)?, source.as_bytes(), None).ok(),
        None => None,
    };
    let mut shown = shown.as_ref().map(Beneath::new);
    for Held { file, path } in files {
        let readers = shown.as_mut().and_then(|shown| {
            let path = match path {
                Some(image) => image.to_vec(),
                None => stored_path(shown, file).ok()?,
            };
            let mut found = shown.stat(&path).ok()??;
            // A symlink is as open as its folder.
            if kind_of(&found) == Some(FileKind::Symlink) {
                found = rustix::fs::fstat(shown.parent(&path).ok()?.0).ok()?;
            }
            Some(found.st_mode & 0o044)
        });
        let readers = readers.unwrap_or(0);
        file.mode &= 0o700 | readers | readers >> 1 | readers >> 2;
    }
    Ok(())
}

/// A file whose image no receipt knows gets no path, and so is missing when it is read.
fn recorded(receipts: &Receipts, format: Format, records: Vec<Record>) -> Result<Vec<Held>> {
    let members = Vec::from_iter(records.into_iter().flat_map(|record| record.files));
    let mut brought = match format {
        Format::Files => Vec::new(),
        Format::Volumes => {
            receipts.entries(members.iter().map(|m| (&m.file, m.volume.as_deref())))?
        }
    }
    .into_iter();
    let held = members
        .into_iter()
        .map(|member| match brought.next().flatten() {
            Some(brought) => brought.held(member.file, format),
            None => Held {
                file: member.file,
                path: None,
            },
        });
    Ok(held.collect())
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
        return Err(Error::bad_request(format!(
            "bad arguments for pack: {:?} needs blake3 and volume to be read from a store",
            entry.file.key
        )));
    }
    let stored = entries.iter().map(|entry| Revision {
        key: entry.stored_as.as_ref().unwrap_or(&entry.file.key).clone(),
        ..entry.file.clone()
    });
    let stored = Vec::from_iter(stored.zip(entries));
    if format == Format::Files {
        let held = stored.into_iter().map(|(file, entry)| Held {
            file,
            path: entry.path.clone(),
        });
        return Ok(held.collect());
    }

    let wanted = stored
        .iter()
        .map(|(file, entry)| (file, entry.volume.as_deref()));
    let brought = Receipts::list(store, source, check)?.entries(wanted)?;
    let found = stored.into_iter().zip(brought);
    let held = found.filter_map(|((file, _), brought)| Some(brought?.held(file, format)));
    Ok(held.collect())
}
