//! What was published while a check ran, and so is not reported as damage.

use std::collections::HashSet;
use std::fs::File;

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;

use super::report::Finding;
use crate::audit::files::below;
use crate::audit::reader::Reader;
use crate::audit::{image, receipt};
use crate::error::Result;
use crate::store::damage::Flaw;
use crate::store::layout::publish_lock;
use crate::store::shots::record::RecordName;
use crate::store::shots::records::Records;
use crate::volume::key::Key;

#[derive(Default)]
pub struct Changes {
    keys: HashSet<Key>,
    /// Those that give no key: of images, and hashed ones.
    paths: HashSet<Vec<u8>>,
    folders: HashSet<Key>,
}

impl Changes {
    /// Since the store had these `receipts` and `records`.
    pub fn since(
        reader: &Reader,
        source: &str,
        receipts: &HashSet<String>,
        records: &[RecordName],
    ) -> Result<Self> {
        await_writer(reader, source)?;
        let mut changes = Self::default();
        let names = receipt::names(reader, source)?;
        for name in names.iter().filter(|name| !receipts.contains(&name.text)) {
            let read = receipt::read(reader, source, &[&name.text])?;
            for manifest in read.into_iter().flatten().map(|new| new.sealed.manifest) {
                let campaign = manifest.campaign.as_ref();
                let path = image::path(source, campaign, &manifest.volume);
                changes.paths.insert(path);
                for file in manifest.files {
                    let hashed = reader.store.backend.hashed_path(source, &file.key);
                    changes
                        .paths
                        .extend(hashed.map(|path| below(source, &path)));
                    changes.keys.insert(file.key);
                }
            }
        }
        let check = || reader.call.check();
        let folders = Records::list(reader.store, source, &check)?
            .newest()
            .readable()
            .read(
                |name| records.binary_search(name).is_err(),
                |record| Ok(record.folder),
            )?;
        changes.folders.extend(folders.into_iter().flatten());
        Ok(changes)
    }

    /// `key` is the finding's own, or that which its path has.
    pub fn explain(&self, finding: &Finding, key: Option<&Key>) -> bool {
        let changed = |key| self.keys.contains(key) || is_within(&self.folders, key);
        key.is_some_and(changed)
            || (finding.flaw == Flaw::Unknown && self.paths.contains(&finding.name.0))
    }
}

pub fn is_within(folders: &HashSet<Key>, key: &Key) -> bool {
    !folders.is_empty()
        && key
            .folders()
            .any(|folder| folders.contains(&Key(folder.into())))
}

/// A publish writes its receipt before it frees the lock. A reader may be unable to open that.
fn await_writer(reader: &Reader, source: &str) -> Result<()> {
    if reader.store.in_s3() {
        return Ok(());
    }
    let Ok(lock) = File::open(reader.store.backend.lock_path(&publish_lock(source))?) else {
        return Ok(());
    };
    let held = || flock(&lock, FlockOperation::NonBlockingLockShared) == Err(Errno::WOULDBLOCK);
    reader.call.wait_for(|| Ok((!held()).then_some(())))
}
