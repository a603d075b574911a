//! Errors, sorted by what the caller should do about them.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::path::Path;

use rustix::fs::{StatVfs, statvfs};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

const NO_SPACE: &str = "; free some space there";
const NO_INODES: &str = "; the disk has free space but no free inodes (see `df -i`), so remove \
                         files there, or use a disk with more inodes";
const NO_QUOTA: &str = "; free some space there, or raise the quota of bytes or of files for the \
                        agent's user";
const NO_THREADS: &str = "; raise the limits on processes (ulimit -u) and memory (ulimit -v) for \
                          the agent's user";
pub const NO_MEMORY: &str = "; free some memory on this node, or raise the memory limit \
                             (ulimit -v) for the agent's user";
/// A program that fails removes a few temporary files before the agent can look.
const FEW_INODES: u64 = 64;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The result for one file. Its error does not stop the work on other files.
pub type Outcome<T = ()> = Result<T>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// Trying again may work.
    #[serde(rename = "passing")]
    Temporary,
    /// A person must fix something at the site.
    Permanent,
    /// Permanent too, but never to be treated as damage, and then skipped or repaired.
    #[serde(rename(serialize = "permanent"))]
    OtherFormat,
    /// This volume's image or staged files are missing or wrong.
    Damaged,
    /// Another holder has taken the volume over.
    Fenced,
    /// The caller asked.
    Cancelled,
}

/// What went wrong. Programs go by this, and never by a message. shotrelay's `Code` has them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    Cancelled,
    Fenced,
    BadRequest,
    NotUnderstood,
    Bug,
    AgentLost,
    ProgramMissing,
    TooLarge,
    LaterFormat,

    Denied,
    ReadOnly,
    DiskFull,
    IoError,
    Unmounted,

    S3Denied,
    S3Refused,
    S3Unavailable,
    Archived,

    SourceMissing,
    Changed,
    Gone,
    Unreadable,
    Checksum,
    SourceDamaged,

    SpoolDamaged,
    CannotListen,
    EngineFailed,
    EngineOccupied,
    LinkDown,

    StoreMissing,
    StoreReplaced,
    WrongStore,
    WrongGroup,
    OtherCatalog,
    WrongVolume,
    Late,
    Obstructed,
    Missing,
    Corrupt,
    Receipt,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: Kind,
    pub code: Code,
    pub message: String,
}

impl Error {
    pub fn new(kind: Kind, code: Code, message: impl Into<String>) -> Self {
        Self {
            kind,
            code,
            message: message.into(),
        }
    }

    pub fn temporary(code: Code, message: impl Into<String>) -> Self {
        Self::new(Kind::Temporary, code, message)
    }

    pub fn permanent(code: Code, message: impl Into<String>) -> Self {
        Self::new(Kind::Permanent, code, message)
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::permanent(Code::BadRequest, message)
    }

    pub fn too_large(message: impl Into<String>) -> Self {
        Self::permanent(Code::TooLarge, message)
    }

    pub fn damaged(message: impl Into<String>) -> Self {
        Self::new(Kind::Damaged, Code::SpoolDamaged, message)
    }

    /// Classifies `cause`. `action` completes the sentence "cannot ...", and begins with "start"
    /// for a new thread or process.
    pub fn io(action: impl Display, cause: &io::Error) -> Self {
        use Kind::{Permanent, Temporary};
        let action = action.to_string();
        let (kind, code, advice) = match cause.kind() {
            _ if matches!(
                Errno::from_io_error(cause),
                Some(Errno::MFILE | Errno::NFILE)
            ) =>
            {
                (
                    Temporary,
                    Code::IoError,
                    "; raise the limit of open files (ulimit -n) for the agent's user",
                )
            }
            ErrorKind::OutOfMemory => (Temporary, Code::IoError, NO_MEMORY),
            // This is how Linux refuses a new thread or process.
            ErrorKind::WouldBlock if action.starts_with("start ") => {
                (Temporary, Code::IoError, NO_THREADS)
            }
            ErrorKind::QuotaExceeded => (Temporary, Code::DiskFull, NO_QUOTA),
            ErrorKind::PermissionDenied => {
                (Permanent, Code::Denied, "; give the agent's user access")
            }
            ErrorKind::ReadOnlyFilesystem => (Permanent, Code::ReadOnly, "; mount it for writing"),
            ErrorKind::StorageFull => (Temporary, Code::DiskFull, NO_SPACE),
            ErrorKind::IsADirectory => (Permanent, Code::IoError, "; move that folder away"),
            other => match lasting_advice(other) {
                Some(advice) => (Permanent, Code::IoError, advice),
                None => (Temporary, Code::IoError, advice_on_disk(cause)),
            },
        };
        Self::new(kind, code, format!("cannot {action}: {cause}{advice}"))
    }

    /// Corrects the advice if the disk of `path` has run out of inodes, for which Linux gives the
    /// same error as for space. Call it before anything is cleaned up.
    pub fn on_disk(mut self, path: &Path) -> Self {
        // XFS makes inodes from free space, so without space it reports none of either.
        let lacks_inodes = |disk: StatVfs| {
            disk.f_files > 0
                && disk.f_favail < FEW_INODES
                && disk.f_bavail.saturating_mul(disk.f_frsize) >= 1 << 20
        };
        if let Some(start) = self.message.strip_suffix(NO_SPACE)
            && path
                .ancestors()
                .find_map(|above| statvfs(above).ok())
                .is_some_and(lacks_inodes)
        {
            self.message = format!("{start}{NO_INODES}");
        }
        self
    }
}

/// Says what was being done when an I/O error happened, and classifies the error.
pub trait Context<T>: Sized {
    /// `action` completes the sentence "cannot ...".
    fn context<D: Display>(self, action: impl FnOnce() -> D) -> Result<T>;

    /// Reads "cannot `verb` `path`: ...".
    fn at(self, verb: &str, path: &Path) -> Result<T> {
        self.context(|| format!("{verb} {}", path.display()))
            .map_err(|error| error.on_disk(path))
    }
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context<D: Display>(self, action: impl FnOnce() -> D) -> Result<T> {
        // A reader or writer passes an error of ours on inside one of its own.
        self.map_err(|cause| {
            cause
                .into()
                .downcast()
                .unwrap_or_else(|cause| Error::io(action(), &cause))
        })
    }
}

/// None if trying again may help.
fn lasting_advice(kind: ErrorKind) -> Option<&'static str> {
    Some(match kind {
        ErrorKind::NotADirectory => "; move away the file that is where a folder should be",
        ErrorKind::InvalidFilename => "; use a shorter path",
        ErrorKind::FileTooLarge => {
            "; raise the limit on file size (ulimit -f) for the agent's user, or use a file \
             system that takes larger files"
        }
        ErrorKind::CrossesDevices => "; keep all of a store or a spool on one file system",
        ErrorKind::AddrNotAvailable => "; set bind to an address that this node has",
        ErrorKind::Unsupported => "; use a file system that supports this",
        ErrorKind::InvalidInput => "",
        _ => return None,
    })
}

fn advice_on_disk(cause: &io::Error) -> &'static str {
    match Errno::from_io_error(cause) {
        Some(Errno::IO | Errno::UCLEAN) => "; check the disk and the kernel's log (see `dmesg`)",
        Some(Errno::STALE) => "; if this repeats, mount the file system again",
        Some(Errno::NOLCK) => "; mount the file system with support for locks",
        Some(Errno::LOOP) => "; check the symlinks in that path",
        _ => "",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn advice_fits_the_action_and_the_cause() {
        let said = |action, errno: Errno| Error::io(action, &errno.into()).message;
        assert!(said("start a thread", Errno::AGAIN).contains("ulimit -u"));
        assert!(!said("read a file", Errno::AGAIN).contains("ulimit"));
        assert!(said("read a file", Errno::IO).contains("dmesg"));
        assert!(said("rename a file", Errno::XDEV).contains("one file system"));
    }
}
