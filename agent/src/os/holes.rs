//! The holes of sparse files.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;

use rangemap::RangeSet;
use rustix::fs::{self, FallocateFlags, fallocate, seek};

/// A file system that doesn't tell has none.
pub fn find(file: &File, within: Range<u64>) -> RangeSet<u64> {
    let (mut holes, mut at) = (RangeSet::new(), within.start);
    while let Ok(start) = seek(file, fs::SeekFrom::Hole(at))
        && start < within.end
    {
        at = match seek(file, fs::SeekFrom::Data(start)) {
            Ok(data) if data > start => data.min(within.end),
            Err(rustix::io::Errno::NXIO) => within.end,
            _ => break,
        };
        holes.insert(start..at);
    }
    holes
}

/// Tells whether the file system could.
pub fn punch(file: &File, start: u64, len: u64) -> bool {
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    fallocate(file, flags, start, len).is_ok()
}

pub fn is_zero(bytes: &[u8]) -> bool {
    bytes.chunks(64).all(|some| *some == [0; 64][..some.len()])
}

/// Copies into an empty file. The kernel shares the blocks if the file system has reflinks.
pub fn copy(mut from: &File, mut to: &File) -> io::Result<()> {
    let size = from.metadata()?.len();
    for data in find(from, 0..size).gaps(&(0..size)) {
        from.seek(SeekFrom::Start(data.start))?;
        to.seek(SeekFrom::Start(data.start))?;
        io::copy(&mut from.take(data.end - data.start), &mut to)?;
    }
    to.set_len(size)
}
