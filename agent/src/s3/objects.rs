//! Reads many objects at once, and reads and writes the store's own small ones.

use std::io::Read;
use std::time::{Duration, Instant};

use ureq::http::Method;

use super::body::Bytes;
use super::bucket::Client;
use super::download::Version;
use super::errors::{changed, outcome};
use super::request::Request;
use super::upload::{Over, Source, Upload};
use crate::error::{Code, Context, Error, Outcome, Result};
use crate::os::{disk, parallel};
use crate::volume::manifest::MAX_MANIFEST;

/// Small requests spend their time waiting, so many run at once.
pub const REQUESTS_AT_ONCE: usize = 48;
const LARGE_AT_ONCE: usize = 8;
const LARGE: u64 = 4 << 20;
/// The largest of the store's own objects is a receipt.
const LARGEST_OWN: u64 = 2 * MAX_MANIFEST;
const UPDATE_TRIES: u32 = 10;
const LISTED_WITHIN: Duration = Duration::from_secs(60);

pub struct Object {
    /// Below the store.
    pub path: String,
    /// Zero if it isn't known. It only decides how many are read at once.
    pub size: u64,
}

/// Gives `work` the index of each size, and whether it has the network almost to itself.
pub fn spread<R: Send>(
    sizes: impl Iterator<Item = u64>,
    work: impl Fn(usize, bool) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let (large, small): (Vec<_>, Vec<_>) = sizes.enumerate().partition(|&(_, size)| size > LARGE);
    let mut results = Vec::new();
    for (width, group) in [(LARGE_AT_ONCE, large), (REQUESTS_AT_ONCE, small)] {
        let each = |&(index, _): &(usize, u64)| Ok((index, work(index, group.len() <= 2)?));
        results.extend(parallel::map_on(width, &group, each)?);
    }
    results.sort_by_key(|(index, _)| *index);
    Ok(results.into_iter().map(|(_, result)| result).collect())
}

impl Client<'_> {
    pub fn url(self, path: &str) -> String {
        format!("{}/{path}", self.bucket)
            .trim_end_matches('/')
            .into()
    }

    /// Gives `read` the index and the bytes of each object. An outcome's error is why S3 didn't
    /// give that one, and has `Code::Missing` if there is none.
    pub fn read<R: Send>(
        self,
        objects: &[Object],
        read: impl Fn(usize, &mut dyn Read) -> Result<R> + Sync,
    ) -> Result<Vec<Outcome<R>>> {
        spread(objects.iter().map(|object| object.size), |index, alone| {
            let path = &objects[index].path;
            outcome(self.download(path, None, alone, |_, bytes| read(index, bytes)))
        })
    }

    /// None if the bucket is there and the object isn't.
    pub fn read_small(self, path: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.read_version(path)?.map(|(_, bytes)| bytes))
    }

    fn read_version(self, path: &str) -> Result<Option<(Version, Vec<u8>)>> {
        let whole = |version: &Version, content: &mut dyn Read| {
            let (url, mut bytes) = (self.url(path), Vec::new());
            if version.size > LARGEST_OWN {
                let message = format!(
                    "{url} is too large to be a file that shotrelay wrote; move it out of the store"
                );
                return Err(Error::too_large(message));
            }
            let read = content.read_to_end(&mut bytes);
            read.context(|| format!("read {url}"))?;
            Ok((version.clone(), bytes))
        };
        for _ in 0..UPDATE_TRIES {
            match outcome(self.download(path, None, false, whole))? {
                Err(error) if error.code == Code::Missing => return Ok(None),
                Err(error) if error.code == Code::Changed => {}
                found => return found.map(Some),
            }
        }
        Err(changed(&self.url(path)))
    }

    /// Writes one of the store's own objects, and reads it back.
    pub fn write_small(self, path: &str, bytes: &[u8]) -> Result<()> {
        self.put_small(path, bytes, Over::Anything)??;
        if self.read_small(path)?.as_deref() == Some(bytes) {
            return Ok(());
        }
        let url = self.url(path);
        let message =
            format!("{url} reads back as other bytes than were written; check the server");
        Err(Error::temporary(Code::S3Unavailable, message))
    }

    /// Replaces one of the store's own objects by what `change` makes of it, and loses no other
    /// writer's change. `change` is called again whenever the object turns out to hold something
    /// else, which may be a later change of what it wrote. It returns None if nothing is left to do.
    pub fn update_small(
        self,
        path: &str,
        mut change: impl FnMut(Option<&[u8]>) -> Result<Option<Vec<u8>>>,
    ) -> Result<()> {
        let mut found = self.read_version(path)?;
        for _ in 0..UPDATE_TRIES {
            let (version, old) = found.unzip();
            let Some(new) = change(old.as_deref())? else {
                return Ok(());
            };
            match self.put_small(path, &new, version.as_ref().into())? {
                Err(error) if !matches!(error.code, Code::Changed | Code::Missing) => {
                    return Err(error);
                }
                _ => found = self.read_version(path)?,
            }
            if found.as_ref().is_some_and(|(_, bytes)| *bytes == new) {
                return Ok(());
            }
        }
        Err(changed(&self.url(path)))
    }

    fn put_small(self, path: &str, bytes: &[u8], over: Over) -> Result<Outcome> {
        let upload = Upload {
            path,
            source: Source::Here(Bytes::Memory(bytes)),
            size: bytes.len() as u64,
            over,
            sequence: None,
            confirm: None,
        };
        outcome(self.upload(&upload, &|_| {}))
    }

    /// Some servers list a new object late, and the next holder of the lock must see this one.
    pub fn await_listing(self, path: &str) -> Result<()> {
        let start = Instant::now();
        while self.first_listed(path)?.is_none() {
            if start.elapsed() > LISTED_WITHIN {
                let url = self.url(path);
                let message =
                    format!("{url} is not listed after {LISTED_WITHIN:?}; check the server");
                return Err(Error::temporary(Code::S3Unavailable, message));
            }
            std::thread::sleep(Duration::from_millis(200));
        }
        Ok(())
    }

    pub fn remove(self, path: &str) -> Result<()> {
        // No object has a longer key.
        if !self.bucket.fits(path) {
            return Ok(());
        }
        match outcome(self.send(Request::new(Method::DELETE, Some(path)), |_| Ok(())))? {
            Err(error) if error.code == Code::Missing => Ok(()),
            removed => removed,
        }
    }

    /// Shows that objects can be put and replaced, and that the server obeys conditions.
    pub fn try_writing(self, path: &str) -> Result<()> {
        let text = || {
            let id = disk::random_id();
            id.map(|id| format!("shotrelay doctor wrote this ({id}). It may be removed.\n"))
        };
        self.write_small(path, text()?.as_bytes())?;
        let stale = self.read_version(path)?.map(|(version, _)| version);
        self.update_small(path, |_| Ok(Some(text()?.into())))?;
        let mut heeds = true;
        for over in [Over::Nothing, stale.as_ref().into()] {
            heeds &= self.put_small(path, text()?.as_bytes(), over)?.is_err();
        }
        let fenced = match self.bucket.shared {
            true => self.try_aborting(path),
            false => Ok(()),
        };
        // Publishing removes nothing, so that need not be allowed.
        let _ = self.remove(path);
        fenced?;
        if heeds {
            return Ok(());
        }
        let message = format!(
            "{} has no conditional writes, so a node that was frozen could overwrite a newer \
             file there; upgrade the server",
            self.bucket
        );
        Err(Error::permanent(Code::S3Refused, message))
    }

    /// Shows that one node can stop another's upload.
    fn try_aborting(self, path: &str) -> Result<()> {
        let upload = Upload {
            path,
            source: Source::Here(Bytes::Memory(b"")),
            size: 0,
            over: Over::Anything,
            sequence: None,
            confirm: Some(&|| self.abort_uploads(path).map(drop)),
        };
        if outcome(self.upload(&upload, &|_| {}))?.is_err_and(|e| e.code == Code::Changed) {
            return Ok(());
        }
        let message = format!(
            "{} doesn't list and abort unfinished uploads, so a node that was frozen could \
             overwrite a newer file there; allow s3:ListBucketMultipartUploads",
            self.bucket
        );
        Err(Error::permanent(Code::S3Denied, message))
    }
}
