//! The manifest: what a volume holds, and where in the image.

use std::collections::HashSet;

use blake3::Hash;
use serde::{Deserialize, Serialize};

use super::key::Key;
use crate::error::{Code, Error, Kind, Result};
use crate::os::direct_io::{BLOCK, round_up};
use crate::protocol::paths::Name;

pub const FORMAT: u32 = 1;
pub const MAX_FILES: usize = 200_000;
pub const MAX_MANIFEST: u64 = 256 << 20;
pub const MAX_KEY: usize = 16 << 10;
/// EROFS numbers blocks with 32 bits. The rest of the 16 TiB is for the manifest and directories.
pub const MAX_DATA: u64 = 15 << 40;
/// The first block holds the locator and the superblock.
pub const DATA_START: u64 = BLOCK as u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FileKind {
    File,
    Symlink,
    Directory,
}

/// One version of one file. A caller of `pack` gives all but the last two fields.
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
}

fn hash_of_nothing() -> Hash {
    blake3::hash(b"")
}

impl Revision {
    /// Why no volume can hold this revision, if that is so.
    pub fn flaw(&self) -> Option<String> {
        let marker = self.size == 0 && self.key.last().is_none_or(|&last| last == b'/');
        match self.kind {
            _ if self.key.len() > MAX_KEY => Some(format!("the key is over {MAX_KEY} bytes long")),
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub format: u32,
    pub volume: Name,
    pub source: Name,
    pub source_url: String,
    pub campaign: Option<Key>,
    /// In the order of their keys, which is also the order of their data.
    pub files: Vec<Revision>,
}

impl Manifest {
    /// One line of JSON.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = serde_json::to_vec(self).map_err(|error| {
            Error::permanent(Code::Bug, format!("cannot write the manifest: {error}"))
        })?;
        bytes.push(b'\n');
        if bytes.len() as u64 > MAX_MANIFEST {
            return Err(Error::permanent(
                Code::TooLarge,
                format!(
                    "the manifest of {} is over the limit of {} MiB; put fewer files into a volume",
                    self.volume,
                    MAX_MANIFEST >> 20
                ),
            ));
        }
        Ok(bytes)
    }

    /// Sorts the files, and refuses a volume that is too large before any work is done on it.
    pub fn check_limits(&mut self) -> Result<()> {
        check_count(self.files.len())?;
        self.files.sort_by(|a, b| a.key.cmp(&b.key));
        check_distinct(&self.files)
            .map_err(|flaw| Error::permanent(Code::BadRequest, format!("bad arguments: {flaw}")))?;
        lay_out(&mut self.files)?;
        self.to_bytes().map(drop)
    }

    /// Accepts only what `pack` could have written, so that readers can trust its numbers.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let flaw = match serde_json::from_slice::<Self>(bytes) {
            Ok(manifest) => match manifest.check() {
                Ok(()) => return Ok(manifest),
                Err(flaw) => flaw,
            },
            Err(error) => error.to_string(),
        };
        check_format(bytes, "the manifest")?;
        Err(Error::damaged(format!("the manifest is not valid: {flaw}")))
    }

    fn check(&self) -> Result<(), String> {
        if self.format != FORMAT || self.files.len() > MAX_FILES {
            return Err("another format, or too many files".into());
        }
        check_distinct(&self.files)?;
        let mut end = DATA_START;
        for file in &self.files {
            if let Some(flaw) = file.flaw() {
                return Err(flaw);
            }
            let fits = file
                .offset
                .checked_add(file.size)
                .is_some_and(|end| end <= MAX_DATA);
            let in_order = if file.size == 0 {
                file.offset == 0
            } else {
                file.offset >= end
            };
            if !(fits && in_order && file.offset.is_multiple_of(BLOCK as u64)) {
                return Err(format!("{:?} has an impossible offset", file.key));
            }
            end = end.max(file.offset + file.size);
        }
        Ok(())
    }

    /// Where the data of the last file ends, in whole blocks. The manifest starts there.
    pub fn data_end(&self) -> u64 {
        let ends = self
            .files
            .iter()
            .map(|file| round_up(file.offset + file.size));
        ends.fold(DATA_START, u64::max)
    }
}

/// Gives each file its offset.
pub fn lay_out(files: &mut [Revision]) -> Result<()> {
    let mut end = DATA_START;
    for file in files {
        if file.size > MAX_DATA - end {
            return Err(Error::permanent(
                Code::TooLarge,
                format!(
                    "{:?} takes the volume over the limit of {} TiB; plan smaller volumes",
                    file.key,
                    MAX_DATA >> 40
                ),
            ));
        }
        file.offset = if file.size == 0 { 0 } else { end };
        end += round_up(file.size);
    }
    Ok(())
}

/// What a JSON object says its format is, whatever else it has.
pub fn format_of(object: &[u8]) -> Option<u32> {
    #[derive(Deserialize)]
    struct Versioned {
        format: u32,
    }
    let found = serde_json::from_slice::<Versioned>(object).ok();
    found.map(|found| found.format)
}

/// Refuses a JSON object that a later version wrote. `what` names it.
pub fn check_format(object: &[u8], what: impl std::fmt::Display) -> Result<()> {
    match format_of(object) {
        Some(format) if format > FORMAT => Err(Error::new(
            Kind::OtherFormat,
            Code::LaterFormat,
            format!(
                "{what} has format {format}, and this agent reads format {FORMAT}; upgrade \
                 shotrelay, and the agent at this site"
            ),
        )),
        _ => Ok(()),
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

pub fn check_count(files: usize) -> Result<()> {
    if files <= MAX_FILES {
        return Ok(());
    }
    Err(Error::permanent(
        Code::TooLarge,
        format!(
            "{files} files are over the limit of {MAX_FILES} in a volume; plan smaller volumes"
        ),
    ))
}

/// A hash as 64 hexadecimal digits.
pub mod hex_hash {
    use blake3::Hash;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(hash: &Hash, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&hash.to_hex())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Hash, D::Error> {
        Hash::from_hex(String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }

    pub fn optional<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Hash>, D::Error> {
        let hash = Option::<String>::deserialize(deserializer)?.map(Hash::from_hex);
        hash.transpose().map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
pub mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::{Index, select};
    use proptest::test_runner::RngSeed;

    use super::super::{erofs, pieces};
    use super::*;

    pub fn seeded(cases: u32) -> ProptestConfig {
        let config = ProptestConfig::with_cases(cases);
        ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..config
        }
    }

    pub fn revision(key: &[u8], size: u64) -> Revision {
        Revision {
            id: 0,
            key: Key(key.into()),
            sequence: 1,
            kind: FileKind::File,
            size,
            mtime_ns: -1,
            mode: 0o644,
            token: "t".into(),
            md5: None,
            shot: Some(7),
            diagnostic: None,
            blake3: hash_of_nothing(),
            offset: 0,
        }
    }

    fn manifest() -> Manifest {
        let name = |text: &str| Name::try_from(text.to_owned()).unwrap();
        Manifest {
            format: FORMAT,
            volume: name("lhd-1"),
            source: name("lhd"),
            source_url: "s3://lhd".into(),
            campaign: None,
            files: vec![
                Revision {
                    id: 1,
                    offset: 4096,
                    ..revision(b"a", 5000)
                },
                Revision {
                    id: 2,
                    kind: FileKind::Directory,
                    ..revision(b"a/", 0)
                },
                Revision {
                    id: 3,
                    offset: 12288,
                    ..revision(b"a/\xff", 1)
                },
            ],
        }
    }

    #[test]
    fn a_manifest_reads_back_as_it_was_written() {
        assert_eq!(
            Manifest::parse(&manifest().to_bytes().unwrap()).unwrap(),
            manifest()
        );
    }

    #[test]
    fn overlapping_files_are_damage() {
        let mut manifest = manifest();
        manifest.files[2].offset = 8192;
        assert_eq!(
            Manifest::parse(&manifest.to_bytes().unwrap())
                .unwrap_err()
                .kind,
            Kind::Damaged
        );
    }

    #[test]
    fn a_later_format_asks_for_an_upgrade() {
        let error = Manifest::parse(br#"{"format": 2, "files": "otherwise"}"#).unwrap_err();
        assert!(error.kind == Kind::OtherFormat && error.message.contains("upgrade"));
    }

    #[test]
    fn a_manifest_over_the_limit_is_refused() {
        let manifest = Manifest {
            source_url: "\0".repeat(43 << 20),
            ..manifest()
        };
        assert!(manifest.to_bytes().unwrap_err().message.contains("256 MiB"));
    }

    proptest! {
        #![proptest_config(seeded(5000))]

        #[test]
        fn a_mutated_manifest_is_refused_or_safe_to_use(
            edits in vec((any::<Index>(), 0..3usize, prop_oneof![
                vec(any::<u8>(), 0..2),
                select(vec!["0", "9", "/", "-", "\"", "4096", "18446744073709551615", "null"])
                    .prop_map(Vec::from),
            ]), 1..3),
        ) {
            let mut bytes = manifest().to_bytes().unwrap();
            for (place, removed, inserted) in edits {
                let start = place.index(bytes.len() - removed);
                bytes.splice(start..start + removed, inserted);
            }
            if let Ok(manifest) = Manifest::parse(&bytes) {
                prop_assert!(erofs::frame(&manifest, &bytes).tail.len().is_multiple_of(BLOCK));
                for batch in pieces::batches(&manifest.files) {
                    prop_assert!(batch.offset + batch.len as u64 <= manifest.data_end());
                }
            }
        }
    }
}
