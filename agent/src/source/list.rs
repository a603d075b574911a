//! `list`: streams the files below a directory, in no order. Memory grows only with the depth.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use parking_lot::Mutex;
use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, Stat, openat, statat};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::links::{Target, Trail};
use super::readers::Reach;
use super::walkers::Crew;
use super::{ctime_ns, kind_of, mtime_ns, open_root, token};
use crate::error::{Code, Context, Error, Result};
use crate::os::beneath;
use crate::protocol::Call;
use crate::protocol::paths::Absolute;
use crate::volume::key::Key;
use crate::volume::manifest::FileKind;

const BATCH: usize = 2000;
const INTO_OWN: &str = "this link leads to the site's own store or spool, so copies would be \
    copied again and again; remove it, or exclude it";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    root: Absolute,
    prefixes: Option<Vec<Key>>,
    #[serde(default)]
    top_only: bool,
    #[serde(default)]
    follow: bool,
    /// The site's store and spools, to which no link is followed.
    #[serde(default)]
    own: Vec<Absolute>,
}

#[derive(Serialize)]
pub struct Listed {
    #[serde(skip_serializing_if = "Option::is_none")]
    directories: Option<Vec<Key>>,
}

pub fn list(args: Args, call: &Call) -> Result<Listed> {
    let root = open_root(&args.root).inspect_err(|_| report_closed(&args.root, call))?;
    let (batch, follow) = (&Mutex::default(), args.follow);
    let directories = Crew::run(
        |crew| {
            list_top(
                &args,
                root.as_fd(),
                &Walk {
                    call,
                    crew,
                    batch,
                    follow,
                },
            )
        },
        |crew, level| {
            Walk {
                call,
                crew,
                batch,
                follow,
            }
            .descend(Some(level))
        },
    )?;
    flush(batch, 1, call);
    Ok(Listed {
        directories: args.top_only.then_some(directories),
    })
}

/// The copies of a source that can't be listed must still close with it.
fn report_closed(root: &Absolute, call: &Call) {
    let reach = Reach::of_root(root).unwrap_or_else(|error| behind(&error));
    let mut batch = Batch::default();
    batch.close(&Key(Vec::new()), reach);
    if !batch.closed.is_empty() {
        call.event(&batch);
    }
}

/// A folder on the way that keeps the agent out may keep everybody out.
fn behind(error: &io::Error) -> Reach {
    match error.kind() {
        io::ErrorKind::PermissionDenied => Reach::Nobody,
        _ => Reach::Everybody,
    }
}

fn list_top(args: &Args, root: BorrowedFd, walk: &Walk) -> Result<Vec<Key>> {
    let mut directories = Vec::new();
    let trail = Trail::at_root(&args.root).at("examine", &args.root)?;
    let trail = trail.avoiding(&args.own);
    let mut visit = |name: &[u8]| {
        if !args.top_only {
            return walk.tree(root, &trail, name);
        }
        match statat(root, name, AtFlags::SYMLINK_NOFOLLOW) {
            // Such a link may stand for a folder, so it is listed like one.
            Ok(stat) if is_link(&stat) && trail.leads_out(root, name).unwrap_or(true) => {
                directories.push(Key(name.into()))
            }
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
    #[serde(default)]
    follow: bool,
}

#[derive(Serialize)]
pub struct Children {
    directories: Vec<(Key, i64)>,
}

/// `children`: the directories in one, each with its ctime. What can't be read has none.
pub fn children(args: ChildrenArgs, call: &Call) -> Result<Children> {
    let root = open_root(&args.root)?;
    let mut directories = Vec::new();
    let trail = Trail::at_root(&args.root).at("examine", &args.root)?;
    let opened = reach(root.as_fd(), trail, &args.folder, args.follow)
        .and_then(|(folder, trail)| Ok((open_directory(folder.as_fd(), b".")?, folder, trail)));
    let Ok((entries, folder, trail)) = opened else {
        return Ok(Children { directories });
    };
    for entry in entries {
        call.check()?;
        let entry = entry.at("list", &args.root)?;
        let name = entry.file_name().to_bytes();
        let possible = match entry.file_type() {
            FileType::Symlink => args.follow,
            kind => matches!(kind, FileType::Directory | FileType::Unknown),
        };
        if possible
            && !is_dots(name)
            && let Ok(found) = examine(folder.as_fd(), &trail, name, args.follow)
            && let Found::Own(stat) | Found::Followed(Target { stat, .. }) = found
            && kind_of(&stat) == Some(FileKind::Directory)
        {
            directories.push((Key(name.into()), ctime_ns(&stat)));
        }
    }
    Ok(Children { directories })
}

/// What a name in a directory stands for.
enum Found {
    Own(Stat),
    /// A link that leads out of the source, and isn't followed.
    Outside(Stat),
    Followed(Target),
    Loop,
    /// A link to the site's store or spool.
    Avoided,
    /// A link that can't be followed.
    Broken(io::Error),
}

fn examine(parent: BorrowedFd, trail: &Trail, name: &[u8], follow: bool) -> io::Result<Found> {
    let stat = statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
    Ok(if !is_link(&stat) || !trail.leads_out(parent, name)? {
        Found::Own(stat)
    } else if !follow {
        Found::Outside(stat)
    } else {
        match trail.follow(parent, name) {
            Ok(Some(target)) if trail.avoids(&target) => Found::Avoided,
            Ok(target) => target.map_or(Found::Loop, Found::Followed),
            Err(error) => Found::Broken(error),
        }
    })
}

/// Opens `folder`, which is empty or ends in `/`, as a walk from the root would come to it.
fn reach(
    root: BorrowedFd,
    mut trail: Trail,
    folder: &[u8],
    follow: bool,
) -> io::Result<(OwnedFd, Trail)> {
    let mut here = root.try_clone_to_owned()?;
    for step in folder.split_inclusive(|&byte| byte == b'/') {
        let name = step.strip_suffix(b"/").unwrap_or(step);
        if is_dots(name) {
            return Err(Errno::INVAL.into());
        }
        let parent = here.as_fd();
        (trail, here) = match examine(parent, &trail, name, follow)? {
            Found::Own(stat) => (
                trail.inside(parent, name, &stat),
                beneath::enter(parent, name, None)?,
            ),
            Found::Followed(target) => (
                trail.through(&target),
                beneath::enter(&target.parent, &target.name, None)?,
            ),
            Found::Avoided => return Err(io::Error::other(INTO_OWN)),
            Found::Broken(error) => return Err(io::Error::other(error)),
            Found::Outside(_) | Found::Loop => return Err(Errno::NOTDIR.into()),
        };
    }
    Ok((here, trail))
}

fn is_link(stat: &Stat) -> bool {
    kind_of(stat) == Some(FileKind::Symlink)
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
    /// Those of them that not everybody gets into, with the most that a mode below can have.
    closed: Vec<(Key, u32)>,
    /// The symlinks that lead out of the source.
    outside: Vec<Key>,
    /// The other symlinks that point to nothing.
    dangling: Vec<Key>,
}

impl Batch {
    fn len(&self) -> usize {
        self.files.len() + self.skipped.len() + self.unreadable.len()
    }

    fn close(&mut self, key: &Key, reach: Reach) {
        if reach != Reach::Everybody {
            self.closed.push((key.clone(), reach.mask()));
        }
    }
}

/// A directory that is being read.
struct Level {
    entries: Dir,
    /// Ends in `/`.
    key: Key,
    stat: Stat,
    mode: u32,
    trail: Trail,
    empty: bool,
}

struct Walk<'a> {
    call: &'a Call,
    crew: &'a Crew<Level>,
    batch: &'a Mutex<Batch>,
    follow: bool,
}

impl Walk<'_> {
    fn tree(&self, root: BorrowedFd, trail: &Trail, path: &[u8]) -> Result<()> {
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
                    let parent = level.entries.fd().context(|| "list a folder")?;
                    let (trail, hint) = (&level.trail, entry.file_type());
                    let below = self.visit(parent, trail, &level.key, name, hint);
                    levels.push(level);
                    levels.extend(below.and_then(|level| self.crew.offer(level)));
                }
                Some(Err(error)) => self.unreadable(level.key, error, level.trail.reach),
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

    fn unreadable(&self, key: Key, error: impl Into<io::Error>, reach: Reach) {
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
