//! Errors, sorted by what the caller should do about them.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::path::Path;

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// Trying again may work.
    Passing,
    /// A person must mend something at the site.
    Permanent,
    /// Permanent too, but never to be taken for damage and passed over or mended.
    #[serde(rename(serialize = "permanent"))]
    OtherFormat,
    /// This volume's image or staged files are missing or wrong.
    Damaged,
    /// Another holder has taken the volume over.
    Fenced,
    /// The caller asked.
    Cancelled,
}

#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: Kind,
    pub message: String,
}

impl Error {
    pub fn new(kind: Kind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
        }
    }

    pub fn passing(message: impl Into<String>) -> Self {
        Self::new(Kind::Passing, message)
    }

    pub fn permanent(message: impl Into<String>) -> Self {
        Self::new(Kind::Permanent, message)
    }

    pub fn damaged(message: impl Into<String>) -> Self {
        Self::new(Kind::Damaged, message)
    }

    /// Classifies `cause`. `action` completes the sentence "cannot ...".
    pub fn io(action: impl Display, cause: &io::Error) -> Self {
        let (kind, mend) = match cause.kind() {
            ErrorKind::PermissionDenied => (Kind::Permanent, "; give the agent's user access"),
            ErrorKind::ReadOnlyFilesystem => (Kind::Permanent, "; mount it for writing"),
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
                (Kind::Passing, "; free some space there")
            }
            ErrorKind::NotADirectory
            | ErrorKind::IsADirectory
            | ErrorKind::InvalidFilename
            | ErrorKind::InvalidInput
            | ErrorKind::FileTooLarge
            | ErrorKind::CrossesDevices
            | ErrorKind::AddrNotAvailable
            | ErrorKind::Unsupported => (Kind::Permanent, ""),
            _ => (Kind::Passing, ""),
        };
        Self::new(kind, format!("cannot {action}: {cause}{mend}"))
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
