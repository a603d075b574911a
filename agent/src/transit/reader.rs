//! Reads chunks, from a volume's files where they lie, or from a draft.

use std::ops::Range;
use std::sync::Arc;

use super::buffer::Buffer;
use super::chunk::Chunk;
use super::cut::{Cut, Piece};
use super::draft::Draft;
use crate::error::Error;
use crate::volume::input::{Input, ReadFrom};
use crate::volume::revision::Revision;

pub enum Reader {
    Files(Arc<Cut>, ReadFrom, Vec<Revision>),
    /// With the flag `uncached` of `Draft::read`.
    Draft(Arc<Draft>, bool),
}

impl Reader {
    /// The files must have their offsets.
    pub fn of_files(from: ReadFrom, files: Vec<Revision>) -> Self {
        Self::Files(Cut::of(&files).into(), from, files)
    }

    pub fn cut(&self) -> &Arc<Cut> {
        match self {
            Self::Files(cut, ..) => cut,
            Self::Draft(draft, _) => &draft.cut,
        }
    }

    /// Gives each chunk to `take` while it is still in the processor's cache.
    pub fn read<T>(&self, run: Range<u32>, take: impl FnMut(Chunk) -> T) -> Vec<T> {
        let (cut, mut input, files) = match self {
            Self::Files(cut, from, files) => (cut, Input::new(from), files),
            Self::Draft(draft, uncached) => {
                return draft.read(run, *uncached).into_iter().map(take).collect();
            }
        };
        let chunk = |index| {
            let mut buffer = Buffer::take();
            let read = |piece: Piece| {
                let blocks = &mut buffer[piece.bytes.start..][..piece.padded_len()];
                let bytes = &mut blocks[..piece.bytes.len()];
                let outcome = input.read(&files[piece.file], piece.start, bytes);
                blocks[outcome.as_ref().map_or(0, |()| piece.bytes.len())..].fill(0);
                outcome.map_err(|failed| Error::permanent(failed.code, failed.reason))
            };
            let outcomes = cut.pieces(index).map(read).collect();
            Chunk {
                index,
                buffer,
                outcomes,
            }
        };
        run.map(chunk).map(take).collect()
    }
}
