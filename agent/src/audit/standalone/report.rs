//! What the check reports.

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::store::damage::Flaw;
use crate::volume::key::Key;

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Report {
    Finding(Finding),
    /// Of a list for `b3sum --check`, without its newline.
    Line(String),
    /// A path that the list can't have, and why.
    Unlisted(Key, String),
}

#[derive(Serialize, Deserialize)]
pub struct Finding {
    pub flaw: Flaw,
    pub source: Option<String>,
    /// A key. For an unknown file or a receipt, its path below the store.
    pub name: Key,
    pub reason: String,
}

impl Finding {
    pub fn unknown(source: Option<&str>, name: Key) -> Self {
        Self {
            flaw: Flaw::Unknown,
            source: source.map(Into::into),
            name,
            reason: "no receipt names it".into(),
        }
    }
}

#[derive(Default, Serialize)]
pub struct Totals {
    pub files: u64,
    pub bytes: u64,
}

pub type Reporter<'a> = &'a mut dyn FnMut(Report) -> Result<()>;
