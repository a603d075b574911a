//! Moves a volume's hidden revisions into the assembly, under the source's lock.
//!
//! No `reveal` may follow a volume that comes late or a second time, so the shot records decide
//! what the assembly still needs.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;

use super::context::Publishing;
use crate::error::{Context, Outcome, Result};
use crate::os::beneath::Beneath;
use crate::os::parallel;
use crate::os::stat::FileKind;
use crate::store::damage::for_one;
use crate::store::receipts::Receipts;
use crate::store::shots::assembly;
use crate::store::shots::record::{Record, folder_hash};
use crate::store::shots::records::Records;
use crate::store::stored::{holds, stored_path};
use crate::store::superseded::Superseded;
use crate::volume::names;
use crate::volume::revision::Revision;

pub struct Hiding<'a> {
    pub publishing: &'a Publishing<'a>,
    /// The top of the store.
    pub store: &'a File,
    /// `<store>/<source>`.
    pub shown: &'a File,
    /// Where the volume was arranged, and each revision's path there.
    pub scratch: &'a File,
    pub paths: &'a [Vec<u8>],
}

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Assemble,
    /// The assembly has other bytes in its place.
    Replace,
    Late,
    /// The store has it.
    Drop,
}

impl Hiding<'_> {
    /// Handles the hidden revisions whose outcome is good so far, and notes what becomes of them.
    pub fn hide(
        &self,
        receipts: &Receipts,
        outcomes: &mut [Outcome],
        late: &mut [bool],
    ) -> Result<()> {
        let &Publishing {
            manifest,
            hidden,
            access,
            check,
            ..
        } = self.publishing;
        let (files, source) = (&manifest.files, &manifest.source);
        // `reveal` makes an empty directory from its entry alone.
        let indexes = Vec::from_iter((0..files.len()).filter(|&index| {
            hidden[index] && outcomes[index].is_ok() && files[index].kind != FileKind::Directory
        }));
        if indexes.is_empty() {
            return Ok(());
        }
        let records = self.records(indexes.iter().map(|&index| &files[index]))?;
        let failed_before = receipts.failed_before(&manifest.volume, self.publishing.text)?;
        let start = || (Beneath::new(self.store), Beneath::new(self.shown));
        let fates = parallel::map_runs(&indexes, start, |(store, shown), &index| {
            check()?;
            let file = &files[index];
            let record = file.key.folders().find_map(|folder| records.get(folder));
            let failed = failed_before.as_ref();
            let again = failed.is_some_and(|failed| failed.binary_search(&file.id).is_err());
            for_one(file, self.fate(store, shown, file, record, again))
        })?;

        let mut superseded = Superseded::new(self.store, self.scratch, manifest, access, check);
        let (mut from, mut to) = (Beneath::new(self.scratch), Beneath::own(self.store, access));
        for (index, fate) in indexes.into_iter().zip(fates) {
            check()?;
            let (file, draft) = (&files[index], &self.paths[index]);
            let (place, plain) = (assembly::path(source, file), names::path(&file.key));
            if fate == Ok(Fate::Replace) {
                let kept = superseded.keep_as("replaced", &mut to, &place, &plain);
                kept.and_then(|()| superseded.sync())
                    .context(|| format!("supersede the assembly's copy of {:?}", file.key))?;
            }
            late[index] = fate == Ok(Fate::Late);
            outcomes[index] = match fate {
                Ok(Fate::Assemble | Fate::Replace) => {
                    for_one(file, from.rename(draft, &mut to, &place))?
                }
                Ok(Fate::Late) => {
                    for_one(file, superseded.keep_as("late", &mut from, draft, &plain))?
                }
                fate => fate.map(drop),
            };
        }
        Ok(())
    }

    /// The newest record of each folder that has any of `files`, with its `newest()`. A damaged
    /// one counts as none.
    fn records<'f>(
        &self,
        files: impl Iterator<Item = &'f Revision> + Clone,
    ) -> Result<HashMap<Vec<u8>, (Record, u64)>> {
        let &Publishing {
            store,
            manifest,
            check,
            ..
        } = self.publishing;
        let shots = files.clone().map(|file| file.shot);
        let records = Records::of_shots(store, &manifest.source, shots, check)?.newest();
        let above = HashSet::<_>::from_iter(files.flat_map(|f| f.key.folders()));
        let hashes = HashSet::<_>::from_iter(above.into_iter().map(folder_hash));
        let read = records.read(|name| hashes.contains(&name.folder_hash), Ok)?;
        let by_folder = |record: Record| {
            let newest = record.newest();
            (record.folder.to_vec(), (record, newest))
        };
        Ok(read.into_iter().flatten().map(by_folder).collect())
    }

    /// `again` says that an earlier call brought exactly this revision.
    fn fate(
        &self,
        store: &mut Beneath,
        shown: &mut Beneath,
        file: &Revision,
        record: Option<&(Record, u64)>,
        again: bool,
    ) -> io::Result<Fate> {
        let &Publishing {
            manifest, check, ..
        } = self.publishing;
        if let Some((record, newest)) = record {
            let member = record.member(&file.key);
            let named = member.is_some_and(|member| member.file.sequence == file.sequence);
            let older = !named && file.sequence < *newest;
            if older && again {
                return Ok(Fate::Drop);
            }
            let path = stored_path(shown, file)?;
            if (named || older)
                && let Some(found) = shown.stat(&path)?
                && holds(shown, &path, &found, file, check)?
            {
                return Ok(Fate::Drop);
            }
            if older {
                return Ok(Fate::Late);
            }
        }
        let place = assembly::path(&manifest.source, file);
        Ok(match store.stat(&place)? {
            Some(found) if !holds(store, &place, &found, file, check)? => Fate::Replace,
            _ => Fate::Assemble,
        })
    }
}
