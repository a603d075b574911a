//! The drafts of a shot that is still being written: one folder, with a file for each key.
//!
//! Each round adds to the files. Beside a large one lie the hashes of its pieces as they were
//! written, and a stamp with its ctime. Without the right stamp the hashes count for nothing, so a
//! round that is killed costs a read and no data.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use rustix::fs::syncfs;
use serde::{Deserialize, Serialize};

use super::cut::{self, Cut, Pieces};
use super::journal::Journal;
use crate::error::{Context, Result};
use crate::os::{disk, lock};
use crate::protocol::Call;
use crate::volume::revision::Revision;

/// Data that has waited for longer is read again before it is published.
pub const FRESH_FOR: Duration = Duration::from_secs(3600);
/// Each running round shares this lock.
const LOCK: &str = "lock";
const LONGEST_ROUND: Duration = Duration::from_secs(15);
/// Smaller drafts are simply read again.
const HASHES_FROM: u64 = 1 << 20;

pub fn name(key: &[u8]) -> String {
    blake3::hash(key).to_hex()[..32].into()
}

#[derive(Serialize, Deserialize)]
struct Stamp {
    ctime: (i64, i64),
    /// When the oldest of the hashes was noted.
    since: SystemTime,
}

/// One key's draft.
pub struct Ahead(pub PathBuf);

impl Ahead {
    pub fn new(folder: &Path, key: &[u8]) -> Self {
        Self(folder.join(name(key)))
    }

    /// The hashes of its pieces, if they can still be trusted. Some may be missing.
    pub fn hashes(&self) -> Result<Option<Journal>> {
        let is_fresh = |stamp: &Stamp| stamp.since.elapsed().unwrap_or_default() < FRESH_FOR;
        let stamp = self.stamp().filter(is_fresh);
        stamp.map(|_| self.journal()).transpose()
    }

    pub fn remove(&self) -> Result<()> {
        let paths = ["stamp", "hashes", ""].map(|kind| self.0.with_extension(kind));
        paths.iter().try_for_each(|path| disk::remove_file(path))
    }

    fn journal(&self) -> Result<Journal> {
        Journal::at(self.0.with_extension("hashes"), b"draft")
    }

    fn ctime(&self) -> Option<(i64, i64)> {
        let found = self.0.symlink_metadata().ok()?;
        Some((found.ctime(), found.ctime_nsec()))
    }

    fn stamp(&self) -> Option<Stamp> {
        let text = fs::read(self.0.with_extension("stamp")).ok()?;
        let stamp: Stamp = postcard::from_bytes(&text).ok()?;
        (Some(stamp.ctime) == self.ctime()).then_some(stamp)
    }
}

/// Keeps rounds out of the folder while the result is held. None if one doesn't end.
pub fn hold_still(folder: &Path, call: &Call) -> Result<Option<File>> {
    let (path, began) = (folder.join(LOCK), Instant::now());
    let Some(file) = disk::if_found(lock::open(&path)).at("open", &path)? else {
        return Ok(None);
    };
    let locked = call.wait_for(|| {
        let locked = lock::attempt(&file, &path)?;
        Ok((locked || began.elapsed() > LONGEST_ROUND).then_some(locked))
    })?;
    Ok(locked.then_some(file))
}

/// One round at work on some of a folder's drafts.
pub struct Round {
    lock: File,
    /// The large ones, by their index in the round, with the age of their hashes.
    large: Vec<(usize, Ahead, SystemTime)>,
    /// A round from another node must not write into a draft whose hashes this one will note.
    _drafts: Vec<File>,
}

impl Round {
    pub fn begin(folder: &Path, files: &[Revision], call: &Call) -> Result<Self> {
        let (lock, mut large) = (lock::share(&folder.join(LOCK), call)?, Vec::new());
        let mut drafts = Vec::new();
        for (index, file) in files.iter().enumerate() {
            let draft = Ahead::new(folder, &file.key);
            if file.size >= HASHES_FROM || draft.0.with_extension("hashes").exists() {
                drafts.push(lock::wait(&draft.0, call)?);
            }
            let since = draft.stamp().map(|stamp| stamp.since);
            disk::remove_file(&draft.0.with_extension("stamp"))?;
            if since.is_none() {
                disk::remove_file(&draft.0.with_extension("hashes"))?;
            }
            if file.size >= HASHES_FROM {
                draft.journal()?;
                large.push((index, draft, since.unwrap_or_else(SystemTime::now)));
            }
        }
        // After a power cut, a file may have new bytes under its old ctime.
        disk::sync(folder)?;
        Ok(Self {
            lock,
            large,
            _drafts: drafts,
        })
    }

    /// For when the data is on the disk. `journal` has the hashes of all but the `earlier` pieces.
    pub fn end(self, cut: &Cut, journal: &Journal, earlier: &Pieces) -> Result<()> {
        for (index, draft, _) in &self.large {
            let (all, hashes) = (cut.numbers_of_file(*index), draft.journal()?);
            let kept: usize = cut::clip(earlier, all.clone()).map(|run| run.len()).sum();
            hashes.forget_from(kept as u32)?;
            hashes.copy(
                kept as u32..all.len() as u32,
                journal,
                all.start + kept as u32,
            )?;
        }
        syncfs(&self.lock).context(|| "sync the drafts")?;
        for (_, draft, since) in self.large {
            if let Some(ctime) = draft.ctime() {
                let path = draft.0.with_extension("stamp");
                let text =
                    postcard::to_stdvec(&Stamp { ctime, since }).map_err(std::io::Error::other);
                text.and_then(|text| fs::write(&path, text))
                    .at("write", &path)?;
            }
        }
        Ok(())
    }
}
