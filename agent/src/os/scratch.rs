//! Temporary directories that never stay for good, even after SIGKILL.
//!
//! Each has a locked file beside it. Whoever makes one first removes those whose lock is free.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::disk;
use super::lock::Transient;
use crate::error::{Context, Result};
use crate::protocol::Call;

const PREFIX: &str = ".scratch-";

pub struct Scratch {
    path: PathBuf,
    _lock: Transient,
}

pub fn new_path(parent: &Path) -> Result<PathBuf> {
    Ok(parent.join(format!("{PREFIX}{}", disk::random_id()?)))
}

impl Scratch {
    pub fn new(parent: &Path, call: &Call) -> Result<Self> {
        sweep(parent)?;
        Self::without_sweeping(parent, call)
    }

    /// For a directory that may not be ours.
    pub fn without_sweeping(parent: &Path, call: &Call) -> Result<Self> {
        let path = new_path(parent)?;
        let lock = Transient::wait(&path.with_extension("lock"), call)?;
        disk::make_private(&path)?;
        Ok(Self { path, _lock: lock })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // What can't be removed now is swept later.
        if disk::remove_tree(&self.path).is_err() && !self.path.is_symlink() {
            let _ = open_up(&self.path).map(|()| disk::remove_tree(&self.path));
        }
    }
}

/// A shot's replaced folder may have directories that someone made read-only.
fn open_up(directory: &Path) -> io::Result<()> {
    let _ = fs::set_permissions(directory, Permissions::from_mode(0o700));
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            open_up(&entry.path())?;
        }
    }
    Ok(())
}

fn sweep(parent: &Path) -> Result<()> {
    for entry in fs::read_dir(parent).at("list", parent)? {
        let entry = entry.at("list", parent)?;
        if entry
            .file_name()
            .as_encoded_bytes()
            .starts_with(PREFIX.as_bytes())
        {
            let path = entry.path().with_extension("");
            // Another user's leftovers are no reason to stop.
            if let Ok(Some(lock)) = Transient::attempt(&path.with_extension("lock")) {
                drop(Scratch { path, _lock: lock });
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_directory_sweeps_the_abandoned_and_spares_the_held() {
        let (parent, call) = (tempfile::tempdir().unwrap(), Call::detached());
        let held = Scratch::new(parent.path(), &call).unwrap();
        fs::create_dir_all(parent.path().join(".scratch-dead/deep")).unwrap();
        fs::write(parent.path().join(".scratch-dead.lock"), "").unwrap();
        drop(Scratch::new(parent.path(), &call).unwrap());
        assert!(held.path().is_dir());
        drop(held);
        assert_eq!(fs::read_dir(parent.path()).unwrap().count(), 0);
    }
}
