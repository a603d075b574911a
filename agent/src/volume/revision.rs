//! A revision: one version of one file.

use std::collections::HashSet;

use blake3::Hash;
use rustix::fs::{Timespec, Timestamps, UTIME_NOW};
use serde::{Deserialize, Serialize};

use super::hex_hash;
use super::key::Key;
use crate::error::Result;
use crate::os::direct_io::BLOCK;
use crate::os::stat::FileKind;
use crate::protocol::paths::Name;

pub const MAX_KEY: usize = 16 << 10;

/// One version of one file. A caller of `pack` gives no `offset`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Revision {
    pub id: u64,
    pub key: Key,
    pub sequence: u64,
    pub kind: FileKind,
    pub size: u64,
    pub mtime_ns: i64,
    pub mode: u32,
    pub token: String,
    pub md5: Option<String>,
    pub shot: Option<i64>,
    pub diagnostic: Option<Key>,
    #[serde(with = "hex_hash", default = "hash_of_nothing")]
    pub blake3: Hash,
    /// Where the data starts in the image, or 0 if there is none.
    #[serde(default)]
    pub offset: u64,
    /// For a file whose bytes the stores have already, the volumes that brought them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lies_in: Vec<Name>,
}

pub fn hash_of_nothing() -> Hash {
    blake3::hash(b"")
}

impl Revision {
    pub fn is_borrowed(&self) -> bool {
        !self.lies_in.is_empty()
    }

    /// The bytes that it has in its own volume.
    pub fn room(&self) -> u64 {
        if self.is_borrowed() { 0 } else { self.size }
    }

    /// Whether it may be read from the start of a file that has grown. Either its hash will tell,
    /// or it has no token and stands for whatever is there.
    pub fn may_be_prefix(&self) -> bool {
        self.kind == FileKind::File && (self.token.is_empty() || self.blake3 != hash_of_nothing())
    }

    /// Why no volume can hold this revision, if that is so.
    pub fn flaw(&self) -> Option<String> {
        let marker = self.size == 0 && self.key.last().is_none_or(|&last| last == b'/');
        match self.kind {
            _ if self.key.len() > MAX_KEY => Some(format!("the key is over {MAX_KEY} bytes long")),
            FileKind::Directory | FileKind::Symlink if self.is_borrowed() => {
                Some("only a file can be borrowed".into())
            }
            FileKind::Directory if !marker => {
                Some("a directory needs size 0 and a key that ends in /".into())
            }
            FileKind::Symlink if !(1..BLOCK as u64).contains(&self.size) => Some(format!(
                "a symlink's target must have 1 to {} bytes",
                BLOCK - 1
            )),
            _ => None,
        }
    }

    /// The mode of a copy: never setuid, and always open to its owner.
    pub fn permissions(&self) -> u32 {
        match self.kind {
            FileKind::File => self.mode & 0o777 | 0o400,
            FileKind::Symlink => 0o777,
            // Whoever may list a directory may enter it.
            FileKind::Directory => self.mode & 0o777 | 0o700 | (self.mode & 0o044) >> 2,
        }
    }

    /// Seconds and nanoseconds.
    pub fn mtime(&self) -> (i64, i64) {
        (
            self.mtime_ns.div_euclid(1_000_000_000),
            self.mtime_ns.rem_euclid(1_000_000_000),
        )
    }
}

/// Checks that the keys rise and that no id comes twice.
pub fn check_distinct<'a>(files: impl IntoIterator<Item = &'a Revision>) -> Result<(), String> {
    let (mut ids, mut last) = (HashSet::new(), None);
    for Revision { id, key, .. } in files {
        if last.replace(key) >= Some(key) {
            return Err(format!("the key {key:?} is repeated or out of order"));
        }
        if !ids.insert(id) {
            return Err(format!("the id {id} is repeated"));
        }
    }
    Ok(())
}

pub fn timestamps(file: &Revision) -> Timestamps {
    let (tv_sec, tv_nsec) = file.mtime();
    Timestamps {
        // File systems on libfuse 2 ignore a call that sets only one of the times.
        last_access: Timespec {
            tv_sec: 0,
            tv_nsec: UTIME_NOW,
        },
        last_modification: Timespec { tv_sec, tv_nsec },
    }
}
