//! Where a store has a revision, and whether a path has its bytes.

use std::io::{self, BufRead};

use blake3::{Hash, Hasher};
use rustix::fs::{OFlags, Stat, readlinkat};
use serde::{Deserialize, Serialize};

use crate::os::beneath::Beneath;
use crate::os::direct_io::BATCH;
use crate::os::direct_io::{BLOCK, Buffer, round_up};
use crate::os::stat::{FileKind, kind_of};
use crate::os::uncached::Uncached;
use crate::protocol::Check;
use crate::volume::key::Key;
use crate::volume::names;
use crate::volume::revision::Revision;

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
        return Ok(names::folder_path(&file.key));
    }
    let (plain, clash) = (names::path(&file.key), names::clash_path(&file.key));
    let taken = shown.stat(&plain)?.as_ref().and_then(kind_of) == Some(FileKind::Directory);
    Ok(if taken && shown.stat(&clash)?.is_some() {
        clash
    } else {
        plain
    })
}

/// Whether `path` has the revision's bytes. A copy that can't be read hasn't.
pub fn holds(
    root: &mut Beneath,
    path: &[u8],
    stat: &Stat,
    file: &Revision,
    check: Check,
) -> io::Result<bool> {
    let hash = alike(stat, file).then(|| hash_at(root, path, stat, check).ok().flatten());
    check().map_err(io::Error::other)?;
    Ok(hash.flatten() == Some(file.blake3))
}

pub fn alike(stat: &Stat, file: &Revision) -> bool {
    kind_of(stat) == Some(file.kind) && stat.st_size as u64 == file.size
}

/// The hash of a file as its disk has it, or of a symlink's target. None for anything else.
pub fn hash_at(
    root: &mut Beneath,
    path: &[u8],
    stat: &Stat,
    check: Check,
) -> io::Result<Option<Hash>> {
    match kind_of(stat) {
        Some(FileKind::Symlink) => {
            let (parent, name) = root.parent(path)?;
            Ok(Some(blake3::hash(readlinkat(parent, name, [])?.as_bytes())))
        }
        Some(FileKind::File) => {
            let size = stat.st_size as u64;
            let buffer =
                &mut Buffer::new(round_up(size).clamp(BLOCK as u64, BATCH as u64) as usize);
            let file = Uncached::new(root.open(path, OFlags::RDONLY)?, size, buffer);
            hash_of(file, check).map(Some)
        }
        _ => Ok(None),
    }
}

pub fn hash_of(mut content: impl BufRead, check: Check) -> io::Result<Hash> {
    let mut hasher = Hasher::new();
    loop {
        check().map_err(io::Error::other)?;
        let bytes = content.fill_buf()?;
        let count = bytes.len();
        if count == 0 {
            return Ok(hasher.finalize());
        }
        hasher.update(bytes);
        content.consume(count);
    }
}
