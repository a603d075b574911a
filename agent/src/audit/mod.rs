//! Compares a store with what it should hold: by the catalog's word, or alone by its receipts.

pub mod files;
pub mod image;
pub mod list;
pub mod modes;
pub mod read;
pub mod reader;
pub mod receipt;
pub mod rewrite_receipt;
pub mod shots;
pub mod standalone;
pub mod superseded;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::error::{Code, Error, Result};
use crate::operations::Request;

pub use self::standalone::command::{Flags, check};

pub fn dispatch(request: &Request) -> Result<Box<RawValue>> {
    match request.op {
        "audit_list" => request.to(list::list),
        "audit_read" => request.to(read::read),
        "audit_shots" => request.to(shots::shots),
        "audit_modes" => request.to(modes::modes),
        "audit_receipt" => request.to(rewrite_receipt::receipt),
        "audit_alone" => request.to(standalone::serve),
        _ => request.unknown(),
    }
}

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
    blake3: Option<String>,
    /// Its own bytes are right, but the image around them isn't.
    intact: bool,
    /// Why it is unreadable.
    code: Option<Code>,
}

impl Damage {
    fn new(flaw: Flaw, reason: impl Into<String>) -> Self {
        Self {
            flaw,
            reason: reason.into(),
            blake3: None,
            intact: false,
            code: None,
        }
    }

    fn unreadable(error: Error) -> Self {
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

    fn missing() -> Self {
        Self::new(Flaw::Missing, "it is missing from the store")
    }

    fn corrupt(reason: impl Into<String>) -> Self {
        Self::new(Flaw::Corrupt, reason)
    }
}
