//! Who can really read a source's file: its mode, less what its folders and ACLs deny.
//!
//! A copy has other folders, another group and no ACL, so its mode alone must say all of that.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{Stat, lgetxattr, stat};
use rustix::io::{Errno, Result};

const ACL: &str = "system.posix_acl_access";
const READ: u32 = 4;
const ENTER: u32 = 1;

/// Who gets through all the folders so far, besides their owners.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reach {
    Everybody,
    Group(u32),
    Nobody,
}

impl Reach {
    /// At a source's root. The folders above it only have to let people pass.
    pub fn of_root(root: &Path) -> std::io::Result<Self> {
        let root = root.canonicalize()?;
        let found = stat(&root)?;
        let mode = granted(&found, root.as_os_str().as_bytes());
        let passing = Self::Everybody.passing(&root)?;
        Ok(passing.narrowed(mode, found.st_gid, READ | ENTER))
    }

    /// For those who must also pass the real path `folder`, as on the way to a link's target.
    pub fn passing(self, folder: &Path) -> std::io::Result<Self> {
        folder.ancestors().try_fold(self, |reach, folder| {
            let found = stat(folder)?;
            let mode = granted(&found, folder.as_os_str().as_bytes());
            Ok(reach.narrowed(mode, found.st_gid, ENTER))
        })
    }

    /// Inside the folder `name`. One that can't be listed hides its names, which a copy's wouldn't.
    pub fn inside(self, parent: BorrowedFd, name: &[u8], folder: &Stat) -> Self {
        let mode = granted(folder, &path_of(parent, name));
        self.narrowed(mode, folder.st_gid, READ | ENTER)
    }

    /// The permission bits of `name`, without those that nobody can use.
    pub fn mode(self, parent: BorrowedFd, name: &[u8], found: &Stat) -> u32 {
        let usable = match self {
            Self::Everybody => 0o777,
            Self::Group(group) if group == found.st_gid => 0o770,
            // The folder's group may have what the file gives to everybody.
            Self::Group(_) => {
                let mode = granted(found, &path_of(parent, name));
                return mode & 0o700 | (mode & 0o007) << 3;
            }
            Self::Nobody => return found.st_mode & 0o700,
        };
        granted(found, &path_of(parent, name)) & usable
    }

    /// The most that the mode of anything inside can have.
    pub fn mask(self) -> u32 {
        match self {
            Self::Everybody => 0o777,
            Self::Group(_) => 0o770,
            Self::Nobody => 0o700,
        }
    }

    fn narrowed(self, mode: u32, group: u32, needed: u32) -> Self {
        match self {
            _ if mode & needed == needed => self,
            _ if mode >> 3 & needed != needed => Self::Nobody,
            Self::Everybody => Self::Group(group),
            Self::Group(earlier) if earlier == group => self,
            _ => Self::Nobody,
        }
    }
}

/// Before Linux 6.13, an attribute can't be read relative to a directory.
fn path_of(parent: BorrowedFd, name: &[u8]) -> Vec<u8> {
    let parent = format!("/proc/self/fd/{}/", parent.as_raw_fd());
    [parent.as_bytes(), name].concat()
}

/// The bits for others are only those that really everybody has.
fn granted(found: &Stat, path: &[u8]) -> u32 {
    let mode = found.st_mode & 0o777;
    if mode & 0o077 == 0 {
        return mode;
    }
    let (group, named) = acl(path).unwrap_or((0, 0));
    // With an ACL, the mode's bits for the group are the most that any entry gives.
    let group = mode >> 3 & group & named;
    mode & 0o700 | group << 3 | mode & group
}

/// What the ACL gives the file's group, and what it gives all whom it names.
fn acl(path: &[u8]) -> Result<(u32, u32)> {
    const NAMED_USER: u8 = 2;
    const OWN_GROUP: u8 = 4;
    const NAMED_GROUP: u8 = 8;
    let mut bytes = [0; 4096];
    let len = match lgetxattr(path, ACL, &mut bytes) {
        Err(Errno::NODATA | Errno::OPNOTSUPP) => 0,
        outcome => outcome?,
    };
    // After its version, each entry has a tag, permissions and an id.
    let entries = bytes[..len].get(4..).unwrap_or_default().chunks_exact(8);
    Ok(
        entries.fold((7, 7), |(group, named), entry| match entry[0] {
            OWN_GROUP => (entry[2].into(), named),
            NAMED_USER | NAMED_GROUP => (group, named & u32::from(entry[2])),
            _ => (group, named),
        }),
    )
}
