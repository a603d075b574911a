//! Stores: permanent, verified copies. docs/internals/volume-format.md has their layout.

pub mod adopt;
pub mod backend;
pub mod damage;
pub mod identity;
pub mod layout;
pub mod owner;
pub mod publish;
pub mod read;
pub mod receipts;
pub mod retire;
pub mod reveal;
pub mod settings;
pub mod shots;
pub mod stored;
pub mod superseded;
