//! `list`: streams the files below a directory, in no order. Memory grows only with the depth.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use parking_lot::Mutex;
use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, Stat, openat, statat};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::crew::Crew;
use super::readers::Reach;
use super::{ctime_ns, kind_of, mtime_ns, open_root, token};
use crate::beneath::Beneath;
use crate::error::{Code, Context, Error, Result};
use crate::key::Key;
use crate::paths::Absolute;
use crate::protocol::Call;
use crate::volume::manifest::FileKind;

const BATCH: usize = 2000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    root: Absolute,
    prefixes: Option<Vec<Key>>,
    #[serde(default)]
    top_only: bool,
}

#[derive(Serialize)]
pub struct Listed {
    #[serde(skip_serializing_if = "Option::is_none")]
    directories: Option<Vec<Key>>,
}

pub fn list(args: Args, call: &Call) -> Result<Listed> {
    let root = open_root(&args.root)?;
    let batch = &Mutex::default();
    let directories = Crew::run(
        |crew| list_top(&args, root.as_fd(), &Walk { call, crew, batch }),
        |crew, level| Walk { call, crew, batch }.descend(Some(level)),
    )?;
    flush(batch, 1, call);
    Ok(Listed {
        directories: args.top_only.then_some(directories),
    })
}

fn list_top(args: &Args, root: BorrowedFd, walk: &Walk) -> Result<Vec<Key>> {
    let mut directories = Vec::new();
    let reach = Reach::of_root(&args.root).at("examine", &args.root)?;
    let mut visit = |name: &[u8]| {
        if !args.top_only {
            return walk.tree(root, reach, name);
        }
        match statat(root, name, AtFlags::SYMLINK_NOFOLLOW) {
            Ok(stat) if kind_of(&stat) != Some(FileKind::Directory) => {}
            Err(Errno::NOENT) => {}
            // What can't be examined is named, so that listing it reports why.
            _ => directories.push(Key(name.into())),
        }
        walk.call.check()
    };
    if let Some(mut names) = args.prefixes.clone() {
        names.sort();
        names.dedup();
        if let Some(name) = names.iter().find(|name| has_dots(name)) {
            return Err(Error::permanent(
                Code::BadRequest,
                format!("the prefix {name:?} is not a path below the source"),
            ));
        }
        names.iter().try_for_each(|name| visit(name))?;
    } else {
        for entry in Dir::read_from(root).at("list", &args.root)? {
            let entry = entry.at("list", &args.root)?;
            if !is_dots(entry.file_name().to_bytes()) {
                visit(entry.file_name().to_bytes())?;
            }
        }
    }
    directories.sort();
    Ok(directories)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ChildrenArgs {
    root: Absolute,
    /// Empty, or ending in `/`.
    folder: Key,
}

#[derive(Serialize)]
pub struct Children {
    directories: Vec<(Key, i64)>,
}

/// `children`: the directories in one, each with its ctime. What can't be read has none.
pub fn children(args: ChildrenArgs, call: &Call) -> Result<Children> {
    let root = open_root(&args.root)?;
    let mut directories = Vec::new();
    let path = args.folder.strip_suffix(b"/").unwrap_or(&args.folder);
    let mut beneath = Beneath::new(&root);
    let opened = match path {
        b"" => Dir::read_from(&root),
        _ if has_dots(path) => Err(Errno::INVAL),
        _ => beneath
            .parent(path)
            .and_then(|(parent, name)| open_directory(parent, name)),
    };
    let Ok(mut entries) = opened else {
        return Ok(Children { directories });
    };
    while let Some(entry) = entries.read() {
        call.check()?;
        let entry = entry.at("list", &args.root)?;
        let name = entry.file_name().to_bytes();
        if is_dots(name) || !matches!(entry.file_type(), FileType::Directory | FileType::Unknown) {
            continue;
        }
        let stat = entries
            .fd()
            .and_then(|fd| statat(fd, name, AtFlags::SYMLINK_NOFOLLOW));
        if let Ok(stat) = stat
            && kind_of(&stat) == Some(FileKind::Directory)
        {
            directories.push((Key(name.into()), ctime_ns(&stat)));
        }
    }
    Ok(Children { directories })
}

fn has_dots(path: &[u8]) -> bool {
    path.split(|&byte| byte == b'/').any(is_dots)
}

fn is_dots(name: &[u8]) -> bool {
    matches!(name, b"" | b"." | b"..")
}

#[derive(Default, Serialize)]
struct Batch {
    files: Vec<(Key, FileKind, u64, i64, u32, String)>,
    skipped: Vec<(Key, &'static str)>,
    unreadable: Vec<(Key, String)>,
}

impl Batch {
    fn len(&self) -> usize {
        self.files.len() + self.skipped.len() + self.unreadable.len()
    }
}

/// A directory that is being read.
struct Level {
    entries: Dir,
    /// Ends in `/`.
    key: Key,
    stat: Stat,
    mode: u32,
    /// Of what is in it.
    reach: Reach,
    empty: bool,
}

struct Walk<'a> {
    call: &'a Call,
    crew: &'a Crew<Level>,
    batch: &'a Mutex<Batch>,
}

impl Walk<'_> {
    fn tree(&self, root: BorrowedFd, mut reach: Reach, path: &[u8]) -> Result<()> {
        let start = path.iter().rposition(|&byte| byte == b'/');
        let (prefix, name) = path.split_at(start.map_or(0, |slash| slash + 1));
        let mut beneath = Beneath::new(&root);
        for (end, _) in prefix.iter().enumerate().filter(|(_, byte)| **byte == b'/') {
            let inside = beneath.parent(&prefix[..end]).and_then(|(parent, name)| {
                let folder = statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
                Ok(reach.inside(parent, name, &folder))
            });
            reach = inside.unwrap_or(Reach::Nobody);
        }
        let parent = match beneath.parent(path) {
            Err(Errno::NOTDIR | Errno::LOOP) => Err(Errno::NOENT),
            found => found.map(|(parent, _)| parent),
        };
        let top = self.visit(parent, reach, prefix, name, FileType::Unknown);
        self.descend(top.and_then(|level| self.crew.offer(level)))
    }

    fn descend(&self, top: Option<Level>) -> Result<()> {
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
                    let below = self.visit(
                        level.entries.fd(),
                        level.reach,
                        &level.key,
                        name,
                        entry.file_type(),
                    );
                    levels.push(level);
                    levels.extend(below.and_then(|level| self.crew.offer(level)));
                }
                Some(Err(error)) => self.unreadable(level.key, error),
                None if level.empty => {
                    self.found(level.key, FileKind::Directory, &level.stat, level.mode)
                }
                None => {}
            }
        }
    }

    /// Reports one entry, or returns it if it is a directory to read.
    fn visit(
        &self,
        parent: rustix::io::Result<BorrowedFd>,
        reach: Reach,
        prefix: &[u8],
        name: &[u8],
        hint: FileType,
    ) -> Option<Level> {
        let mut key = Key([prefix, name].concat());
        let found = parent.and_then(|fd| Ok((fd, statat(fd, name, AtFlags::SYMLINK_NOFOLLOW)?)));
        let (parent, stat) = match found {
            Ok(found) => found,
            Err(error) => {
                key.0.extend((hint == FileType::Directory).then_some(b'/'));
                self.unreadable(key, error);
                return None;
            }
        };
        let mode = reach.mode(parent, name, &stat);
        match kind_of(&stat) {
            Some(FileKind::Directory) => {
                key.0.push(b'/');
                match open_directory(parent, name) {
                    Ok(entries) => {
                        return Some(Level {
                            entries,
                            key,
                            stat,
                            mode,
                            reach: reach.inside(parent, name, &stat),
                            empty: true,
                        });
                    }
                    Err(error) => self.unreadable(key, error),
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

    fn found(&self, key: Key, kind: FileKind, stat: &Stat, mode: u32) {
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

    fn unreadable(&self, key: Key, error: Errno) {
        // What was removed during the walk is simply not there.
        if error != Errno::NOENT {
            self.batch
                .lock()
                .unreadable
                .push((key, Error::io("read it", &io::Error::from(error)).message));
        }
    }
}

/// The lock is kept while the caller isn't reading, so that the other threads wait too.
fn flush(batch: &Mutex<Batch>, at_least: usize, call: &Call) {
    let mut batch = batch.lock();
    if batch.len() >= at_least {
        call.event(&std::mem::take(&mut *batch));
    }
}

fn open_directory(parent: BorrowedFd, name: &[u8]) -> rustix::io::Result<Dir> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let directory = openat(parent, name, flags, Mode::empty())?;
    // A directory that can be listed but not entered is one problem, not one for each file.
    statat(&directory, ".", AtFlags::empty())?;
    Dir::new(directory)
}
