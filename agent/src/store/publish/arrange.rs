//! Gives a volume's numbered files their names, modes and times, still out of sight.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read};

use rustix::fs::{AtFlags, OFlags, futimens, symlinkat, unlinkat, utimensat};
use rustix::io::Errno;

use super::arrived::OnDisk;
use super::borrow::Borrowed;
use super::context::Publishing;
use crate::error::{Context, Error, Outcome, Result};
use crate::os::beneath::Beneath;
use crate::os::permissions::Access;
use crate::os::stat::FileKind;
use crate::os::{disk, durable, parallel};
use crate::store::damage::for_one;
use crate::store::superseded::link_unsynced;
use crate::transit::draft::numbered;
use crate::volume::names;
use crate::volume::revision::{Revision, timestamps};

/// Gives each file its path in `into`, but for those that fail. The caller syncs it.
pub fn arrange(
    publishing: &Publishing,
    data: &OnDisk,
    borrowed: &Borrowed,
    paths: &[Vec<u8>],
    into: &File,
) -> Result<Vec<Outcome>> {
    let &Publishing { access, check, .. } = publishing;
    let files = publishing.manifest.files.iter().zip(paths).zip(&data.files);
    let from = &disk::open(&data.directory)?;
    let start = || Arranging {
        from: Beneath::new(from),
        borrowed: Beneath::new(&borrowed.folder),
        into: Beneath::with_access(into, access),
        scratch: into,
        access,
        landed: data.landed,
    };
    let outcomes = parallel::map_runs(&Vec::from_iter(files), start, |arranging, job| {
        check()?;
        let &((file, path), index) = job;
        let index = borrowed.files.get(&file.id).unwrap_or(index);
        let placed = for_one(file, arranging.one(file, path, index))?;
        Ok(placed.and_then(|outcome| outcome))
    })?;
    // A new directory moves into the store whole, with the names that it has got here.
    let (mut into, mut synced) = (Beneath::new(into), HashSet::new());
    for (path, _) in paths
        .iter()
        .zip(&outcomes)
        .filter(|(path, outcome)| !path.is_empty() && outcome.is_ok())
    {
        if synced.insert(names::split(path).0) {
            let named = into
                .parent(path)
                .and_then(|(parent, _)| durable::named(parent));
            named.context(|| "sync the store")?;
        }
    }
    Ok(outcomes)
}

struct Arranging<'a> {
    from: Beneath<'a>,
    borrowed: Beneath<'a>,
    into: Beneath<'a>,
    scratch: &'a File,
    access: Access,
    landed: bool,
}

impl Arranging<'_> {
    /// For a file that is bad, only the directories above it are made.
    fn one(&mut self, file: &Revision, path: &[u8], index: &Outcome<usize>) -> io::Result<Outcome> {
        self.into.for_mode(file.mode);
        if file.kind == FileKind::Directory {
            if !path.is_empty() {
                self.into.make_directory(path)?;
            }
            return Ok(Ok(()));
        }
        self.into.make_parent(path)?;
        let data = match index {
            Ok(index) => numbered(*index).into_bytes(),
            Err(error) => return Ok(Err(error.clone())),
        };
        if file.is_borrowed() {
            let (from, into) = (&mut self.borrowed, &mut self.into);
            return link_unsynced(from, &data, into, path, self.scratch, self.access).map(Ok);
        }
        let changed = || Ok(Err(Error::damaged("it has changed on this site's disk")));
        if file.kind == FileKind::Symlink {
            let mut target = Vec::new();
            self.from
                .open(&data, OFlags::RDONLY)?
                .read_to_end(&mut target)?;
            if blake3::hash(&target) != file.blake3 {
                return changed();
            }
            let (parent, name) = self.into.parent(path)?;
            symlinkat(target, parent, name)?;
            let finished = self.access.apply_to_symlink(parent, name).and_then(|()| {
                utimensat(parent, name, &timestamps(file), AtFlags::SYMLINK_NOFOLLOW)
            });
            finished.inspect_err(|_| _ = unlinkat(parent, name, AtFlags::empty()))?;
            return Ok(Ok(()));
        }
        let mut flags = OFlags::RDONLY;
        flags.set(OFlags::CREATE, file.size == 0);
        let opened = self.from.open(&data, flags)?;
        if opened.metadata()?.len() != file.size {
            return changed();
        }
        self.access.of(file.mode).apply(&opened)?;
        futimens(&opened, &timestamps(file))?;
        durable::finish(opened)?;
        // Where names differ only in case, two keys must not end up in one file.
        if self.landed {
            link_unsynced(
                &mut self.from,
                &data,
                &mut self.into,
                path,
                self.scratch,
                self.access,
            )?;
        } else if self.into.stat(path)?.is_some() {
            return Err(Errno::EXIST.into());
        } else {
            self.from.rename(&data, &mut self.into, path)?;
        }
        Ok(Ok(()))
    }
}

/// Removes a file that must not reach the store, if it could be made at all.
pub fn discard(from: &mut Beneath, path: &[u8]) -> io::Result<()> {
    match from
        .parent(path)
        .and_then(|(parent, name)| unlinkat(parent, name, AtFlags::empty()))
    {
        Err(Errno::NOENT | Errno::NAMETOOLONG | Errno::ILSEQ | Errno::INVAL) => Ok(()),
        outcome => Ok(outcome?),
    }
}
