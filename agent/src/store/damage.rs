//! What can be wrong with one file in a store, and which errors concern only that file.

use std::io;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::error::{Code, Error, Outcome, Result};
use crate::volume::revision::Revision;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Flaw {
    Missing,
    Corrupt,
    Unknown,
    Receipt,
    /// The store won't give it, which says nothing about its bytes.
    Unreadable,
    /// A revision that was replaced is no longer kept.
    Superseded,
}

/// What is wrong with one copy.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Damage {
    pub flaw: Flaw,
    pub reason: String,
    /// Of what is there in its place.
    pub blake3: Option<String>,
    /// Its own bytes are right, but the image around them isn't.
    pub intact: bool,
    /// Why it is unreadable, or that only the source's checksum shows it to be corrupt.
    pub code: Option<Code>,
}

impl Damage {
    pub fn new(flaw: Flaw, reason: impl Into<String>) -> Self {
        Self {
            flaw,
            reason: reason.into(),
            blake3: None,
            intact: false,
            code: None,
        }
    }

    pub fn unreadable(error: Error) -> Self {
        Self {
            code: Some(error.code),
            ..Self::new(Flaw::Unreadable, error.message)
        }
    }

    /// Its reason. What is only unreadable is not known to be damaged, and gives an error.
    pub fn proven(&self) -> Result<String> {
        match self.code {
            Some(code) => Err(Error::permanent(code, &self.reason)),
            None => Ok(self.reason.clone()),
        }
    }

    pub fn missing() -> Self {
        Self::new(Flaw::Missing, "it is missing from the store")
    }

    pub fn corrupt(reason: impl Into<String>) -> Self {
        Self::new(Flaw::Corrupt, reason)
    }
}

pub const DAMAGED: &str = "the store's copy is damaged: its BLAKE3 hash isn't the receipt's";

/// Tells an error that affects only this file from one that would hit any, such as a full disk.
pub fn for_one<T>(file: &Revision, attempt: io::Result<T>) -> Result<Outcome<T>> {
    let error = match attempt {
        Ok(value) => return Ok(Ok(value)),
        Err(error) => match error.downcast::<Error>() {
            // The call was cancelled or fenced in the middle of this file.
            Ok(stop) => return Err(stop),
            Err(error) => error,
        },
    };
    match Errno::from_io_error(&error) {
        Some(
            Errno::NAMETOOLONG
            | Errno::ILSEQ
            | Errno::INVAL
            | Errno::FBIG
            | Errno::ACCESS
            | Errno::PERM
            | Errno::OPNOTSUPP
            | Errno::EXIST
            | Errno::ISDIR,
        ) => Ok(Err(Error::io("put it into the store", &error))),
        Some(Errno::NOTDIR) => Ok(Err(obstructed())),
        _ => Err(Error::io(
            format!("put {:?} into the store", file.key),
            &error,
        )),
    }
}

pub fn obstructed() -> Error {
    Error::permanent(
        Code::Obstructed,
        "a link or file that shotrelay didn't make is in the place of one of its folders in the \
         store, and links are never followed there; put the folder back, or move the whole store",
    )
}
