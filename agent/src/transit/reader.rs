//! Reads chunks, from a volume's files where they lie, or from a draft.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::RwLock;

use super::buffer::Buffer;
use super::chunk::Chunk;
use super::cut::{Cut, Piece};
use super::draft::Draft;
use super::layout::Layout;
use crate::error::Error;
use crate::volume::input::{Input, ReadFrom};
use crate::volume::revision::Revision;

/// By the file's index. The rest of such a file would be discarded, so it is not read.
type Failures = RwLock<HashMap<usize, Error>>;

pub enum Reader {
    Files(Arc<Cut>, ReadFrom, Vec<Revision>, Failures),
    /// With the flag `uncached` of `Draft::read`.
    Draft(Arc<Draft>, bool),
}

impl Reader {
    /// The files must have their offsets.
    pub fn of_files(from: ReadFrom, files: Vec<Revision>) -> Self {
        Self::Files(Cut::of(&files).into(), from, files, Failures::default())
    }

    pub fn of_layout(from: ReadFrom, layout: &Layout) -> Self {
        let files = layout.manifest.files.clone();
        Self::Files(layout.cut().into(), from, files, Failures::default())
    }

    pub fn cut(&self) -> &Arc<Cut> {
        match self {
            Self::Files(cut, ..) => cut,
            Self::Draft(draft, _) => &draft.cut,
        }
    }

    /// The bytes that reading these chunks would take from the disk.
    pub fn cost<'a>(&self, runs: impl IntoIterator<Item = &'a Range<u32>>) -> u64 {
        let Self::Files(cut, .., failures) = self else {
            return self.cut().bytes(runs);
        };
        let failures = failures.read();
        let pieces = runs
            .into_iter()
            .cloned()
            .flatten()
            .flat_map(|chunk| cut.pieces(chunk));
        let good = pieces.filter(|piece| !failures.contains_key(&piece.file));
        good.map(|piece| piece.bytes.len() as u64).sum()
    }

    /// Gives each chunk to `take` while it is still in the processor's cache.
    pub fn read<T>(&self, run: Range<u32>, take: impl FnMut(Chunk) -> T) -> Vec<T> {
        let (cut, mut input, files, failures) = match self {
            Self::Files(cut, from, files, failures) => (cut, Input::new(from), files, failures),
            Self::Draft(draft, uncached) => {
                return draft.read(run, *uncached).into_iter().map(take).collect();
            }
        };
        let chunk = |index| {
            let mut buffer = Buffer::take();
            let read = |piece: Piece| {
                let blocks = &mut buffer[piece.bytes.start..][..piece.padded_len()];
                let bytes = &mut blocks[..piece.bytes.len()];
                let earlier = failures.read().get(&piece.file).cloned();
                let outcome = earlier.map_or(Ok(()), Err).and_then(|()| {
                    let read = input.read(&files[piece.file], piece.start, bytes);
                    read.map_err(|failed| Error::permanent(failed.code, failed.reason))
                        .inspect_err(|error| _ = failures.write().insert(piece.file, error.clone()))
                });
                blocks[outcome.as_ref().map_or(0, |()| piece.bytes.len())..].fill(0);
                outcome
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

#[cfg(test)]
mod tests {
    use std::fs::{self, File};

    use super::super::cut::CHUNK;
    use super::*;
    use crate::volume::manifest::tests::revision;

    #[test]
    fn the_rest_of_a_file_that_has_failed_is_neither_read_nor_paid_for() {
        let (staged, file) = (
            tempfile::tempdir().unwrap(),
            revision(b"a", 2 * CHUNK as u64),
        );
        let path = staged.path().join(file.id.to_string());
        let from = ReadFrom::Staged(File::open(staged.path()).unwrap());
        let reader = Reader::of_files(from, vec![file]);
        assert_eq!(reader.cost([&(1..2)]), CHUNK as u64);
        assert_eq!(reader.read(0..1, |chunk| chunk.is_void()), [true]);

        fs::write(path, vec![1; 2 * CHUNK]).unwrap();

        assert_eq!(reader.read(1..2, |chunk| chunk.is_void()), [true]);
        assert_eq!(reader.cost([&(1..2)]), 0);
    }
}
