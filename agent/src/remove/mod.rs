//! The only operations that delete from a store. The caller has read the copies that remain.
//!
//! The store's records change first, so they never promise a file that is gone. After a kill,
//! the same call finishes the job.

pub mod copies;
pub mod folders;
pub mod superseded;
