//! Cuts a volume's data into chunks.
//!
//! A piece is a whole small file, or one BLAKE3 subtree of a large one. A chunk has one piece, or
//! several small ones that are neighbours in the image. The cut needs no memory for each chunk.

use std::ops::Range;

use rangemap::RangeSet;

use crate::os::direct_io::{BLOCK, round_up};
use crate::volume::revision::Revision;

/// Near a new connection's first window, so that a chunk crosses the link as one burst and
/// neither end holds many half chunks. It is a power of two, so a piece is a whole subtree.
pub const CHUNK: usize = 128 << 10;
/// Chunks are numbered with 32 bits.
pub const MAX_PLAIN: u64 = 256 << 40;

/// A set of chunks, by index.
pub type Chunks = RangeSet<u32>;
/// A set of pieces, by their numbers, which count through the whole volume.
pub type Pieces = RangeSet<u32>;

pub fn one(index: u32) -> Range<u32> {
    index..index + 1
}

pub struct Piece {
    /// An index into the volume's files.
    pub file: usize,
    pub file_size: u64,
    /// Where the piece starts in its file, and in the image.
    pub start: u64,
    pub offset: u64,
    /// Where its bytes are in the chunk. They start on a block.
    pub bytes: Range<usize>,
}

impl Piece {
    pub fn is_last(&self) -> bool {
        self.start + self.bytes.len() as u64 == self.file_size
    }

    pub fn padded_len(&self) -> usize {
        self.bytes.len().next_multiple_of(BLOCK)
    }
}

struct Extent {
    offset: u64,
    size: u64,
    first_piece: u32,
}

/// The start of a chunk, with the pieces and the files' bytes before it. Each chunk from there to
/// the next mark is one full piece.
#[derive(Clone, Copy, Default)]
struct Mark {
    chunk: u32,
    piece: u32,
    bytes: u64,
}

pub struct Cut {
    extents: Vec<Extent>,
    /// The last one is the end.
    marks: Vec<Mark>,
    /// It is bytes of no volume, so its chunks join to no hash.
    pub plain: bool,
    /// These cross no link. Each store gets them from what it has, or they are holes.
    pub omitted: Chunks,
}

impl Cut {
    pub fn of(files: &[Revision]) -> Self {
        Self::new(files.iter().map(|file| (file.offset, file.room())), false)
    }

    /// For `size` bytes at `offset` of some file.
    pub fn plain(offset: u64, size: u64) -> Self {
        Self::new([(offset, size)], true)
    }

    fn new(files: impl IntoIterator<Item = (u64, u64)>, plain: bool) -> Self {
        let (mut extents, mut marks, mut end) = (Vec::new(), Vec::new(), Mark::default());
        // What is free of the last chunk, in the image.
        let mut free = 0..0;
        for (offset, size) in files {
            extents.push(Extent {
                offset,
                size,
                first_piece: end.piece,
            });
            let (full, rest) = ((size / CHUNK as u64) as u32, size % CHUNK as u64);
            if full > 0 {
                marks.push(end);
                end = end.after(full);
            }
            if rest > 0 {
                let at = offset + size - rest;
                if at != free.start || at + round_up(rest) > free.end {
                    marks.push(end);
                    (end.chunk, free) = (end.chunk + 1, at..at + CHUNK as u64);
                }
                (end.piece, end.bytes) = (end.piece + 1, end.bytes + rest);
                free.start += round_up(rest);
            }
        }
        marks.push(end);
        Self {
            extents,
            marks,
            plain,
            omitted: Chunks::new(),
        }
    }

    /// Omits the chunks that have only such pieces.
    pub fn omitting(mut self, pieces: &Pieces) -> Self {
        let whole = pieces.iter().map(|run| {
            let first = self.chunk_of(run.start);
            first + u32::from(self.mark(first).piece < run.start)..self.chunk_of(run.end)
        });
        self.omitted = self.within(whole);
        self
    }

    /// The chunks that are not omitted.
    pub fn travelling(&self) -> Chunks {
        self.omitted.gaps(&(0..self.count())).collect()
    }

    /// The files' bytes in those chunks.
    pub fn travelling_size(&self) -> u64 {
        self.size() - self.bytes(self.omitted.iter())
    }

    pub fn count(&self) -> u32 {
        self.marks.last().map_or(0, |end| end.chunk)
    }

    pub fn all(&self) -> Chunks {
        self.within(Some(0..u32::MAX))
    }

    /// The part of `ranges` that this cut has.
    pub fn within(&self, ranges: impl IntoIterator<Item = Range<u32>>) -> Chunks {
        let clipped = ranges.into_iter().map(|r| r.start..r.end.min(self.count()));
        clipped.filter(|range| !range.is_empty()).collect()
    }

    pub fn files(&self) -> usize {
        self.extents.len()
    }

    /// The bytes of all files.
    pub fn size(&self) -> u64 {
        self.mark(self.count()).bytes
    }

    /// The files' bytes in these chunks.
    pub fn bytes<'a>(&self, chunks: impl IntoIterator<Item = &'a Range<u32>>) -> u64 {
        let span = |run: &Range<u32>| self.mark(run.end).bytes - self.mark(run.start).bytes;
        chunks.into_iter().map(span).sum()
    }

    /// The numbers of their pieces.
    pub fn numbers(&self, chunks: &Range<u32>) -> Range<u32> {
        self.mark(chunks.start).piece..self.mark(chunks.end).piece
    }

    /// The numbers of a file's pieces.
    pub fn numbers_of_file(&self, file: usize) -> Range<u32> {
        let extent = &self.extents[file];
        extent.first_piece..extent.first_piece + extent.size.div_ceil(CHUNK as u64) as u32
    }

    /// As if it were alone in its chunk.
    pub fn piece(&self, number: u32) -> Piece {
        let file = self.extents.partition_point(|e| e.first_piece <= number) - 1;
        let extent = &self.extents[file];
        let start = u64::from(number - extent.first_piece) * CHUNK as u64;
        Piece {
            file,
            file_size: extent.size,
            start,
            offset: extent.offset + start,
            bytes: 0..(extent.size - start).min(CHUNK as u64) as usize,
        }
    }

    pub fn pieces(&self, chunk: u32) -> impl Iterator<Item = Piece> {
        self.numbers(&one(chunk)).scan(0, |at, number| {
            let mut piece = self.piece(number);
            piece.bytes = *at..*at + piece.bytes.len();
            *at += piece.padded_len();
            Some(piece)
        })
    }

    /// With the padding between its pieces.
    pub fn len(&self, chunk: u32) -> usize {
        self.pieces(chunk).last().map_or(0, |piece| piece.bytes.end)
    }

    fn chunk_of(&self, piece: u32) -> u32 {
        let next = self.marks.partition_point(|mark| mark.piece <= piece);
        let mark = self.marks[next - 1];
        let last = self
            .marks
            .get(next)
            .map_or(mark.chunk, |next| next.chunk - 1);
        mark.chunk.saturating_add(piece - mark.piece).min(last)
    }

    fn mark(&self, chunk: u32) -> Mark {
        let chunk = chunk.min(self.count());
        let mark = self.marks[self.marks.partition_point(|mark| mark.chunk <= chunk) - 1];
        mark.after(chunk - mark.chunk)
    }
}

impl Mark {
    fn after(self, full_chunks: u32) -> Self {
        Self {
            chunk: self.chunk + full_chunks,
            piece: self.piece + full_chunks,
            bytes: self.bytes + u64::from(full_chunks) * CHUNK as u64,
        }
    }
}

/// The part of `set` that lies in `range`.
pub fn clip(set: &Pieces, range: Range<u32>) -> impl Iterator<Item = Range<u32>> {
    let runs = set.overlapping(range.clone());
    let runs = runs.map(move |run| run.start.max(range.start)..run.end.min(range.end));
    runs.filter(|run| !run.is_empty())
}

/// `range` in runs of at most `len`.
pub fn runs(range: Range<u32>, len: u32) -> impl Iterator<Item = Range<u32>> {
    let end = range.end;
    let starts = range.step_by(len as usize);
    starts.map(move |start| start..end.min(start.saturating_add(len)))
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::volume::manifest::lay_out;
    use crate::volume::manifest::tests::{revision, seeded};

    const FULL: u64 = CHUNK as u64;

    #[test]
    fn plain_bytes_add_up() {
        for size in [0, 1, 4096, FULL, FULL + 1, MAX_PLAIN] {
            let cut = Cut::plain(0, size);
            assert_eq!((cut.size(), cut.bytes(cut.all().iter())), (size, size));
        }
        assert_eq!(
            (Cut::plain(0, FULL + 7).len(1), Cut::plain(0, 7).len(1)),
            (7, 0)
        );
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn a_chunk_is_omitted_only_if_all_its_pieces_are(
            sizes in vec(prop_oneof![0..2u64, 1..60_000u64, 1..4 * FULL, Just(FULL)], 0..30),
            chosen in vec(prop::bool::weighted(0.8), 130),
        ) {
            let mut files = Vec::from_iter(sizes.iter().map(|&size| revision(b"", size)));
            lay_out(&mut files).unwrap();
            let pieces = (0..).zip(&chosen).filter(|(_, is)| **is).map(|(number, _)| one(number));
            let cut = Cut::of(&files).omitting(&pieces.collect());
            for chunk in 0..cut.count() {
                let all = cut.numbers(&one(chunk)).all(|number| chosen[number as usize]);
                prop_assert_eq!(cut.omitted.contains(&chunk), all);
                prop_assert_eq!(cut.travelling().contains(&chunk), !all);
            }
        }

        #[test]
        fn the_pieces_are_each_files_bytes_where_the_image_has_them(
            sizes in vec((prop_oneof![0..2u64, 1..9000u64, 1..4 * FULL, Just(FULL)], 0..8), 0..80),
        ) {
            let mut files = Vec::from_iter(sizes.iter().map(|&(size, _)| revision(b"", size)));
            lay_out(&mut files).unwrap();
            // A file that was left out leaves a gap.
            let mut kept = sizes.iter().map(|&(_, chance)| chance > 0);
            files.retain(|_| kept.next().unwrap());
            let (cut, mut covered) = (Cut::of(&files), vec![0; files.len()]);
            for chunk in 0..cut.count() {
                prop_assert!((1..=CHUNK).contains(&cut.len(chunk)));
                let first = cut.pieces(chunk).next().unwrap().offset;
                for piece in cut.pieces(chunk) {
                    prop_assert_eq!(piece.start, covered[piece.file]);
                    prop_assert_eq!(piece.offset, files[piece.file].offset + piece.start);
                    prop_assert_eq!(piece.offset, first + piece.bytes.start as u64);
                    covered[piece.file] += piece.bytes.len() as u64;
                }
            }
            prop_assert_eq!(cut.size(), covered.iter().sum::<u64>());
            prop_assert_eq!(covered, Vec::from_iter(files.iter().map(|file| file.size)));
        }
    }
}
