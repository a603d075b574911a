//! Publishes into a directory that holds plain files.

use std::fs;
use std::path::Path;

use rustix::fs::syncfs;

use super::OWN;
use super::place::Placing;
use super::publish::{Published, Publishing};
use super::unpack::unpack;
use crate::beneath;
use crate::disk::open;
use crate::error::{Context, Result};
use crate::scratch::Scratch;
use crate::volume::names::Tree;

pub fn publish(publishing: &Publishing, path: &Path) -> Result<Published> {
    let &Publishing { access, check, .. } = publishing;
    let manifest = &publishing.image.manifest;
    let tree = Tree::of(&manifest.files);
    // An open directory keeps its disk mounted, and is told of any write error from now on.
    let store = open(path)?;
    let scratch = Scratch::new(&path.join(OWN), publishing.call)?;
    let hidden = scratch.path().join("files");
    fs::create_dir(&hidden).at("make", &hidden)?;
    let hidden = open(&hidden)?;
    let mut outcomes = unpack(publishing, &tree, &hidden)?;
    syncfs(&store).at("sync", path)?;

    let receipts = publishing.lock()?;
    let late = receipts.late(&manifest.files)?;
    let shown = beneath::enter(&store, manifest.source.as_bytes(), Some(access));
    let placing = Placing {
        manifest,
        tree: &tree,
        store: &store,
        shown: &shown
            .at("open the directory", &path.join(&manifest.source))?
            .into(),
        hidden: &hidden,
        scratch: &open(scratch.path())?,
        access,
        check,
    };
    let escaped = placing.place(&late, &mut outcomes)?;
    syncfs(&store).at("sync", path)?;
    publishing.record_files(&receipts, outcomes, &late, escaped)
}
