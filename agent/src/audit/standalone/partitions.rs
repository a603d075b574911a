//! Groups more records than fit into memory, through temporary files that have no names.

use std::fs::{self, File, OpenOptions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{BufReader, BufWriter, Seek};
use std::marker::PhantomData;
use std::os::unix::fs::OpenOptionsExt;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Context, Result};
use crate::os::disk;

/// Well below the usual limit of 1,024 descriptors.
const MAX_PARTITIONS: u64 = 512;
/// The bytes of receipts that go to one partition.
const PARTITION_BYTES: u64 = 16 << 20;

pub struct Partitions<T> {
    files: Vec<BufWriter<File>>,
    kind: PhantomData<T>,
}

impl<T: Serialize + DeserializeOwned> Partitions<T> {
    /// For about this many bytes of records.
    pub fn new(bytes: u64) -> Result<Self> {
        let count = bytes.div_ceil(PARTITION_BYTES).clamp(1, MAX_PARTITIONS);
        Ok(Self {
            files: (0..count).map(|_| nameless()).collect::<Result<_>>()?,
            kind: PhantomData,
        })
    }

    /// Records of one `group` end up in one partition.
    pub fn add(&mut self, group: &[u8], record: &T) -> Result<()> {
        let mut hasher = DefaultHasher::new();
        group.hash(&mut hasher);
        let index = hasher.finish() as usize % self.files.len();
        serde_json::to_writer(&mut self.files[index], record).context(using)
    }

    pub fn into_partitions(self) -> impl Iterator<Item = Result<impl Iterator<Item = Result<T>>>> {
        self.files.into_iter().map(|file| {
            let mut file = file.into_inner().context(using)?;
            file.rewind().context(using)?;
            let records = serde_json::Deserializer::from_reader(BufReader::new(file));
            Ok(records.into_iter().map(|record| record.context(using)))
        })
    }
}

fn nameless() -> Result<BufWriter<File>> {
    let path = std::env::temp_dir().join(format!("shotrelay-{}", disk::random_id()?));
    let mut options = OpenOptions::new();
    options.read(true).write(true).create_new(true).mode(0o600);
    let file = options.open(&path).context(using)?;
    fs::remove_file(&path).context(using)?;
    Ok(BufWriter::new(file))
}

fn using() -> String {
    let directory = std::env::temp_dir();
    format!("use a file in {} (TMPDIR)", directory.display())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_group_comes_back_whole_in_one_of_many_piles() {
        let mut partitions = Partitions::new(8 * PARTITION_BYTES).unwrap();
        for number in 0..3000u32 {
            let group = number % 1000;
            partitions
                .add(&group.to_le_bytes(), &(group, number))
                .unwrap();
        }
        let mut total = 0;
        for partition in partitions.into_partitions() {
            let mut partition = Vec::from_iter(partition.unwrap().map(Result::unwrap));
            partition.sort_unstable();
            assert!(partition.len() < 600);
            assert!(
                partition
                    .chunk_by(|a, b| a.0 == b.0)
                    .all(|all| all.len() == 3)
            );
            total += partition.len();
        }
        assert_eq!(total, 3000);
    }
}
