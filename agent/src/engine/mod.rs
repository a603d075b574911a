//! The native engine, which moves volumes over links. docs/internals/engine.md is its manual.
//!
//! An operation goes from `ops`, in the agent, to the node's one engine `process`. There it joins
//! the `session` of its link, whose connections `net` provides and whose two ends are `send` and
//! `receive`.

mod args;
mod disk_probe;
mod frame;
mod load;
mod net;
mod ops;
mod process;
mod receive;
mod send;
mod session;

pub use disk_probe::disk_probe;
pub use ops::{open, rate, receive, send, stop, warm};
pub use process::run;
