//! A record of a large shot that lists only how it differs from an earlier, complete record.

use std::collections::BTreeSet;

use blake3::Hash;
use serde::{Deserialize, Serialize};

use super::member::{Member, find};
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
    /// None if the record should be written complete. `touched` is from `previous`'s lineage.
    pub fn of(previous: &[Member], files: &[Member], touched: &BTreeSet<Key>) -> Option<Self> {
        let keys = previous.iter().chain(files).map(|member| &member.file.key);
        let differing = keys.filter(|key| find(previous, key) != find(files, key));
        let touched = BTreeSet::from_iter(differing.chain(touched));
        if files.len() < FEWEST_FILES || touched.len() * SHARE >= files.len() {
            return None;
        }
        let (mut changed, mut dropped) = (Vec::new(), Vec::new());
        for key in touched {
            match find(files, key) {
                Some(member) => changed.push(member.clone()),
                None => dropped.push(key.clone()),
            }
        }
        Some(Self { changed, dropped })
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
