//! Connections: how they are made, authenticated and served.

mod batching;
mod connection;
mod decoder;
mod dialler;
mod identity;
mod listener;
pub mod socket;
mod wire;

pub use batching::nap;
#[cfg(test)]
pub use connection::Orders;
pub use connection::{Connection, Outbound};
pub use dialler::keep_dialled;
pub use identity::{Fingerprint, Identity, wire_name};
pub use listener::Listeners;
