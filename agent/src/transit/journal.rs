//! The hash of each piece that has passed through this node, in a file beside the layout.
//!
//! Until it is closed, it promises nothing about a disk. Each entry has a checksum, so one
//! that is torn, half written or from another volume reads as `Nothing`. Whoever resumes reads the
//! data again, and compares it.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use crc_fast::CrcAlgorithm;

use super::cut::{self, Chunks, Cut};
use super::tree::Share;
use crate::error::{Code, Context, Error, Result};
use crate::os::{direct_io, disk, lock};

const NAME: &str = "journal";
/// Beside it, once nothing more will be noted.
const CLOSED: &str = "journal.closed";
const ENTRY: usize = size_of::<Share>() + size_of::<u64>();
const FAILED: Share = [0xff; 32];
/// Chunks whose entries are read at once.
pub const PAGE: u32 = 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Noted {
    Nothing,
    /// It could not be read, here or at an earlier site.
    Failed,
    Hashed(Share),
}

pub struct Journal {
    file: File,
    path: PathBuf,
    salt: blake3::Hash,
}

impl Journal {
    /// `subject` names the bytes, as the hash of a layout does.
    pub fn open(directory: &Path, subject: &str) -> Result<Self> {
        Self::at(directory.join(NAME), subject.as_bytes())
    }

    pub fn at(path: PathBuf, subject: &[u8]) -> Result<Self> {
        Ok(Self {
            file: lock::open(&path).at("open", &path)?,
            path,
            salt: blake3::hash(subject),
        })
    }

    pub fn reopen(directory: &Path) -> Result<()> {
        disk::remove_file(&directory.join(CLOSED))
    }

    pub fn remove(directory: &Path) -> Result<()> {
        Self::reopen(directory)?;
        disk::remove_file(&directory.join(NAME))
    }

    /// Says durably that the site has all that it will get, so nobody waits for a lost entry.
    pub fn close(&self) -> Result<()> {
        self.file.sync_data().at("sync", &self.path)?;
        let path = self.path.with_file_name(CLOSED);
        File::create(&path).at("make", &path)?;
        path.parent().map_or(Ok(()), disk::sync)
    }

    pub fn is_closed(&self) -> bool {
        self.path.with_file_name(CLOSED).exists()
    }

    /// Fails once it has been removed.
    pub fn check(&self) -> Result<()> {
        if self.file.metadata().at("examine", &self.path)?.nlink() > 0 {
            return Ok(());
        }
        let path = self.path.display();
        let message = format!("{path} was removed, because its volume was begun again; try again");
        Err(Error::temporary(Code::EngineFailed, message))
    }

    pub fn read(&self, pieces: Range<u32>) -> Result<Vec<Noted>> {
        let mut bytes = vec![0; pieces.len() * ENTRY];
        direct_io::read_at(&self.file, &mut bytes, offset(pieces.start)).at("read", &self.path)?;
        let parse = |(number, entry): (u32, &[u8; ENTRY])| match entry.first_chunk() {
            Some(share) if *entry == [0; ENTRY] || self.entry(number, share) != *entry => {
                Noted::Nothing
            }
            Some(&FAILED) => Noted::Failed,
            share => share.map_or(Noted::Nothing, |&share| Noted::Hashed(share)),
        };
        Ok(pieces.zip(bytes.as_chunks().0).map(parse).collect())
    }

    pub fn write(&self, first: u32, noted: impl IntoIterator<Item = Noted>) -> Result<()> {
        let entries = (first..).zip(noted).map(|(number, noted)| match noted {
            Noted::Nothing => [0; ENTRY],
            Noted::Failed => self.entry(number, &FAILED),
            Noted::Hashed(share) => self.entry(number, &share),
        });
        let entries = Vec::from_iter(entries);
        let written = self
            .file
            .write_all_at(entries.as_flattened(), offset(first));
        written.at("write", &self.path)
    }

    /// Takes over the hashes that another journal has for these pieces, from its piece `first` on.
    pub fn copy(&self, pieces: Range<u32>, from: &Self, first: u32) -> Result<()> {
        cut::runs(pieces.clone(), PAGE).try_for_each(|run| {
            let start = first + (run.start - pieces.start);
            let noted = from.read(start..start + run.len() as u32)?.into_iter();
            let hashes = noted.map(|noted| match noted {
                Noted::Failed => Noted::Nothing,
                other => other,
            });
            self.write(run.start, hashes)
        })
    }

    /// Forgets this piece and all later ones.
    pub fn forget_from(&self, piece: u32) -> Result<()> {
        self.file.set_len(offset(piece)).at("truncate", &self.path)
    }

    /// Those of `chunks` whose pieces are all noted. It looks no further than `most_absent` others.
    pub fn present(&self, cut: &Cut, chunks: &Chunks, mut most_absent: u32) -> Result<Chunks> {
        let end = self.file.metadata().at("examine", &self.path)?.len();
        let mut present = Chunks::new();
        for run in chunks.iter().flat_map(|run| cut::runs(run.clone(), PAGE)) {
            let numbers = cut.numbers(&run);
            if most_absent == 0 || offset(numbers.start) >= end {
                break;
            }
            let noted = self.read(numbers)?;
            let mut noted = &noted[..];
            for chunk in run.map(cut::one) {
                let own = noted.split_off(..cut.numbers(&chunk).len());
                match own.is_some_and(|own| !own.contains(&Noted::Nothing)) {
                    true => present.insert(chunk),
                    false => most_absent = most_absent.saturating_sub(1),
                }
            }
        }
        Ok(present)
    }

    fn entry(&self, number: u32, share: &Share) -> [u8; ENTRY] {
        let covered = [self.salt.as_bytes(), share, &number.to_le_bytes()[..]].concat();
        let sum = crc_fast::checksum(CrcAlgorithm::Crc64Nvme, &covered);
        let mut entry = [0; ENTRY];
        entry[..share.len()].copy_from_slice(share);
        entry[share.len()..].copy_from_slice(&sum.to_le_bytes());
        entry
    }
}

fn offset(number: u32) -> u64 {
    u64::from(number) * ENTRY as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_speaks_only_of_its_own_piece_of_its_own_volume() {
        let directory = tempfile::tempdir().unwrap();
        let open = |subject| Journal::open(directory.path(), subject).unwrap();
        let noted = [Noted::Hashed([0; 32]), Noted::Nothing, Noted::Failed];
        let journal = open("a");
        journal.write(0, noted).unwrap();
        assert_eq!(
            journal.read(0..4).unwrap(),
            [&noted[..], &[Noted::Nothing]].concat()
        );
        assert_eq!(open("b").read(0..3).unwrap(), [Noted::Nothing; 3]);

        let first = &std::fs::read(&journal.path).unwrap()[..ENTRY];
        journal.file.write_all_at(first, offset(1)).unwrap();
        journal.file.write_all_at(&[1], offset(2)).unwrap();
        let cut = Cut::plain(0, 4 * cut::CHUNK as u64);
        assert_eq!(
            journal.present(&cut, &cut.all(), 9).unwrap(),
            cut.within(Some(0..1))
        );
    }
}
