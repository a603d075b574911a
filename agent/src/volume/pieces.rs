//! Cuts a volume's data into batches that threads can move independently.
//!
//! Small files share a batch, and a large file is spread over many. BLAKE3 is a tree, so the
//! pieces of one file can be hashed in any order and joined afterwards.

use std::ops::Range;

use blake3::hazmat::{self, ChainingValue, HasherExt, Mode};
use blake3::{Hash, Hasher};

use super::revision::Revision;
use crate::os::direct_io::BLOCK;

/// The most bytes in a batch. It is a power of two, so a piece is a whole subtree of the hash.
pub const BATCH: usize = 4 << 20;
/// Tiny files cost system calls, not bytes, and should be shared out too.
const MAX_PIECES: usize = 256;

/// A whole file, or part of one that is larger than a batch.
pub struct Piece {
    /// An index into the volume's files.
    pub file: usize,
    /// Where the piece starts in its file.
    pub start: u64,
    /// Where its bytes are in the batch.
    pub bytes: Range<usize>,
}

/// Whole blocks of the image, and the pieces in them.
#[derive(Default)]
pub struct Batch {
    pub offset: u64,
    pub len: usize,
    pub pieces: Vec<Piece>,
}

impl Batch {
    /// The bytes that belong to files.
    pub fn payload(&self) -> u64 {
        self.pieces
            .iter()
            .map(|piece| piece.bytes.len() as u64)
            .sum()
    }
}

/// Every revision gets at least one piece, even if it has no data.
pub fn batches(files: &[Revision]) -> Vec<Batch> {
    let (mut batches, mut batch) = (Vec::new(), Batch::default());
    for (index, file) in files.iter().enumerate() {
        for start in (0..file.size.max(1)).step_by(BATCH) {
            let len = (file.size - start).min(BATCH as u64) as usize;
            let offset = file.offset + start;
            let follows = batch.len == 0 || len == 0 || offset == batch.offset + batch.len as u64;
            if !follows || batch.len + len > BATCH || batch.pieces.len() == MAX_PIECES {
                batches.push(std::mem::take(&mut batch));
            }
            if batch.len == 0 {
                batch.offset = offset;
            }
            batch.pieces.push(Piece {
                file: index,
                start,
                bytes: batch.len..batch.len + len,
            });
            batch.len += len.next_multiple_of(BLOCK);
        }
    }
    batches.extend((!batch.pieces.is_empty()).then_some(batch));
    batches
}

pub fn is_split(file: &Revision) -> bool {
    file.size > BATCH as u64
}

impl Piece {
    pub fn hasher(&self) -> Hasher {
        let mut hasher = Hasher::new();
        hasher.set_input_offset(self.start);
        hasher
    }
}

/// What a piece adds to its file's hash, once `Piece::hasher` has had all its bytes.
pub fn share(hasher: &Hasher, file: &Revision) -> ChainingValue {
    if is_split(file) {
        hasher.finalize_non_root()
    } else {
        hasher.finalize().into()
    }
}

/// The hash of a file, from the shares of all its pieces in order.
pub fn join(shares: &[ChainingValue]) -> Hash {
    fn halves(shares: &[ChainingValue]) -> (ChainingValue, ChainingValue) {
        let (left, right) = shares.split_at(shares.len().next_power_of_two() / 2);
        (subtree(left), subtree(right))
    }
    fn subtree(shares: &[ChainingValue]) -> ChainingValue {
        if let [only] = shares {
            return *only;
        }
        let (left, right) = halves(shares);
        hazmat::merge_subtrees_non_root(&left, &right, Mode::Hash)
    }
    if let [whole] = shares {
        return Hash::from(*whole);
    }
    let (left, right) = halves(shares);
    hazmat::merge_subtrees_root(&left, &right, Mode::Hash)
}

/// Turns an outcome for each piece, in order, into one for each file: its hash or first error.
pub fn hashes<E>(
    files: &[Revision],
    outcomes: impl IntoIterator<Item = Result<ChainingValue, E>>,
) -> Vec<Result<Hash, E>> {
    let mut outcomes = outcomes.into_iter();
    let hash = |file: &Revision| {
        let count = file.size.max(1).div_ceil(BATCH as u64) as usize;
        let own: Vec<_> = outcomes.by_ref().take(count).collect();
        own.into_iter()
            .collect::<Result<Vec<_>, E>>()
            .map(|shares| join(&shares))
    };
    files.iter().map(hash).collect()
}

#[cfg(test)]
mod tests {
    use super::super::manifest::tests::revision;
    use super::*;

    #[test]
    fn pieces_join_to_the_hash_of_the_whole() {
        let mut data = vec![0; 7 * BATCH];
        Hasher::new().finalize_xof().fill(&mut data);
        for size in [
            0,
            1,
            BATCH,
            BATCH + 1,
            2 * BATCH,
            3 * BATCH - 1,
            4 * BATCH + 1,
            7 * BATCH,
        ] {
            let files = [Revision {
                offset: 4096,
                ..revision(b"a", size as u64)
            }];
            let shares = batches(&files)
                .into_iter()
                .flat_map(|batch| batch.pieces)
                .map(|piece| {
                    let bytes = &data[piece.start as usize..][..piece.bytes.len()];
                    Ok::<_, ()>(share(piece.hasher().update(bytes), &files[0]))
                });
            assert_eq!(
                hashes(&files, shares),
                [Ok(blake3::hash(&data[..size]))],
                "{size}"
            );
        }
    }
}
