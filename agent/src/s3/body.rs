//! The body of a request, which can be read again for each try.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;

use crate::os::direct_io;
use crate::protocol::Check;

/// Bytes that can be read again, so that no try needs a copy of them.
#[derive(Clone, Copy)]
pub enum Bytes<'a> {
    Memory(&'a [u8]),
    /// From this offset on.
    File(&'a File, u64),
}

impl<'a> Bytes<'a> {
    pub fn reader(self, range: &Range<u64>, check: Check<'a>) -> Box<dyn Read + 'a> {
        match self {
            Self::Memory(bytes) => Box::new(&bytes[range.start as usize..range.end as usize]),
            Self::File(file, offset) => {
                let offset = offset + range.start;
                let rest = Rest {
                    file,
                    offset,
                    check,
                };
                Box::new(rest.take(range.end - range.start))
            }
        }
    }
}

/// A file from an offset on.
struct Rest<'a> {
    file: &'a File,
    offset: u64,
    check: Check<'a>,
}

impl Read for Rest<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (self.check)().map_err(io::Error::other)?;
        let count = direct_io::read_at(self.file, buffer, self.offset)?;
        if count == 0 && !buffer.is_empty() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.offset += count as u64;
        Ok(count)
    }
}
