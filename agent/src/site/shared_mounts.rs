//! `mark` and `sees`: whether a site's nodes share a directory, and the locks in it.

use std::fs::{self, OpenOptions};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::{Context, Result};
use crate::os::{disk, lock, scratch};
use crate::protocol::paths::Absolute;
use crate::protocol::{Call, Done};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MarkArgs {
    directory: Absolute,
}

/// Holds a locked file until the call is cancelled. It makes no directory.
pub fn mark(args: MarkArgs, call: &Call) -> Result<Done> {
    // Under this name, one that a kill leaves in a store is swept.
    let path = scratch::new_path(disk::nearest_existing(&args.directory))?.with_extension("lock");
    let _held = lock::Transient::wait(&path, call)?;
    call.event(&serde_json::json!({ "path": path }));
    call.wait_for(|| Ok(None))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SeesArgs {
    directories: Vec<Absolute>,
    lock: Option<Absolute>,
}

#[derive(Serialize)]
pub struct Seen {
    filled: Vec<bool>,
    lock: Option<Lock>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Lock {
    Absent,
    Free,
    Held,
}

pub fn sees(args: SeesArgs, _: &Call) -> Result<Seen> {
    let is_filled = |path: &Absolute| {
        fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_some_and(|e| e.is_ok()))
    };
    Ok(Seen {
        filled: args.directories.iter().map(is_filled).collect(),
        lock: args.lock.as_deref().map(try_lock).transpose()?,
    })
}

fn try_lock(path: &Path) -> Result<Lock> {
    let opened = OpenOptions::new().read(true).write(true).open(path);
    Ok(match disk::if_found(opened).at("open", path)? {
        None => Lock::Absent,
        Some(file) if lock::attempt(&file, path)? => Lock::Free,
        Some(_) => Lock::Held,
    })
}
