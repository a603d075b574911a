//! `superseded/`, where a store keeps what it no longer shows.
//!
//! Its folders are closed: nothing here says who may read a damaged or unknown file.

use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use rustix::fs::{
    AtFlags, OFlags, Stat, Timespec, Timestamps, linkat, readlinkat, symlinkat, syncfs, utimensat,
};
use rustix::io::Errno;

use super::layout::OWN;
use super::stored::{hash_at, holds};
use crate::error::Result;
use crate::os::beneath::Beneath;
use crate::os::permissions::{Access, OWNER};
use crate::os::stat::{FileKind, kind_of};
use crate::os::{disk, durable, holes};
use crate::protocol::Check;
use crate::volume::manifest::Manifest;
use crate::volume::revision::Revision;

/// What one volume, or one version of a shot, has superseded.
pub struct Superseded<'a> {
    store: Beneath<'a>,
    /// For copies, where there are no hard links.
    scratch: &'a File,
    prefix: String,
    check: Check<'a>,
}

impl<'a> Superseded<'a> {
    pub fn new(
        store: &'a File,
        scratch: &'a File,
        manifest: &Manifest,
        access: Access,
        check: Check<'a>,
    ) -> Self {
        let by = format!("{}/{}", manifest.source, manifest.volume);
        Self::below(store, scratch, &by, access, check)
    }

    /// `by` is its path in `superseded/`.
    pub fn below(
        store: &'a File,
        scratch: &'a File,
        by: &str,
        access: Access,
        check: Check<'a>,
    ) -> Self {
        Self {
            store: Beneath::own(store, access.of(OWNER)),
            scratch,
            prefix: format!("{OWN}/superseded/{by}"),
            check,
        }
    }

    /// Keeps the file at `path` as `<why>/<path>`. It also stays where it is, so that the path
    /// has a file until a rename replaces it.
    pub fn keep(&mut self, why: &str, from: &mut Beneath, path: &[u8]) -> io::Result<()> {
        self.keep_as(why, from, path, path)
    }

    /// As `keep`, but as `<why>/<name>`.
    pub fn keep_as(
        &mut self,
        why: &str,
        from: &mut Beneath,
        path: &[u8],
        name: &[u8],
    ) -> io::Result<()> {
        let stat = from.stat(path)?.ok_or(Errno::NOENT)?;
        // An earlier call may have kept exactly this file, or another one from the same path.
        for kept in places(&self.prefix.clone(), why, name) {
            match self.store.stat(&kept)? {
                Some(found) if found.st_ino == stat.st_ino => break,
                Some(found) if self.same(from, path, &stat, &kept, &found)? => break,
                Some(_) => {}
                None => {
                    let as_it_is = Access::default();
                    match link(from, path, &mut self.store, &kept, self.scratch, as_it_is) {
                        Err(error) if error.kind() == io::ErrorKind::NotADirectory => {}
                        outcome => return outcome,
                    }
                }
            }
        }
        Ok(())
    }

    /// Moves what is at `path` to `<why>/<name>`.
    pub fn take(
        &mut self,
        why: &str,
        from: &mut Beneath,
        path: &[u8],
        name: &[u8],
    ) -> io::Result<()> {
        for kept in places(&self.prefix, why, name) {
            if self.store.stat(&kept)?.is_none() {
                match from.rename(path, &mut self.store, &kept) {
                    Err(error) if error.kind() == io::ErrorKind::NotADirectory => {}
                    outcome => return outcome,
                }
            }
        }
        Ok(())
    }

    /// Keeps that there was an empty directory at `path`.
    pub fn keep_directory(&mut self, why: &str, path: &[u8]) -> io::Result<()> {
        for kept in places(&self.prefix, why, path) {
            match self.store.make_directory(&kept) {
                Err(error) if error == Errno::NOTDIR => {}
                outcome => return Ok(outcome?),
            }
        }
        Ok(())
    }

    /// What was kept must be on the disk before its old name goes.
    pub fn sync(&self) -> io::Result<()> {
        Ok(syncfs(self.store.root())?)
    }

    fn same(
        &mut self,
        from: &mut Beneath,
        path: &[u8],
        stat: &Stat,
        kept: &[u8],
        found: &Stat,
    ) -> io::Result<bool> {
        Ok(
            (kind_of(stat), stat.st_size) == (kind_of(found), found.st_size)
                && hash_at(from, path, stat, self.check)?
                    == hash_at(&mut self.store, kept, found, self.check)?,
        )
    }
}

/// Finds revisions that have left their paths, by their hashes.
pub struct Search<'a> {
    store: Beneath<'a>,
    /// Each `superseded/<source>/<by>/<why>/`, with the last that had a file first.
    folders: Vec<Vec<u8>>,
}

impl<'a> Search<'a> {
    pub fn new(store: &'a File, top: &Path, source: &str) -> Result<Self> {
        let (own, mut folders) = (Path::new(OWN).join("superseded").join(source), Vec::new());
        for by in disk::names_in(&top.join(&own))? {
            for why in disk::names_in(&top.join(&own).join(&by))? {
                folders.push(own.join(&by).join(why).join("").into_os_string().into_vec());
            }
        }
        let store = Beneath::new(store);
        Ok(Self { store, folders })
    }

    /// Where below the store `file` is, which had `path` below its source.
    pub fn find(&mut self, file: &Revision, path: &[u8], check: Check) -> Option<Vec<u8>> {
        let index = self.folders.iter().position(|folder| {
            let kept = [folder, path].concat();
            matches!(self.store.stat(&kept), Ok(Some(stat))
                if holds(&mut self.store, &kept, &stat, file, check).unwrap_or(false))
        })?;
        self.folders.swap(0, index);
        Some([&self.folders[0], path].concat())
    }
}

/// The paths below the store that `name` may be kept at, in the order in which they are taken.
fn places(prefix: &str, why: &str, name: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    (1..).map(move |round| {
        let folder = match round {
            1 => format!("{prefix}/{why}/"),
            _ => format!("{prefix}/{why}-{round}/"),
        };
        [folder.as_bytes(), name].concat()
    })
}

/// Gives a file or symlink a second path. Where that takes a copy, the copy gets `access`.
pub fn link(
    from: &mut Beneath,
    path: &[u8],
    to: &mut Beneath,
    new_path: &[u8],
    scratch: &File,
    access: Access,
) -> io::Result<()> {
    link_unsynced(from, path, to, new_path, scratch, access)?;
    Ok(durable::named(to.parent(new_path)?.0)?)
}

/// For a caller that syncs the folder once, after all its files.
pub fn link_unsynced(
    from: &mut Beneath,
    path: &[u8],
    to: &mut Beneath,
    new_path: &[u8],
    scratch: &File,
    access: Access,
) -> io::Result<()> {
    let (new_parent, new_name) = to.make_parent(new_path)?;
    let (parent, name) = from.parent(path)?;
    match linkat(parent, name, new_parent, new_name, AtFlags::empty()) {
        // The file system has no hard links, or the file is another user's.
        Err(Errno::PERM | Errno::OPNOTSUPP | Errno::MLINK | Errno::XDEV) => {
            let copy = copy(from, path, scratch, access)?;
            Ok(durable::rename(scratch, copy, new_parent, new_name)?)
        }
        outcome => Ok(outcome?),
    }
}

/// Copies a file or symlink into `scratch`, and returns its name there.
fn copy(from: &mut Beneath, path: &[u8], scratch: &File, access: Access) -> io::Result<String> {
    let stat = &from.stat(path)?.ok_or(Errno::NOENT)?;
    let name = disk::random_id().map_err(io::Error::other)?;
    if kind_of(stat) == Some(FileKind::Symlink) {
        let (parent, link) = from.parent(path)?;
        symlinkat(readlinkat(parent, link, [])?, scratch, &name)?;
        access.apply_to_symlink(scratch, name.as_bytes())?;
    } else {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
        let copy = Beneath::new(scratch).open(name.as_bytes(), flags)?;
        holes::copy(&from.open(path, OFlags::RDONLY)?, &copy)?;
        access.of(stat.st_mode).apply(&copy)?;
        copy.sync_all()?;
        durable::close(copy)?;
    }
    let mtime = Timespec {
        tv_sec: stat.st_mtime,
        tv_nsec: stat.st_mtime_nsec as i64,
    };
    let times = Timestamps {
        last_access: mtime,
        last_modification: mtime,
    };
    utimensat(scratch, &name, &times, AtFlags::SYMLINK_NOFOLLOW)?;
    Ok(name)
}
