//! Publishes into a directory that holds plain files.

use std::fs;
use std::path::Path;

use rustix::fs::syncfs;

use super::arrange::arrange;
use super::borrow::Borrowed;
use super::context::{Published, Publishing};
use super::hide::Hiding;
use super::place::Placing;
use crate::error::{Context, Error, Result};
use crate::os::beneath;
use crate::os::disk::open;
use crate::os::scratch::Scratch;
use crate::os::stat::FileKind;
use crate::store::layout::OWN;
use crate::volume::names::Tree;

/// In the scratch directory, the tree of the revisions that are shown at once.
const TREE: &str = "files";
/// Beside it, the data that is unpacked from an image.
const DATA: &str = "data";
const BORROWED: &str = "borrowed";
/// Hidden ones are put beside it under their indexes, this many to a directory.
const RUN: usize = 256;

pub fn publish(publishing: &Publishing, path: &Path) -> Result<Published> {
    let &Publishing {
        access,
        hidden,
        check,
        ..
    } = publishing;
    let manifest = publishing.manifest;
    let indexes = Vec::from_iter((0..hidden.len()).filter(|&index| !hidden[index]));
    let files = Vec::from_iter(indexes.iter().map(|&index| &manifest.files[index]));
    let tree = Tree::of(files.iter().copied());
    let drafts = drafts(publishing, &tree);

    // An open directory keeps its disk mounted, and is told of any write error from now on.
    let store = &open(path)?;
    let work = Scratch::new(&path.join(OWN), publishing.call)?;
    let (unpacked, data) = (work.path().join(TREE), work.path().join(DATA));
    let borrowed = work.path().join(BORROWED);
    for folder in [&unpacked, &data, &borrowed] {
        fs::create_dir(folder).at("make", folder)?;
    }
    let scratch = &open(work.path())?;
    let on_disk = |error: Error| error.on_disk(path);
    let data = publishing
        .arrived
        .bring((path, &data), false, check, publishing.call)?;
    let borrowed = Borrowed::gather(publishing, path, &borrowed).map_err(on_disk)?;
    let mut outcomes = arrange(publishing, &data, &borrowed, &drafts, scratch).map_err(on_disk)?;
    syncfs(store).at("sync", path)?;

    let receipts = publishing.lock()?;
    let overtaken = publishing.late(&receipts, &files)?;
    let readers = access.of_any(manifest.files.iter().map(|file| file.mode));
    let shown = beneath::enter(store, manifest.source.as_bytes(), Some(readers));
    let shown = shown.at("open the directory", &path.join(&manifest.source))?;
    let shown = &shown.into();
    let placing = Placing {
        manifest,
        files: &files,
        tree: &tree,
        receipts: &receipts,
        store,
        shown,
        unpacked: &open(&unpacked)?,
        scratch,
        access,
        check,
    };
    let mut placed = Vec::from_iter(indexes.iter().map(|&index| outcomes[index].clone()));
    let escaped = placing.place(&overtaken, &mut placed).map_err(on_disk)?;
    let mut late = vec![false; hidden.len()];
    for (index, fate) in indexes.into_iter().zip(placed.into_iter().zip(overtaken)) {
        (outcomes[index], late[index]) = fate;
    }
    let hiding = Hiding {
        publishing,
        store,
        shown,
        scratch,
        paths: &drafts,
    };
    hiding
        .hide(&receipts, &mut outcomes, &mut late)
        .map_err(on_disk)?;
    borrowed
        .finish(publishing, &mut outcomes, &late)
        .map_err(on_disk)?;
    syncfs(store).at("sync", path)?;
    publishing.record_files(&receipts, outcomes, &late, escaped)
}

/// Each revision's path in the scratch directory. A directory that needs no making has none.
fn drafts(publishing: &Publishing, tree: &Tree) -> Vec<Vec<u8>> {
    let (files, mut paths) = (&publishing.manifest.files, tree.paths.iter());
    let drafts = files.iter().enumerate().map(|(index, file)| {
        match (!publishing.hidden[index]).then(|| paths.next()).flatten() {
            Some(path) if !path.is_empty() => [TREE.as_bytes(), b"/", path].concat(),
            _ if file.kind == FileKind::Directory => Vec::new(),
            _ => format!("{}/{index}", index / RUN).into(),
        }
    });
    drafts.collect()
}
