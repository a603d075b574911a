//! Files, locks, threads and child processes: what the agent needs from Linux.

pub mod beneath;
pub mod child;
pub mod direct_io;
pub mod disk;
pub mod durable;
pub mod holes;
pub mod lock;
pub mod memory;
pub mod names;
pub mod parallel;
pub mod permissions;
pub mod scratch;
pub mod stat;
pub mod uncached;
