//! Where data enters: directories are listed, and objects in S3 are staged.

pub mod links;
pub mod list;
pub mod readers;
pub mod s5cmd;
pub mod stage;
pub mod staged;
pub mod walkers;

use std::fs::File;
use std::path::Path;

use rustix::fs::{FileType, Mode, OFlags, Stat};
use rustix::io::Errno;

use crate::error::{Code, Context, Error, Result};
use crate::volume::manifest::FileKind;

pub use self::list::{children, list};
pub use self::stage::stage;
pub use self::staged::open_staged;

/// The root itself may be a symlink. Nothing below it is followed unless a call says `follow`.
pub fn open_root(root: &Path) -> Result<File> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    match rustix::fs::open(root, flags, Mode::empty()) {
        Err(Errno::NOENT) => Err(Error::permanent(
            Code::SourceMissing,
            format!(
                "{} does not exist; mount it, or correct the source's url",
                root.display()
            ),
        )),
        outcome => outcome.map(File::from).at("open", root),
    }
}

/// None for FIFOs, sockets and devices.
pub fn kind_of(stat: &Stat) -> Option<FileKind> {
    match FileType::from_raw_mode(stat.st_mode) {
        FileType::RegularFile => Some(FileKind::File),
        FileType::Symlink => Some(FileKind::Symlink),
        FileType::Directory => Some(FileKind::Directory),
        _ => None,
    }
}

/// The change token. It has the ctime, which no writer can set back.
pub fn token(stat: &Stat) -> String {
    if kind_of(stat) == Some(FileKind::Directory) {
        return "directory".into();
    }
    format!("{}:{}:{}", stat.st_size, mtime_ns(stat), ctime_ns(stat))
}

fn ctime_ns(stat: &Stat) -> i64 {
    nanoseconds(stat.st_ctime, stat.st_ctime_nsec as i64)
}

pub fn mtime_ns(stat: &Stat) -> i64 {
    nanoseconds(stat.st_mtime, stat.st_mtime_nsec as i64)
}

fn nanoseconds(seconds: i64, fraction: i64) -> i64 {
    seconds
        .saturating_mul(1_000_000_000)
        .saturating_add(fraction)
}
