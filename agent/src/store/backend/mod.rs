//! The back end of a store: a directory, or a prefix in S3.

pub mod directory;
pub mod s3;

use std::fmt::Display;
use std::io::{self, BufRead, Read};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use crate::error::{Outcome, Result};
use crate::os::permissions::Access;
use crate::os::stat::FileKind;
use crate::protocol::Check;
use crate::s3::bucket::Bucket;
use crate::s3::objects::Object;
use crate::store::damage::Damage;
use crate::volume::key::Key;

/// What every kind of store can do. The contract:
///
/// - Paths are below the store's top. The path of a directory ends in `/`, or is empty.
/// - A write is all or nothing. When it returns, it survives a power cut and listings show it.
/// - Only `remove` deletes, and only `update` and a write to the same path replace a file.
/// - An error of the whole call says nothing about any file, so it is never taken for damage.
/// - Long work calls `check`, and stops with its error.
///
/// "Own" files are shotrelay's: the identity, receipts, shot records and the copy of the rules.
/// The data of volumes is not moved through this trait. Renames and conditional uploads are safe
/// for different reasons, so `publish`, `reveal` and `read` choose their method by `storage`.
pub trait Backend: Display + Send + Sync {
    fn storage(&self) -> Storage<'_>;

    /// Where a store of files has the key, below its source's folder.
    fn path_of(&self, source: &str, key: &[u8]) -> Vec<u8>;

    /// The same path, but only if it is a hash that `key_of` can't reverse.
    fn hashed_path(&self, source: &str, key: &[u8]) -> Option<Vec<u8>>;

    /// Reverses `path_of`. None for a path that no key has, and for a hashed one.
    fn key_of(&self, path: &[u8]) -> Option<Key>;

    /// The file for the lock with this name. All nodes of the site see the same file.
    fn lock_path(&self, name: &str) -> Result<PathBuf>;

    /// Whether this user only reads the store, and may not read this path in it. For the store's
    /// owner, and in the catalog's work, what can't be read is an error instead.
    fn is_closed(&self, path: &Path) -> bool;

    /// Makes a new store ready for its identity file.
    fn create(&self, access: Access) -> Result<()>;

    /// Gives `found` all but the directories below `directory`. Unless it goes `deep`, it gives
    /// the directories there too, and enters none. It skips what can't be read.
    fn list(
        &self,
        directory: &str,
        deep: bool,
        check: Check,
        found: &mut dyn FnMut(Listed) -> Result<()>,
    ) -> Result<()>;

    /// None where there is nothing at a path.
    fn stat(&self, paths: &[Vec<u8>], check: Check) -> Result<Vec<Outcome<Option<Metadata>>>>;

    /// Gives `read` each path's bytes as the medium has them, not from a cache, several at once.
    fn read(
        &self,
        paths: &[Vec<u8>],
        check: Check,
        read: ReadCopy,
    ) -> Result<Vec<Result<(), Damage>>>;

    /// Gives `found` the path below `directory` and the size (or 0) of the own files in each of
    /// `folders`. The folder `*` means all. It fails rather than skip a file that isn't closed.
    fn list_own(
        &self,
        directory: &str,
        folders: &[String],
        check: Check,
        found: &mut dyn FnMut(&str, u64),
    ) -> Result<()>;

    /// Gives `read` each own file, several at once. An outcome is an error only if that file will
    /// never be readable as it is.
    fn read_own(&self, files: &[Object], check: Check, read: ReadOwn) -> Result<Vec<Outcome>>;

    /// All of one own file. None if it isn't there.
    fn read_small(&self, path: &str, check: Check) -> Result<Option<Vec<u8>>>;

    /// Writes one own file, for those who may read all the files that it names.
    fn write_own(&self, file: &OwnFile, access: Access, check: Check) -> Result<()>;

    /// As `write_own`, for many. None appears before all earlier writes to the store are durable.
    fn write_many(
        &self,
        files: &mut dyn Iterator<Item = Result<OwnFile>>,
        access: Access,
        check: Check,
    ) -> Result<()>;

    /// Replaces an own file by what `change` makes of it, and loses no other writer's change. The
    /// caller holds the file's lock. `change` may be called more than once.
    fn update(&self, path: &str, access: Access, check: Check, change: Change) -> Result<()>;

    /// Keeps a damaged own file at the path `kept`. Tells whether it has also left `path`.
    fn set_aside(&self, path: &str, kept: &str, access: Access, check: Check) -> Result<bool>;

    /// Deletes those of these files that are there, durably. A directory stays.
    fn remove(&self, paths: &[Vec<u8>], check: Check) -> Result<()>;
}

pub enum Storage<'a> {
    Directory(&'a Path),
    S3(&'a Bucket),
}

/// Takes a path's index, its kind and its bytes, or a symlink's target. The kind is None in S3,
/// where symlinks are objects like any other.
pub type ReadCopy<'a> =
    &'a (dyn Fn(usize, Option<FileKind>, &mut dyn BufRead) -> io::Result<()> + Sync);
/// Takes a file's index and its bytes.
pub type ReadOwn<'a> = &'a (dyn Fn(usize, &mut dyn Read) -> Result<()> + Sync);
/// Takes the old bytes, if there are any. Returns None to leave them as they are.
pub type Change<'a> = &'a mut dyn FnMut(Option<&[u8]>) -> Result<Option<Vec<u8>>>;
/// Seconds since 1970, and nanoseconds.
pub type Time = (i64, i64);

pub struct Listed<'a> {
    pub path: &'a [u8],
    /// None for a FIFO, a socket or a device.
    pub kind: Option<FileKind>,
    pub size: u64,
}

/// What is known of a file or an object without reading it.
pub struct Metadata {
    /// None for a FIFO, a socket or a device.
    pub kind: Option<FileKind>,
    pub size: u64,
    pub mtime: Time,
    /// When anything about it last changed.
    pub ctime: Time,
}

pub struct OwnFile {
    pub path: String,
    pub text: Vec<u8>,
    /// The modes at the source of the files that it names. They decide who may read it.
    pub modes: Vec<u32>,
}

/// Collects a value for each file from `read` or `read_own`, whose callbacks can't return one.
pub fn collect<R: Send, E>(
    count: usize,
    run: impl FnOnce(&(dyn Fn(usize, R) + Sync)) -> Result<Vec<Result<(), E>>>,
) -> Result<Vec<Result<R, E>>> {
    let values = Vec::from_iter((0..count).map(|_| Mutex::new(None)));
    let outcomes = run(&|index, value| *values[index].lock() = Some(value))?;
    let pairs = outcomes.into_iter().zip(values);
    Ok(Vec::from_iter(pairs.map(|(outcome, value)| {
        outcome.map(|()| {
            value
                .into_inner()
                .expect("each file that was read has a value")
        })
    })))
}
