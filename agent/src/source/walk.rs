//! Walks a source's tree, and reports what it finds in batches.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use parking_lot::Mutex;
use rustix::fs::{AtFlags, Dir, FileType, Stat, statat};
use rustix::io::Errno;
use serde::Serialize;

use super::links::Trail;
use super::lookup::{Found, INTO_OWN, behind, examine, is_dots, is_link, open_directory, reach};
use super::readers::Reach;
use super::walkers::Walkers;
use crate::error::{Context, Error, Result};
use crate::os::stat::{FileKind, kind_of, mtime_ns, token};
use crate::protocol::Call;
use crate::volume::key::Key;

const BATCH: usize = 2000;

#[derive(Default, Serialize)]
pub struct Batch {
    pub files: Vec<(Key, FileKind, u64, i64, u32, String)>,
    pub skipped: Vec<(Key, &'static str)>,
    pub unreadable: Vec<(Key, String)>,
    /// Those of them that not everybody gets into, with the most that a mode below can have.
    pub closed: Vec<(Key, u32)>,
    /// The symlinks that lead out of the source.
    pub outside: Vec<Key>,
    /// The other symlinks that point to nothing.
    pub dangling: Vec<Key>,
}

impl Batch {
    pub fn len(&self) -> usize {
        self.files.len() + self.skipped.len() + self.unreadable.len()
    }

    pub fn close(&mut self, key: &Key, reach: Reach) {
        if reach != Reach::Everybody {
            self.closed.push((key.clone(), reach.mask()));
        }
    }
}

/// A directory that is being read.
pub struct Level {
    pub entries: Dir,
    /// Ends in `/`.
    pub key: Key,
    pub stat: Stat,
    pub mode: u32,
    pub trail: Trail,
    pub empty: bool,
}

pub struct Walk<'a> {
    pub call: &'a Call,
    pub walkers: &'a Walkers<Level>,
    pub batch: &'a Mutex<Batch>,
    pub follow: bool,
    pub shallow: bool,
}

impl Walk<'_> {
    pub fn tree(&self, root: BorrowedFd, trail: &Trail, path: &[u8]) -> Result<()> {
        let start = path.iter().rposition(|&byte| byte == b'/');
        let (prefix, name) = path.split_at(start.map_or(0, |slash| slash + 1));
        let top = match reach(root, trail.clone(), prefix, self.follow) {
            Ok((parent, trail)) => {
                self.visit(parent.as_fd(), &trail, prefix, name, FileType::Unknown)
            }
            Err(error) => {
                if !matches!(
                    Errno::from_io_error(&error),
                    Some(Errno::NOTDIR | Errno::LOOP)
                ) {
                    let reach = behind(&error);
                    self.unreadable(Key(path.into()), error, reach);
                }
                None
            }
        };
        self.descend(top.and_then(|level| self.walkers.offer(level)))
    }

    pub fn descend(&self, top: Option<Level>) -> Result<()> {
        let mut levels = Vec::from_iter(top);
        loop {
            self.call.check()?;
            flush(self.batch, BATCH, self.call);
            let Some(mut level) = levels.pop() else {
                return Ok(());
            };
            match level.entries.read() {
                Some(Ok(entry)) if is_dots(entry.file_name().to_bytes()) => levels.push(level),
                Some(Ok(entry)) => {
                    level.empty = false;
                    let name = entry.file_name().to_bytes();
                    let parent = level.entries.fd().context(|| "list a folder")?;
                    let (trail, hint) = (&level.trail, entry.file_type());
                    let below = self.visit(parent, trail, &level.key, name, hint);
                    levels.push(level);
                    let below = below.filter(|_| !self.shallow);
                    levels.extend(below.and_then(|level| self.walkers.offer(level)));
                }
                Some(Err(error)) => self.unreadable(level.key, error, level.trail.reach),
                None if level.empty && !self.shallow => {
                    self.found(level.key, FileKind::Directory, &level.stat, level.mode)
                }
                None => {}
            }
        }
    }

    /// Reports one entry, or returns it if it is a directory to read.
    pub fn visit(
        &self,
        parent: BorrowedFd,
        trail: &Trail,
        prefix: &[u8],
        name: &[u8],
        hint: FileType,
    ) -> Option<Level> {
        let mut key = Key([prefix, name].concat());
        let found = examine(parent, trail, name, self.follow);
        let (parent, name, stat, reach) = match found {
            Ok(Found::Own(stat)) => {
                if is_link(&stat) && statat(parent, name, AtFlags::empty()).is_err() {
                    self.batch.lock().dangling.push(key.clone());
                }
                (parent, name, stat, trail.reach)
            }
            Ok(Found::Outside(stat)) => {
                self.batch.lock().outside.push(key.clone());
                (parent, name, stat, trail.reach)
            }
            Ok(Found::Followed(ref to)) => (to.parent.as_fd(), &to.name[..], to.stat, to.reach),
            Ok(Found::Loop) => {
                let reason = "it is a link to a folder that holds it";
                self.batch.lock().skipped.push((key, reason));
                return None;
            }
            Ok(Found::Avoided) => {
                self.batch.lock().unreadable.push((key, INTO_OWN.into()));
                return None;
            }
            // Its disk may be unmounted, and then nothing below it must count as gone.
            Ok(Found::Broken(error)) => {
                let reason =
                    format!("cannot follow this link: {error}; mount its target, or exclude it");
                let mut batch = self.batch.lock();
                batch.close(&key, behind(&error));
                batch.unreadable.push((key, reason));
                return None;
            }
            Err(error) => {
                key.0.extend((hint == FileType::Directory).then_some(b'/'));
                self.unreadable(key, error, trail.reach);
                return None;
            }
        };
        let mode = reach.mode(parent, name, &stat);
        match kind_of(&stat) {
            Some(FileKind::Directory) => {
                key.0.push(b'/');
                let trail = match &found {
                    Ok(Found::Followed(target)) => trail.through(target),
                    _ => trail.inside(parent, name, &stat),
                };
                match open_directory(parent, name) {
                    Ok(entries) => {
                        return Some(Level {
                            entries,
                            key,
                            stat,
                            mode,
                            trail,
                            empty: true,
                        });
                    }
                    Err(error) => self.unreadable(key, error, trail.reach),
                }
            }
            Some(kind) => self.found(key, kind, &stat, mode),
            None => self.batch.lock().skipped.push((
                key,
                match FileType::from_raw_mode(stat.st_mode) {
                    FileType::Fifo => "it is a FIFO",
                    FileType::Socket => "it is a socket",
                    _ => "it is a device",
                },
            )),
        }
        None
    }

    pub fn found(&self, key: Key, kind: FileKind, stat: &Stat, mode: u32) {
        let size = if kind == FileKind::Directory {
            0
        } else {
            stat.st_size as u64
        };
        self.batch
            .lock()
            .files
            .push((key, kind, size, mtime_ns(stat), mode, token(stat)));
    }

    pub fn unreadable(&self, key: Key, error: impl Into<io::Error>, reach: Reach) {
        let error = error.into();
        // What was removed during the walk is simply not there.
        if error.kind() != io::ErrorKind::NotFound {
            let (mut batch, reason) = (self.batch.lock(), Error::io("read it", &error).message);
            batch.close(&key, reach);
            batch.unreadable.push((key, reason));
        }
    }
}

/// The lock is kept while the caller isn't reading, so that the other threads wait too.
pub fn flush(batch: &Mutex<Batch>, at_least: usize, call: &Call) {
    let mut batch = batch.lock();
    if batch.len() >= at_least {
        call.event(&std::mem::take(&mut *batch));
    }
}
