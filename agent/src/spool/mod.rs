//! The spool: a directory for each volume, with one holder at a time.

pub mod command_engine;
pub mod mount;
pub mod read_rate;
pub mod slot;

pub use self::mount::make;
pub use self::slot::{Claim, IMAGE, PART, Slot};
