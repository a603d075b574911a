//! The program that does shotrelay's file work on a node. docs/agent-protocol.md is its contract.

pub mod direct;
pub mod disk;
pub mod error;
pub mod lock;
pub mod paths;
pub mod protocol;
pub mod spool;
