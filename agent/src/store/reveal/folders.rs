//! Reveals shots in a directory of files: each folder is built out of sight, and then exchanged.
//!
//! Until the records are written, whatever a new folder has is also in the assembly or the old
//! folder, and whatever it drops is also in `superseded/`. So scratch directories never hold the
//! only copy, and after a kill the same shots can simply be revealed again.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::path::Path;

use rustix::fs::{OFlags, Stat, syncfs};
use rustix::io::Errno;

use super::compare::{Comparing, Comparison, Take};
use super::context::{Revealing, Shot};
use super::exchange::Exchange;
use crate::error::{Context, Error, Outcome, Result};
use crate::os::beneath::{self, Beneath};
use crate::os::disk::open;
use crate::os::parallel;
use crate::os::permissions::{inherit, readers_of_any};
use crate::os::scratch::Scratch;
use crate::os::stat::{FileKind, kind_of};
use crate::store::damage::obstructed;
use crate::store::layout::OWN;
use crate::store::publish::place::{escaped, finish_directory, give_way};
use crate::store::shots::assembly::{self, Clearing};
use crate::store::shots::record::Record;
use crate::store::superseded::{Superseded, link};
use crate::volume::key::Key;

struct Folders<'a> {
    revealing: &'a Revealing<'a>,
    /// The top of the store.
    store: &'a File,
    /// `<store>/<source>`.
    shown: &'a File,
    /// Has each new folder under the index of its shot.
    scratch: &'a File,
    exchange: Exchange<'a>,
}

pub fn reveal(revealing: &Revealing, top: &Path, shots: &mut [Shot]) -> Result<()> {
    let &Revealing {
        source,
        access,
        check,
        call,
        ..
    } = revealing;
    // An open directory keeps its disk mounted, and is told of any write error from now on.
    let store = &open(top)?;
    let sync = || syncfs(store).at("sync", top);
    let work = Scratch::new(&top.join(OWN), call)?;
    let scratch = &open(work.path())?;
    let readers = access.of_any(shots.iter().flat_map(|shot| shot.record.modes()));
    let shown = beneath::enter(store, source.as_bytes(), Some(readers));
    let shown = &shown.at("open the directory", &top.join(source))?.into();
    let folders = Folders {
        revealing,
        store,
        shown,
        scratch,
        exchange: Exchange {
            store,
            shown,
            scratch,
            source,
            access,
        },
    };

    let on_disk = |error: Error| error.on_disk(top);
    let comparisons = folders.prepare(shots).map_err(on_disk)?;
    if comparisons
        .iter()
        .flatten()
        .any(|comparison| !comparison.exact)
    {
        sync()?;
    }
    revealing.store.known(call)?;
    let mut clearing = Clearing::new(store, top, source, check)?;
    for (index, (shot, comparison)) in shots.iter_mut().zip(comparisons).enumerate() {
        if let Some(comparison) = comparison {
            check()?;
            let shown = folders.show(index, shot, &comparison);
            shot.verdict.failed = for_shot(&shot.record, shown).map_err(on_disk)?.err();
        }
    }
    let added =
        shots
            .iter()
            .filter(|shot| shot.goes_on())
            .try_for_each(|Shot { record, .. }| {
                let added = clearing.add(record, &mut folders.superseded(record));
                added.context(|| format!("supersede the older revisions of {:?}", record.folder))
            });
    // The folders are shown by now, so they get their records even if that failed.
    revealing.record(shots).and(added)?;
    let cleared = clearing.remove();
    if cleared.at("clear", &top.join(assembly::directory(source)))? {
        sync()?;
    }
    Ok(())
}

impl Folders<'_> {
    /// Builds the new folders. Gives a comparison for each shot that goes on.
    fn prepare(&self, shots: &mut [Shot]) -> Result<Vec<Option<Comparison>>> {
        let going = || shots.iter().filter(|shot| shot.goes_on());
        let files = going().flat_map(|shot| &shot.record.files);
        let call = self.revealing.call;
        let comparing = Comparing {
            revealing: self.revealing,
            store: self.store,
            shown: self.shown,
            receipted: self.receipted(going())?,
            advance: &call.meter(files.map(|m| m.file.size).sum()),
        };
        let prepare = |index: usize, shot: &Shot| {
            self.exchange.recover(&shot.record)?;
            if !shot.goes_on() {
                return Ok(None);
            }
            let comparison = comparing.compare(&shot.record, shot.previous.as_ref())?;
            if comparison.lacking.is_empty() && !comparison.exact {
                self.build(index, &shot.record, &comparison)?;
            }
            Ok(Some(comparison))
        };
        let prepared = parallel::map(
            &Vec::from_iter(shots.iter().enumerate()),
            || (),
            |(), &(index, shot)| for_shot(&shot.record, prepare(index, shot)),
        )?;
        let comparisons = shots.iter_mut().zip(prepared).map(|(shot, prepared)| {
            let mut comparison = prepared.unwrap_or_else(|reason| {
                shot.verdict.failed = Some(reason);
                None
            })?;
            shot.verdict.lacking = std::mem::take(&mut comparison.lacking);
            shot.goes_on().then_some(comparison)
        });
        Ok(comparisons.collect())
    }

    /// The keys that are new since the last record, and that `publish` has hashed as given.
    fn receipted<'s>(&self, shots: impl Iterator<Item = &'s Shot>) -> Result<HashSet<Key>> {
        let new = Vec::from_iter(shots.flat_map(|shot| {
            let previous = |key| shot.previous.as_ref()?.member(key);
            let files = shot.record.files.iter();
            files.filter(move |&member| previous(&member.file.key) != Some(member))
        }));
        let wanted = new.iter().map(|m| (&m.file, m.volume.as_deref()));
        let brought = self.revealing.receipts.entries(wanted)?;
        let keys = new.iter().zip(brought).filter_map(|(member, brought)| {
            (brought?.blake3() == member.file.blake3).then(|| member.file.key.clone())
        });
        Ok(keys.collect())
    }

    /// Makes the new folder, and keeps what it drops of the old one.
    fn build(&self, index: usize, record: &Record, comparison: &Comparison) -> io::Result<()> {
        let &Revealing {
            source,
            access,
            check,
            ..
        } = self.revealing;
        let (folder, name) = (record.path(), index.to_string());
        let draft = |path: &[u8]| [name.as_bytes(), &path[folder.len()..]].concat();
        let mut new = Beneath::with_access(self.scratch, access);
        let (mut store, mut shown) = (Beneath::new(self.store), Beneath::new(self.shown));
        let files = || {
            record
                .files
                .iter()
                .map(|m| &m.file)
                .zip(&comparison.tree.paths)
        };
        for ((file, path), take) in files().zip(&comparison.takes) {
            check().map_err(io::Error::other)?;
            new.for_mode(file.mode);
            let (from, at) = match take {
                Take::Nothing => {
                    new.make_directory(&draft(path))?;
                    continue;
                }
                Take::Assembled => (&mut store, &assembly::path(source, file)),
                Take::Shown(at) => (&mut shown, at),
            };
            link(from, at, &mut new, &draft(path), self.scratch, access)?;
            // It may have been closed at the source while it waited for its shot.
            let (access, path) = (access.of(file.mode), draft(path));
            let too_open = |stat| file.kind == FileKind::File && access.excess(&stat) != 0;
            if new.stat(&path)?.is_some_and(too_open) {
                access.close(new.open(&path, OFlags::RDONLY)?)?;
            }
        }
        for path in comparison.tree.directories.range(folder.clone()..) {
            let is_folder = |old: &Stat| kind_of(old) == Some(FileKind::Directory);
            if let Some(old) = shown.stat(path)?.filter(is_folder) {
                inherit(new.open(&draft(path), OFlags::RDONLY)?, &old)?;
            }
        }
        // Last, because each new entry changes a directory's mtime.
        for (file, path) in files().filter(|(file, _)| file.kind == FileKind::Directory) {
            finish_directory(&mut new, file, &draft(path), access)?;
        }

        let mut superseded = self.superseded(record);
        for path in &comparison.outdated {
            check().map_err(io::Error::other)?;
            superseded.keep("replaced", &mut shown, path)?;
        }
        let mut directories = comparison.outdated_directories.iter();
        directories.try_for_each(|path| superseded.keep_directory("replaced", path))
    }

    fn show(&self, index: usize, shot: &mut Shot, comparison: &Comparison) -> io::Result<()> {
        let (record, folder) = (&shot.record, shot.record.path());
        let mut shown = Beneath::with_access(self.shown, self.revealing.access);
        for path in comparison.tree.directories.range(..=folder.clone()) {
            let superseded = &mut self.superseded(record);
            give_way(
                &mut shown,
                path,
                &self.revealing.receipts,
                superseded,
                &mut shot.escaped,
            )?;
        }
        // The folders above it may have been closed for their files so far.
        shown
            .for_mode(readers_of_any(record.modes()))
            .make_parent(&folder)?;
        if !comparison.exact {
            let name = index.to_string();
            self.exchange.show(&name, record, comparison.visible)?;
        }
        let files = record.files.iter().zip(&comparison.tree.paths);
        let keys = files.filter_map(|(member, path)| escaped(&member.file, path));
        shot.escaped.extend(keys);
        Ok(())
    }

    /// No volume has a name with `@`.
    fn superseded(&self, record: &Record) -> Superseded<'_> {
        let &Revealing {
            source,
            access,
            check,
            ..
        } = self.revealing;
        let by = format!("{source}/@{}", record.sequence);
        Superseded::below(self.store, self.scratch, &by, access, check)
    }
}

/// Tells an error that affects only this shot from one that would hit any, such as a full disk.
fn for_shot<T>(record: &Record, attempt: io::Result<T>) -> Result<Outcome<T>> {
    let error = match attempt.map_err(io::Error::downcast::<Error>) {
        Ok(value) => return Ok(Ok(value)),
        Err(Ok(stop)) => return Err(stop),
        Err(Err(error)) => error,
    };
    let explained = Error::io(format!("reveal {:?}", record.folder), &error);
    match Errno::from_io_error(&error) {
        Some(
            Errno::NOSPC
            | Errno::DQUOT
            | Errno::ROFS
            | Errno::IO
            | Errno::STALE
            | Errno::MFILE
            | Errno::NFILE
            | Errno::NOMEM,
        ) => Err(explained),
        Some(Errno::NOTDIR) => Ok(Err(obstructed())),
        _ => Ok(Err(explained)),
    }
}
