//! Checks the revisions that a store of files keeps but no longer shows.

use std::collections::{BTreeSet, HashMap};

use blake3::Hasher;

use super::files::{self, Expected};
use super::reader::Reader;
use crate::error::Result;
use crate::store::damage::{Damage, Flaw};
use crate::store::layout::OWN;
use crate::volume::key::Key;

/// Below the store.
pub fn directory(source: &str) -> String {
    format!("{OWN}/superseded/{source}/")
}

/// The key of a path like `<volume>/replaced/<path>`, if that tells it.
pub fn key_of(reader: &Reader, path: &[u8]) -> Option<Key> {
    reader
        .store
        .backend
        .key_of(path.splitn(3, |&byte| byte == b'/').nth(2)?)
}

/// Each file comes with the paths below `directory` that may have it. One good copy will do: the
/// others may be damaged ones that a repair has set aside.
pub fn check(
    reader: &Reader,
    source: &str,
    files: &[(Expected, Vec<Key>)],
) -> Result<Vec<Option<Damage>>> {
    // The revisions of one key share their paths, and each of those is read once.
    let paths = BTreeSet::from_iter(files.iter().flat_map(|(_, paths)| paths));
    let whole = |path: &&Key| [directory(source).as_bytes(), path].concat();
    let hashes = reader.read(&Vec::from_iter(paths.iter().map(whole)), |_, content| {
        let mut hasher = Hasher::new();
        content.read_up_to(u64::MAX, |bytes| _ = hasher.update(bytes))?;
        Ok(hasher.finalize())
    })?;
    let hashes = HashMap::<_, _>::from_iter(paths.into_iter().zip(hashes));
    let mut damage = Vec::from_iter(files.iter().map(|(file, paths)| {
        let read = || paths.iter().map(|path| &hashes[path]);
        if read().any(|hash| hash.as_ref().ok() == Some(&file.blake3)) {
            return None;
        }
        let mut failures = read().filter_map(|hash| hash.as_ref().err());
        Some(match failures.find(|why| why.flaw == Flaw::Unreadable) {
            Some(refusal) => refusal.clone(),
            None => Damage::new(
                Flaw::Superseded,
                "no copy in superseded/ has the bytes that were verified",
            ),
        })
    }));
    // In S3, a file that its shot has dropped keeps its path. Anywhere, its bytes may be back.
    let lost = Vec::from_iter((0..files.len()).filter(|&index| damage[index].is_some()));
    let expected = Vec::from_iter(lost.iter().map(|&index| &files[index].0));
    for (index, shown) in lost
        .into_iter()
        .zip(files::check(reader, source, &expected)?)
    {
        if shown.is_none() {
            damage[index] = None;
        }
    }
    Ok(damage)
}
