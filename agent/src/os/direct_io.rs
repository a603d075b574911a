//! Direct I/O. Images are read once and written once, and filling the page cache with them
//! costs more than the disk does.

use std::fs::{File, OpenOptions};
use std::io;
use std::ops::{Deref, DerefMut};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};

/// Addresses, offsets and lengths of direct I/O are multiples of this, and so is every image.
pub const BLOCK: usize = 4096;
/// A good size for one request to a disk.
pub const BATCH: usize = 4 << 20;

pub const fn round_up(bytes: u64) -> u64 {
    bytes.next_multiple_of(BLOCK as u64)
}

/// Block-aligned memory, zeroed when it is made, and meant to be reused.
pub struct Buffer {
    memory: Box<[u8]>,
    start: usize,
}

impl Buffer {
    /// `len` is rounded up to whole blocks.
    pub fn new(len: usize) -> Self {
        let memory = vec![0; len.next_multiple_of(BLOCK) + BLOCK].into_boxed_slice();
        let start = memory.as_ptr().addr().wrapping_neg() % BLOCK;
        Self { memory, start }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory[self.start..][..self.memory.len() - BLOCK]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        let len = self.memory.len() - BLOCK;
        &mut self.memory[self.start..][..len]
    }
}

/// Opens for reading, direct where the file system can.
pub fn open(path: &Path) -> io::Result<File> {
    File::open(path).inspect(|file| set(file, true))
}

/// Opens for reading and writing, direct where the file system can. What is there is kept.
pub fn create(path: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    options.read(true).write(true).create(true).mode(0o600);
    options.open(path).inspect(|file| set(file, true))
}

/// Turns direct I/O on or off. A file system that has none refuses, and the file stays buffered.
pub fn set(file: &File, direct: bool) {
    if let Ok(mut flags) = fcntl_getfl(file) {
        flags.set(OFlags::DIRECT, direct);
        let _ = fcntl_setfl(file, flags);
    }
}

/// Fills `buffer` from `offset`, and returns fewer bytes only at the end of the file.
pub fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
    let mut filled = 0;
    while filled < buffer.len() {
        match or_buffered(file, || {
            file.read_at(&mut buffer[filled..], offset + filled as u64)
        }) {
            Ok(0) => break,
            Ok(count) => filled += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(filled)
}

pub fn write_at(file: &File, buffer: &[u8], offset: u64) -> io::Result<()> {
    or_buffered(file, || file.write_all_at(buffer, offset))
}

/// Some file systems accept the flag and then refuse the transfer, or want larger blocks.
fn or_buffered<T>(file: &File, mut transfer: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    match transfer() {
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
            set(file, false);
            transfer()
        }
        outcome => outcome,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_are_aligned_whole_blocks() {
        let buffer = Buffer::new(BLOCK + 1);
        assert_eq!(
            (buffer.as_ptr().addr() % BLOCK, buffer.len()),
            (0, 2 * BLOCK)
        );
    }

    #[test]
    fn a_transfer_that_cannot_be_direct_is_buffered() {
        let directory = tempfile::tempdir().unwrap();
        let file = create(&directory.path().join("file")).unwrap();
        write_at(&file, b"odd", 1).unwrap();
        let mut buffer = Buffer::new(BLOCK);
        assert_eq!(read_at(&file, &mut buffer, 0).unwrap(), 4);
        assert_eq!(&buffer[..4], b"\0odd");
    }
}
