//! Makes writes last on any file system.
//!
//! One `syncfs` for a whole volume is far cheaper than an `fsync` for each file, but it is a
//! promise only on local file systems, and only since Linux 5.8. Elsewhere each file and each
//! changed directory is synced by itself as well.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, IntoRawFd};
use std::sync::LazyLock;

use rustix::fs::{
    AtFlags, Mode, OFlags, RenameFlags, fstatfs, fsync, linkat, openat, renameat_with, unlinkat,
};
use rustix::io::Errno;

/// ext4, XFS, Btrfs, F2FS and tmpfs.
const LOCAL: [u32; 5] = [0xEF53, 0x5846_5342, 0x9123_683E, 0xF2F5_2010, 0x0102_1994];

static REPORTS_ERRORS: LazyLock<bool> = LazyLock::new(|| {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let numbers = release.split(|c: char| !c.is_ascii_digit()).take(2);
    numbers.map(|number| number.parse().unwrap_or(0)).ge([5, 8])
});

pub fn syncfs_suffices(file: impl AsFd) -> bool {
    *REPORTS_ERRORS && fstatfs(file).is_ok_and(|found| LOCAL.contains(&(found.f_type as u32)))
}

/// For a file that is complete. With the next `syncfs`, it is on the disk.
pub fn finish(file: File) -> io::Result<()> {
    if !syncfs_suffices(&file) {
        file.sync_all()?;
    }
    close(file)
}

/// A network file system may report a failed write only here, and dropping a file ignores that.
pub fn close(file: File) -> io::Result<()> {
    // SAFETY: the descriptor is ours, and is not used again.
    match unsafe { libc::close(file.into_raw_fd()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// For a directory that has a new name in it. With the next `syncfs`, that is on the disk.
pub fn named(directory: impl AsFd) -> rustix::io::Result<()> {
    if syncfs_suffices(&directory) {
        return Ok(());
    }
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    match fsync(openat(directory, ".", flags, Mode::empty())?) {
        // It has no such call, because it changes its directories at once.
        Err(Errno::INVAL | Errno::NOSYS) => Ok(()),
        outcome => outcome,
    }
}

/// A rename whose new name is on the disk with the next `syncfs`.
pub fn rename(
    from: impl AsFd,
    name: impl rustix::path::Arg,
    to: impl AsFd,
    new_name: &[u8],
) -> rustix::io::Result<()> {
    rustix::fs::renameat(from, name, &to, new_name)?;
    named(to)
}

/// As `rename`, but fails if the new name is taken.
pub fn rename_new(
    parent: impl AsFd,
    name: &str,
    new_parent: impl AsFd,
    new_name: &[u8],
) -> rustix::io::Result<()> {
    match renameat_with(&parent, name, &new_parent, new_name, RenameFlags::NOREPLACE) {
        // NFS has no such rename. A link replaces nothing either.
        Err(Errno::INVAL) => {
            linkat(&parent, name, &new_parent, new_name, AtFlags::empty())?;
            unlinkat(&parent, name, AtFlags::empty())?;
        }
        outcome => outcome?,
    }
    named(new_parent)
}
