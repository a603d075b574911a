//! Writes a volume's files into a directory, checking each against the manifest.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};

use blake3::hazmat::ChainingValue;
use rustix::fs::{AtFlags, OFlags, futimens, symlinkat, syncfs, unlinkat, utimensat};
use rustix::io::Errno;

use super::context::Publishing;
use crate::error::{Context, Error, Outcome, Result};
use crate::os::beneath::Beneath;
use crate::os::direct_io::{self, BLOCK, Buffer};
use crate::os::permissions::Access;
use crate::os::stat::FileKind;
use crate::os::{disk, durable, parallel};
use crate::store::damage::for_one;
use crate::volume::names;
use crate::volume::pieces::{self, BATCH, Piece};
use crate::volume::revision::{Revision, timestamps};

/// Smaller files go through the page cache, where the kernel merges their writes.
const DIRECT_FROM: u64 = 256 << 10;
/// After this many such bytes one thread has them written out, so the disk works meanwhile.
const FLUSH_EVERY: u64 = 128 << 20;

/// Gives each file its path in `into`, but for those that fail. The caller syncs it.
pub fn unpack(publishing: &Publishing, paths: &[Vec<u8>], into: &File) -> Result<Vec<Outcome>> {
    let &Publishing {
        image,
        access,
        check,
        call,
        ..
    } = publishing;
    let files = &image.manifest.files;
    let placed: Vec<_> = files.iter().zip(paths).collect();
    let batches = pieces::batches(files);
    let advance = call.meter(files.iter().map(|file| file.size).sum());
    let cached = AtomicU64::new(0);
    direct_io::set(&image.file, true);

    let start = || (Beneath::with_access(into, access), Buffer::new(BATCH));
    let shares = parallel::map(&batches, start, |(beneath, buffer), batch| {
        check()?;
        let count = direct_io::read_at(&image.file, &mut buffer[..batch.len], batch.offset);
        let count = count.at("read", &image.path)?;
        buffer[count..batch.len].fill(0);
        let shares = batch.pieces.iter().map(|piece| {
            let (file, path) = placed[piece.file];
            for_one(file, write(beneath, file, path, piece, buffer, access))
        });
        let shares = shares.collect::<Result<Vec<_>>>()?;
        advance(batch.payload());

        let sizes = batch.pieces.iter().map(|piece| files[piece.file].size);
        let small = sizes.filter(|&size| size < DIRECT_FROM).sum();
        if cached.fetch_add(small, Ordering::Relaxed) % FLUSH_EVERY + small >= FLUSH_EVERY {
            syncfs(into).context(|| "sync the store")?;
        }
        Ok(shares)
    })?;

    let hashes = pieces::hashes(files, shares.into_iter().flatten());
    let mut into = Beneath::new(into);
    let judge = |((file, path), hash): ((&Revision, &Vec<u8>), Outcome<_>)| {
        let outcome = match hash {
            Ok(hash) if file.blake3 != hash => Err(Error::damaged(format!(
                "its BLAKE3 hash in the image is {hash}, but the manifest says {}",
                file.blake3
            ))),
            Ok(_) if pieces::is_split(file) => {
                let opened = into.open(path, OFlags::WRONLY).map_err(io::Error::from);
                for_one(
                    file,
                    opened.and_then(|opened| finish(opened, file, true, access)),
                )?
            }
            outcome => outcome.map(drop),
        };
        if outcome.is_err() && file.kind != FileKind::Directory {
            discard(&mut into, path)
                .context(|| format!("remove the bad copy of {:?}", file.key))?;
        }
        Ok(outcome)
    };
    let outcomes = placed.into_iter().zip(hashes).map(judge);
    let outcomes = outcomes.collect::<Result<Vec<_>>>()?;
    // A new directory moves into the store whole, with the names that it has got here.
    let mut synced = HashSet::new();
    for (path, _) in paths
        .iter()
        .zip(&outcomes)
        .filter(|(path, outcome)| !path.is_empty() && outcome.is_ok())
    {
        if synced.insert(names::split(path).0) {
            let named = into
                .parent(path)
                .and_then(|(parent, _)| durable::named(parent));
            named.context(|| "sync the store")?;
        }
    }
    Ok(outcomes)
}

fn write(
    into: &mut Beneath,
    file: &Revision,
    path: &[u8],
    piece: &Piece,
    batch: &[u8],
    access: Access,
) -> io::Result<ChainingValue> {
    let bytes = &batch[piece.bytes.clone()];
    let share = pieces::share(piece.hasher().update(bytes), file);
    into.for_mode(file.mode);
    match file.kind {
        FileKind::Directory if path.is_empty() => {}
        FileKind::Directory => into.make_directory(path)?,
        FileKind::Symlink => {
            let (parent, name) = into.make_parent(path)?;
            symlinkat(bytes, parent, name)?;
            access.apply_to_symlink(parent, name)?;
            utimensat(parent, name, &timestamps(file), AtFlags::SYMLINK_NOFOLLOW)?;
        }
        FileKind::File => {
            into.make_parent(path)?;
            // Where names differ only in case, two keys must not end up in one file.
            let first = if pieces::is_split(file) {
                OFlags::empty()
            } else {
                OFlags::EXCL
            };
            let opened = into.open(path, OFlags::WRONLY | OFlags::CREATE | first)?;
            let direct = file.size >= DIRECT_FROM;
            if direct {
                if pieces::is_split(file) && piece.start == 0 {
                    disk::allocate(&opened, direct_io::round_up(file.size))?;
                }
                direct_io::set(&opened, true);
                let blocks = piece.bytes.start..piece.bytes.end.next_multiple_of(BLOCK);
                direct_io::write_at(&opened, &batch[blocks], piece.start)?;
            } else {
                direct_io::write_at(&opened, bytes, 0)?;
            }
            match pieces::is_split(file) {
                true => durable::close(opened)?,
                false => finish(opened, file, direct, access)?,
            }
        }
    }
    Ok(share)
}

/// `padded` says that the file was written in whole blocks.
fn finish(opened: File, file: &Revision, padded: bool, access: Access) -> io::Result<()> {
    if padded && !file.size.is_multiple_of(BLOCK as u64) {
        opened.set_len(file.size)?;
    }
    access.of(file.mode).apply(&opened)?;
    futimens(&opened, &timestamps(file))?;
    durable::finish(opened)
}

/// Removes a file that must not reach the store, if it could be made at all.
pub fn discard(from: &mut Beneath, path: &[u8]) -> io::Result<()> {
    match from
        .parent(path)
        .and_then(|(parent, name)| unlinkat(parent, name, AtFlags::empty()))
    {
        Err(Errno::NOENT | Errno::NAMETOOLONG | Errno::ILSEQ | Errno::INVAL) => Ok(()),
        outcome => Ok(outcome?),
    }
}
