//! Decides which pieces of a layout need not travel.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

use serde::Deserialize;

use crate::error::Result;
use crate::os::parallel;
use crate::protocol::Call;
use crate::store::bases::Fingerprints;
use crate::transit::cut::{self, CHUNK, Cut, Pieces};
use crate::transit::journal::{Journal, Noted, PAGE};
use crate::transit::layout::{self, Omitted};
use crate::transit::tree::fingerprint;
use crate::volume::input::{Input, ReadFrom};
use crate::volume::revision::Revision;

const FULL: u64 = CHUNK as u64;

/// What the destinations have already.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Present {
    /// The layout under which `pack` has just hashed some of the files in this slot.
    survey: Option<String>,
    /// By id, what each destination has of such a file.
    fingerprints: Vec<(u64, Vec<Fingerprints>)>,
    /// By id, the bytes that earlier rounds have sent ahead.
    sent: Vec<(u64, u64)>,
}

/// The hashes of the pieces of the files that were surveyed.
pub struct Survey {
    journal: Journal,
    /// By id.
    first_pieces: HashMap<u64, u32>,
}

impl Survey {
    /// Saves the engine and the seal from reading those files again.
    pub fn hand_over(&self, files: &[Revision], to: &Journal) -> Result<()> {
        let cut = Cut::of(files);
        for (index, file) in files.iter().enumerate() {
            if let Some(&first) = self.first_pieces.get(&file.id) {
                to.copy(cut.numbers_of_file(index), &self.journal, first)?;
            }
        }
        Ok(())
    }

    /// Adds those of a file's `pieces` that have the same fingerprint everywhere.
    fn compare(
        &self,
        id: u64,
        pieces: Range<u32>,
        theirs: &[Fingerprints],
        same: &mut Pieces,
    ) -> Result<()> {
        let Some(&first) = self.first_pieces.get(&id) else {
            return Ok(());
        };
        let count = theirs.iter().map(|one| one.0.len()).min().unwrap_or(0);
        for run in cut::runs(0..count.min(pieces.len()) as u32, PAGE) {
            for (at, noted) in run
                .clone()
                .zip(self.journal.read(first + run.start..first + run.end)?)
            {
                if let Noted::Hashed(share) = noted
                    && theirs
                        .iter()
                        .all(|one| one.0[at as usize] == fingerprint(&share))
                {
                    same.insert(cut::one(pieces.start + at));
                }
            }
        }
        Ok(())
    }
}

impl Present {
    pub fn survey(&self, slot: &Path) -> Result<Option<Survey>> {
        let Some(hash) = &self.survey else {
            return Ok(None);
        };
        let files = layout::insist(slot, hash)?.manifest.files;
        let cut = Cut::of(&files);
        let first = |(index, file): (usize, &Revision)| (file.id, cut.numbers_of_file(index).start);
        Ok(Some(Survey {
            journal: Journal::open(slot, hash)?,
            first_pieces: files.iter().enumerate().map(first).collect(),
        }))
    }

    /// `holes` are those of each file.
    pub fn omit(
        &self,
        files: &[Revision],
        holes: &[Vec<Range<u64>>],
        survey: Option<&Survey>,
    ) -> Result<Omitted> {
        let fingerprints =
            HashMap::<_, _>::from_iter(self.fingerprints.iter().map(|(id, f)| (id, f)));
        let sent = HashMap::<_, _>::from_iter(self.sent.iter().copied());
        let (cut, mut omitted) = (Cut::of(files), Omitted::default());
        for (index, (file, holes)) in files.iter().zip(holes).enumerate() {
            let pieces = cut.numbers_of_file(index);
            let inside = |bytes: &Range<u64>| {
                let end = match bytes.end < file.size {
                    true => pieces.start + (bytes.end / FULL) as u32,
                    false => pieces.end,
                };
                Some(pieces.start + bytes.start.div_ceil(FULL) as u32..end)
                    .filter(|run| !run.is_empty())
            };
            omitted.holes.extend(holes.iter().filter_map(inside));
            omitted
                .reused
                .extend(sent.get(&file.id).and_then(|&end| inside(&(0..end))));
            if let Some((survey, theirs)) = survey.zip(fingerprints.get(&file.id)) {
                survey.compare(file.id, pieces, theirs, &mut omitted.reused)?;
            }
        }
        let cut = cut.omitting(&omitted.all());
        let mut holes = Pieces::from_iter(cut.omitted.iter().map(|run| cut.numbers(run)));
        let reused = &holes & &omitted.reused;
        reused.iter().for_each(|run| holes.remove(run.clone()));
        Ok(Omitted { reused, holes })
    }
}

/// For each file. Those of small files aren't worth the look.
pub fn holes(
    files: &[Revision],
    from: Option<&ReadFrom>,
    call: &Call,
) -> Result<Vec<Vec<Range<u64>>>> {
    parallel::map_runs(
        files,
        || from.map(Input::new),
        |input, file| {
            let input = input.as_mut().filter(|_| file.room() > 2 * FULL);
            call.check()
                .map(|()| input.map(|input| input.holes(file)).unwrap_or_default())
        },
    )
}
