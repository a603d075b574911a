//! Errors, sorted by what the caller should do about them.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::path::Path;

use serde::{Deserialize, Serialize};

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

    pub fn damaged(message: impl Into<String>) -> Self {
        Self::new(Kind::Damaged, Code::SpoolDamaged, message)
    }

    /// Classifies `cause`. `action` completes the sentence "cannot ...".
    pub fn io(action: impl Display, cause: &io::Error) -> Self {
        use Kind::{Permanent, Temporary};
        let (kind, code, advice) = match cause.kind() {
            ErrorKind::PermissionDenied => {
                (Permanent, Code::Denied, "; give the agent's user access")
            }
            ErrorKind::ReadOnlyFilesystem => (Permanent, Code::ReadOnly, "; mount it for writing"),
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
                (Temporary, Code::DiskFull, "; free some space there")
            }
            ErrorKind::NotADirectory
            | ErrorKind::IsADirectory
            | ErrorKind::InvalidFilename
            | ErrorKind::InvalidInput
            | ErrorKind::FileTooLarge
            | ErrorKind::CrossesDevices
            | ErrorKind::AddrNotAvailable
            | ErrorKind::Unsupported => (Permanent, Code::IoError, ""),
            _ => (Temporary, Code::IoError, ""),
        };
        Self::new(kind, code, format!("cannot {action}: {cause}{advice}"))
    }
}

/// Says what was being done when an I/O error happened, and classifies the error.
pub trait Context<T>: Sized {
    /// `action` completes the sentence "cannot ...".
    fn context<D: Display>(self, action: impl FnOnce() -> D) -> Result<T>;

    /// Reads "cannot `verb` `path`: ...".
    fn at(self, verb: &str, path: &Path) -> Result<T> {
        self.context(|| format!("{verb} {}", path.display()))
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
