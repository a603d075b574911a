//! An image on its way into the spool: the claim on its slot, `image.part` and the journal.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::backlog::Backlog;
use super::journal::Journal;
use super::sink::Sink;
use crate::engine::args::Transfer;
use crate::engine::chunk::{self, Chunks};
use crate::error::{Code, Context, Error, Kind, Result};
use crate::os::{direct_io, disk};
use crate::spool::Claim;
use crate::volume::image::Image;

/// A kill costs about this much of the transfer.
const CHECKPOINT_EVERY: Duration = Duration::from_secs(1);

pub struct Part {
    pub sink: Arc<Sink>,
    claim: Claim,
    size: u64,
    journal: Journal,
    journalled: Chunks,
    checkpointed: Instant,
    sync_failed: bool,
}

impl Part {
    /// None if the image is there already.
    pub fn open(claim: Claim, transfer: &Transfer, backlog: Arc<Backlog>) -> Result<Option<Self>> {
        let (image, path, size) = (claim.image(), claim.part(), transfer.size);
        let found = disk::if_found(fs::metadata(&image)).at("read", &image)?;
        if found.is_some_and(|found| found.len() == size) && has_manifest(&image, &transfer.hash)? {
            Journal::remove(claim.directory())?;
            // Whoever renamed it may have been killed before this.
            return disk::sync(claim.directory()).map(|()| None);
        }
        disk::remove_file(&image)?;

        let file = direct_io::create(&path).at("create", &path)?;
        let found = file.metadata().at("read", &path)?;
        let journal = Journal::new(claim.directory(), &transfer.hash, size, found.ino());
        let intact = (size..=direct_io::round_up(size)).contains(&found.len());
        let journalled = match journal.load().filter(|_| intact) {
            Some(journalled) => journalled,
            None => {
                Journal::remove(claim.directory())?;
                file.set_len(0).at("truncate", &path)?;
                if let Err(error) = disk::allocate(&file, direct_io::round_up(size)) {
                    // A failed reservation keeps what it got, which may be all the free space.
                    disk::remove_file(&path)?;
                    return Err(error).at("reserve space for", &path);
                }
                Chunks::new()
            }
        };
        Ok(Some(Self {
            sink: Sink::new(file, path, size, journalled.clone(), backlog).into(),
            claim,
            size,
            journal,
            journalled,
            checkpointed: Instant::now(),
            sync_failed: false,
        }))
    }

    pub fn missing(&self) -> Chunks {
        chunk::missing(self.size, &self.journalled)
    }

    /// Fails if the slot was lost or a write failed. Call it several times a second.
    pub fn tend(&mut self) -> Result<()> {
        self.claim.check()?;
        self.sink.nudge()?;
        if self.checkpointed.elapsed() >= CHECKPOINT_EVERY {
            self.checkpoint()?;
        }
        Ok(())
    }

    /// Makes the image durable under its final name.
    pub fn finish(self) -> Result<()> {
        self.sink.close()?;
        if !chunk::missing(self.size, &self.sink.written()).is_empty() {
            return Err(Error::temporary(
                Code::EngineFailed,
                "the transfer ended with chunks unwritten; try again",
            ));
        }
        self.sink.trim()?;
        self.sink.sync()?;
        self.claim.finish()?;
        Journal::remove(self.claim.directory())
    }

    /// Keeps what has arrived for the next call, as far as the disk allows.
    pub fn abandon(mut self) {
        let _ = self.sink.close();
        // After a failed sync, a second one succeeds without meaning that the data is safe.
        if self.sync_failed {
            return;
        }
        let _ = self.checkpoint();
    }

    fn checkpoint(&mut self) -> Result<()> {
        let written = self.sink.written();
        if written != self.journalled {
            self.sink.sync().inspect_err(|_| self.sync_failed = true)?;
            self.journal.save(&written)?;
            self.journalled = written;
        }
        self.checkpointed = Instant::now();
        Ok(())
    }
}

/// A call that gives no hash, as a benchmark's, has nothing to compare.
fn has_manifest(image: &Path, hash: &str) -> Result<bool> {
    match blake3::Hash::from_hex(hash).map(|hash| Image::open(image, &hash)) {
        Ok(Err(error)) if error.kind == Kind::Damaged => Ok(false),
        Ok(Err(error)) => Err(error),
        Ok(Ok(_)) | Err(_) => Ok(true),
    }
}
