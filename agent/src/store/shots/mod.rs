//! Shots that are an exact set of files below one folder, and appear all at once.

pub(crate) mod assembly;
mod exchange;
mod folders;
mod hide;
mod kept;
pub(crate) mod record;
pub(crate) mod records;
mod reveal;
pub(crate) mod survey;

pub(super) use self::hide::Hiding;
pub use self::reveal::reveal;
