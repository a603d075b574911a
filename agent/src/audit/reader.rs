//! Lists and reads a store by paths below its top, whether it is a directory or in S3.

use std::io::{self, BufRead, BufReader, ErrorKind};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, fstat, openat, readlinkat, statat};
use rustix::io::Errno;

use super::Damage;
use crate::error::{Code, Context, Result};
use crate::os::beneath::Beneath;
use crate::os::direct_io::Buffer;
use crate::os::uncached::Uncached;
use crate::os::{disk, parallel};
use crate::protocol::Call;
use crate::s3::{Bucket, Object, object_key};
use crate::source::kind_of;
use crate::spool::read_rate::Throttle;
use crate::store::{Place, Store};
use crate::volume::key::Key;
use crate::volume::manifest::FileKind;
use crate::volume::names;
use crate::volume::pieces::BATCH;

const OBJECT_BUFFER: usize = 256 << 10;

pub struct Shelf<'a> {
    pub store: &'a Store,
    pub call: &'a Call,
    throttle: Throttle,
    done: AtomicU64,
}

/// Something in a listing. Its kind is None for a FIFO, a socket or a device.
pub struct Listed<'a> {
    pub path: &'a [u8],
    pub kind: Option<FileKind>,
    pub size: u64,
}

/// The bytes of a file or an object, or a symlink's target.
pub struct Content<'a> {
    /// None in S3, where symlinks are objects like any other.
    pub kind: Option<FileKind>,
    bytes: &'a mut dyn BufRead,
    shelf: &'a Shelf<'a>,
}

impl Content<'_> {
    /// Gives `take` the next bytes, and returns their number: fewer than `most` only at the end.
    pub fn pour(&mut self, most: u64, mut take: impl FnMut(&[u8])) -> io::Result<u64> {
        let mut count = 0;
        while count < most {
            let ready = self.bytes.fill_buf()?;
            let chunk = &ready[..(ready.len() as u64).min(most - count) as usize];
            if chunk.is_empty() {
                break;
            }
            take(chunk);
            let len = chunk.len();
            self.bytes.consume(len);
            count += len as u64;
            self.shelf.pay(len as u64).map_err(io::Error::other)?;
        }
        Ok(count)
    }
}

impl<'a> Shelf<'a> {
    pub fn new(store: &'a Store, throttle: Throttle, call: &'a Call) -> Self {
        let done = AtomicU64::new(0);
        Self {
            store,
            call,
            throttle,
            done,
        }
    }

    pub fn in_s3(&self) -> bool {
        matches!(self.store.place, Place::S3(_))
    }

    /// The key's path below its source's folder, if `key_of` can't reverse that.
    pub fn hashed_path(&self, source: &str, key: &[u8]) -> Option<Vec<u8>> {
        match &self.store.place {
            Place::S3(bucket) => bucket.hashed_path(source, key).map(Vec::from),
            Place::Directory(_) => None,
        }
    }

    /// None for a path that no key has, and for a hashed one.
    pub fn key_of(&self, path: &[u8]) -> Option<Key> {
        if self.in_s3() {
            return object_key(str::from_utf8(path).ok()?);
        }
        names::key(path)
    }

    fn pay(&self, bytes: u64) -> Result<()> {
        self.call.check()?;
        self.throttle.take(bytes, &|| self.call.check())?;
        let done = self.done.fetch_add(bytes, Ordering::Relaxed) + bytes;
        self.call.progress(done, 0);
        Ok(())
    }

    /// Gives `found` all but the directories below `directory`, which ends in `/` or is empty.
    /// Unless it goes `deep`, it gives the directories there too, with a slash, and enters none.
    pub fn list(
        &self,
        directory: &str,
        deep: bool,
        found: &mut dyn FnMut(Listed) -> Result<()>,
    ) -> Result<()> {
        let top = match &self.store.place {
            Place::Directory(top) => top,
            Place::S3(bucket) => return self.list_objects(bucket, directory, deep, found),
        };
        let root = disk::open(top)?;
        let start = match directory.strip_suffix('/') {
            Some(path) => Beneath::new(&root)
                .parent(path.as_bytes())
                .and_then(|(parent, name)| open_directory(parent, name)),
            None => Dir::read_from(&root),
        };
        let listing = || format!("list {}/{directory}", self.store);
        let mut levels = Vec::from_iter(
            if_readable(start)
                .context(listing)?
                .map(|entries| (entries, Vec::new())),
        );
        while let Some((entries, prefix)) = levels.last_mut() {
            self.call.check()?;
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

    fn list_objects(
        &self,
        bucket: &Bucket,
        directory: &str,
        deep: bool,
        found: &mut dyn FnMut(Listed) -> Result<()>,
    ) -> Result<()> {
        let check = || self.call.check();
        let pattern = if deep { "*" } else { "" };
        let each = |path: &str, size| {
            let is_folder = path.is_empty() || path.ends_with('/');
            if is_folder && (deep || path.is_empty()) {
                return Ok(());
            }
            let (path, kind) = (path.as_bytes(), Some(FileKind::File));
            found(Listed { path, kind, size })
        };
        let client = bucket.client(&check);
        client.try_list_below(directory, &[pattern.into()], each)
    }

    /// The names in `directory`. Those of directories end in `/`.
    pub fn names(&self, directory: &str) -> Result<Vec<Key>> {
        let mut names = Vec::new();
        self.list(directory, false, &mut |entry| {
            names.push(Key(entry.path.into()));
            Ok(())
        })?;
        names.sort();
        Ok(names)
    }

    /// Gives `read` the index and the content of each path, several at once.
    pub fn read<R: Send>(
        &self,
        paths: &[Vec<u8>],
        read: impl Fn(usize, &mut Content) -> io::Result<R> + Sync,
    ) -> Result<Vec<Result<R, Damage>>> {
        let top = match &self.store.place {
            Place::Directory(top) => top,
            Place::S3(bucket) => return self.read_objects(bucket, paths, read),
        };
        let root = disk::open(top)?;
        let start = || (Beneath::new(&root), Buffer::new(BATCH));
        let indexes = Vec::from_iter(0..paths.len());
        parallel::map(&indexes, start, |(root, buffer), &index| {
            self.call.check()?;
            let path = &paths[index];
            match self.read_file(root, buffer, path, |content| read(index, content)) {
                Err(error) if is_absence(&error) => Ok(Err(Damage::missing())),
                Err(error) if is_damage(&error) => {
                    Ok(Err(Damage::corrupt(format!("it can't be read: {error}"))))
                }
                outcome => outcome.context(|| self.reading(path)),
            }
        })
    }

    fn read_file<R>(
        &self,
        root: &mut Beneath,
        buffer: &mut Buffer,
        path: &[u8],
        read: impl FnOnce(&mut Content) -> io::Result<R>,
    ) -> io::Result<Result<R, Damage>> {
        let give = |kind, bytes: &mut dyn BufRead| {
            let (kind, shelf) = (Some(kind), self);
            read(&mut Content { kind, bytes, shelf }).map(Ok)
        };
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

    fn read_objects<R: Send>(
        &self,
        bucket: &Bucket,
        paths: &[Vec<u8>],
        read: impl Fn(usize, &mut Content) -> io::Result<R> + Sync,
    ) -> Result<Vec<Result<R, Damage>>> {
        let check = || self.call.check();
        let objects = Vec::from_iter(paths.iter().map(|path| Object {
            path: String::from_utf8_lossy(path).into(),
            size: 0,
        }));
        let outcomes = bucket.client(&check).read(&objects, |index, bytes| {
            let bytes = &mut BufReader::with_capacity(OBJECT_BUFFER, bytes);
            let (kind, shelf) = (None, self);
            read(index, &mut Content { kind, bytes, shelf }).context(|| self.reading(&paths[index]))
        })?;
        let judge = |outcome: Result<R>| match outcome {
            Ok(value) => Ok(Ok(value)),
            Err(error) if error.code == Code::Missing => Ok(Err(Damage::missing())),
            // An object that S3 won't give, such as an archived one, is not known to be damaged.
            Err(error) => Ok(Err(Damage::unreadable(error))),
        };
        outcomes.into_iter().map(judge).collect()
    }

    fn reading(&self, path: &[u8]) -> String {
        format!("read {}/{}", self.store, String::from_utf8_lossy(path))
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
