//! `superseded/`, where a store keeps what it no longer shows.

use std::fs::File;
use std::io::{self, Read};

use blake3::{Hash, Hasher};
use rustix::fs::{
    AtFlags, OFlags, Stat, Timespec, Timestamps, linkat, readlinkat, renameat, symlinkat, utimensat,
};
use rustix::io::Errno;

use super::OWN;
use crate::access::Access;
use crate::beneath::Beneath;
use crate::protocol::Check;
use crate::source::kind_of;
use crate::volume::manifest::{FileKind, Manifest};

/// The hash of a file or of a symlink's target. None for anything else.
pub fn hash_at(
    root: &mut Beneath,
    path: &[u8],
    stat: &Stat,
    check: Check,
) -> io::Result<Option<Hash>> {
    match kind_of(stat) {
        Some(FileKind::Symlink) => {
            let (parent, name) = root.parent(path)?;
            Ok(Some(blake3::hash(readlinkat(parent, name, [])?.as_bytes())))
        }
        Some(FileKind::File) => {
            let (file, mut hasher) = (root.open(path, OFlags::RDONLY)?, Hasher::new());
            loop {
                check().map_err(io::Error::other)?;
                let before = hasher.count();
                if hasher.update_reader((&file).take(64 << 20))?.count() == before {
                    return Ok(Some(hasher.finalize()));
                }
            }
        }
        _ => Ok(None),
    }
}

/// What one volume has superseded.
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
        let prefix = format!("{OWN}/superseded/{}/{}", manifest.source, manifest.volume);
        Self {
            store: Beneath::dressing(store, access),
            scratch,
            prefix,
            check,
        }
    }

    /// Keeps the file at `path` as `<why>/<path>`. It also stays where it is, so that the path
    /// has a file until a rename replaces it.
    pub fn keep(&mut self, why: &str, from: &mut Beneath, path: &[u8]) -> io::Result<()> {
        let stat = from.stat(path)?.ok_or(Errno::NOENT)?;
        let mut folder = why.to_owned();
        // An earlier call may have kept this very file, or another one from the same path.
        for round in 2.. {
            let kept = [self.prefix.as_bytes(), b"/", folder.as_bytes(), b"/", path].concat();
            match self.store.stat(&kept)? {
                Some(found) if found.st_ino == stat.st_ino => break,
                Some(found) if self.same(from, path, &stat, &kept, &found)? => break,
                Some(_) => {}
                None => match self.link(from, path, &stat, &kept) {
                    Err(error) if error.kind() == io::ErrorKind::NotADirectory => {}
                    outcome => return outcome,
                },
            }
            folder = format!("{why}-{round}");
        }
        Ok(())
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

    fn link(
        &mut self,
        from: &mut Beneath,
        path: &[u8],
        stat: &Stat,
        kept: &[u8],
    ) -> io::Result<()> {
        let (new_parent, new_name) = self.store.make_parent(kept)?;
        let (parent, name) = from.parent(path)?;
        match linkat(parent, name, new_parent, new_name, AtFlags::empty()) {
            // The file system has no hard links, or the file is another user's.
            Err(Errno::PERM | Errno::OPNOTSUPP | Errno::MLINK | Errno::XDEV) => {
                let copy = copy(from, path, stat, self.scratch)?;
                Ok(renameat(self.scratch, copy, new_parent, new_name)?)
            }
            outcome => Ok(outcome?),
        }
    }
}

/// Copies a file or symlink into `scratch`, and returns its name there.
fn copy(from: &mut Beneath, path: &[u8], stat: &Stat, scratch: &File) -> io::Result<String> {
    let name = crate::disk::random_id().map_err(io::Error::other)?;
    if kind_of(stat) == Some(FileKind::Symlink) {
        let (parent, link) = from.parent(path)?;
        symlinkat(readlinkat(parent, link, [])?, scratch, &name)?;
    } else {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
        let mut copy = Beneath::new(scratch).open(name.as_bytes(), flags)?;
        io::copy(&mut from.open(path, OFlags::RDONLY)?, &mut copy)?;
        rustix::fs::fchmod(
            &copy,
            rustix::fs::Mode::from_raw_mode(stat.st_mode & 0o777 | 0o400),
        )?;
        copy.sync_all()?;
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
