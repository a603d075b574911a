//! Resolves paths beneath a directory descriptor, one name at a time, following no symlink.
//!
//! Going name by name also lifts the kernel's limit on the length of a path.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{AtFlags, Dir, Mode, OFlags, Stat, fstat, openat, statat};
use rustix::io::{Errno, Result};

use super::durable;
use super::permissions::Access;
use super::stat::{FileKind, kind_of};
use crate::protocol::Check;

/// Remembers the last directory it reached, since sorted paths mostly share theirs.
pub struct Beneath<'root> {
    root: BorrowedFd<'root>,
    last: Option<(Vec<u8>, OwnedFd)>,
    access: Access,
    /// Whether `last` was reached with this access.
    admitted: bool,
    /// The root is a store's top, and paths lie in its own folder.
    own: bool,
}

impl<'root> Beneath<'root> {
    pub fn new(root: &'root impl AsFd) -> Self {
        Self::with_access(root, Access::default())
    }

    /// Gives `access` to the directories that it is asked to make.
    pub fn with_access(root: &'root impl AsFd, access: Access) -> Self {
        Self {
            root: root.as_fd(),
            last: None,
            access,
            admitted: false,
            own: false,
        }
    }

    /// For paths like `.shotrelay/receipts/<source>/...`. No source's access applies to the first
    /// two folders, which all sources share.
    pub fn own(store: &'root impl AsFd, access: Access) -> Self {
        Self {
            own: true,
            ..Self::with_access(store, access)
        }
    }

    /// From now on, directories are made for a file that has this mode at the source.
    pub fn for_mode(&mut self, mode: u32) -> &mut Self {
        let access = self.access.of(mode);
        self.admitted &= access.folder_mode() == self.access.folder_mode();
        self.access = access;
        self
    }

    pub fn root(&self) -> BorrowedFd<'root> {
        self.root
    }

    /// The directory that holds `path`, and the name in it.
    pub fn parent<'p>(&mut self, path: &'p [u8]) -> Result<(BorrowedFd<'_>, &'p [u8])> {
        self.reach(path, None)
    }

    /// As `parent`, making the directories that are missing.
    pub fn make_parent<'p>(&mut self, path: &'p [u8]) -> Result<(BorrowedFd<'_>, &'p [u8])> {
        self.reach(path, Some(self.access))
    }

    pub fn make_directory(&mut self, path: &[u8]) -> Result<()> {
        let access = self.access;
        let (parent, name) = self.make_parent(path)?;
        enter(parent, name, Some(access)).map(drop)
    }

    /// None if nothing is there, also when a file or symlink is in the way.
    pub fn stat(&mut self, path: &[u8]) -> Result<Option<Stat>> {
        let found = self.parent(path);
        match found.and_then(|(parent, name)| statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)) {
            Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// Never blocks, even if a FIFO has taken the place of a file.
    pub fn open(&mut self, path: &[u8], flags: OFlags) -> Result<std::fs::File> {
        let (parent, name) = self.parent(path)?;
        let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        openat(parent, name, flags, Mode::RUSR | Mode::WUSR).map(Into::into)
    }

    /// None for anything but a plain file, which is not even opened: it may be a device.
    pub fn open_plain(&mut self, path: &[u8]) -> Option<std::fs::File> {
        let is_plain = kind_of(&self.stat(path).ok()??) == Some(FileKind::File);
        is_plain.then(|| self.open(path, OFlags::RDONLY).ok())?
    }

    /// Makes the directories above `new_path` that are missing.
    pub fn rename(&mut self, path: &[u8], to: &mut Beneath, new_path: &[u8]) -> io::Result<()> {
        let (parent, name) = self.parent(path)?;
        let (new_parent, new_name) = to.make_parent(new_path)?;
        Ok(durable::rename(parent, name, new_parent, new_name)?)
    }

    /// Another way into the same root, for the other end of a rename.
    pub fn twin(&self) -> Self {
        Self {
            last: None,
            ..*self
        }
    }

    fn reach<'p>(
        &mut self,
        path: &'p [u8],
        make: Option<Access>,
    ) -> Result<(BorrowedFd<'_>, &'p [u8])> {
        let start = path
            .iter()
            .rposition(|&byte| byte == b'/')
            .map_or(0, |slash| slash + 1);
        let (directory, name) = (&path[..start], plain(&path[start..])?);
        if directory.is_empty() {
            return Ok((self.root, name));
        }
        let kept = self
            .last
            .take()
            .filter(|(last, _)| directory.starts_with(last) && (self.admitted || make.is_none()));
        self.admitted = make.is_some();
        let (mut reached, mut current) = kept.map_or((vec![], None), |(last, fd)| (last, Some(fd)));
        for step in directory[reached.len()..].split_inclusive(|&byte| byte == b'/') {
            let parent = current.as_ref().map_or(self.root, AsFd::as_fd);
            let name = plain(&step[..step.len() - 1])?;
            let depth = || reached.iter().filter(|&&byte| byte == b'/').count();
            current = Some(match (self.own && make.is_some()).then(depth) {
                Some(0) => enter(parent, name, None)?,
                Some(1) => {
                    let shared = enter(parent, name, Some(Access::default()))?;
                    Access::admit_like(&shared, &fstat(parent)?)?;
                    shared
                }
                _ => enter(parent, name, make)?,
            });
            reached.extend_from_slice(step);
        }
        self.last = current.map(|fd| (reached, fd));
        Ok((
            self.last.as_ref().map_or(self.root, |(_, fd)| fd.as_fd()),
            name,
        ))
    }
}

fn plain(name: &[u8]) -> Result<&[u8]> {
    if matches!(name, b"" | b"." | b"..") {
        Err(Errno::INVAL)
    } else {
        Ok(name)
    }
}

/// Opens the directory `name` in `parent`, for use as the start of other paths.
///
/// With `make`, it is made if need be. One that was closed for its files is opened as far as
/// the access says.
pub fn enter(parent: impl AsFd, name: &[u8], make: Option<Access>) -> Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let opened = openat(&parent, name, flags, Mode::empty());
    let Some(access) = make else {
        return opened;
    };
    let directory = match opened {
        Err(Errno::NOENT) => Access::make_folder(&parent, name)
            .and_then(|()| durable::named(&parent))
            .and_then(|()| openat(&parent, name, flags, Mode::empty())),
        outcome => outcome,
    }?;
    access.admit(&directory)?;
    Ok(directory)
}

/// A directory and all that is below it, by path.
pub type Listing = BTreeMap<Vec<u8>, Stat>;

/// Empty unless a directory is at `top`.
pub fn list(root: &mut Beneath, top: &[u8], check: Check) -> io::Result<Listing> {
    let is_directory = |stat: &Stat| kind_of(stat) == Some(FileKind::Directory);
    let found = root.stat(top)?.filter(is_directory);
    let mut listing = Listing::from_iter(found.map(|stat| (top.to_vec(), stat)));
    let mut unread = Vec::from_iter(listing.keys().cloned());
    while let Some(directory) = unread.pop() {
        for entry in Dir::new(root.open(&directory, OFlags::RDONLY | OFlags::DIRECTORY)?)? {
            check().map_err(io::Error::other)?;
            let entry = entry?;
            let name = entry.file_name().to_bytes();
            let path = [&directory, &b"/"[..], name].concat();
            if !matches!(name, b"." | b"..")
                && let Some(stat) = root.stat(&path)?
            {
                unread.extend(is_directory(&stat).then(|| path.clone()));
                listing.insert(path, stat);
            }
        }
    }
    Ok(listing)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_path_leads_out_of_the_root() {
        let outside = tempfile::tempdir().unwrap();
        std::fs::create_dir(outside.path().join("root")).unwrap();
        std::fs::write(outside.path().join("secret"), "x").unwrap();
        std::os::unix::fs::symlink("..", outside.path().join("root/up")).unwrap();
        std::os::unix::fs::symlink("../secret", outside.path().join("root/link")).unwrap();
        let root = std::fs::File::open(outside.path().join("root")).unwrap();
        let absolute = outside.path().join("secret");
        for path in ["../secret", "up/secret", "link", absolute.to_str().unwrap()] {
            assert!(
                Beneath::new(&root)
                    .open(path.as_bytes(), OFlags::RDONLY)
                    .is_err(),
                "{path}"
            );
        }
    }
}
