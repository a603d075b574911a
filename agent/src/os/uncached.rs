//! Reads a file from its disk. A good copy in the page cache must not hide a bad one there.

use std::fs::File;
use std::io::{self, BufRead, Read};
use std::ops::Range;

use rustix::fs::{Advice, fadvise};

use super::direct_io::{self, Buffer};

pub struct Uncached<'a> {
    file: File,
    end: u64,
    offset: u64,
    buffer: &'a mut Buffer,
    unread: Range<usize>,
}

impl<'a> Uncached<'a> {
    pub fn new(file: File, size: u64, buffer: &'a mut Buffer) -> Self {
        Self::part(file, 0..size, buffer)
    }

    /// `range` starts on a block. The rest of its last block is read too.
    pub fn part(file: File, range: Range<u64>, buffer: &'a mut Buffer) -> Self {
        // For file systems that have no direct I/O, or only pretend to.
        let _ = fadvise(&file, range.start, None, Advice::DontNeed);
        direct_io::set(&file, true);
        Self {
            file,
            end: range.end,
            offset: range.start,
            buffer,
            unread: 0..0,
        }
    }
}

impl BufRead for Uncached<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.unread.is_empty() && self.offset < self.end {
            let len = direct_io::round_up(self.end - self.offset).min(self.buffer.len() as u64);
            let count =
                direct_io::read_at(&self.file, &mut self.buffer[..len as usize], self.offset)?;
            self.offset += count as u64;
            self.unread = 0..count;
        }
        Ok(&self.buffer[self.unread.clone()])
    }

    fn consume(&mut self, count: usize) {
        self.unread.start += count;
    }
}

impl Read for Uncached<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(into)?;
        self.consume(count);
        Ok(count)
    }
}
