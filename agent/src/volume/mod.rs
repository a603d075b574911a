//! Volumes: the manifest, the image around it, and packing. docs/volume-format.md has the format.

mod erofs;
pub mod image;
mod input;
pub mod manifest;
pub mod names;
mod pack;
pub mod pieces;

pub use pack::pack;
