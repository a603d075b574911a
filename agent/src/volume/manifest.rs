//! The manifest: what a volume holds, and where in the image.

use serde::{Deserialize, Serialize};

use super::format::{BORROWING, FORMAT, check_format_up_to};
use super::key::Key;
use super::revision::{Revision, check_distinct};
use crate::error::{Code, Error, Result};
use crate::os::direct_io::{BLOCK, round_up};
use crate::protocol::paths::Name;

pub const MAX_FILES: usize = 200_000;
pub const MAX_MANIFEST: u64 = 256 << 20;
/// EROFS numbers blocks with 32 bits. The rest of the 16 TiB is for the manifest and directories.
pub const MAX_DATA: u64 = 15 << 40;
/// The first block holds the locator and the superblock.
pub const DATA_START: u64 = BLOCK as u64;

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
            return Err(Error::too_large(format!(
                "the manifest of {} is over the limit of {} MiB; lower `volume_size`",
                self.volume,
                MAX_MANIFEST >> 20
            )));
        }
        Ok(bytes)
    }

    /// Sorts the files, and refuses a volume that is too large before any work is done on it.
    pub fn check_limits(&mut self) -> Result<()> {
        check_count(self.files.len())?;
        self.files.sort_by(|a, b| a.key.cmp(&b.key));
        check_distinct(&self.files)
            .map_err(|flaw| Error::bad_request(format!("bad arguments: {flaw}")))?;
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
        check_format_up_to(BORROWING, bytes, "the manifest")?;
        Err(Error::damaged(format!(
            "the manifest is not valid: {flaw}; pack the volume again"
        )))
    }

    fn check(&self) -> Result<(), String> {
        if !(format_for(&self.files)..=BORROWING).contains(&self.format)
            || self.files.len() > MAX_FILES
        {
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
                .checked_add(file.room())
                .is_some_and(|end| end <= MAX_DATA);
            let in_order = if file.room() == 0 {
                file.offset == 0
            } else {
                file.offset >= end
            };
            if !(fits && in_order && file.offset.is_multiple_of(BLOCK as u64)) {
                return Err(format!("{:?} has an impossible offset", file.key));
            }
            end = end.max(file.offset + file.room());
        }
        Ok(())
    }

    /// Where the data of the last file ends, in whole blocks. The manifest starts there.
    pub fn data_end(&self) -> u64 {
        let ends = self
            .files
            .iter()
            .map(|file| round_up(file.offset + file.room()));
        ends.fold(DATA_START, u64::max)
    }
}

/// The lowest format that can have these files.
pub fn format_for(files: &[Revision]) -> u32 {
    match files.iter().any(Revision::is_borrowed) {
        true => BORROWING,
        false => FORMAT,
    }
}

/// Gives each file its offset.
pub fn lay_out(files: &mut [Revision]) -> Result<()> {
    let mut end = DATA_START;
    for file in files {
        if file.room() > MAX_DATA - end {
            return Err(Error::too_large(format!(
                "{:?} takes the volume over the limit of {} TiB; lower `volume_size`",
                file.key,
                MAX_DATA >> 40
            )));
        }
        file.offset = if file.room() == 0 { 0 } else { end };
        end += round_up(file.room());
    }
    Ok(())
}

pub fn check_count(files: usize) -> Result<()> {
    if files <= MAX_FILES {
        return Ok(());
    }
    Err(Error::too_large(format!(
        "{files} files are over the limit of {MAX_FILES} in a volume; lower `volume_size`"
    )))
}

#[cfg(test)]
pub mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::{Index, select};
    use proptest::test_runner::RngSeed;

    use super::super::erofs;
    use super::*;
    use crate::error::Kind;
    use crate::os::stat::FileKind;
    use crate::transit::cut::Cut;
    use crate::volume::revision::hash_of_nothing;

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
            lies_in: Vec::new(),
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
        let error = Manifest::parse(br#"{"format": 3, "files": "otherwise"}"#).unwrap_err();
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
                let cut = Cut::of(&manifest.files);
                for piece in cut.pieces(cut.count().saturating_sub(1)) {
                    prop_assert!(piece.offset + piece.padded_len() as u64 <= manifest.data_end());
                }
            }
        }
    }
}
