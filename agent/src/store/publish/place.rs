//! Moves a volume's checked and synced files from out of sight to their paths in the store.
//!
//! It runs under the source's lock. Each step is a link or a rename that leaves a valid store,
//! so after a kill the same volume can simply be placed again.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io;

use rustix::fs::{OFlags, Stat, futimens, syncfs};

use super::arrange::discard;
use crate::error::{Context, Outcome, Result};
use crate::os::beneath::Beneath;
use crate::os::parallel;
use crate::os::permissions::{Access, readers_of_any};
use crate::os::stat::{FileKind, kind_of, mtime_ns};
use crate::protocol::Check;
use crate::store::damage::for_one;
use crate::store::receipts::Receipts;
use crate::store::stored::holds;
use crate::store::superseded::Superseded;
use crate::volume::key::Key;
use crate::volume::manifest::Manifest;
use crate::volume::names::{self, Tree};
use crate::volume::revision::{Revision, timestamps};

pub struct Placing<'a> {
    pub manifest: &'a Manifest,
    /// Those of its revisions that are not hidden, and their tree.
    pub files: &'a [&'a Revision],
    pub tree: &'a Tree,
    pub receipts: &'a Receipts<'a>,
    /// The top of the store.
    pub store: &'a File,
    /// `<store>/<source>`.
    pub shown: &'a File,
    /// Where `tree` was arranged.
    pub unpacked: &'a File,
    pub scratch: &'a File,
    pub access: Access,
    pub check: Check<'a>,
}

/// What became of a directory of the volume.
#[derive(Clone, Copy)]
enum Directory {
    /// The store has it, so its files go in one by one.
    Shared,
    /// It went into the store whole, by one rename.
    Moved,
    Failed(rustix::io::Errno),
}

/// What is at a file's path in the store.
#[derive(Clone, Copy, PartialEq)]
enum Occupant {
    Nothing,
    Other,
    /// The same bytes, with another mtime or mode.
    SameContent,
    Same,
}

impl Placing<'_> {
    /// Places the files whose outcome is good so far, and notes in it those that fail now.
    /// Returns the keys whose paths differ from them.
    pub fn place(&self, late: &[bool], outcomes: &mut [Outcome]) -> Result<BTreeMap<Key, Key>> {
        let files = self.files;
        let mut mover = Mover {
            shown: Beneath::with_access(self.shown, self.access),
            unpacked: Beneath::new(self.unpacked),
            superseded: Superseded::new(
                self.store,
                self.scratch,
                self.manifest,
                self.access,
                self.check,
            ),
            placing: self,
            escaped: BTreeMap::new(),
        };
        // Late files leave the arranged tree first, since directories move with all they hold.
        for index in (0..files.len()).filter(|&index| late[index]) {
            if outcomes[index].is_ok() && files[index].kind != FileKind::Directory {
                (self.check)()?;
                outcomes[index] = for_one(files[index], mover.set_aside(index))?;
                discard(&mut mover.unpacked, &self.tree.paths[index])
                    .context(|| format!("set {:?} aside", files[index].key))?;
            }
        }

        let directories = mover.move_directories(late)?;
        let mut single = Vec::new();
        for (index, (file, path)) in files.iter().zip(&self.tree.paths).enumerate() {
            let is_directory = file.kind == FileKind::Directory;
            match directories[if is_directory {
                path
            } else {
                names::split(path).0
            }] {
                _ if outcomes[index].is_err() => {}
                Directory::Failed(errno) => outcomes[index] = for_one(file, Err(errno.into()))?,
                Directory::Shared if !is_directory && !late[index] => single.push(index),
                _ if late[index] && !is_directory => {}
                _ => mover.note(file, path),
            }
        }
        mover.move_files(&single, outcomes)?;

        // Last, because each rename into a directory changes its mtime.
        for (index, (file, path)) in files.iter().zip(&self.tree.paths).enumerate() {
            let wanted = file.kind == FileKind::Directory && !path.is_empty() && !late[index];
            if wanted && outcomes[index].is_ok() {
                outcomes[index] = for_one(
                    file,
                    finish_directory(&mut mover.shown, file, path, self.access),
                )?;
            }
        }
        Ok(mover.escaped)
    }

    /// The path of a file in the store, and what is there now.
    fn examine(&self, shown: &mut Beneath, index: usize) -> io::Result<(Vec<u8>, Occupant)> {
        let (file, mut path) = (self.files[index], self.tree.paths[index].clone());
        let mut found = shown.stat(&path)?;
        if found.as_ref().is_some_and(is_directory) {
            path = names::clash_path(&file.key);
            found = shown.stat(&path)?;
        }
        let Some(found) = found else {
            return Ok((path, Occupant::Nothing));
        };
        // Its own copy has just been hashed, and gets its new mode and time later.
        let arranged = || Beneath::new(self.unpacked).stat(&self.tree.paths[index]);
        let occupant =
            if file.is_borrowed() && arranged()?.is_some_and(|new| new.st_ino == found.st_ino) {
                Occupant::Same
            } else if !holds(shown, &path, &found, file, self.check)? {
                Occupant::Other
            } else if mtime_ns(&found) == file.mtime_ns
                && self.access.of(file.mode).fits(file.kind, &found)
            {
                Occupant::Same
            } else {
                Occupant::SameContent
            };
        Ok((path, occupant))
    }
}

struct Mover<'a> {
    placing: &'a Placing<'a>,
    shown: Beneath<'a>,
    unpacked: Beneath<'a>,
    superseded: Superseded<'a>,
    escaped: BTreeMap<Key, Key>,
}

impl<'a> Mover<'a> {
    fn note(&mut self, file: &Revision, path: &[u8]) {
        self.escaped.extend(escaped(file, path));
    }

    fn set_aside(&mut self, index: usize) -> io::Result<()> {
        let (path, occupant) = self.placing.examine(&mut self.shown, index)?;
        if matches!(occupant, Occupant::Nothing | Occupant::Other) {
            self.superseded
                .keep("late", &mut self.unpacked, &self.placing.tree.paths[index])?;
        }
        self.note(self.placing.files[index], &path);
        Ok(())
    }

    fn move_directories(&mut self, late: &[bool]) -> Result<HashMap<&'a [u8], Directory>> {
        let Placing { files, tree, .. } = self.placing;
        // The modes of what each directory is given. A late file may have been closed since.
        let mut modes = HashMap::<&[u8], HashSet<u32>>::new();
        for ((file, path), _) in files
            .iter()
            .zip(&tree.paths)
            .zip(late)
            .filter(|(_, l)| !**l)
        {
            let mut above = &path[..];
            while modes.entry(above).or_default().insert(file.mode) {
                above = names::split(above).0;
            }
        }
        let mut fates = HashMap::from([(&[][..], Directory::Shared)]);
        for path in &self.placing.tree.directories {
            let fate = match fates[names::split(path).0] {
                // With only late files it would be empty, and might look like a shot.
                Directory::Shared if modes.contains_key(&path[..]) => {
                    (self.placing.check)()?;
                    let below = modes.remove(&path[..]).unwrap_or_default();
                    self.shown.for_mode(readers_of_any(below));
                    self.move_directory(path).unwrap_or_else(|error| {
                        let errno = rustix::io::Errno::from_io_error(&error);
                        Directory::Failed(errno.unwrap_or(rustix::io::Errno::IO))
                    })
                }
                inherited => inherited,
            };
            fates.insert(path, fate);
        }
        Ok(fates)
    }

    fn move_directory(&mut self, path: &[u8]) -> io::Result<Directory> {
        let taken = give_way(
            &mut self.shown,
            path,
            self.placing.receipts,
            &mut self.superseded,
            &mut self.escaped,
        )?;
        // One with no key holds the ends of long names, and a file that gives way may be put there.
        if taken || names::key(path).is_none() {
            // It may have been closed for its files so far.
            self.shown.make_directory(path)?;
            return Ok(Directory::Shared);
        }
        self.unpacked.rename(path, &mut self.shown, path)?;
        Ok(Directory::Moved)
    }

    fn move_files(&mut self, indexes: &[usize], outcomes: &mut [Outcome]) -> Result<()> {
        let placing @ Placing { files, tree, .. } = self.placing;
        let examined = parallel::map_runs(
            indexes,
            || Beneath::new(placing.shown),
            |shown, &index| for_one(files[index], placing.examine(shown, index)),
        )?;

        let mut moves = Vec::new();
        for (&index, examine) in indexes.iter().zip(examined) {
            let kept = match &examine {
                Ok((path, Occupant::Other)) => {
                    (placing.check)()?;
                    for_one(
                        files[index],
                        self.superseded.keep("replaced", &mut self.shown, path),
                    )?
                }
                _ => Ok(()),
            };
            match kept.and(examine) {
                Ok((path, occupant)) => moves.push((index, path, occupant)),
                Err(reason) => outcomes[index] = Err(reason),
            }
        }
        // The old files' new names must be on the disk before their old names go.
        if moves
            .iter()
            .any(|(_, _, occupant)| *occupant == Occupant::Other)
        {
            syncfs(placing.store).context(|| "sync the store")?;
        }

        for run in moves.chunks(256) {
            (placing.check)()?;
            for &(index, ref path, occupant) in run {
                if occupant != Occupant::Same {
                    let shown = self.shown.for_mode(files[index].mode);
                    let moved = self.unpacked.rename(&tree.paths[index], shown, path);
                    outcomes[index] = for_one(files[index], moved)?;
                }
                if outcomes[index].is_ok() {
                    self.note(files[index], path);
                }
            }
        }
        Ok(())
    }
}

/// The key and its path, if they differ.
pub fn escaped(file: &Revision, path: &[u8]) -> Option<(Key, Key)> {
    let slash: &[u8] = if file.kind == FileKind::Directory && !path.is_empty() {
        b"/"
    } else {
        b""
    };
    (file.key.strip_suffix(slash) != Some(path))
        .then(|| (file.key.clone(), Key([path, slash].concat())))
}

/// Renames a file or symlink that has a directory's path. Tells whether the directory is there.
///
/// One that is not the source's stays, and the error is `NOTDIR`. It may well lead to the files.
pub fn give_way(
    shown: &mut Beneath,
    path: &[u8],
    receipts: &Receipts,
    superseded: &mut Superseded,
    escaped: &mut BTreeMap<Key, Key>,
) -> io::Result<bool> {
    let found = shown.stat(path)?;
    let there = found.as_ref().is_some_and(is_directory);
    let Some(key) = names::key(path) else {
        return Ok(there);
    };
    let clash = names::clash_path(&key);
    if found.is_some() && !there {
        if !receipts.has(&key).map_err(io::Error::other)? {
            return Err(rustix::io::Errno::NOTDIR.into());
        }
        if shown.stat(&clash)?.is_some() {
            superseded.keep("replaced", shown, &clash)?;
            superseded.sync()?;
        }
        shown.rename(path, &mut shown.twin(), &clash)?;
    }
    if shown.stat(&clash)?.is_some() {
        escaped.insert(key, Key(clash));
    }
    Ok(there)
}

pub fn finish_directory(
    root: &mut Beneath,
    file: &Revision,
    path: &[u8],
    access: Access,
) -> io::Result<()> {
    let directory = root.open(path, OFlags::RDONLY | OFlags::DIRECTORY)?;
    access.of(file.mode).close(&directory)?;
    Ok(futimens(&directory, &timestamps(file))?)
}

fn is_directory(stat: &Stat) -> bool {
    kind_of(stat) == Some(FileKind::Directory)
}
