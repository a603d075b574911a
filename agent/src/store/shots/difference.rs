//! A record of a large shot that lists only how it differs from an earlier, complete record.

use std::collections::BTreeSet;

use blake3::Hash;
use serde::{Deserialize, Serialize};

use super::record::{Member, Record};
use crate::os::permissions::readers_of_all;
use crate::volume::hex_hash;
use crate::volume::key::Key;

/// A smaller shot's complete record costs little.
const FEWEST_FILES: usize = 256;
/// Once one file in this many differs, a complete record is written again.
const SHARE: usize = 4;

/// A complete record of the same folder.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Base {
    pub sequence: u64,
    #[serde(with = "hex_hash")]
    pub files_hash: Hash,
}

/// How a version relates to the last complete record of its folder, which may be its own.
pub struct Lineage {
    pub base: Base,
    /// The keys that were added, changed or dropped since.
    pub touched: BTreeSet<Key>,
}

#[derive(Serialize, Deserialize)]
pub struct Difference {
    changed: Vec<Member>,
    dropped: Vec<Key>,
}

impl Difference {
    /// None if `record` should be written complete.
    pub fn after(previous: &Record, record: &Record) -> Option<(Base, Self)> {
        let Lineage { base, touched } = previous.lineage.as_ref()?;
        // Whoever may read this record must be able to read its base, and no more than that.
        let same_readers = readers_of_all(previous.modes()) == readers_of_all(record.modes());
        let builds_on = base.sequence < record.sequence && previous.shot == record.shot;
        if record.files.len() < FEWEST_FILES || !same_readers || !builds_on {
            return None;
        }
        let keys = previous.files.iter().chain(&record.files);
        let keys = keys.map(|member| &member.file.key);
        let differing = keys.filter(|key| previous.member(key) != record.member(key));
        let touched = BTreeSet::from_iter(differing.chain(touched));
        if touched.len() * SHARE >= record.files.len() {
            return None;
        }
        let (mut changed, mut dropped) = (Vec::new(), Vec::new());
        for key in touched {
            match record.member(key) {
                Some(member) => changed.push(member.clone()),
                None => dropped.push(key.clone()),
            }
        }
        Some((*base, Self { changed, dropped }))
    }

    /// Turns the base's files into this version's.
    pub fn apply(self, base: Base, files: &mut Vec<Member>) -> Lineage {
        let changed = self.changed.iter().map(|member| member.file.key.clone());
        let touched = BTreeSet::from_iter(changed.chain(self.dropped));
        files.retain(|member| !touched.contains(&member.file.key));
        files.extend(self.changed);
        files.sort_by(|a, b| a.file.key.cmp(&b.file.key));
        Lineage { base, touched }
    }
}
