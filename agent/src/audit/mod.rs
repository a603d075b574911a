//! Compares a store with what it should hold: according to the catalog, or to its own receipts.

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

pub use self::standalone::command::{Flags, check};
