//! The program that does shotrelay's file work on a node.
//! docs/internals/agent-protocol.md is its contract.

mod audit;
mod engine;
mod error;
mod operations;
mod os;
mod pack;
mod protocol;
mod rebuild;
mod remove;
mod renumber;
mod restore;
mod s3;
mod site;
mod source;
mod spool;
mod store;
mod transit;
mod volume;

// Only what `main` needs is public, so that the compiler finds dead code.
pub use self::audit::{Flags, check};
pub use self::engine::run as run_engine;
pub use self::os::child::guard;
pub use crate::os::names::load_no_modules;

/// Answers calls on stdin and stdout until the caller is gone.
pub fn serve() -> error::Result<()> {
    protocol::serve(operations::dispatch)
}
