//! Gives a draft the pieces that did not travel: from this site's bases, and zeros for the holes.
//!
//! Each piece is hashed like one that arrives. One that a base lacks, or has wrong, fails its file
//! when the hashes are joined.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::error::{Context, Result};
use crate::os::{direct_io, disk, parallel};
use crate::protocol::{Call, Check};
use crate::store::bases::{Bases, read_copies};
use crate::store::settings::Store;
use crate::transit::ahead::Ahead;
use crate::transit::buffer::Buffer;
use crate::transit::cut::{self, CHUNK, Cut, Piece, Pieces};
use crate::transit::draft::Draft;
use crate::transit::journal::{Journal, Noted};
use crate::transit::layout::Omitted;
use crate::transit::pass::RUN;
use crate::transit::tree;
use crate::volume::revision::Revision;

pub struct Gaps<'a> {
    /// The layout's.
    pub files: &'a [Revision],
    pub cut: Arc<Cut>,
    pub omitted: &'a Omitted,
    /// It has the image, or the numbered files.
    pub directory: &'a Path,
    pub is_image: bool,
    pub journal: &'a Journal,
    /// The file that says that this is done.
    pub filled: PathBuf,
}

/// Some pieces of one file.
struct Job<'a> {
    pieces: Range<u32>,
    /// None for holes.
    from: Option<PathBuf>,
    into: &'a Draft,
}

impl Gaps<'_> {
    pub fn fill(
        &self,
        store: &Store,
        source: &str,
        bases: &Bases,
        check: Check,
        call: &Call,
    ) -> Result<()> {
        let (cut, Omitted { reused, holes }) = (&self.cut, self.omitted);
        let draft = &match self.is_image {
            true => Draft::make_image(cut.clone(), self.directory, 0)?,
            false => Draft::make_files(cut.clone(), self.directory)?,
        };
        // A file's draft from the rounds takes its place, and gets the few pieces that travelled.
        let names = (0..self.files.len()).map(|index| format!("ahead-{index}"));
        let taken = &Draft::open(cut.clone(), self.directory, false)?.named(names.collect());
        let ahead = bases.drafts();
        let adopted = self.adopt(bases, &ahead, taken, call)?;

        let travelled = Pieces::from_iter(cut.travelling().iter().map(|run| cut.numbers(run)));
        let mut jobs = Vec::new();
        for (index, file) in self.files.iter().enumerate() {
            let mut add = |pieces: &Pieces, from: Option<PathBuf>, into| {
                let runs = cut::clip(pieces, cut.numbers_of_file(index));
                jobs.extend(runs.flat_map(|run| cut::runs(run, RUN)).map(|pieces| Job {
                    pieces,
                    from: from.clone(),
                    into,
                }));
            };
            if adopted.contains(&index) {
                add(&travelled, Some(draft.path_of(index)), taken);
                add(holes, None, taken);
                continue;
            }
            add(holes, None, draft);
            if let Some(ahead) = ahead.get(&file.id) {
                add(reused, Some(ahead.0.clone()), draft);
            }
        }
        parallel::map(&jobs, || (), |(), job| check().and_then(|()| self.run(job)))?;
        for &index in &adopted {
            let path = draft.path_of(index);
            fs::rename(taken.path_of(index), &path).at("make", &path)?;
        }

        let indexes = HashMap::<_, _>::from_iter(self.files.iter().map(|file| file.id).zip(0..));
        let reused_of = |id| {
            indexes
                .get(&id)
                .into_iter()
                .flat_map(|&at| cut::clip(reused, cut.numbers_of_file(at)))
        };
        let copies = bases
            .copies
            .iter()
            .filter(|copy| reused_of(copy.file.id).next().is_some());
        let copies = Vec::from_iter(copies.cloned());
        let advance = call.meter(copies.iter().map(|copy| copy.file.size).sum());
        let take = &|copy: &Revision, start: u64, bytes: &[u8]| {
            let all = cut.numbers_of_file(indexes[&copy.id]);
            let first = all.start + (start / CHUNK as u64) as u32;
            let here = first
                ..all
                    .end
                    .min(first + bytes.len().div_ceil(CHUNK) as u32)
                    .max(first);
            advance(bytes.len() as u64);
            cut::clip(reused, here).try_for_each(|run| {
                self.put(run, draft, |piece, buffer| {
                    let rest = &bytes[(piece.start - start) as usize..];
                    let count = rest.len().min(buffer.len());
                    buffer[..count].copy_from_slice(&rest[..count]);
                    count
                })
            })
        };
        read_copies(store, source, &copies, take, check, call)?;
        draft.sync()?;
        check()?;
        File::create(&self.filled).at("make", &self.filled)?;
        self.filled.parent().map_or(Ok(()), disk::sync)
    }

    /// Moves the files' drafts into `taken`, and returns the indexes of the files that are there.
    fn adopt(
        &self,
        bases: &Bases,
        ahead: &HashMap<u64, Ahead>,
        taken: &Draft,
        call: &Call,
    ) -> Result<HashSet<usize>> {
        let mut adopted = HashSet::new();
        if self.is_image {
            return Ok(adopted);
        }
        // A round that is still running could write into a verified file.
        let still = bases.hold_still(call)?;
        for (index, file) in self.files.iter().enumerate() {
            let (all, path) = (self.cut.numbers_of_file(index), taken.path_of(index));
            let reused = Vec::from_iter(cut::clip(&self.omitted.reused, all.clone()));
            if reused.is_empty() {
                continue;
            }
            if let Some(ahead) = ahead
                .get(&file.id)
                .filter(|_| still.is_some() && !path.exists())
            {
                let hashes = ahead.hashes()?;
                if fs::rename(&ahead.0, &path).is_ok()
                    && let Some(hashes) = hashes
                {
                    for run in reused {
                        self.journal
                            .copy(run.clone(), &hashes, run.start - all.start)?;
                    }
                }
            }
            // An earlier call may have moved it.
            if let Ok(opened) = File::options().write(true).open(&path) {
                opened.set_len(file.size).at("truncate", &path)?;
                adopted.insert(index);
            }
        }
        Ok(adopted)
    }

    fn run(&self, job: &Job) -> Result<()> {
        let from = job.from.as_ref().map(|path| direct_io::open(path));
        self.put(job.pieces.clone(), job.into, |piece, buffer| match &from {
            Some(Ok(file)) => direct_io::read_at(file, buffer, piece.start).unwrap_or(0),
            Some(Err(_)) => 0,
            None => {
                buffer.fill(0);
                buffer.len()
            }
        })
    }

    /// `read` fills a buffer from the start of a piece, and says with how many bytes.
    fn put(
        &self,
        numbers: Range<u32>,
        into: &Draft,
        read: impl Fn(&Piece, &mut [u8]) -> usize,
    ) -> Result<()> {
        let (mut pieces, mut noted) = (Vec::new(), Vec::new());
        for number in numbers.clone() {
            let (piece, mut buffer) = (self.cut.piece(number), Buffer::take());
            if read(&piece, &mut buffer) < piece.bytes.len() {
                noted.push(Noted::Nothing);
                continue;
            }
            noted.push(Noted::Hashed(tree::share(&piece, &buffer)));
            pieces.push((number, buffer));
        }
        into.write_pieces(&mut pieces)?;
        self.journal.write(numbers.start, noted)
    }
}
