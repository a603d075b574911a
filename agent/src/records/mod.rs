//! A store's own account of itself, from which a lost catalog is rebuilt.

mod holdings;
mod presence;
mod rules;

use serde_json::value::RawValue;

use crate::error::Result;
use crate::protocol::Request;

pub fn dispatch(request: &Request) -> Result<Box<RawValue>> {
    match request.op {
        "records_rules" => request.to(rules::read),
        "records_write_rules" => request.to(rules::write),
        "records_holdings" => request.to(holdings::list),
        _ => request.unknown(),
    }
}
