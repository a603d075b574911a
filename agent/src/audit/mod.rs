//! Compares a store with what it should hold.

use serde_json::value::RawValue;

use crate::error::Result;
use crate::protocol::Request;

pub fn dispatch(request: &Request) -> Result<Box<RawValue>> {
    request.unknown()
}
