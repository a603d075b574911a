//! `release`: frees the space that volumes took on their way, in the spool and in the store.

use std::path::Path;

use serde::Deserialize;

use crate::error::{Context, Result};
use crate::os::{disk, lock};
use crate::protocol::paths::{Absolute, Name};
use crate::protocol::{Call, Done};
use crate::spool::slot::{LEASE, LOCK, STAGED};
use crate::store::{landing, released};
use crate::transit::layout::{Note, Place};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    spool: Absolute,
    volumes: Vec<Name>,
    store: Option<Absolute>,
    #[serde(default)]
    staged_only: bool,
}

pub fn release(args: Args, call: &Call) -> Result<Done> {
    // Or the copies would count as removed, and stay on the disk for good.
    crate::spool::mount::check("spool", &args.spool)?;
    for volume in &args.volumes {
        let directory = args.spool.join(volume);
        if args.staged_only {
            // The holder may be sending or publishing the image by now, and is left alone.
            disk::remove_tree(&directory.join(STAGED))?;
        } else {
            // The store's path may have been changed since the volume landed.
            let area = match Place::load(&directory) {
                Ok(Some(Place::Landing { directory, .. })) => Some(directory),
                _ => args.store.as_ref().map(|top| landing::area(top, volume)),
            };
            remove(&directory, call)?;
            // A store's fault must not keep the spool full. `prepare` names what is left.
            let _ = area.map(|area| released::remove_area(&area, volume));
        }
    }
    Ok(Done {})
}

pub fn remove(directory: &Path, call: &Call) -> Result<()> {
    let path = directory.join(LOCK);
    let Some(lock) = disk::if_found(lock::open(&path)).at("open", &path)? else {
        return Ok(());
    };
    call.wait_for(|| {
        // A holder stops when its lease file is gone.
        disk::remove_file(&directory.join(LEASE))?;
        Ok(lock::attempt(&lock, &path)?.then_some(()))
    })?;
    let mut names = disk::names_in(directory)?;
    names.sort_by_key(|name| name == LOCK);
    for path in names.iter().map(|name| directory.join(name)) {
        match path.is_dir() {
            true => disk::remove_tree(&path)?,
            // If it stays, the directory does too, and that is reported.
            false => _ = disk::remove_file(&path),
        }
    }
    // On a network file system, a directory can't go while its lock is open.
    drop(lock);
    disk::remove_empty(directory)
}
