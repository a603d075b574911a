//! Gives out the chunks of a slot's volume for the next site, as soon as this site has them.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::chunk::{self, Chunk, Digest};
use super::cut::{self, CHUNK, Chunks, Cut};
use super::draft::{Draft, lost};
use super::journal::{Journal, Noted};
use super::layout::{self, LAYOUT, Note, Origin, Place, Whereabouts};
use super::pass;
use super::reader::Reader;
use super::tree::Share;
use crate::error::{Code, Context, Error, Result};
use crate::protocol::Check;
use crate::spool::IMAGE;
use crate::spool::read_rate::Throttle;
use crate::volume::image::Image;
use crate::volume::input::Input;

/// Chunks and downloads come almost in order, so the search ends after this many absent ones.
const MOST_ABSENT_CHUNKS: u32 = 4096;
const MOST_ABSENT_FILES: usize = 256;

pub struct Outlet {
    reader: Reader,
    supply: Supply,
    /// The chunks that have gone out with the journal's hashes. One that is asked for again may
    /// have been refused for that, and is hashed.
    unhashed: Mutex<Chunks>,
    doubted: AtomicBool,
}

enum Supply {
    /// A finished file, which must be readable to its end.
    Finished,
    /// This is the first read of the files, and the journal gets their hashes for the seal.
    First(Journal, Throttle),
    /// Each file is there once it has been downloaded.
    Staged(Journal),
    /// Each chunk is there once the journal has it.
    Arriving(Journal),
}

impl Outlet {
    fn new(reader: Reader, supply: Supply) -> Self {
        Self {
            reader,
            supply,
            unhashed: Mutex::default(),
            doubted: false.into(),
        }
    }

    /// The bytes of a whole file, which must have this size if one is given.
    pub fn plain(path: &Path, size: Option<u64>) -> Result<Self> {
        let found = crate::os::disk::if_found(path.metadata()).at("examine", path)?;
        let found = found.ok_or_else(|| lost(path, "is missing"))?.len();
        match size.filter(|&size| size != found) {
            Some(size) => Err(lost(path, &format!("has {found} bytes instead of {size}"))),
            None => Self::finished(Cut::plain(0, found), path),
        }
    }

    fn finished(cut: Cut, path: &Path) -> Result<Self> {
        let draft = Draft::of_file(cut.into(), path)?.into();
        Ok(Self::new(Reader::Draft(draft, false), Supply::Finished))
    }

    /// The text of the layout or manifest with this hash, and the volume's data.
    pub fn open(slot: &Path, hash: &str) -> Result<(Self, Self)> {
        let Some(layout) = layout::read(slot, hash)? else {
            let path = slot.join(IMAGE);
            let hash = blake3::Hash::from_hex(hash).map_err(|_| lost(&path, "has no hash"))?;
            let image = Image::open(&path, &hash)?;
            let text = Cut::plain(image.manifest.data_end(), image.text.len() as u64);
            let data = Self::new(image.reader()?, Supply::Finished);
            return Ok((Self::finished(text, &path)?, data));
        };
        let journal = Journal::open(slot, hash)?;
        let data = if let Some(place) = Place::load(slot)? {
            let draft = place.open(slot, &layout)?;
            Self::new(
                Reader::Draft(draft.into(), false),
                Supply::Arriving(journal),
            )
        } else {
            let origin = Origin::insist(slot)?;
            let supply = match origin.files {
                Whereabouts::Staged => Supply::Staged(journal),
                _ => Supply::First(journal, Throttle::open(origin.read_rate.as_ref())?),
            };
            Self::new(Reader::of_layout(origin.files.open(slot)?, &layout), supply)
        };
        Ok((Self::plain(&slot.join(LAYOUT), None)?, data))
    }

    pub fn cut(&self) -> &Arc<Cut> {
        self.reader.cut()
    }

    /// Whether any chunk may be read at any time, with no call of `ready`.
    pub fn is_always_ready(&self) -> bool {
        match &self.supply {
            Supply::Finished => true,
            Supply::First(_, throttle) => throttle.burst().is_none(),
            Supply::Staged(_) | Supply::Arriving(_) => false,
        }
    }

    /// Those of `wanted` that may be read now. `queued` chunks are ready, and not yet sent.
    pub fn ready(&self, wanted: &Chunks, queued: usize, check: Check) -> Result<Chunks> {
        let cut = self.cut();
        let journal = match &self.supply {
            Supply::Finished => return Ok(wanted.clone()),
            Supply::First(_, throttle) => {
                // Paying far ahead would save up for a burst.
                let step = throttle.burst().unwrap_or(0) as usize / CHUNK + 1;
                let next = wanted.iter().flat_map(Clone::clone).map(cut::one);
                let next = Chunks::from_iter(next.take(if queued < 2 * step { step } else { 0 }));
                return throttle
                    .take(self.reader.cost(next.iter()), check)
                    .map(|()| next);
            }
            Supply::Staged(journal) | Supply::Arriving(journal) => journal,
        };
        journal.check()?;
        if journal.is_closed() {
            return Ok(wanted.clone());
        }
        let Reader::Files(_, from, files, _) = &self.reader else {
            return journal.present(cut, wanted, MOST_ABSENT_CHUNKS);
        };
        let mut ready = Chunks::new();
        let (mut input, mut last, mut absent) = (Input::new(from), (usize::MAX, false), 0);
        for mut rest in wanted.iter().cloned() {
            while !rest.is_empty() && absent <= MOST_ABSENT_FILES {
                let mut end = rest.start + 1;
                let staged = cut.pieces(rest.start).all(|piece| {
                    if last.0 != piece.file {
                        last = (piece.file, input.check(&files[piece.file]).is_ok());
                        absent += usize::from(!last.1);
                    }
                    // One look decides for all of a large file's full chunks.
                    let full = (piece.file_size - piece.start) / CHUNK as u64;
                    end = (rest.start + full as u32).clamp(end, rest.end);
                    last.1
                });
                if staged {
                    ready.insert(rest.start..end);
                }
                rest.start = end;
            }
        }
        Ok(ready)
    }

    /// It blocks. A piece that can't be read goes out as zeros, and its file fails at the seal or
    /// in `publish`.
    pub fn read(&self, run: Range<u32>) -> Result<Vec<(Chunk, Digest)>> {
        let cut = self.cut();
        let numbers = cut.numbers(&run);
        let noted = match &self.supply {
            Supply::Finished => vec![Noted::Nothing; numbers.len()],
            Supply::First(journal, _) | Supply::Staged(journal) | Supply::Arriving(journal) => {
                journal.read(numbers.clone())?
            }
        };
        let (mut rest, mut now) = (&noted[..], Vec::new());
        let chunks = self.reader.read(run, |mut chunk| {
            let noted = rest.split_off(..chunk.outcomes.len()).unwrap_or_default();
            let shares = self.shares(&mut chunk, noted);
            let found = pass::noted(std::slice::from_ref(&chunk), &shares);
            // The first hash stays. A second read that differs fails the file.
            now.extend(found.zip(noted).map(|(found, &first)| match first {
                Noted::Nothing => found,
                _ if found == first => found,
                _ => Noted::Failed,
            }));
            let digest = chunk::digest(chunk.index, &shares);
            (chunk, digest)
        });
        match &self.supply {
            Supply::First(journal, _) if now != noted => journal.write(numbers.start, now)?,
            // This site has yet to check its draft, or has given it up for another.
            Supply::Arriving(journal) if now != noted => {
                journal.check()?;
                if !journal.is_closed() {
                    let message = "a chunk that has reached the sending site can't be read back \
                                   there yet; try again, and check that site's disks";
                    return Err(Error::temporary(Code::EngineFailed, message));
                }
            }
            Supply::Finished => {
                let outcomes = chunks.iter().flat_map(|(chunk, _)| &chunk.outcomes);
                outcomes.cloned().collect::<Result<()>>()?;
            }
            _ => {}
        }
        Ok(chunks)
    }

    /// From the journal if it has them, since the next site hashes the bytes and compares.
    fn shares(&self, chunk: &mut Chunk, noted: &[Noted]) -> Vec<Share> {
        if noted.iter().all(|&noted| noted == Noted::Failed) {
            chunk
                .outcomes
                .fill(Err(lost(Path::new("a chunk"), "could not be read")));
        }
        let known = noted.iter().zip(&chunk.outcomes).map(|pair| match pair {
            (Noted::Hashed(share), Ok(())) => Some(*share),
            _ => None,
        });
        let Some(known) = known.collect::<Option<Vec<_>>>() else {
            return chunk.shares(self.cut());
        };
        let mut unhashed = self.unhashed.lock();
        if !self.doubted.load(Ordering::Relaxed) && !unhashed.contains(&chunk.index) {
            unhashed.insert(cut::one(chunk.index));
            return known;
        }
        drop(unhashed);
        let shares = chunk.shares(self.cut());
        // Each wrong digest costs a connection.
        self.doubted.fetch_or(shares != known, Ordering::Relaxed);
        shares
    }
}
