//! Checks of a site: its directories, its programs, and what its nodes share.

pub mod prepare;
pub mod release;
pub mod shared_mounts;
pub mod trial;
