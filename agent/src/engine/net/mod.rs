//! Connections: how they are made, authenticated and served.

mod connection;
mod dialler;
mod identity;
mod listener;
pub mod socket;
mod wire;

pub use connection::{Connection, Outbound};
pub use dialler::keep_dialled;
pub use identity::{Fingerprint, Identity};
pub use listener::Listeners;
