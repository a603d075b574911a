//! Removes the folders that a deletion has left empty.

use std::collections::{BTreeSet, HashSet};

use rustix::fs::{AtFlags, unlinkat};

use crate::error::Result;
use crate::os::beneath::Beneath;
use crate::os::disk;
use crate::store::settings::Store;
use crate::volume::key::Key;
use crate::volume::names;

/// Those above `paths` and below `top`, except for `staying`. All are paths below the store.
pub fn remove_empty(
    store: &Store,
    top: &str,
    paths: &[Vec<u8>],
    staying: &HashSet<Vec<u8>>,
) -> Result<()> {
    let Some(directory) = store.directory() else {
        return Ok(());
    };
    let mut folders = BTreeSet::new();
    for path in paths.iter().filter(|path| path.starts_with(top.as_bytes())) {
        let mut above = names::split(path).0;
        while above.len() > top.len() && folders.insert(above) {
            above = names::split(above).0;
        }
    }
    let opened = disk::open(directory)?;
    let mut root = Beneath::new(&opened);
    for folder in folders.into_iter().rev() {
        if !staying.contains(folder) && !has_displaced_a_file(&mut root, folder) {
            // One that still has anything stays.
            let found = root.parent(folder);
            let _ = found.and_then(|(parent, name)| unlinkat(parent, name, AtFlags::REMOVEDIR));
        }
    }
    Ok(())
}

/// Readers look for that file under its other name only while the folder is there.
fn has_displaced_a_file(root: &mut Beneath, folder: &[u8]) -> bool {
    let (parent, name) = names::split(folder);
    let other = |key: Key| [parent, b"/", &names::clash_path(&key)].concat();
    names::key(name).is_some_and(|key| !matches!(root.stat(&other(key)), Ok(None)))
}
