//! Compares a store with what it should hold: by the catalog's word, or alone by its receipts.

mod alone;
pub(crate) mod files;
pub(crate) mod image;
mod list;
mod mend;
mod read;
pub(crate) mod receipt;
pub(crate) mod shelf;
mod shots;
mod uncached;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

pub use self::alone::command::{Flags, check};
use crate::error::Result;
use crate::protocol::Request;

pub fn dispatch(request: &Request) -> Result<Box<RawValue>> {
    match request.op {
        "audit_list" => request.to(list::list),
        "audit_read" => request.to(read::read),
        "audit_shots" => request.to(shots::shots),
        "audit_receipt" => request.to(mend::receipt),
        "audit_alone" => request.to(alone::serve),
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
}

impl Damage {
    fn new(flaw: Flaw, reason: impl Into<String>) -> Self {
        Self {
            flaw,
            reason: reason.into(),
            blake3: None,
            intact: false,
        }
    }

    fn missing() -> Self {
        Self::new(Flaw::Missing, "it is missing from the store")
    }

    fn corrupt(reason: impl Into<String>) -> Self {
        Self::new(Flaw::Corrupt, reason)
    }
}
