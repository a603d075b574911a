//! Reads the files of a volume from a directory, the staged files or a store, and notices when
//! one is not the revision that was asked for.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;

use rustix::fs::{AtFlags, Mode, OFlags, Stat, fstat, openat, readlinkat, statat};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::revision::Revision;
use crate::error::{Code, Error};
use crate::os::beneath::Beneath;
use crate::os::stat::{FileKind, kind_of, token};
use crate::os::{direct_io, holes};
use crate::protocol::Failed;

/// An open directory, and how revisions are found in it.
pub enum ReadFrom {
    /// Under their keys, and through symlinks if it says so.
    Source(File, bool),
    /// Under their ids.
    Staged(File),
    /// At their locations, by id.
    Store(File, HashMap<u64, Result<Location, Failed>>),
}

/// Where a store has a revision.
#[derive(Clone, Serialize, Deserialize)]
pub struct Location {
    pub path: Vec<u8>,
    /// Of its bytes in the file at `path`. None if that is the file or symlink itself.
    pub offset: Option<u64>,
    /// Its path in the assembly, which comes first for as long as it is there.
    pub hidden: Option<Vec<u8>>,
}

pub struct Input<'a> {
    beneath: Beneath<'a>,
    from: &'a ReadFrom,
    /// The revision that was read last, with its open file and the offset in that.
    last: Option<(u64, File, Option<u64>)>,
}

impl<'a> Input<'a> {
    pub fn new(from: &'a ReadFrom) -> Self {
        let (ReadFrom::Source(root, _) | ReadFrom::Staged(root) | ReadFrom::Store(root, _)) = from;
        Self {
            beneath: Beneath::new(root),
            from,
            last: None,
        }
    }

    /// Checks that the revision is there, without opening it.
    pub fn check(&mut self, file: &Revision) -> Result<(), Failed> {
        let listed = matches!(self.from, ReadFrom::Source(..)) && !file.key.is_empty();
        if file.kind == FileKind::Directory && !listed {
            return Ok(());
        }
        self.at_location(file, |input, path, offset| {
            input.check_at(file, path, offset)
        })
    }

    fn check_at(
        &mut self,
        file: &Revision,
        path: &[u8],
        offset: Option<u64>,
    ) -> Result<(), Failed> {
        match self.stat(file, path) {
            Ok(Some(stat)) => self.compare(file, offset, &stat),
            Ok(None) => Err(self.missing(file)),
            Err(error) => Err(unreadable(file, error)),
        }
    }

    /// Where the revision has holes. Reading it reports any error.
    pub fn holes(&mut self, file: &Revision) -> Vec<Range<u64>> {
        let mut found = Vec::new();
        let _ = self.at_location(file, |input, path, offset| {
            input.check_at(file, path, offset)?;
            let opened = input.open(path).map_err(|error| unreadable(file, error))?;
            let start = offset.unwrap_or(0);
            let holes = holes::find(&opened, start..start + file.size).into_iter();
            found.extend(holes.map(|hole| hole.start - start..hole.end - start));
            Ok(())
        });
        found
    }

    /// Fills `buffer` from byte `start` of the revision.
    pub fn read(&mut self, file: &Revision, start: u64, buffer: &mut [u8]) -> Result<(), Failed> {
        if file.kind == FileKind::Directory {
            return Ok(());
        }
        if let Some((_, opened, offset)) = self.last.as_ref().filter(|last| last.0 == file.id) {
            return self.read_open(file, (opened, *offset), start, buffer);
        }
        self.at_location(file, |input, path, offset| {
            input.read_at(file, (path, offset), start, buffer)
        })
    }

    fn at_location(
        &mut self,
        file: &Revision,
        mut work: impl FnMut(&mut Self, &[u8], Option<u64>) -> Result<(), Failed>,
    ) -> Result<(), Failed> {
        if let ReadFrom::Store(_, locations) = self.from
            && let Some(Ok(location)) = locations.get(&file.id)
            && let Some(hidden) = &location.hidden
        {
            match work(self, hidden, None) {
                // Its shot has been revealed meanwhile.
                Err(left_out) if matches!(left_out.code, Code::Gone) => {}
                outcome => return outcome,
            }
        }
        let (path, offset) = self.location(file)?;
        work(self, &path, offset)
    }

    fn read_at(
        &mut self,
        file: &Revision,
        (path, offset): (&[u8], Option<u64>),
        start: u64,
        buffer: &mut [u8],
    ) -> Result<(), Failed> {
        if file.kind == FileKind::Symlink && offset.is_none() {
            let target = match self.followed(path) {
                Some(root) => readlinkat(root, path, []),
                None => (self.beneath.parent(path))
                    .and_then(|(parent, name)| readlinkat(parent, name, [])),
            };
            self.check_at(file, path, offset)?;
            let target = target
                .map_err(|error| unreadable(file, error))?
                .into_bytes();
            if target.len() != buffer.len() {
                return Err(short(file));
            }
            buffer.copy_from_slice(&target);
            return Ok(());
        }

        // A large file that has changed is not read to its end.
        if start > 0 {
            self.check_at(file, path, offset)?;
        }
        let opened = match self.open(path) {
            Ok(opened) => opened,
            Err(error) => {
                return self
                    .check_at(file, path, offset)
                    .and(Err(unreadable(file, error)));
            }
        };
        self.read_open(file, (&opened, offset), start, buffer)?;
        self.last = Some((file.id, opened, offset));
        Ok(())
    }

    /// A token has the ctime, so one look afterwards also shows a change from before.
    fn read_open(
        &self,
        file: &Revision,
        (opened, offset): (&File, Option<u64>),
        start: u64,
        buffer: &mut [u8],
    ) -> Result<(), Failed> {
        let count = direct_io::read_at(opened, buffer, offset.unwrap_or(0) + start);
        let stat = fstat(opened).map_err(|error| unreadable(file, error))?;
        self.compare(file, offset, &stat)?;
        match count.map_err(|error| unreadable(file, error))? {
            count if count < buffer.len() => Err(short(file)),
            _ => Ok(()),
        }
    }

    /// The root, if `path` may lead through symlinks. The token tells whether it is the listed file.
    fn followed(&self, path: &[u8]) -> Option<&'a File> {
        let plain = |name: &[u8]| !matches!(name, b"" | b"." | b"..");
        match self.from {
            ReadFrom::Source(root, true) if path.split(|&byte| byte == b'/').all(plain) => {
                Some(root)
            }
            _ => None,
        }
    }

    fn stat(&mut self, file: &Revision, path: &[u8]) -> rustix::io::Result<Option<Stat>> {
        let Some(root) = self.followed(path) else {
            return self.beneath.stat(path);
        };
        let mut flags = AtFlags::empty();
        flags.set(AtFlags::SYMLINK_NOFOLLOW, file.kind == FileKind::Symlink);
        match statat(root, path, flags) {
            Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    fn open(&mut self, path: &[u8]) -> rustix::io::Result<File> {
        let Some(root) = self.followed(path) else {
            return self.beneath.open(path, OFlags::RDONLY);
        };
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        openat(root, path, flags, Mode::empty()).map(File::from)
    }

    /// The path and offset, as in a `Location`.
    fn location<'f>(&self, file: &'f Revision) -> Result<(Cow<'f, [u8]>, Option<u64>), Failed>
    where
        'a: 'f,
    {
        Ok(match self.from {
            ReadFrom::Source(..) => match file.key.strip_suffix(b"/") {
                Some(directory) if file.kind == FileKind::Directory => (directory.into(), None),
                _ => (Cow::Borrowed(&file.key[..]), None),
            },
            ReadFrom::Staged(_) => (file.id.to_string().into_bytes().into(), Some(0)),
            ReadFrom::Store(_, locations) => {
                let location = locations.get(&file.id).ok_or_else(|| self.missing(file))?;
                let location = location.as_ref().map_err(Clone::clone)?;
                (Cow::Borrowed(&location.path[..]), location.offset)
            }
        })
    }

    fn compare(&self, file: &Revision, offset: Option<u64>, stat: &Stat) -> Result<(), Failed> {
        let size = stat.st_size as u64;
        let same_size = file.kind == FileKind::Directory || size == file.size;
        let alike = same_size && kind_of(stat) == Some(file.kind);
        let is_prefix = file.may_be_prefix()
            && kind_of(stat) == Some(file.kind)
            && (size > file.size || (same_size && file.token.is_empty()));
        match (self.from, offset) {
            (ReadFrom::Source(..), _) if is_prefix => Ok(()),
            (ReadFrom::Source(..), _) if !alike || token(stat) != file.token => {
                let reason = "it has changed since the scan";
                Err(Failed::new(file.id, Code::Changed, reason))
            }
            (ReadFrom::Staged(_), _) if !same_size => {
                let reason = "its staged copy has the wrong size";
                Err(Failed::new(file.id, Code::Unreadable, reason))
            }
            (ReadFrom::Store(..), None) if !alike => Err(other_size(file)),
            (ReadFrom::Store(..), Some(offset)) if size < offset.saturating_add(file.size) => {
                Err(other_size(file))
            }
            _ => Ok(()),
        }
    }

    fn missing(&self, file: &Revision) -> Failed {
        match self.from {
            ReadFrom::Source(..) => Failed::new(file.id, Code::Gone, "it has gone since the scan"),
            ReadFrom::Staged(_) => Failed::new(file.id, Code::Unreadable, "it was not staged"),
            ReadFrom::Store(..) => not_stored(file),
        }
    }
}

pub fn not_stored(file: &Revision) -> Failed {
    Failed::new(file.id, Code::Gone, "it is missing from the store")
}

pub fn other_size(file: &Revision) -> Failed {
    let reason = "the store's copy has another size or kind";
    Failed::new(file.id, Code::Checksum, reason)
}

fn unreadable(file: &Revision, error: impl Into<io::Error>) -> Failed {
    let error = error.into();
    match Errno::from_io_error(&error) {
        // These say nothing about the file.
        Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::STALE) => {
            Failed::of(file.id, Error::io("read it", &error))
        }
        _ => Failed::new(
            file.id,
            Code::Unreadable,
            format!("cannot read it: {error}"),
        ),
    }
}

fn short(file: &Revision) -> Failed {
    Failed::new(
        file.id,
        Code::Unreadable,
        "reading it gave fewer bytes than its size; check its disk",
    )
}
