//! The spool: a directory for each volume, with one holder at a time.

pub mod mount;
mod release;
mod slot;
pub mod tool;

pub use mount::make;
pub use release::release;
pub use slot::{Claim, IMAGE, PART, Slot};
