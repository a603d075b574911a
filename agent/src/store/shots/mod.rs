//! Shots that are an exact set of files below one folder, and appear all at once.

pub mod assembly;
pub mod difference;
pub mod member;
pub mod record;
pub mod records;
