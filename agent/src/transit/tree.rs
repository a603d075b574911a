//! BLAKE3 is a tree, so the pieces of a file can be hashed in any order and joined afterwards.

use std::collections::HashMap;

use blake3::hazmat::{self, ChainingValue, HasherExt, Mode};
use blake3::{Hash, Hasher};

use super::cut::{CHUNK, Piece};

/// What a piece adds to its file's hash.
pub type Share = ChainingValue;

pub fn share(piece: &Piece, chunk: &[u8]) -> Share {
    let mut hasher = Hasher::new();
    hasher.set_input_offset(piece.start);
    hasher.update(&chunk[piece.bytes.clone()]);
    match piece.file_size > CHUNK as u64 {
        true => hasher.finalize_non_root(),
        false => hasher.finalize().into(),
    }
}

/// The start of a share. That tells pieces apart well enough, since the file's hash has the last word.
pub type Fingerprint = [u8; 8];

pub fn fingerprint(share: &Share) -> Fingerprint {
    share.as_chunks().0[0]
}

/// The subtrees that still wait for their sibling, by file, height and position.
#[derive(Default)]
pub struct Joiner(HashMap<(usize, u32, u64), Share>);

impl Joiner {
    /// Gives the file's hash, once it has had each of its pieces.
    pub fn add(&mut self, piece: &Piece, mut share: Share) -> Option<Hash> {
        let count = piece.file_size.div_ceil(CHUNK as u64);
        for height in 0..count.next_power_of_two().ilog2() {
            let position = (piece.start / CHUNK as u64) >> height;
            let width = count.div_ceil(1 << height);
            if position ^ 1 >= width {
                continue;
            }
            let Some(sibling) = self.0.remove(&(piece.file, height, position ^ 1)) else {
                self.0.insert((piece.file, height, position), share);
                return None;
            };
            let (left, right) = match position % 2 {
                0 => (&share, &sibling),
                _ => (&sibling, &share),
            };
            share = match width {
                2 => hazmat::merge_subtrees_root(left, right, Mode::Hash).into(),
                _ => hazmat::merge_subtrees_non_root(left, right, Mode::Hash),
            };
        }
        Some(share.into())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::cut::Cut;
    use super::*;
    use crate::volume::manifest::tests::{revision, seeded};

    proptest! {
        #![proptest_config(seeded(60))]

        #[test]
        fn pieces_join_to_the_hash_of_the_whole_in_any_order(
            order in (1..14u32).prop_flat_map(|n| Just(Vec::from_iter(0..n)).prop_shuffle()),
            short in prop_oneof![Just(0), Just(CHUNK - 1), 0..CHUNK],
        ) {
            let mut data = vec![0; order.len() * CHUNK - short];
            Hasher::new().finalize_xof().fill(&mut data);
            let (cut, mut joiner) = (Cut::of(&[revision(b"a", data.len() as u64)]), Joiner::default());
            let joined = order.iter().flat_map(|&chunk| cut.pieces(chunk)).map(|piece| {
                joiner.add(&piece, share(&piece, &data[piece.start as usize..]))
            });
            let mut joined = Vec::from_iter(joined);
            prop_assert_eq!(joined.pop(), Some(Some(blake3::hash(&data))));
            prop_assert!(joined.iter().all(Option::is_none) && joiner.0.is_empty());
        }
    }
}
