//! `remove_copies`: takes revisions out of the receipts, and deletes what the store shows of them.

use std::collections::HashSet;
use std::io;

use rustix::fs::syncfs;
use serde::Deserialize;

use super::folders::remove_empty;
use crate::audit::files::below;
use crate::audit::image;
use crate::error::{Context, Result};
use crate::os::beneath::Beneath;
use crate::os::disk;
use crate::os::permissions::OWNER;
use crate::os::stat::{FileKind, kind_of};
use crate::protocol::paths::Name;
use crate::protocol::{Call, Check, Done};
use crate::rebuild::amend::revise;
use crate::store::backend::OwnFile;
use crate::store::layout::{OWN, evicted_directory, receipts_directory, shots_directory};
use crate::store::receipts::receipt::Fates;
use crate::store::receipts::{Receipts, excerpts};
use crate::store::settings::{Format, Store};
use crate::store::shots::assembly;
use crate::store::shots::record::{RecordName, folder_hash};
use crate::store::shots::records::Records;
use crate::store::superseded::Superseded;
use crate::volume::key::Key;
use crate::volume::manifest::Manifest;
use crate::volume::names;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    store: Store,
    source: Name,
    campaign: Option<Key>,
    /// Each with the keys that go, or None if the store keeps nothing of it.
    volumes: Vec<(Name, Option<HashSet<Key>>)>,
    /// The folders and numbers of the whole shots that go.
    shots: Vec<(Key, Option<i64>)>,
    /// The revisions of which the store keeps no other: the key, the kind and the sequence.
    files: Vec<(Key, FileKind, u64)>,
    /// Folders that stay even if they are empty.
    staying: Vec<Key>,
}

pub fn remove(args: Args, call: &Call) -> Result<Done> {
    let (store, check) = (&args.store, &|| call.check());
    let format = store.known(call)?.store_format;
    let receipts = Receipts::lock(store, &args.source, check, call)?;
    remove_shots(&args, check)?;
    update_receipts(&args, &receipts, call)?;
    let paths = match format {
        Format::Files => {
            hide_shots(&args, call)?;
            paths_of_files(&args)
        }
        Format::Volumes => whole_volumes(&args)
            .map(|volume| image::path(&args.source, args.campaign.as_ref(), volume))
            .collect(),
    };
    store.backend.remove(&paths, check)?;
    let folder = |key: &Key| below(&args.source, &names::folder_path(key));
    let staying = HashSet::from_iter(args.staying.iter().map(folder));
    for top in [&*args.source, &assembly::directory(&args.source)] {
        remove_empty(store, top, &paths, &staying)?;
    }
    // On a disk that was unmounted meanwhile, all would seem to be gone.
    store.known(call).map(|_| Done {})
}

fn whole_volumes(args: &Args) -> impl Iterator<Item = &str> {
    let whole = args.volumes.iter().filter(|(_, keys)| keys.is_none());
    whole.map(|(volume, _)| &**volume)
}

fn remove_shots(args: &Args, check: Check) -> Result<()> {
    let numbers = args.shots.iter().map(|shot| shot.1);
    let records = Records::of_shots(&args.store, &args.source, numbers, check)?;
    let hashes = HashSet::<_>::from_iter(args.shots.iter().map(|shot| folder_hash(&shot.0)));
    let theirs = |name: &RecordName| hashes.contains(&name.folder_hash);
    remove_records(&args.store, &args.source, &records, theirs, check)
}

pub fn remove_records(
    store: &Store,
    source: &str,
    records: &Records,
    going: impl Fn(&RecordName) -> bool,
    check: Check,
) -> Result<()> {
    let names = records.names().filter(|name| going(name));
    let paths = Vec::from_iter(names.map(|name| records.path(name).into_bytes()));
    store.backend.remove(&paths, check)?;
    remove_empty(store, &shots_directory(source), &paths, &HashSet::new())
}

fn update_receipts(args: &Args, receipts: &Receipts, call: &Call) -> Result<()> {
    let (store, source, check) = (&args.store, &*args.source, &|| call.check());
    for (volume, keys) in &args.volumes {
        let Some(keys) = keys else { continue };
        let change = |fates: &mut Fates, manifest: &Manifest| {
            let going = manifest.files.iter().filter(|f| keys.contains(&f.key));
            for ids in [&mut fates.failed, &mut fates.evicted] {
                ids.extend(going.clone().map(|file| file.id));
                ids.sort_unstable();
                ids.dedup();
            }
        };
        revise(store, receipts, (source, volume), change, call)?;
    }
    // Without its mark, a catalog from a backup would take the volume for lost, and repair it.
    let mut marks = whole_volumes(args).map(|volume| {
        Ok(OwnFile {
            path: evicted_directory(source) + volume,
            text: Vec::new(),
            modes: vec![OWNER],
        })
    });
    (store.backend).write_many(&mut marks, store.access(call)?, check)?;
    let (whole, mut paths) = (HashSet::<_>::from_iter(whole_volumes(args)), Vec::new());
    for name in receipts.names().filter(|n| whole.contains(&*n.volume)) {
        paths.push(receipts_directory(source) + &name.text);
        if !store.in_s3() {
            paths.extend(excerpts::paths(source, &name.text));
            paths.push(format!("{OWN}/released/{}", name.volume));
        }
    }
    let paths = Vec::from_iter(paths.into_iter().map(String::into_bytes));
    store.backend.remove(&paths, check)
}

/// A reader never sees part of a shot, so its folder leaves in one step. `remove_superseded`
/// then deletes its files, and nothing that somebody else has put there.
fn hide_shots(args: &Args, call: &Call) -> Result<()> {
    let (Some(top), check) = (args.store.directory(), &|| call.check()) else {
        return Ok(());
    };
    let (opened, by) = (disk::open(top)?, format!("{}/@evicted", args.source));
    let mut superseded = Superseded::below(&opened, &opened, &by, args.store.access(call)?, check);
    for (folder, _) in &args.shots {
        let (mut root, name) = (Beneath::new(&opened), names::folder_path(folder));
        let path = below(&args.source, &name);
        let found = root.stat(&path).map_err(io::Error::from);
        let moved = found.and_then(|found| match found.as_ref().and_then(kind_of) {
            Some(FileKind::Directory) => superseded.take("replaced", &mut root, &path, &name),
            _ => Ok(()),
        });
        moved.context(|| format!("remove {folder:?}"))?;
    }
    syncfs(&opened).at("sync", top)
}

fn paths_of_files(args: &Args) -> Vec<Vec<u8>> {
    let (store, source, mut paths) = (&args.store, &*args.source, Vec::new());
    for (key, kind, sequence) in &args.files {
        match (kind, store.in_s3()) {
            (FileKind::Directory, true) => {}
            // No key has this path, so it only gets the folder removed if that is empty.
            (FileKind::Directory, false) => {
                let inside = [&names::folder_path(key)[..], b"/%shotrelay%"].concat();
                paths.push(below(source, &inside));
            }
            (_, true) => paths.push(below(source, &store.backend.path_of(source, key))),
            (_, false) => paths.extend([
                below(source, &names::path(key)),
                below(source, &names::clash_path(key)),
                assembly::path_of(source, key, *sequence),
            ]),
        }
    }
    paths
}
