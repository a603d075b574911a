//! The version of the stored format, and the refusal of a later one.

use std::fmt::Display;

use serde::Deserialize;

use crate::error::{Code, Error, Kind, Result};

pub const FORMAT: u32 = 1;
/// Of a manifest with borrowed files, and of its image and receipt.
pub const BORROWING: u32 = 2;

/// What a JSON object says its format is, whatever else it has.
pub fn format_of(object: &[u8]) -> Option<u32> {
    #[derive(Deserialize)]
    struct Versioned {
        format: u32,
    }
    let found = serde_json::from_slice::<Versioned>(object).ok();
    found.map(|found| found.format)
}

/// Refuses a JSON object that a later version wrote. `what` names it.
pub fn check_format(object: &[u8], what: impl Display) -> Result<()> {
    check_format_up_to(FORMAT, object, what)
}

pub fn check_format_up_to(latest: u32, object: &[u8], what: impl Display) -> Result<()> {
    match format_of(object) {
        Some(format) if format > latest => Err(Error::new(
            Kind::OtherFormat,
            Code::LaterFormat,
            format!(
                "{what} has format {format}, and this agent reads format {latest}; upgrade \
                 shotrelay, and the agent at this site"
            ),
        )),
        _ => Ok(()),
    }
}
