//! Publishes into a directory that holds whole images.

use std::path::{Path, PathBuf};

use rustix::fs::{OFlags, syncfs};

use super::context::{Published, Publishing};
use crate::error::{Context, Error, Kind, Result};
use crate::os::beneath::{self, Beneath};
use crate::os::scratch::Scratch;
use crate::os::{disk, durable};
use crate::spool::{IMAGE, PART};
use crate::store::layout::{OWN, image_path};
use crate::store::superseded::{Superseded, link};
use crate::volume::image::Image;
use crate::volume::seal::seal;

pub fn publish(publishing: &Publishing, top: &Path) -> Result<Published> {
    let &Publishing {
        arrived,
        manifest,
        access,
        check,
        call,
        ..
    } = publishing;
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
    if !(is_file && is_whole(publishing, &whole)?) {
        let scratch = Scratch::new(&top.join(OWN), call)?;
        let directory = match arrived.sealed_in(top) {
            Some(area) if is_whole(publishing, &area.join(IMAGE))? => area.into(),
            _ => bring_and_seal(publishing, top, scratch.path())?,
        };
        let draft = directory.join(IMAGE);
        let (opened, name) = (disk::open(scratch.path())?, IMAGE.as_bytes());
        let mut work = Beneath::new(&opened);
        if directory != scratch.path() {
            let landed = disk::open(&directory)?;
            link(
                &mut Beneath::new(&landed),
                name,
                &mut work,
                name,
                &opened,
                access,
            )
            .at("link", &draft)?;
        }
        let copy = work.open(name, OFlags::RDONLY).at("open", &draft)?;
        let applied = access.apply(&copy);
        applied.at("set the group and mode of", &draft)?;
        copy.sync_all().at("sync", &draft)?;
        durable::close(copy).at("write", &draft)?;

        publishing.store.known(call)?;
        if occupant.is_some() {
            Superseded::new(&store, &opened, manifest, access, check)
                .keep("replaced", &mut shown, path.as_bytes())
                .at("supersede", &whole)?;
            syncfs(&store).at("sync", top)?;
        }
        check()?;
        work.rename(name, &mut shown, path.as_bytes())
            .at("make", &whole)?;
    }
    syncfs(&store).at("sync", top)?;
    publishing.record_volume()
}

/// Returns the folder that has the image: its landing area, or else `scratch`.
fn bring_and_seal(publishing: &Publishing, top: &Path, scratch: &Path) -> Result<PathBuf> {
    let &Publishing {
        arrived,
        manifest,
        check,
        ..
    } = publishing;
    let data = arrived.bring((top, scratch), true, check, publishing.call)?;
    for (file, outcome) in manifest.files.iter().zip(data.files) {
        outcome.map_err(|error| {
            Error::damaged(format!(
                "{:?} doesn't match the manifest, so the volume must be sent again: {error}",
                file.key
            ))
        })?;
    }
    let (part, image) = (data.directory.join(PART), data.directory.join(IMAGE));
    let sealed = (manifest, publishing.text);
    seal(&arrived.layout, sealed, (&part, &image), check).map(|()| data.directory)
}

/// Whether an earlier call has put exactly this image there.
fn is_whole(publishing: &Publishing, path: &Path) -> Result<bool> {
    let found = Image::open(path, &blake3::hash(publishing.text));
    match found.and_then(|found| found.verify(publishing.check, publishing.call)) {
        Err(error) if matches!(error.kind, Kind::Cancelled | Kind::Fenced) => Err(error),
        // A copy that can't be read is replaced, like any other damaged one.
        outcome => Ok(outcome.is_ok()),
    }
}
