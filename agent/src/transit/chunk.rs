//! A chunk in memory, and its hashes.

use super::buffer::Buffer;
use super::cut::Cut;
use super::tree::{self, Share};
use crate::error::Outcome;

/// Vouches for a chunk on the wire. It is made from the hashes of the chunk's pieces.
pub type Digest = [u8; 32];

pub struct Chunk {
    pub index: u32,
    pub buffer: Buffer,
    /// For each piece. The bytes of one that could not be read are zero.
    pub outcomes: Vec<Outcome>,
}

impl Chunk {
    pub fn shares(&self, cut: &Cut) -> Vec<Share> {
        if self.is_void() {
            return vec![Share::default(); self.outcomes.len()];
        }
        shares(cut, self.index, &self.buffer[..cut.len(self.index)])
    }

    pub fn is_void(&self) -> bool {
        self.outcomes.iter().all(Result::is_err)
    }
}

pub fn shares(cut: &Cut, index: u32, bytes: &[u8]) -> Vec<Share> {
    if cut.plain {
        return plain_shares(bytes);
    }
    Vec::from_iter(cut.pieces(index).map(|piece| tree::share(&piece, bytes)))
}

pub fn plain_shares(bytes: &[u8]) -> Vec<Share> {
    vec![blake3::hash(bytes).into()]
}

pub fn digest(index: u32, shares: &[Share]) -> Digest {
    let mut hasher = blake3::Hasher::new();
    hasher.update(&index.to_le_bytes());
    hasher.update(shares.as_flattened()).finalize().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_digest_depends_on_payload_and_place() {
        let of = |index, bytes| digest(index, &plain_shares(bytes));
        assert_eq!(of(3, b"abc"), of(3, b"abc"));
        assert_ne!(of(3, b"abc"), of(3, b"abd"));
        assert_ne!(of(3, b"abc"), of(4, b"abc"));
    }
}
