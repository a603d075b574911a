//! Which chunks of `image.part` are on the disk, so that a broken transfer resumes.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::engine::chunk::{self, CHUNK, Chunks};
use crate::error::{Context, Result};
use crate::os::disk;

const FORMAT: u32 = 1;
const JOURNAL: &str = "image.journal";
const DRAFT: &str = "image.journal.new";

/// What a journal describes. It is not valid for any other image, file or format.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Subject {
    format: u32,
    hash: String,
    size: u64,
    chunk: usize,
    inode: u64,
}

#[derive(Serialize, Deserialize)]
struct Record {
    subject: Subject,
    written: Vec<Range<u32>>,
}

pub struct Journal {
    directory: PathBuf,
    subject: Subject,
}

impl Journal {
    pub fn new(directory: &Path, hash: &str, size: u64, inode: u64) -> Self {
        Self {
            directory: directory.into(),
            subject: Subject {
                format: FORMAT,
                hash: hash.into(),
                size,
                chunk: CHUNK,
                inode,
            },
        }
    }

    /// None if there is no journal of this image, or a crash has torn it.
    pub fn load(&self) -> Option<Chunks> {
        let text = fs::read(self.directory.join(JOURNAL)).ok()?;
        let record: Record = serde_json::from_slice(&text).ok()?;
        (record.subject == self.subject).then(|| chunk::within(self.subject.size, record.written))
    }

    /// The chunks must have been synced. The journal isn't, since an older one is still true.
    pub fn save(&self, written: &Chunks) -> Result<()> {
        let record = Record {
            subject: self.subject.clone(),
            written: written.iter().cloned().collect(),
        };
        let draft = self.directory.join(DRAFT);
        let text = serde_json::to_vec(&record).at("write", &draft)?;
        fs::write(&draft, text).at("write", &draft)?;
        fs::rename(&draft, self.directory.join(JOURNAL)).at("rename", &draft)
    }

    /// Durably, or after a crash it could vouch for a file that was begun again.
    pub fn remove(directory: &Path) -> Result<()> {
        disk::remove_file(&directory.join(DRAFT))?;
        let path = directory.join(JOURNAL);
        match disk::if_found(fs::remove_file(&path)).at("remove", &path)? {
            Some(()) => disk::sync(directory),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_journal_speaks_only_of_its_own_image_and_file() {
        let directory = tempfile::tempdir().unwrap();
        let journal = |hash, size, inode| Journal::new(directory.path(), hash, size, inode);
        let written = Chunks::from_iter([0..2, 5..7]);
        journal("a", 1 << 20, 9).save(&written).unwrap();
        assert_eq!(journal("a", 1 << 20, 9).load(), Some(written));
        assert_eq!(journal("b", 1 << 20, 9).load(), None);
        assert_eq!(journal("a", 2 << 20, 9).load(), None);
        assert_eq!(journal("a", 1 << 20, 8).load(), None);
        fs::write(directory.path().join(JOURNAL), "{\"subj").unwrap();
        assert_eq!(journal("a", 1 << 20, 9).load(), None);
    }
}
