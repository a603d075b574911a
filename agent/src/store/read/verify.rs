//! Reads revisions where a store has them, only to see that they are right.

use std::io::{BufRead, Read};

use blake3::Hasher;
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::from_s3;
use crate::error::{Code, Result};
use crate::os::beneath::Beneath;
use crate::os::direct_io::{BATCH, Buffer};
use crate::os::uncached::Uncached;
use crate::os::{disk, parallel};
use crate::protocol::{Check, Failed};
use crate::store::backend::Storage;
use crate::store::damage::DAMAGED;
use crate::store::receipts::Receipts;
use crate::store::settings::{Format, Store};
use crate::store::stored::Held;
use crate::volume::input::not_stored;
use crate::volume::manifest::Manifest;
use crate::volume::revision::Revision;

/// Is told of the bytes that were read, and may wait or stop the work.
pub type Pay<'a> = &'a (dyn Fn(u64) -> Result<()> + Sync);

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
