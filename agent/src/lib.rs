//! The program that does shotrelay's file work on a node. docs/agent-protocol.md is its contract.

pub mod access;
pub mod audit;
pub mod beneath;
pub mod child;
pub mod direct;
pub mod disk;
pub mod engine;
pub mod error;
pub mod get;
pub mod key;
pub mod lock;
pub mod mounts;
pub mod parallel;
pub mod paths;
pub mod protocol;
pub mod rate;
pub mod records;
pub mod s5cmd;
pub mod scratch;
pub mod site;
pub mod source;
pub mod spool;
pub mod store;
pub mod volume;
