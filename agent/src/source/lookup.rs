//! Looks up names below a source, and decides which symlinks to follow.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{AtFlags, Dir, Mode, OFlags, Stat, openat, statat};
use rustix::io::Errno;
use serde::Deserialize;

use super::links::{Target, Trail};
use super::readers::Reach;
use crate::os::beneath;
use crate::os::stat::{FileKind, kind_of};
use crate::protocol::paths::Absolute;
use crate::volume::key::Key;

pub const INTO_OWN: &str = "this link leads to the site's own store or spool, so copies would be \
    copied again and again; remove it, or exclude it";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    pub root: Absolute,
    pub prefixes: Option<Vec<Key>>,
    #[serde(default)]
    pub top_only: bool,
    /// Only the files directly in the root, or in each prefix.
    #[serde(default)]
    pub shallow: bool,
    #[serde(default)]
    pub follow: bool,
    /// The site's store and spools, to which no link is followed.
    #[serde(default)]
    pub own: Vec<Absolute>,
}

/// What a name in a directory stands for.
pub enum Found {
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

pub fn examine(parent: BorrowedFd, trail: &Trail, name: &[u8], follow: bool) -> io::Result<Found> {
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
pub fn reach(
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

/// A folder on the way that keeps the agent out may keep everybody out.
pub fn behind(error: &io::Error) -> Reach {
    match error.kind() {
        io::ErrorKind::PermissionDenied => Reach::Nobody,
        _ => Reach::Everybody,
    }
}

pub fn open_directory(parent: BorrowedFd, name: &[u8]) -> rustix::io::Result<Dir> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let directory = openat(parent, name, flags, Mode::empty())?;
    // A directory that can be listed but not entered is one problem, not one for each file.
    statat(&directory, ".", AtFlags::empty())?;
    Dir::new(directory)
}

pub fn is_link(stat: &Stat) -> bool {
    kind_of(stat) == Some(FileKind::Symlink)
}

pub fn has_dots(path: &[u8]) -> bool {
    path.split(|&byte| byte == b'/').any(is_dots)
}

pub fn is_dots(name: &[u8]) -> bool {
    matches!(name, b"" | b"." | b"..")
}
