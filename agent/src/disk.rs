//! Small file operations that spools and stores share.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use crate::error::{Context, Result};

/// Makes a directory that only the agent's user can enter, and ordinary parents for it.
pub fn make_private(path: &Path) -> Result<()> {
    if let Some(parent) = path.parent() {
        fs::create_dir_all(parent).at("make", parent)?;
    }
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .at("make", path)
}

pub fn sync(path: &Path) -> Result<()> {
    File::open(path)
        .and_then(|file| file.sync_all())
        .at("sync", path)
}

/// Turns "not found" into None.
pub fn if_found<T, E: Into<io::Error>>(outcome: Result<T, E>) -> io::Result<Option<T>> {
    match outcome.map_err(Into::into) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

pub fn remove_file(path: &Path) -> Result<()> {
    if_found(fs::remove_file(path)).map(drop).at("remove", path)
}

pub fn remove_tree(path: &Path) -> Result<()> {
    if_found(fs::remove_dir_all(path))
        .map(drop)
        .at("remove", path)
}
