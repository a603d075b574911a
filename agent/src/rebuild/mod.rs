//! A store's own records, from which a lost catalog is rebuilt.

pub mod amend;
pub mod holdings;
pub mod presence;
pub mod rules_copy;
