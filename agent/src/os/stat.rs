//! What `stat` says about a file: its kind, its times and its change token.

use rustix::fs::{FileType, Stat};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FileKind {
    File,
    Symlink,
    Directory,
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

pub fn ctime_ns(stat: &Stat) -> i64 {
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
