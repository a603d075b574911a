//! Who may write in a volume's directory.
//!
//! `lease` holds the highest lease number seen, and `lock` is locked by the call that is writing.
//! A new holder raises the number and waits for the lock; the old one sees the number and stops.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{Code, Context, Error, Kind, Result};
use crate::os::{disk, lock};
use crate::protocol::Call;
use crate::protocol::paths::{Absolute, Name};

pub const IMAGE: &str = "image.erofs";
pub const PART: &str = "image.part";
pub const STAGED: &str = "staged";
pub const LEASE: &str = "lease";
pub const LOCK: &str = "lock";

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Slot {
    pub spool: Absolute,
    pub volume: Name,
    pub lease: u64,
}

impl Slot {
    pub fn directory(&self) -> PathBuf {
        self.spool.join(&self.volume)
    }

    /// Records the lease number, and waits until any other holder has stopped.
    pub fn claim(&self, call: &Call) -> Result<Claim> {
        let directory = self.directory();
        super::make(&self.spool)?;
        disk::make_private(&directory)?;
        let path = directory.join(LEASE);
        let lease = lock::wait(&path, call)?;
        if read_lease(&lease).at("read", &path)? < self.lease {
            let text = format!("{:020}\n", self.lease);
            lease.write_all_at(text.as_bytes(), 0).at("write", &path)?;
        }
        rustix::fs::flock(&lease, rustix::fs::FlockOperation::Unlock).at("unlock", &path)?;

        let path = directory.join(LOCK);
        let lock = lock::open(&path).at("open", &path)?;
        let claim = Claim {
            slot: self.clone(),
            directory,
            call: call.clone(),
            lease,
            lock,
        };
        call.wait_for(|| {
            let locked = lock::attempt(&claim.lock, &path)?;
            claim.check()?;
            Ok(locked.then_some(()))
        })?;
        Ok(claim)
    }
}

/// The right to write in a volume's directory, until it is dropped.
pub struct Claim {
    slot: Slot,
    directory: PathBuf,
    call: Call,
    lease: File,
    lock: File,
}

impl Claim {
    /// Fails once the call is cancelled, a higher lease is seen or the volume is released.
    /// It costs two system calls.
    pub fn check(&self) -> Result<()> {
        self.call.check()?;
        let Slot { volume, lease, .. } = &self.slot;
        let reading = || format!("read the lease of {volume}");
        if self.lease.metadata().context(reading)?.nlink() == 0 {
            return Err(Error::new(
                Kind::Fenced,
                Code::Fenced,
                format!(
                    "the volume {volume} was released from the spool, so this work on it has stopped"
                ),
            ));
        }
        match read_lease(&self.lease).context(reading)? {
            seen if seen > *lease => Err(Error::new(
                Kind::Fenced,
                Code::Fenced,
                format!(
                    "lease {seen} has taken {volume} over from lease {lease}; a newer task continues it"
                ),
            )),
            _ => Ok(()),
        }
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    pub fn part(&self) -> PathBuf {
        self.directory.join(PART)
    }

    pub fn image(&self) -> PathBuf {
        self.directory.join(IMAGE)
    }

    pub fn staged(&self) -> PathBuf {
        self.directory.join(STAGED)
    }

    /// Syncs `image.part` and renames it to `image.erofs`, durably.
    pub fn finish(&self) -> Result<()> {
        let part = self.part();
        disk::sync(&part)?;
        self.check()?;
        fs::rename(&part, self.image()).at("rename", &part)?;
        disk::sync(&self.directory)?;
        disk::sync(&self.slot.spool)
    }
}

/// An empty file, which a crash can leave, counts as no lease.
fn read_lease(file: &File) -> std::io::Result<u64> {
    let mut text = [0; 20];
    let count = file.read_at(&mut text, 0)?;
    Ok(str::from_utf8(&text[..count])
        .ok()
        .and_then(|text| text.parse().ok())
        .unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slot(spool: &Path, lease: u64) -> Slot {
        serde_json::from_value(serde_json::json!({"spool": spool, "volume": "v", "lease": lease}))
            .unwrap()
    }

    #[test]
    fn a_higher_lease_stops_the_holder_and_keeps_it_out() {
        let spool = tempfile::tempdir().unwrap();
        let (old, new, call) = (
            slot(spool.path(), 1),
            slot(spool.path(), 2),
            Call::detached(),
        );
        let held = old.claim(&call).unwrap();
        std::thread::scope(|scope| {
            let taker = scope.spawn(|| new.claim(&call).map(drop));
            let error = call.wait_for(|| Ok(held.check().err())).unwrap();
            assert_eq!(error.kind, Kind::Fenced);
            assert!(!taker.is_finished());
            drop(held);
            taker.join().unwrap().unwrap();
        });
        assert_eq!(old.claim(&call).err().unwrap().kind, Kind::Fenced);
    }
}
