//! Advisory locks. The kernel frees them when their holder dies, so none is ever stale.

use std::fs::{File, OpenOptions};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;

use super::disk;
use crate::error::{Context, Result};
use crate::protocol::Call;

/// Opens a file to lock. NFS locks only files that are open for writing.
pub fn open(path: &Path) -> std::io::Result<File> {
    OpenOptions::new()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .mode(0o600)
        .open(path)
}

/// Takes the lock if it is free. Closing `file` frees it.
pub fn attempt(file: &File, path: &Path) -> Result<bool> {
    match flock(file, FlockOperation::NonBlockingLockExclusive) {
        Err(Errno::WOULDBLOCK | Errno::INTR) => Ok(false),
        outcome => outcome.map(|()| true).at("lock", path),
    }
}

/// As `wait`, for a lock that others may hold too.
pub fn share(path: &Path, call: &Call) -> Result<File> {
    let file = open(path).at("open", path)?;
    call.wait_for(
        || match flock(&file, FlockOperation::NonBlockingLockShared) {
            Err(Errno::WOULDBLOCK | Errno::INTR) => Ok(None),
            outcome => outcome.map(Some).at("lock", path),
        },
    )?;
    Ok(file)
}

/// Waits for the lock on `path`, and holds it as long as the returned file is open.
pub fn wait(path: &Path, call: &Call) -> Result<File> {
    let file = open(path).at("open", path)?;
    call.wait_for(|| Ok(attempt(&file, path)?.then_some(())))?;
    Ok(file)
}

/// A lock whose file exists only while it is held, or after its holder was killed.
pub struct Transient {
    path: PathBuf,
    _file: File,
}

impl Transient {
    pub fn attempt(path: &Path) -> Result<Option<Self>> {
        let file = open(path).at("open", path)?;
        if !attempt(&file, path)? {
            return Ok(None);
        }
        // The last holder may have removed the file since it was opened here.
        let named = disk::if_found(path.metadata())
            .at("examine", path)?
            .map(|now| now.ino());
        let current = named == Some(file.metadata().at("examine", path)?.ino());
        Ok(current.then(|| Self {
            path: path.into(),
            _file: file,
        }))
    }

    pub fn wait(path: &Path, call: &Call) -> Result<Self> {
        call.wait_for(|| Self::attempt(path))
    }
}

impl Drop for Transient {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}
