//! Checks copies in a store of files.

use std::io;

use blake3::{Hash, Hasher};
use serde::{Deserialize, Serialize};

use super::reader::{Content, Reader};
use crate::error::{Code, Result};
use crate::os::stat::FileKind;
use crate::store::damage::Damage;
use crate::store::publish::context::Escaped;
use crate::volume::checksum::{Checking, Checksum};
use crate::volume::key::Key;
use crate::volume::revision::Revision;
use crate::volume::{hex_hash, names};

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Expected {
    pub key: Key,
    pub kind: FileKind,
    pub size: u64,
    #[serde(with = "hex_hash")]
    pub blake3: Hash,
    /// The source's own, for a hash that was never compared with it.
    #[serde(default, skip_serializing)]
    pub checksum: Option<Checksum>,
}

/// What is wrong with a copy that has its revision's hash.
pub fn against_source(checking: Option<Checking>) -> Option<Damage> {
    let difference = checking?.verdict().err()?;
    Some(Damage {
        code: Some(Code::Checksum),
        ..Damage::corrupt(format!("it never had the source's bytes: {difference}"))
    })
}

impl From<&Revision> for Expected {
    fn from(file: &Revision) -> Self {
        Self {
            key: file.key.clone(),
            kind: file.kind,
            size: file.size,
            blake3: file.blake3,
            checksum: None,
        }
    }
}

/// For each of `files`, what is wrong with it.
pub fn check(reader: &Reader, source: &str, files: &[&Expected]) -> Result<Vec<Option<Damage>>> {
    Ok(locate(reader, source, files)?.damage)
}

pub struct Located {
    pub damage: Vec<Option<Damage>>,
    /// The files in a directory that were found at another path than their key.
    pub escaped: Vec<Escaped>,
}

pub fn locate(reader: &Reader, source: &str, files: &[&Expected]) -> Result<Located> {
    let mut damage = vec![None; files.len()];
    // In S3 an empty directory is only in its receipt.
    let stored = |&index: &usize| !reader.store.in_s3() || files[index].kind != FileKind::Directory;
    let look = |indexes: &[usize], path_of: &dyn Fn(usize) -> Vec<u8>| {
        let paths = indexes.iter().map(|&at| below(source, &path_of(at)));
        reader.read(&Vec::from_iter(paths), |at, content| {
            compare(files[indexes[at]], content)
        })
    };
    let indexes = Vec::from_iter((0..files.len()).filter(stored));
    let usual = |file: &&Expected| usual_path(reader, source, &file.key, file.kind);
    let mut paths = Vec::from_iter(files.iter().map(usual));
    for (&index, outcome) in indexes.iter().zip(look(&indexes, &|at| paths[at].clone())?) {
        damage[index] = outcome.unwrap_or_else(Some);
    }
    if reader.store.in_s3() {
        let escaped = Vec::new();
        return Ok(Located { damage, escaped });
    }

    // A file gives way to a directory of its name, perhaps just now.
    let absent = |&index: &usize| {
        let unread = |damage: &Damage| damage.blake3.is_none();
        files[index].kind != FileKind::Directory && damage[index].as_ref().is_some_and(unread)
    };
    let indexes = Vec::from_iter((0..files.len()).filter(absent));
    let outcomes = look(&indexes, &|at| names::clash_path(&files[at].key))?;
    for (&index, outcome) in indexes.iter().zip(outcomes) {
        if let Ok(found) = outcome {
            (damage[index], paths[index]) = (found, names::clash_path(&files[index].key));
        }
    }
    let escaped = (files.iter().zip(paths))
        .filter(|(file, path)| file.kind != FileKind::Directory && *file.key != *path)
        .map(|(file, path)| Escaped {
            key: file.key.clone(),
            path: Key(path),
        })
        .collect();
    Ok(Located { damage, escaped })
}

/// Below the source's folder, unless a directory has taken the name.
pub fn usual_path(reader: &Reader, source: &str, key: &Key, kind: FileKind) -> Vec<u8> {
    match kind {
        FileKind::Directory if !reader.store.in_s3() => names::folder_path(key),
        _ => reader.store.backend.path_of(source, key),
    }
}

pub fn below(source: &str, path: &[u8]) -> Vec<u8> {
    let slash: &[u8] = if path.is_empty() { b"" } else { b"/" };
    [source.as_bytes(), slash, path].concat()
}

fn compare(file: &Expected, content: &mut Content) -> io::Result<Option<Damage>> {
    let kind = content.kind.unwrap_or(file.kind);
    if kind == FileKind::Directory {
        return Ok((file.kind != kind).then(Damage::missing));
    }
    // One of another size is hashed too, since it may be a newer revision.
    let mut hasher = Hasher::new();
    let mut checking = file.checksum.as_ref().map(Checking::new);
    let size = content.read_up_to(u64::MAX, |bytes| {
        hasher.update(bytes);
        checking.iter_mut().for_each(|sum| sum.update(bytes));
    })?;
    let hash = hasher.finalize();
    let corrupt = |reason: &str| Some(Damage::corrupt(reason));
    let damage = match kind {
        FileKind::Symlink if file.kind != kind => corrupt("a symlink is in its place"),
        FileKind::File if file.kind != kind => corrupt("a plain file is in its place"),
        _ if size != file.size => corrupt(&format!("it has {size} bytes, not {}", file.size)),
        _ if hash != file.blake3 => corrupt("its bytes aren't those that were verified"),
        _ => against_source(checking),
    };
    Ok(damage.map(|damage| Damage {
        blake3: Some(hash.to_string()),
        ..damage
    }))
}
