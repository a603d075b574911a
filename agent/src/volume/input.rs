//! Reads the files of a volume from a directory or from the staged files, and notices when one
//! is not the revision that was asked for.

use std::borrow::Cow;
use std::fs::File;
use std::io;

use rustix::fs::{OFlags, Stat, fstat, readlinkat};
use serde::Serialize;

use super::manifest::{FileKind, Revision};
use crate::beneath::Beneath;
use crate::direct;
use crate::source::{kind_of, token};

/// Bytes are hashed as they are read, in steps that stay in the processor's cache.
const STEP: usize = 256 << 10;

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Cause {
    Changed,
    Gone,
    Checksum,
    Unreadable,
}

#[derive(Debug, Serialize)]
pub struct LeftOut {
    id: u64,
    cause: Cause,
    reason: String,
}

impl LeftOut {
    pub fn new(file: &Revision, cause: Cause, reason: impl Into<String>) -> Self {
        Self {
            id: file.id,
            cause,
            reason: reason.into(),
        }
    }
}

pub struct Input<'root> {
    beneath: Beneath<'root>,
    staged: bool,
}

impl<'root> Input<'root> {
    pub fn new(root: &'root File, staged: bool) -> Self {
        Self {
            beneath: Beneath::new(root),
            staged,
        }
    }

    /// Checks that the revision is there, without opening it.
    pub fn check(&mut self, file: &Revision) -> Result<(), LeftOut> {
        if file.kind == FileKind::Directory && (self.staged || file.key.is_empty()) {
            return Ok(());
        }
        match self.beneath.stat(&self.path(file)) {
            Ok(Some(stat)) => self.compare(file, &stat),
            Ok(None) => Err(self.missing(file)),
            Err(error) => Err(unreadable(file, error)),
        }
    }

    /// Fills `buffer` from byte `start` of the revision, showing `hash` every byte in order.
    pub fn read(
        &mut self,
        file: &Revision,
        start: u64,
        buffer: &mut [u8],
        mut hash: impl FnMut(&[u8]),
    ) -> Result<(), LeftOut> {
        let path = self.path(file);
        if file.kind == FileKind::Directory {
            return Ok(());
        }
        if file.kind == FileKind::Symlink && !self.staged {
            let found = self.beneath.parent(&path);
            let target = found.and_then(|(parent, name)| readlinkat(parent, name, []));
            self.check(file)?;
            let target = target
                .map_err(|error| unreadable(file, error))?
                .into_bytes();
            if target.len() != buffer.len() {
                return Err(short(file));
            }
            buffer.copy_from_slice(&target);
            hash(buffer);
            return Ok(());
        }

        let opened = match self.beneath.open(&path, OFlags::RDONLY) {
            Ok(opened) => opened,
            Err(error) => return self.check(file).and(Err(unreadable(file, error))),
        };
        let unchanged = || self.compare(file, &fstat(&opened).map_err(|e| unreadable(file, e))?);
        unchanged()?;
        for (step, offset) in buffer.chunks_mut(STEP).zip((start..).step_by(STEP)) {
            let count = direct::read_at(&opened, step, offset).map_err(|e| unreadable(file, e))?;
            if count < step.len() {
                return unchanged().and(Err(short(file)));
            }
            hash(step);
        }
        unchanged()
    }

    fn path<'f>(&self, file: &'f Revision) -> Cow<'f, [u8]> {
        match file.key.strip_suffix(b"/") {
            _ if self.staged => file.id.to_string().into_bytes().into(),
            Some(directory) if file.kind == FileKind::Directory => directory.into(),
            _ => Cow::Borrowed(&file.key),
        }
    }

    fn compare(&self, file: &Revision, stat: &Stat) -> Result<(), LeftOut> {
        let same_size = file.kind == FileKind::Directory || stat.st_size as u64 == file.size;
        if self.staged {
            let reason = "its staged copy has the wrong size";
            return same_size
                .then_some(())
                .ok_or_else(|| LeftOut::new(file, Cause::Unreadable, reason));
        }
        if same_size && kind_of(stat) == Some(file.kind) && token(stat) == file.token {
            return Ok(());
        }
        Err(LeftOut::new(
            file,
            Cause::Changed,
            "it has changed since the scan",
        ))
    }

    fn missing(&self, file: &Revision) -> LeftOut {
        if self.staged {
            return LeftOut::new(file, Cause::Unreadable, "it was not staged");
        }
        LeftOut::new(file, Cause::Gone, "it has gone since the scan")
    }
}

fn unreadable(file: &Revision, error: impl Into<io::Error>) -> LeftOut {
    LeftOut::new(
        file,
        Cause::Unreadable,
        format!("cannot read it: {}", error.into()),
    )
}

fn short(file: &Revision) -> LeftOut {
    LeftOut::new(
        file,
        Cause::Unreadable,
        "it doesn't hold as many bytes as its size says",
    )
}
