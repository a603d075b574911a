//! A store in a directory.

use std::ffi::OsStr;
use std::fmt;
use std::fs::{self, File};
use std::io::{self, BufRead, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{
    AtFlags, CWD, Dir, FileType, Mode, OFlags, Stat, fstat, openat, readlinkat, statat, syncfs,
    unlinkat,
};
use rustix::io::Errno;
use rustix::process::geteuid;

use super::{Backend, Change, Listed, Metadata, OwnFile, ReadCopy, ReadOwn, Storage};
use crate::error::{Context, Outcome, Result};
use crate::os::beneath::Beneath;
use crate::os::direct_io::BATCH;
use crate::os::direct_io::Buffer;
use crate::os::permissions::{Access, readers_of_any};
use crate::os::scratch::Scratch;
use crate::os::stat::{FileKind, kind_of};
use crate::os::uncached::Uncached;
use crate::os::{disk, durable, parallel};
use crate::protocol::paths::Absolute;
use crate::protocol::{Call, Check};
use crate::s3::objects::Object;
use crate::spool::mount;
use crate::store::damage::Damage;
use crate::store::layout::OWN;
use crate::volume::key::Key;
use crate::volume::names;

pub struct Directory {
    pub top: Absolute,
    /// The caller gave the store's id, so it works for the catalog and must see everything.
    pub for_catalog: bool,
}

impl fmt::Display for Directory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.top.display().fmt(f)
    }
}

impl Backend for Directory {
    fn storage(&self) -> Storage<'_> {
        Storage::Directory(&self.top)
    }

    fn path_of(&self, _: &str, key: &[u8]) -> Vec<u8> {
        names::path(key)
    }

    fn hashed_path(&self, _: &str, _: &[u8]) -> Option<Vec<u8>> {
        None
    }

    fn key_of(&self, path: &[u8]) -> Option<Key> {
        names::key(path)
    }

    fn lock_path(&self, name: &str) -> Result<PathBuf> {
        Ok(self.top.join(OWN).join(format!("{name}.lock")))
    }

    fn is_closed(&self, path: &Path) -> bool {
        let another_users = |own: fs::Metadata| own.uid() != geteuid().as_raw();
        let readable = || rustix::fs::access(self.top.join(path), rustix::fs::Access::READ_OK);
        !self.for_catalog
            && readable() == Err(Errno::ACCESS)
            && self.top.join(OWN).metadata().is_ok_and(another_users)
    }

    /// A top directory that is there already stays as its administrator made it.
    fn create(&self, access: Access) -> Result<()> {
        let (top, own) = (&self.top, self.top.join(OWN));
        mount::check("store", top)?;
        if let Some(parent) = top.parent().filter(|_| !top.exists()) {
            fs::create_dir_all(parent).at("make", parent)?;
            access.make_top(top).at("make", top)?;
        }
        access.make_top(&own).at("make", &own)?;
        // The directories above it may be new too.
        syncfs(disk::open(top)?).at("sync", top)
    }

    fn list(
        &self,
        directory: &str,
        deep: bool,
        check: Check,
        found: &mut dyn FnMut(Listed) -> Result<()>,
    ) -> Result<()> {
        let root = disk::open(&self.top)?;
        let start = match directory.strip_suffix('/') {
            Some(path) => Beneath::new(&root)
                .parent(path.as_bytes())
                .and_then(|(parent, name)| open_directory(parent, name)),
            None => Dir::read_from(&root),
        };
        let listing = || format!("list {self}/{directory}");
        let mut levels = Vec::from_iter(
            if_readable(start)
                .context(listing)?
                .map(|entries| (entries, Vec::new())),
        );
        while let Some((entries, prefix)) = levels.last_mut() {
            check()?;
            let Some(entry) = if_readable(entries.read().transpose())
                .context(listing)?
                .flatten()
            else {
                levels.pop();
                continue;
            };
            let (name, parent) = (entry.file_name().to_bytes(), entries.fd().context(listing)?);
            if matches!(name, b"." | b"..") {
                continue;
            }
            let stat = if_readable(statat(parent, name, AtFlags::SYMLINK_NOFOLLOW));
            let Some(stat) = stat.context(listing)? else {
                continue;
            };
            let (mut path, kind) = ([prefix, name].concat(), kind_of(&stat));
            path.extend((kind == Some(FileKind::Directory)).then_some(b'/'));
            if deep && kind == Some(FileKind::Directory) {
                let below = if_readable(open_directory(parent, name)).context(listing)?;
                levels.extend(below.map(|entries| (entries, path)));
            } else {
                let (path, size) = (&path[..], stat.st_size as u64);
                found(Listed { path, kind, size })?;
            }
        }
        Ok(())
    }

    fn stat(&self, paths: &[Vec<u8>], check: Check) -> Result<Vec<Outcome<Option<Metadata>>>> {
        let root = disk::open(&self.top)?;
        let metadata = |stat: Stat| Metadata {
            kind: kind_of(&stat),
            size: stat.st_size as u64,
            mtime: (stat.st_mtime, stat.st_mtime_nsec as i64),
            ctime: (stat.st_ctime, stat.st_ctime_nsec as i64),
        };
        let stat = |root: &mut Beneath, path: &Vec<u8>| {
            check()?;
            let found = root.stat(path).map(|found| found.map(metadata));
            Ok(found.context(|| format!("examine {self}/{}", String::from_utf8_lossy(path))))
        };
        parallel::map_runs(paths, || Beneath::new(&root), stat)
    }

    fn read(
        &self,
        paths: &[Vec<u8>],
        check: Check,
        read: ReadCopy,
    ) -> Result<Vec<Result<(), Damage>>> {
        let root = disk::open(&self.top)?;
        let start = || (Beneath::new(&root), Buffer::new(BATCH));
        let paths = Vec::from_iter(paths.iter().enumerate());
        parallel::map(&paths, start, |(root, buffer), &(index, path)| {
            check()?;
            let give = |kind, bytes: &mut dyn BufRead| read(index, Some(kind), bytes).map(Ok);
            match read_file(root, buffer, path, give) {
                Err(error) if is_absence(&error) => Ok(Err(Damage::missing())),
                Err(error) if is_damage(&error) => {
                    Ok(Err(Damage::corrupt(format!("it can't be read: {error}"))))
                }
                outcome => {
                    outcome.context(|| format!("read {self}/{}", String::from_utf8_lossy(path)))
                }
            }
        })
    }

    fn list_own(
        &self,
        directory: &str,
        folders: &[String],
        check: Check,
        found: &mut dyn FnMut(&str, u64),
    ) -> Result<()> {
        let mut folders = folders.to_vec();
        while let Some(folder) = folders.pop() {
            check()?;
            let path = self.top.join(directory).join(folder.trim_end_matches('*'));
            if self.is_closed(&path) {
                continue;
            }
            // A stray file among the folders does no harm. One in the place of `directory` does.
            if folder.is_empty() {
                disk::if_found(path.metadata()).at("list", &path)?;
            }
            for name in disk::names_in(&path)? {
                match &*folder {
                    "*" => folders.push(name + "/"),
                    _ => found(&format!("{folder}{name}"), 0),
                }
            }
        }
        Ok(())
    }

    fn read_own(&self, files: &[Object], check: Check, read: ReadOwn) -> Result<Vec<Outcome>> {
        let each = |(): &mut (), &(index, file): &(usize, &Object)| {
            check()?;
            let path = self.top.join(&file.path);
            read(index, &mut disk::open(&path)?).map(Ok)
        };
        parallel::map(&Vec::from_iter(files.iter().enumerate()), || (), each)
    }

    fn read_small(&self, path: &str, _: Check) -> Result<Option<Vec<u8>>> {
        disk::read(&self.top.join(path))
    }

    fn write_own(&self, file: &OwnFile, access: Access, _: Check) -> Result<()> {
        let (store, path) = (disk::open(&self.top)?, self.top.join(&file.path));
        let modes = || file.modes.iter().copied();
        let mut beneath = Beneath::own(&store, access.of_any(modes()));
        let made = beneath.make_parent(file.path.as_bytes());
        made.at("make the directory of", &path)?;
        let scratch = Scratch::new(&self.top.join(OWN), &Call::detached())?;
        let draft = scratch.path().join("draft");
        disk::write_with_access(&draft, &path, &[&file.text], access.of_all(modes()))?;
        // Its directories may be new.
        let above = path.ancestors().skip(2);
        above
            .take_while(|&folder| folder != &*self.top)
            .try_for_each(disk::sync)
    }

    fn write_many(
        &self,
        files: &mut dyn Iterator<Item = Result<OwnFile>>,
        access: Access,
        _: Check,
    ) -> Result<()> {
        let (top, store) = (&self.top, disk::open(&self.top)?);
        let scratch = Scratch::new(&top.join(OWN), &Call::detached())?;
        let mut drafts = Vec::new();
        for (index, file) in files.enumerate() {
            let OwnFile { path, text, modes } = file?;
            let draft = scratch.path().join(index.to_string());
            let written = File::create(&draft).and_then(|mut file| {
                access.of_all(modes.iter().copied()).apply(&file)?;
                file.write_all(&text)?;
                durable::finish(file)
            });
            written.at("write", &draft)?;
            drafts.push((draft, path, readers_of_any(modes)));
        }
        syncfs(&store).at("sync", top)?;
        if drafts.is_empty() {
            return Ok(());
        }
        let mut beneath = Beneath::own(&store, access);
        for (draft, path, readers) in drafts {
            beneath
                .for_mode(readers)
                .make_parent(path.as_bytes())
                .and_then(|(parent, name)| durable::rename(CWD, &draft, parent, name))
                .at("make", &top.join(&path))?;
        }
        syncfs(&store).at("sync", top)
    }

    fn update(&self, path: &str, access: Access, check: Check, change: Change) -> Result<()> {
        let Some(text) = change(self.read_small(path, check)?.as_deref())? else {
            return Ok(());
        };
        let path = self.top.join(path);
        disk::write_with_access(&path.with_extension("part"), &path, &[&text], access)
    }

    fn remove(&self, paths: &[Vec<u8>], check: Check) -> Result<()> {
        let top = disk::open(&self.top)?;
        let remove = |root: &mut Beneath, path: &Vec<u8>| {
            check()?;
            let removed = root.parent(path).and_then(|(parent, name)| {
                unlinkat(parent, name, AtFlags::empty()).and_then(|()| durable::named(parent))
            });
            match removed {
                Err(Errno::NOENT | Errno::NOTDIR | Errno::ISDIR | Errno::NAMETOOLONG) => Ok(()),
                removed => removed.at("remove", &self.top.join(OsStr::from_bytes(path))),
            }
        };
        parallel::map_runs(paths, || Beneath::new(&top), remove)?;
        syncfs(&top).at("sync", &self.top)
    }

    fn set_aside(&self, path: &str, kept: &str, access: Access, _: Check) -> Result<bool> {
        let store = disk::open(&self.top)?;
        let (mut from, mut to) = (Beneath::new(&store), Beneath::own(&store, access));
        let moved = from.rename(path.as_bytes(), &mut to, kept.as_bytes());
        moved.at("supersede", &self.top.join(path))?;
        syncfs(&store).at("sync", &self.top).map(|()| true)
    }
}

fn read_file(
    root: &mut Beneath,
    buffer: &mut Buffer,
    path: &[u8],
    give: impl FnOnce(FileKind, &mut dyn BufRead) -> io::Result<Result<(), Damage>>,
) -> io::Result<Result<(), Damage>> {
    match root.stat(path)?.as_ref().map(kind_of) {
        None => Ok(Err(Damage::missing())),
        Some(None) => Ok(Err(Damage::corrupt("a special file is in its place"))),
        Some(Some(FileKind::Directory)) => give(FileKind::Directory, &mut io::empty()),
        Some(Some(FileKind::Symlink)) => {
            let (parent, name) = root.parent(path)?;
            let target = readlinkat(parent, name, [])?;
            give(FileKind::Symlink, &mut target.as_bytes())
        }
        Some(Some(FileKind::File)) => {
            let file = root.open(path, OFlags::RDONLY)?;
            let stat = fstat(&file)?;
            if FileType::from_raw_mode(stat.st_mode) != FileType::RegularFile {
                return Ok(Err(Damage::missing()));
            }
            let mut bytes = Uncached::new(file, stat.st_size as u64, buffer);
            give(FileKind::File, &mut bytes)
        }
    }
}

fn open_directory(parent: impl AsFd, name: &[u8]) -> rustix::io::Result<Dir> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Dir::new(openat(parent, name, flags, Mode::empty())?)
}

/// What a listing leaves out shows when its files are looked for.
fn if_readable<T>(outcome: rustix::io::Result<T>) -> io::Result<Option<T>> {
    match outcome.map_err(io::Error::from) {
        Err(error) if is_absence(&error) || is_damage(&error) => Ok(None),
        outcome => outcome.map(Some),
    }
}

fn is_absence(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

/// Any other error, such as a stale mount or a lack of descriptors, says nothing about the file.
fn is_damage(error: &io::Error) -> bool {
    matches!(
        Errno::from_io_error(error),
        Some(Errno::IO | Errno::ACCESS | Errno::PERM | Errno::BADMSG | Errno::UCLEAN | Errno::LOOP)
    )
}
