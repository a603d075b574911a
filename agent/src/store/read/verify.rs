//! Reads revisions where a store has them, only to see that they are right.

use std::collections::HashSet;
use std::io::{BufRead, Read};
use std::path::Path;

use blake3::Hasher;
use rustix::fs::OFlags;
use rustix::io::Errno;
use serde::Deserialize;

use super::find::locate;
use super::{Read as Unread, find_in, from_s3};
use crate::error::{Code, Result};
use crate::os::beneath::Beneath;
use crate::os::direct_io::{BATCH, Buffer};
use crate::os::stat::FileKind;
use crate::os::uncached::Uncached;
use crate::os::{disk, parallel};
use crate::protocol::paths::Name;
use crate::protocol::{Call, Check, Failed};
use crate::store::backend::Storage;
use crate::store::damage::DAMAGED;
use crate::store::receipts::Receipts;
use crate::store::settings::{Format, Store};
use crate::store::stored::{Held, alike, hash_at};
use crate::volume::entry::Entry;
use crate::volume::input::not_stored;
use crate::volume::manifest::Manifest;
use crate::volume::revision::Revision;

/// Is told of the bytes that were read, and may wait or stop the work.
pub type Pay<'a> = &'a (dyn Fn(u64) -> Result<()> + Sync);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    store: Store,
    source: Name,
    files: Vec<Entry>,
}

/// `verify`: returns those that the store lacks.
pub fn verify(mut args: Args, call: &Call) -> Result<Unread> {
    let (store, source, check) = (&args.store, &*args.source, &|| call.check());
    let format = store.known(call)?.store_format;
    args.files
        .retain(|entry| entry.file.kind != FileKind::Directory);
    for entry in &mut args.files {
        entry.file.blake3 = entry.blake3.unwrap_or(entry.file.blake3);
    }
    let held = locate(store, format, source, &args.files, check)?;
    let advance = call.meter(held.iter().map(|held| held.file.size).sum());
    let pay = &|bytes| {
        advance(bytes);
        Ok(())
    };
    let mut left_out = match (store.directory(), format) {
        (Some(top), Format::Files) => lacking_files(top, source, (&args.files, &held), pay, check)?,
        _ => lacking(store, source, format, &held, pay, check)?,
    };
    let found = HashSet::<_>::from_iter(held.iter().map(|held| held.file.id));
    let nowhere = args.files.iter().filter(|e| !found.contains(&e.file.id));
    left_out.extend(nowhere.map(|entry| not_stored(&entry.file)));
    store.known(call).map(|_| Unread { left_out })
}

fn lacking_files(
    top: &Path,
    source: &str,
    (entries, held): (&[Entry], &[Held]),
    pay: Pay,
    check: Check,
) -> Result<Vec<Failed>> {
    let (store, locations) = find_in(top, source, Format::Files, (entries, held), check)?;
    let judge = |root: &mut Beneath, Held { file, .. }: &Held| {
        let Some(Ok(location)) = locations.get(&file.id) else {
            return Ok(Some(not_stored(file)));
        };
        let read = root
            .stat(&location.path)
            .map_err(Into::into)
            .and_then(|stat| {
                let stat = stat.filter(|stat| alike(stat, file));
                let hash = stat.map(|stat| hash_at(root, &location.path, &stat, check));
                hash.transpose()
            });
        check().and_then(|()| pay(file.size))?;
        Ok(match read {
            Ok(Some(hash)) if hash == Some(file.blake3) => None,
            Ok(Some(_)) => Some(Failed::new(file.id, Code::Checksum, DAMAGED)),
            Ok(None) => Some(not_stored(file)),
            Err(error) => Some(Failed::new(file.id, Code::Unreadable, error.to_string())),
        })
    };
    let found = parallel::map(held, || Beneath::new(&store), judge)?;
    Ok(found.into_iter().flatten().collect())
}

/// Those whose bytes the store lacks. In a directory, this is only for images.
pub fn lacking(
    store: &Store,
    source: &str,
    format: Format,
    held: &[Held],
    pay: Pay,
    check: Check,
) -> Result<Vec<Failed>> {
    if held.is_empty() {
        return Ok(Vec::new());
    }
    let top = match store.backend.storage() {
        Storage::Directory(top) => disk::open(top)?,
        Storage::S3(bucket) => {
            let count = &|_: &Revision, _, bytes: &[u8]| pay(bytes.len() as u64);
            return from_s3::fetch((store, bucket), source, format, held, count, check);
        }
    };
    let start = || (Beneath::new(&top), Buffer::new(BATCH));
    let found = parallel::map(held, start, |(top, buffer), held| {
        let (file, path) = (&held.file, from_s3::path_of(store, source, held, format));
        let image = match top.open(path.as_bytes(), OFlags::RDONLY) {
            Ok(image) => image,
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => return Ok(Some(not_stored(file))),
            Err(error) => {
                let reason = format!("cannot open {path}: {error}");
                return Ok(Some(Failed::new(file.id, Code::Unreadable, reason)));
            }
        };
        let mut bytes =
            Uncached::part(image, file.offset..file.offset + file.size, buffer).take(file.size);
        let mut hasher = Hasher::new();
        while let Ok(read @ [_, ..]) = bytes.fill_buf() {
            let count = read.len();
            hasher.update(read);
            bytes.consume(count);
            check().and_then(|()| pay(count as u64))?;
        }
        Ok((hasher.finalize() != file.blake3)
            .then(|| Failed::new(file.id, Code::Checksum, DAMAGED)))
    })?;
    Ok(found.into_iter().flatten().collect())
}

/// The borrowed files of this manifest whose bytes a store of volumes lacks.
pub fn lacking_borrowed(
    store: &Store,
    manifest: &Manifest,
    pay: Pay,
    check: Check,
) -> Result<Vec<Failed>> {
    let borrowed = manifest
        .files
        .iter()
        .filter(|file| file.is_borrowed())
        .cloned();
    let mut held = Vec::from_iter(borrowed.map(|file| Held { file, path: None }));
    if held.is_empty() {
        return Ok(Vec::new());
    }
    Receipts::list(store, &manifest.source, check)?.find_lenders(held.iter_mut())?;
    let nowhere = held.extract_if(.., |held| held.path.is_none());
    let mut failed = Vec::from_iter(nowhere.map(|held| not_stored(&held.file)));
    failed.extend(lacking(
        store,
        &manifest.source,
        Format::Volumes,
        &held,
        pay,
        check,
    )?);
    failed.sort_by_key(|failed| failed.id);
    Ok(failed)
}
