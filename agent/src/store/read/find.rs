//! Which revisions a store holds and where, by its receipts and shot records. `find` asks that
//! for a selection.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::atomic::{AtomicUsize, Ordering};

use serde::{Deserialize, Serialize};

use super::as_of;
use super::selection::Selection;
use crate::error::{Error, Result};
use crate::os::beneath::{self, Beneath};
use crate::os::disk;
use crate::os::stat::{FileKind, kind_of};
use crate::protocol::paths::Name;
use crate::protocol::{Call, Check};
use crate::store::layout::image_path;
use crate::store::receipts::Receipts;
use crate::store::receipts::receipt::Receipt;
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
    selection: Selection,
    /// In microseconds since 1970.
    as_of: Option<i64>,
    /// If more files than this match, only their `shots` are returned.
    most: Option<usize>,
}

#[derive(Default, Serialize)]
pub struct Found {
    files: Vec<Held>,
    /// Those whose files are an exact set.
    folders: Vec<Key>,
    /// Those of which only the size is known to be the source's.
    by_size: BTreeSet<Key>,
    /// Those in which any file matches.
    campaigns: BTreeSet<Key>,
    /// Each with about how many files it has.
    shots: Vec<(Option<i64>, usize)>,
}

/// What one receipt has of the selection.
#[derive(Default)]
struct Listed {
    /// Of two copies of one revision, the later was sent to fix the earlier.
    order: (u64, String),
    image: Key,
    campaign: Option<Key>,
    /// Those that count without a shot record.
    files: Vec<Revision>,
    by_size: Vec<(Identity, bool)>,
    moved: Vec<(Identity, Key)>,
    shots: BTreeMap<Option<i64>, usize>,
}

type Identity = (Key, u64, blake3::Hash);

pub fn find(args: Args, call: &Call) -> Result<Found> {
    let (known, check) = (args.store.existing(call)?, &|| call.check());
    let (format, renumbered) = (known.store_format, known.renumbered.get(&*args.source));
    // Before the receipts, so that those have all that the records name.
    let records = match args.selection.few_shots() {
        Some(shots) => Records::of_shots(
            &args.store,
            &args.source,
            shots.into_iter().map(Some),
            check,
        ),
        None => Records::list(&args.store, &args.source, check),
    }?;
    let receipts = Receipts::list(&args.store, &args.source, check)?;
    let count = AtomicUsize::new(0);
    let selection = &args.selection;
    let all_are_folders = selection.few_shots().is_some_and(|shots| {
        let recorded = HashSet::<_>::from_iter(records.names().filter_map(|name| name.shot));
        shots.iter().all(|shot| recorded.contains(shot))
    });
    let listed = receipts.read(
        |name| {
            let (first, last) = name.shots();
            // A receipt's name has only the shots that its files were packed with.
            let is_outdated = first > last || selection.mixed || renumbered >= Some(&name.highest);
            let may_gain = selection.has_numbering() && is_outdated;
            selection.has_shot(None)
                || selection.meets(first, last)
                || (may_gain && !all_are_folders)
        },
        |_, receipt| list(&args, receipt, &count),
    )?;
    let mut listed = listed.into_iter().collect::<Result<Vec<_>>>()?;
    let mut shots = BTreeMap::<_, usize>::new();
    for (&shot, files) in listed.iter().flat_map(|one| &one.shots) {
        *shots.entry(shot).or_default() += files;
    }
    if args.most.is_some_and(|most| count.into_inner() > most) {
        let shots = shots.into_iter().collect();
        return Ok(Found {
            shots,
            ..Found::default()
        });
    }

    let campaigns = BTreeSet::from_iter(listed.iter().filter_map(|one| one.campaign.clone()));
    listed.sort_by(|a, b| a.order.cmp(&b.order));
    let (mut unproven, mut moved) = (HashMap::new(), HashMap::new());
    let mut versions = BTreeMap::<Key, Vec<Held>>::new();
    for one in listed {
        unproven.extend(one.by_size);
        moved.extend(one.moved);
        for file in one.files {
            let path = (format == Format::Volumes).then(|| one.image.clone());
            versions
                .entry(file.key.clone())
                .or_default()
                .push(Held { file, path });
        }
    }
    let (mut records, governed) = choose_records(&args, records, &shots)?;
    let mut folders = Vec::new();
    for record in &mut records {
        let whole = record.files.len();
        // The receipts tell the campaign.
        (record.files).retain(|m| args.selection.has(&m.file));
        let is_listed = record
            .files
            .iter()
            .any(|m| unproven.contains_key(&identity(&m.file)));
        record
            .files
            .retain(|_| is_listed || args.selection.has_campaign(None));
        folders.extend((record.files.len() == whole).then(|| record.folder.clone()));
    }
    versions.retain(|key, _| !key.folders().any(|folder| governed.contains(folder)));
    let new_names = HashSet::<_>::from_iter(moved.values());
    let mut loose = Vec::from_iter(versions.into_iter().filter_map(|(key, mut versions)| {
        versions.sort_by_key(|held| held.file.sequence);
        let Some(moment) = args.as_of else {
            return versions.pop();
        };
        // A file keeps its mtime when it moves.
        let mtime = |file: &Revision| {
            if new_names.contains(&key) {
                i64::MAX
            } else {
                file.mtime_ns
            }
        };
        as_of::choose(
            versions
                .into_iter()
                .map(|h| (h.file.sequence, mtime(&h.file), h)),
            moment,
        )
    }));
    let mut files = recorded(&receipts, format, records)?;
    if format == Format::Volumes {
        receipts.find_lenders(loose.iter_mut())?;
    }
    files.extend(loose);
    // A file that has moved within its shot is given once, under its new key.
    let successors = files
        .iter()
        .map(|Held { file, .. }| (file.key.clone(), (file.sequence, file.shot)));
    let successors = HashMap::<_, _>::from_iter(successors);
    files.retain(|Held { file, .. }| {
        let successor = moved
            .get(&identity(file))
            .and_then(|key| successors.get(key));
        successor.is_none_or(|&(sequence, shot)| sequence <= file.sequence || shot != file.shot)
    });
    let with_files = HashSet::<_>::from_iter(files.iter().flat_map(|held| held.file.key.folders()));
    folders.retain(|folder| with_files.contains(&folder[..]));
    folders.sort();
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
        campaigns,
        shots: Vec::new(),
    })
}

/// Once `count` is above `most`, only the shots are listed.
fn list(args: &Args, receipt: Receipt, count: &AtomicUsize) -> Result<Listed> {
    let (fates, published_at) = (receipt.summary.fates.clone(), receipt.summary.published_at);
    let mut manifest = receipt.held()?;
    let in_campaign = args.selection.has_campaign(manifest.campaign.as_ref());
    (manifest.files.iter_mut()).for_each(|file| args.selection.number(file));
    (manifest.files).retain(|file| in_campaign && args.selection.has(file));
    let mut listed = Listed {
        order: (published_at, manifest.volume.to_string()),
        image: Key(image_path(manifest.campaign.as_ref(), &manifest.volume).into()),
        campaign: (manifest.campaign.clone()).filter(|_| !manifest.files.is_empty()),
        ..Listed::default()
    };
    for file in &manifest.files {
        *listed.shots.entry(file.shot).or_default() += 1;
    }
    let so_far = count.fetch_add(manifest.files.len(), Ordering::Relaxed) + manifest.files.len();
    if args.most.is_some_and(|most| so_far > most) {
        return Ok(listed);
    }
    let by_size = fates
        .adopted
        .iter()
        .filter(|(_, how)| *how == Evidence::Size);
    let by_size = HashSet::<_>::from_iter(by_size.map(|&(id, _)| id));
    let (late, moved) = (
        HashSet::<_>::from_iter(fates.late),
        HashMap::<_, _>::from_iter(fates.moved),
    );
    for file in manifest.files {
        listed
            .by_size
            .push((identity(&file), by_size.contains(&file.id)));
        (listed.moved).extend(
            moved
                .get(&file.id)
                .map(|key| (identity(&file), key.clone())),
        );
        let is_hidden = fates.hidden.binary_search(&file.id).is_ok();
        if !is_hidden && (args.as_of.is_some() || !late.contains(&file.id)) {
            listed.files.push(file);
        }
    }
    Ok(listed)
}

/// One record for each folder of the selected shots, and all the folders that have any.
fn choose_records(
    args: &Args,
    records: Records,
    listed: &BTreeMap<Option<i64>, usize>,
) -> Result<(Vec<Record>, HashSet<Vec<u8>>)> {
    let records = match args.as_of {
        Some(_) => records.readable(),
        None => records.newest().readable(),
    };
    // A shot that is asked for by its number may have lost its receipts.
    let is_asked = |shot| !args.selection.has_shot(None) && args.selection.has_shot(shot);
    let read = records.read(
        |name| listed.contains_key(&name.shot) || is_asked(name.shot),
        Ok,
    )?;
    let mut by_folder = HashMap::<_, Vec<_>>::new();
    for record in read {
        let record = record?;
        let mtime = record.files.iter().map(|m| m.file.mtime_ns).max();
        let version = (record.sequence, mtime.unwrap_or(i64::MAX), record);
        by_folder
            .entry(version.2.folder.to_vec())
            .or_default()
            .push(version);
    }
    let governed = by_folder.keys().cloned().collect();
    let chosen = by_folder
        .into_values()
        .filter_map(|versions| as_of::choose(versions, args.as_of.unwrap_or(i64::MAX)));
    Ok((chosen.collect(), governed))
}

fn identity(file: &Revision) -> Identity {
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
