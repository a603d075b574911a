//! Takes a volume's chunks into a site: into its store if that works, and otherwise its spool.

use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::ahead::FRESH_FOR;
use super::chunk::Chunk;
use super::cut::{self, Chunks, Cut};
use super::draft::Draft;
use super::journal::{Journal, Noted};
use super::layout::{Layout, Note, Place, discard_draft};
use super::pass::{self, RUN};
use super::tree::Share;
use crate::error::{Code, Context, Error, Kind, Result};
use crate::os::{disk, parallel};
use crate::protocol::Check;
use crate::spool::PART;

/// In a landing area, an empty file that says when its data was complete and on the disk.
const LANDED: &str = "landed";

/// Where a volume should go.
pub struct Wish {
    /// An error says why the store can't take it.
    pub place: Result<Place>,
    pub fits_spool: bool,
}

pub struct Inlet {
    pub draft: Arc<Draft>,
    pub place: Place,
    pub journal: Journal,
    slot: PathBuf,
    /// The draft's disk has failed.
    broken: AtomicBool,
}

/// The bytes that an inlet takes.
pub struct Subject<'a> {
    pub slot: &'a Path,
    pub name: &'a str,
    pub cut: Arc<Cut>,
    /// Of an image that has them.
    pub size: u64,
}

impl Subject<'_> {
    /// Runs `work` with an inlet, and once more with one in the spool if the store fails it. So a
    /// relay whose store is full or away still passes the volume on, and `publish` reports that.
    pub fn take_in<T>(
        &self,
        wish: &Wish,
        mut work: impl FnMut(&Arc<Inlet>) -> Result<T>,
    ) -> Result<T> {
        let stays = wish.fits_spool && Place::load(self.slot) == Ok(Some(Place::Spool));
        if !stays && wish.place != Ok(Place::Spool) {
            let error = match wish.place.clone().and_then(|place| self.open(place)) {
                Ok(inlet) => match work(&inlet) {
                    Err(error) if inlet.broken.load(Ordering::Relaxed) => error,
                    outcome => return outcome,
                },
                Err(error) => error,
            };
            if matches!(error.kind, Kind::Cancelled | Kind::Fenced) {
                return Err(error);
            } else if !wish.fits_spool {
                if error.kind == Kind::Temporary && error.code != Code::DiskFull {
                    // The next try keeps what has landed, which may be terabytes.
                    return Err(error);
                }
                // Only this volume is held back.
                return Err(Error::new(Kind::Damaged, error.code, error.message));
            }
        }
        work(&self.open(Place::Spool)?)
    }

    /// Keeps what an earlier call has brought to the same place.
    fn open(&self, place: Place) -> Result<Arc<Inlet>> {
        let (slot, cut) = (self.slot, self.cut.clone());
        let directory = place.directory(slot);
        let data = directory.join(if place.is_image() { PART } else { "." });
        if !(Place::load(slot) == Ok(Some(place.clone())) && data.exists()) {
            discard_draft(slot)?;
            place.save(slot)?;
            if place != Place::Spool {
                disk::remove_tree(directory)?;
                if disk::free_space(directory)? < self.size - cut.bytes(cut.omitted.iter()) {
                    return Err(ErrorKind::StorageFull).at("make room in", directory);
                }
                // Without its parents, which would be on the wrong disk.
                let made = DirBuilder::new().mode(0o700).create(directory);
                made.at("make", directory)?;
            }
        }
        disk::remove_file(&directory.join(LANDED))?;
        let draft = match place.is_image() {
            true => Draft::make_image(cut, directory, self.size)?,
            false => Draft::make_files(cut, directory)?,
        };
        self.inlet(place, draft)
    }

    /// An inlet that adds to the drafts in this folder.
    pub fn open_ahead(&self, folder: &Path, layout: &Layout) -> Result<Arc<Inlet>> {
        let place = Place::Ahead {
            directory: folder.into(),
        };
        place.save(self.slot)?;
        let draft = place.open(self.slot, layout)?;
        self.inlet(place, draft)
    }

    fn inlet(&self, place: Place, draft: Draft) -> Result<Arc<Inlet>> {
        let slot = self.slot;
        Ok(Arc::new(Inlet {
            draft: draft.into(),
            journal: Journal::open(slot, self.name)?,
            slot: slot.into(),
            place,
            broken: false.into(),
        }))
    }
}

impl Inlet {
    /// The chunks that earlier calls say they have written.
    pub fn earlier(&self) -> Result<Chunks> {
        let cut = &self.draft.cut;
        self.journal.present(cut, &cut.travelling(), u32::MAX)
    }

    /// Takes neighbouring chunks. The next site may read them once this returns.
    pub fn write(&self, chunks: &mut [Chunk], shares: &[Share]) -> Result<()> {
        self.on_disk(self.draft.write_all(chunks))?;
        pass::note(&self.journal, &self.draft.cut, chunks, shares)
    }

    /// Reads these chunks from the disk. Forgets and returns those that have lost their bytes.
    pub fn find_damaged(&self, chunks: &Chunks, check: Check) -> Result<Chunks> {
        let cut = &self.draft.cut;
        let runs = Vec::from_iter(chunks.iter().flat_map(|run| cut::runs(run.clone(), RUN)));
        let damaged = parallel::map(
            &runs,
            || (),
            |(), run| {
                check()?;
                let mut damaged = Vec::new();
                for chunk in self.draft.read(run.clone(), true) {
                    let numbers = cut.numbers(&cut::one(chunk.index));
                    let (noted, shares) = (self.journal.read(numbers.clone())?, chunk.shares(cut));
                    let found = pass::noted(std::slice::from_ref(&chunk), &shares);
                    if !found
                        .zip(noted)
                        .all(|(found, noted)| noted == Noted::Failed || found == noted)
                    {
                        self.journal
                            .write(numbers.start, numbers.map(|_| Noted::Nothing))?;
                        damaged.push(cut::one(chunk.index));
                    }
                }
                Ok(damaged)
            },
        )?;
        Ok(damaged.into_iter().flatten().collect())
    }

    /// For when each chunk has been written or checked by this call.
    pub fn finish(&self) -> Result<()> {
        self.on_disk(self.draft.sync())?;
        self.journal.close()?;
        if let Place::Landing { directory, .. } = &self.place {
            let path = directory.join(LANDED);
            self.on_disk(fs::write(&path, "").at("write", &path))?;
        }
        self.on_disk(disk::sync(self.place.directory(&self.slot)))
    }

    fn on_disk(&self, outcome: Result<()>) -> Result<()> {
        outcome.inspect_err(|_| self.broken.store(true, Ordering::Relaxed))
    }
}

/// Whether the journal still describes this draft in a landing area, so that it need not be read.
/// That holds only once, since the caller goes on to give the files other names.
pub fn take_as_landed(directory: &Path, draft: &Draft) -> Result<bool> {
    let path = directory.join(LANDED);
    let Some(found) = disk::if_found(path.metadata()).at("examine", &path)? else {
        return Ok(false);
    };
    disk::remove_file(&path)?;
    let age = found.modified().ok().and_then(|then| then.elapsed().ok());
    Ok(age.unwrap_or_default() < FRESH_FOR
        && draft.is_untouched_since((found.ctime(), found.ctime_nsec())))
}

#[cfg(test)]
mod tests {
    use rustix::io::Errno;

    use super::*;

    #[test]
    fn a_volume_that_only_the_store_can_take_outlasts_a_temporary_error() {
        let slot = tempfile::tempdir().unwrap();
        let subject = Subject {
            slot: slot.path(),
            name: "a",
            cut: Cut::plain(0, 1).into(),
            size: 1,
        };
        let kind_after = |errno: Errno| {
            let wish = Wish {
                place: Err(errno).at("open", slot.path()),
                fits_spool: false,
            };
            subject.take_in(&wish, |_| Ok(())).unwrap_err().kind
        };
        assert_eq!(
            [Errno::STALE, Errno::NOSPC, Errno::ROFS].map(kind_after),
            [Kind::Temporary, Kind::Damaged, Kind::Damaged]
        );
    }
}
