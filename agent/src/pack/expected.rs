//! Compares what a pass has read with what was known of each file.

use std::collections::HashMap;

use blake3::Hash;

use crate::error::{Code, Outcome};
use crate::protocol::Failed;
use crate::volume::checksum::Checksum;
use crate::volume::entry::Entry;
use crate::volume::revision::Revision;

/// By id.
pub struct Expected<'a>(HashMap<u64, &'a Entry>);

impl<'a> Expected<'a> {
    pub fn of(entries: &'a [Entry]) -> Self {
        Self(entries.iter().map(|entry| (entry.file.id, entry)).collect())
    }

    pub fn has(&self, id: u64) -> bool {
        self.0.contains_key(&id)
    }

    /// Of the files that have no hash yet, by their index.
    pub fn checksums(&self, files: &[Revision]) -> HashMap<usize, &'a Checksum> {
        let checksum = |(index, file): (usize, &Revision)| {
            let entry = self
                .0
                .get(&file.id)
                .filter(|entry| entry.blake3.is_none())?;
            Some((index, entry.checksum.as_ref()?))
        };
        files.iter().enumerate().filter_map(checksum).collect()
    }

    /// The files as a manifest has them, and those that are left out. A file that has no entry is
    /// in neither list.
    pub fn judge(
        &self,
        files: &[Revision],
        hashes: Vec<Outcome<Hash>>,
        from_store: bool,
    ) -> (Vec<Revision>, Vec<Failed>) {
        let (code, whose) = match from_store {
            true => (Code::Checksum, "the store's copy"),
            false => (Code::SourceDamaged, "the source's file"),
        };
        let (mut good, mut left_out) = (Vec::new(), Vec::new());
        for (file, hash) in files.iter().zip(hashes) {
            let Some(entry) = self.0.get(&file.id) else {
                continue;
            };
            let hash = if file.is_borrowed() {
                Ok(file.blake3)
            } else {
                hash
            };
            match (hash, entry.blake3) {
                (Err(error), _) => left_out.push(Failed::of(file.id, error)),
                (Ok(hash), Some(known)) if hash != known => {
                    let reason = format!("{whose} has the BLAKE3 hash {hash}, not {known}");
                    left_out.push(Failed::new(file.id, code, reason));
                }
                (Ok(blake3), _) => good.push(Revision {
                    blake3,
                    md5: entry.file.md5.clone(),
                    ..file.clone()
                }),
            }
        }
        (good, left_out)
    }
}

pub fn hashes(files: &[Revision]) -> Vec<(u64, String)> {
    Vec::from_iter(files.iter().map(|file| (file.id, file.blake3.to_string())))
}
