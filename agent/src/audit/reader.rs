//! Reads a store for an audit: at the site's `read_rate`, and with reports of progress.

use std::io::{self, BufRead};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::error::Result;
use crate::os::stat::FileKind;
use crate::protocol::Call;
use crate::spool::read_rate::{ReadRate, Throttle};
use crate::store::backend::{Listed, collect};
use crate::store::damage::Damage;
use crate::store::settings::Store;

pub struct Reader<'a> {
    pub store: &'a Store,
    pub call: &'a Call,
    throttle: Throttle,
    done: AtomicU64,
}

/// The bytes of a file or an object, or a symlink's target.
pub struct Content<'a> {
    /// None in S3, where symlinks are objects like any other.
    pub kind: Option<FileKind>,
    bytes: &'a mut dyn BufRead,
    reader: &'a Reader<'a>,
}

impl Content<'_> {
    /// Gives `take` the next bytes, and returns their number: fewer than `most` only at the end.
    pub fn read_up_to(&mut self, most: u64, mut take: impl FnMut(&[u8])) -> io::Result<u64> {
        let mut count = 0;
        while count < most {
            let ready = self.bytes.fill_buf()?;
            let chunk = &ready[..(ready.len() as u64).min(most - count) as usize];
            if chunk.is_empty() {
                break;
            }
            take(chunk);
            let len = chunk.len();
            self.bytes.consume(len);
            count += len as u64;
            self.reader.pay(len as u64).map_err(io::Error::other)?;
        }
        Ok(count)
    }
}

impl<'a> Reader<'a> {
    pub fn new(store: &'a Store, rate: Option<&ReadRate>, call: &'a Call) -> Result<Self> {
        Ok(Self {
            store,
            call,
            throttle: Throttle::open(rate)?,
            done: AtomicU64::new(0),
        })
    }

    pub fn pay(&self, bytes: u64) -> Result<()> {
        self.call.check()?;
        self.throttle.take(bytes, &|| self.call.check())?;
        let done = self.done.fetch_add(bytes, Ordering::Relaxed) + bytes;
        self.call.progress(done, 0);
        Ok(())
    }

    pub fn list(
        &self,
        directory: &str,
        deep: bool,
        found: &mut dyn FnMut(Listed) -> Result<()>,
    ) -> Result<()> {
        let check = &|| self.call.check();
        self.store.backend.list(directory, deep, check, found)
    }

    /// Gives `read` the index and the content of each path, several at once.
    pub fn read<R: Send>(
        &self,
        paths: &[Vec<u8>],
        read: impl Fn(usize, &mut Content) -> io::Result<R> + Sync,
    ) -> Result<Vec<Result<R, Damage>>> {
        let (reader, check) = (self, &|| self.call.check());
        collect(paths.len(), |keep| {
            self.store
                .backend
                .read(paths, check, &|index, kind, bytes| {
                    read(
                        index,
                        &mut Content {
                            kind,
                            bytes,
                            reader,
                        },
                    )
                    .map(|value| keep(index, value))
                })
        })
    }
}
