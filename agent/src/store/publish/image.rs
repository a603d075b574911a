//! Publishes into a directory that holds whole images.

use std::path::Path;

use rustix::fs::{CWD, syncfs};

use super::context::{Published, Publishing};
use crate::error::{Context, Kind, Result};
use crate::os::beneath::{self, Beneath};
use crate::os::scratch::Scratch;
use crate::os::{direct_io, disk, durable};
use crate::store::layout::{OWN, image_path};
use crate::store::superseded::Superseded;
use crate::volume::image::Image;

pub fn publish(publishing: &Publishing, top: &Path) -> Result<Published> {
    let (image, access) = (publishing.image, publishing.access);
    let &Publishing { check, call, .. } = publishing;
    let manifest = &image.manifest;
    let path = image_path(manifest.campaign.as_ref(), &manifest.volume);
    let whole = top.join(&manifest.source).join(&path);
    // An open directory keeps its disk mounted, and is told of any write error from now on.
    let store = disk::open(top)?;
    // Whoever can read the image can read every file in it.
    let access = access.of_all(manifest.files.iter().map(|file| file.mode));
    let shown = beneath::enter(&store, manifest.source.as_bytes(), Some(access));
    let shown = shown.at("open the directory", &top.join(&manifest.source))?;
    let mut shown = Beneath::with_access(&shown, access);
    let occupant = shown.stat(path.as_bytes()).at("examine", &whole)?;

    let is_file = occupant.is_some() && !whole.is_symlink();
    if !(is_file && is_published(publishing, &whole)?) {
        let scratch = Scratch::new(&top.join(OWN), call)?;
        let draft = scratch.path().join("image");
        let copy = direct_io::create(&draft).at("make", &draft)?;
        let size = image.file.metadata().at("examine", &image.path)?.len();
        disk::allocate(&copy, size).at("make room for", &draft)?;
        let write = |blocks: &[u8], at| direct_io::write_at(&copy, blocks, at).at("write", &draft);
        image.verify(&write, check, call)?;
        let applied = access.apply(&copy);
        applied.at("set the group and mode of", &draft)?;
        copy.sync_all().at("sync", &draft)?;
        durable::close(copy).at("write", &draft)?;

        publishing.store.known(call)?;
        if occupant.is_some() {
            let scratch = disk::open(scratch.path())?;
            Superseded::new(&store, &scratch, manifest, access, check)
                .keep("replaced", &mut shown, path.as_bytes())
                .at("supersede", &whole)?;
            syncfs(&store).at("sync", top)?;
        }
        check()?;
        shown
            .make_parent(path.as_bytes())
            .and_then(|(parent, name)| durable::rename(CWD, &draft, parent, name))
            .at("make", &whole)?;
    }
    syncfs(&store).at("sync", top)?;
    publishing.record_volume()
}

/// Whether an earlier call has put exactly this image there.
fn is_published(publishing: &Publishing, path: &Path) -> Result<bool> {
    let found = Image::open(path, &blake3::hash(&publishing.image.text));
    match found.and_then(|found| found.verify(&|_, _| Ok(()), publishing.check, publishing.call)) {
        Err(error) if matches!(error.kind, Kind::Cancelled | Kind::Fenced) => Err(error),
        // A copy that can't be read is replaced, like any other damaged one.
        outcome => Ok(outcome.is_ok()),
    }
}
