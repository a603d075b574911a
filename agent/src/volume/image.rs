//! Finds the manifest in an image, with no mount and no knowledge of EROFS.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use blake3::Hash;

use super::manifest::{MAX_MANIFEST, Manifest};
use crate::error::{Context, Error, Result};
use crate::os::disk;

const MAGIC: &[u8; 16] = b"shotrelay volume";

/// Where the manifest is. It starts the image, in the space that EROFS leaves for boot code.
pub(crate) struct Locator {
    pub offset: u64,
    pub len: u64,
}

impl Locator {
    pub const SIZE: usize = 40;

    pub fn to_bytes(&self, format: u32) -> Vec<u8> {
        let numbers = [u64::from(format), self.offset, self.len].map(u64::to_le_bytes);
        [MAGIC, numbers.as_flattened()].concat()
    }

    /// The format is left to the manifest, where the hash tells a later one from a flipped bit.
    pub fn parse(bytes: &[u8; Self::SIZE]) -> Option<Self> {
        let ([_format, offset, len], []) = bytes.strip_prefix(MAGIC)?.as_chunks() else {
            return None;
        };
        Some(Self {
            offset: u64::from_le_bytes(*offset),
            len: u64::from_le_bytes(*len),
        })
    }
}

/// An image whose manifest has the hash that the caller expected. Its data is not yet checked.
pub struct Image {
    pub path: PathBuf,
    pub file: File,
    pub manifest: Manifest,
    /// The manifest as it is stored.
    pub text: Vec<u8>,
}

impl Image {
    pub fn open(path: &Path, manifest_hash: &Hash) -> Result<Self> {
        let damaged = |flaw: &str| {
            Error::damaged(format!(
                "{} {flaw}; pack or transfer it again",
                path.display()
            ))
        };
        let file = disk::if_found(File::open(path)).at("open", path)?;
        let file = file.ok_or_else(|| damaged("is missing"))?;
        let size = file.metadata().at("examine", path)?.len();

        let mut start = [0; Locator::SIZE];
        if size >= start.len() as u64 {
            file.read_exact_at(&mut start, 0).at("read", path)?;
        }
        let locator = Locator::parse(&start).ok_or_else(|| damaged("is not a volume"))?;
        if locator.len > MAX_MANIFEST || locator.offset.saturating_add(locator.len) > size {
            return Err(damaged("is too short"));
        }
        let mut text = vec![0; locator.len as usize];
        file.read_exact_at(&mut text, locator.offset)
            .at("read", path)?;
        if blake3::hash(&text) != *manifest_hash {
            return Err(damaged("has a manifest with the wrong hash"));
        }
        Ok(Self {
            path: path.into(),
            file,
            manifest: Manifest::parse(&text)?,
            text,
        })
    }
}
