//! Volumes: the manifest, and the image around it.
//! docs/internals/volume-format.md has the format.

pub mod checksum;
pub mod entry;
pub mod erofs;
pub mod format;
pub mod hex_hash;
pub mod image;
pub mod input;
pub mod key;
pub mod manifest;
pub mod names;
pub mod revision;
pub mod seal;
