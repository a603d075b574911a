//! Symlinks that lead out of a source, and the way through them.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{AtFlags, Mode, OFlags, Stat, open, readlinkat, statat};
use rustix::io::Errno;

use super::readers::Reach;
use crate::protocol::paths::Absolute;

/// How a walk came to a directory.
#[derive(Clone)]
pub struct Trail {
    /// Of what is in it.
    pub reach: Reach,
    /// The real path of the source, or of the last link's target.
    top: Arc<Path>,
    /// How many folders below `top` it is.
    depth: usize,
    /// The real directories of the links that were followed.
    left: Arc<[PathBuf]>,
    /// The real paths of the site's store and spools.
    own: Arc<[PathBuf]>,
}

/// What a link points to.
pub struct Target {
    pub parent: OwnedFd,
    pub name: Vec<u8>,
    pub stat: Stat,
    /// Of `parent`, for those who come through the link.
    pub reach: Reach,
    path: PathBuf,
    link_in: PathBuf,
}

impl Trail {
    pub fn at_root(root: &Path) -> io::Result<Self> {
        Ok(Self {
            reach: Reach::of_root(root)?,
            top: root.canonicalize()?.into(),
            depth: 0,
            left: Arc::new([]),
            own: Arc::new([]),
        })
    }

    pub fn avoiding(self, own: &[Absolute]) -> Self {
        let own = own.iter().filter_map(|path| real_path(path)).collect();
        Self { own, ..self }
    }

    /// Whether the target is in a store or a spool, or holds one.
    pub fn avoids(&self, Target { path, .. }: &Target) -> bool {
        let overlaps = |own: &PathBuf| path.starts_with(own) || own.starts_with(path);
        self.own.iter().any(overlaps)
    }

    pub fn inside(&self, parent: BorrowedFd, name: &[u8], folder: &Stat) -> Self {
        Self {
            reach: self.reach.inside(parent, name, folder),
            depth: self.depth + 1,
            ..self.clone()
        }
    }

    /// Inside a link's target.
    pub fn through(&self, target: &Target) -> Self {
        let parent = target.parent.as_fd();
        Self {
            reach: target.reach.inside(parent, &target.name, &target.stat),
            top: target.path.as_path().into(),
            depth: 0,
            left: self.left.iter().chain([&target.link_in]).cloned().collect(),
            own: self.own.clone(),
        }
    }

    /// A link to another link is judged by its own step, since that one is judged too.
    pub fn leads_out(&self, parent: BorrowedFd, name: &[u8]) -> io::Result<bool> {
        let text = readlinkat(parent, name, [])?;
        let text = Path::new(OsStr::from_bytes(text.as_bytes()));
        let ups = text.components().filter(|c| *c == Component::ParentDir);
        let first_ups = text.components().take_while(|c| *c == Component::ParentDir);
        let ups = ups.count();
        // After a name, `..` may lead anywhere, because that name may be a link.
        let stays = text.is_relative() && first_ups.count() == ups && ups <= self.depth;
        // Below a followed link, the copy has other folders above it than the original has.
        Ok(!(stays || self.left.is_empty() && self.ends_inside(parent, text)))
    }

    fn ends_inside(&self, parent: BorrowedFd, text: &Path) -> bool {
        real_path(&path_of(parent).join(text)).is_some_and(|real| real.starts_with(&self.top))
    }

    /// None if the target holds the link, or one that led here, so that the walk would never end.
    pub fn follow(&self, parent: BorrowedFd, name: &[u8]) -> io::Result<Option<Target>> {
        let link_in = path_of(parent).canonicalize()?;
        let path = link_in.join(OsStr::from_bytes(name)).canonicalize()?;
        if link_in.starts_with(&path) || self.left.iter().any(|left| left.starts_with(&path)) {
            return Ok(None);
        }
        let (above, name) = path.parent().zip(path.file_name()).ok_or(Errno::LOOP)?;
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let parent = open(above, flags, Mode::empty())?;
        Ok(Some(Target {
            stat: statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW)?,
            parent,
            name: name.as_bytes().into(),
            reach: self.reach.passing(above)?,
            path,
            link_in,
        }))
    }
}

/// Its last parts needn't exist.
fn real_path(path: &Path) -> Option<PathBuf> {
    path.ancestors().find_map(|above| {
        let rest = path.strip_prefix(above).ok()?;
        Some(above.canonicalize().ok()?.join(rest))
    })
}

fn path_of(directory: BorrowedFd) -> PathBuf {
    format!("/proc/self/fd/{}", directory.as_raw_fd()).into()
}
