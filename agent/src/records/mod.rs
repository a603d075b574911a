//! A store's own account of itself, from which a lost catalog is rebuilt.

use serde_json::value::RawValue;

use crate::error::Result;
use crate::protocol::Request;

pub fn dispatch(request: &Request) -> Result<Box<RawValue>> {
    request.unknown()
}
