//! A store's own account of itself, from which a lost catalog is rebuilt.

pub mod holdings;
pub mod presence;
pub mod rules_copy;

use serde_json::value::RawValue;

use crate::error::Result;
use crate::operations::Request;

pub fn dispatch(request: &Request) -> Result<Box<RawValue>> {
    match request.op {
        "records_rules" => request.to(rules_copy::read),
        "records_write_rules" => request.to(rules_copy::write),
        "records_holdings" => request.to(holdings::list),
        _ => request.unknown(),
    }
}
