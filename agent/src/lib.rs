//! The program that does shotrelay's file work on a node. docs/agent-protocol.md is its contract.

mod access;
mod audit;
mod beneath;
mod child;
mod direct;
mod disk;
mod durable;
mod engine;
mod error;
mod get;
mod key;
mod lock;
mod mounts;
mod parallel;
mod paths;
mod protocol;
mod rate;
mod records;
mod s5cmd;
mod scratch;
mod site;
mod source;
mod spool;
mod store;
mod volume;

// Only what `main` needs is public, so that the compiler finds dead code.
pub use audit::{Flags, check};
pub use child::guard;
pub use engine::run as run_engine;
pub use protocol::serve;
