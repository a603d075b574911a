//! Volumes: the manifest, the image around it, and packing. docs/volume-format.md has the format.

pub(crate) mod checksum;
pub(crate) mod entry;
pub(crate) mod erofs;
pub mod image;
pub mod input;
pub mod manifest;
pub mod names;
mod pack;
pub mod pieces;
mod reading;
mod verify;

pub use pack::pack;
pub use reading::hash;
