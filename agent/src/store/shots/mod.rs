//! Shots that are an exact set of files below one folder, and appear all at once.

pub(crate) mod record;
pub(crate) mod records;
