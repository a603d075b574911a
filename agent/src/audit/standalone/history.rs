//! All that receipts, shot records and listings say about one key.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use crate::audit::files::Expected;
use crate::error::Result;
use crate::os::stat::FileKind;
use crate::store::damage::{Damage, Flaw};
use crate::volume::key::Key;
use crate::volume::revision::Revision;

#[derive(Serialize, Deserialize)]
pub enum Note {
    Listed { key: Key, path: Key },
    Superseded { key: Key, path: Key, size: u64 },
    Recorded(Recorded),
}

#[derive(Serialize, Deserialize)]
pub struct Recorded {
    pub file: Expected,
    pub sequence: u64,
    /// The store shows it, unless it has a newer one.
    pub counts: bool,
    /// In a store of volumes, what reading its image showed. None for an entry of a shot record.
    pub read: Option<Result<(), Damage>>,
}

impl Recorded {
    pub fn note(file: Revision, counts: bool, read: Option<Result<(), Damage>>) -> Note {
        Note::Recorded(Self {
            sequence: file.sequence,
            file: Expected::from(&file),
            counts,
            read,
        })
    }
}

/// All that is known of one key.
#[derive(Default)]
pub struct History {
    pub paths: Vec<Key>,
    /// In `superseded/`, with their sizes.
    pub superseded: Vec<(Key, u64)>,
    pub held: Vec<Recorded>,
}

impl History {
    pub fn newest(&self) -> Option<&Recorded> {
        let counting = self.held.iter().filter(|held| held.counts);
        counting.max_by_key(|held| held.sequence)
    }

    /// One revision for each content that the store has shown, and shows no longer.
    pub fn replaced(&self) -> impl Iterator<Item = &Recorded> {
        let mut hashes = HashSet::<_>::from_iter(self.newest().map(|held| held.file.blake3));
        let shown = |held: &&Recorded| held.counts && held.file.kind != FileKind::Directory;
        (self.held.iter().filter(shown)).filter(move |held| hashes.insert(held.file.blake3))
    }

    /// What is wrong with every image that has these bytes.
    pub fn loss_in_images(&self, old: &Recorded) -> Option<Damage> {
        let same = self
            .held
            .iter()
            .filter(|h| h.file.blake3 == old.file.blake3);
        let reads = same.filter_map(|held| held.read.as_ref());
        let damage = reads.map(|read| read.as_ref().err().filter(|damage| !damage.intact));
        damage.collect::<Option<Vec<_>>>()?.pop().cloned()
    }

    /// One good copy will do, since a repair brings another in a new image.
    pub fn damage_in_images(&self, newest: &Recorded) -> Option<Damage> {
        let same = self.held.iter().filter(|h| h.sequence == newest.sequence);
        let reads = Vec::from_iter(same.filter_map(|held| held.read.as_ref()));
        match reads.last() {
            _ if reads.iter().any(|read| read.is_ok()) => None,
            Some(last) => last.as_ref().err().cloned(),
            None => Some(Damage::new(Flaw::Missing, "no receipt says where it is")),
        }
    }

    /// In S3, a shot's next version is put in place before its record.
    pub fn has_next(&self, newest: &Recorded, damage: &Damage) -> bool {
        let next = self.held.iter().filter(|h| h.sequence > newest.sequence);
        next.map(|held| held.file.blake3.to_string())
            .any(|hash| Some(hash) == damage.blake3)
    }
}
