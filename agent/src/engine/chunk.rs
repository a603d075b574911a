//! How an image is cut into chunks, and how a chunk is hashed.

use std::ops::Range;

use polyval::Polyval;
use polyval::universal_hash::UniversalHash;
use rangemap::RangeSet;

/// Near a new connection's first window, so that a chunk crosses the link as one burst and
/// neither end holds many half chunks.
pub const CHUNK: usize = 128 << 10;
pub const MAX_IMAGE: u64 = 256 << 40;

/// A set of chunks, by index.
pub type Chunks = RangeSet<u32>;
pub type Secret = [u8; 16];
pub type Digest = [u8; 16];

pub fn count(size: u64) -> u32 {
    size.div_ceil(CHUNK as u64) as u32
}

pub fn offset(index: u32) -> u64 {
    u64::from(index) * CHUNK as u64
}

/// Only the last chunk of an image may be short.
pub fn len(size: u64, index: u32) -> usize {
    size.saturating_sub(offset(index)).min(CHUNK as u64) as usize
}

pub fn bytes(size: u64, chunks: &Chunks) -> u64 {
    let span = |range: &Range<u32>| offset(range.end).min(size) - offset(range.start).min(size);
    chunks.iter().map(span).sum()
}

/// The part of `ranges` that an image of `size` bytes has.
pub fn within(size: u64, ranges: impl IntoIterator<Item = Range<u32>>) -> Chunks {
    let clipped = ranges.into_iter().map(|r| r.start..r.end.min(count(size)));
    clipped.filter(|range| !range.is_empty()).collect()
}

/// The chunks of an image that are not in `present`.
pub fn missing(size: u64, present: &Chunks) -> Chunks {
    present.gaps(&(0..count(size))).collect()
}

pub fn one(index: u32) -> Range<u32> {
    index..index + 1
}

/// Hashes the chunks of one transfer.
pub enum Hasher {
    /// TLS guards the wire, so this only has to catch faults in memory.
    Xxh3,
    /// The payload travels in clear, so the hash must resist forgery. A universal hash does, as
    /// long as its key and its values stay secret, and both travel only inside TLS. Keyed BLAKE3
    /// would cost more than encrypting.
    Polyval(Box<Polyval>),
}

impl Hasher {
    pub fn new(encrypt: bool, secret: &Secret) -> Self {
        if encrypt {
            return Self::Xxh3;
        }
        Self::Polyval(Box::new(Polyval::new(&(*secret).into())))
    }

    pub fn digest(&self, index: u32, payload: &[u8]) -> Digest {
        match self {
            Self::Xxh3 => {
                (twox_hash::XxHash3_128::oneshot(payload) ^ u128::from(index)).to_le_bytes()
            }
            Self::Polyval(keyed) => {
                // The index also fixes the length, so padding is no ambiguity.
                let mut hash = Polyval::clone(keyed);
                hash.update_padded(payload);
                hash.update_padded(&index.to_le_bytes());
                hash.finalize().into()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_chunks_of_an_image_add_up_to_it() {
        for size in [0, 1, 4096, CHUNK as u64, CHUNK as u64 + 1, MAX_IMAGE] {
            assert_eq!(bytes(size, &missing(size, &Chunks::new())), size);
        }
        assert_eq!((len(CHUNK as u64 + 7, 1), len(7, 1)), (7, 0));
    }

    #[test]
    fn a_digest_depends_on_payload_place_and_secret() {
        for encrypt in [true, false] {
            let hasher = Hasher::new(encrypt, &[1; 16]);
            assert_eq!(hasher.digest(3, b"abc"), hasher.digest(3, b"abc"));
            assert_ne!(hasher.digest(3, b"abc"), hasher.digest(3, b"abd"));
            assert_ne!(hasher.digest(3, b"abc"), hasher.digest(4, b"abc"));
        }
        let [ours, theirs] = [1, 2].map(|byte| Hasher::new(false, &[byte; 16]).digest(0, b"abc"));
        assert_ne!(ours, theirs);
    }
}
