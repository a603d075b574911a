//! A volume on its way. Packing, sending, receiving and unpacking all move the same chunks.
//!
//! The `layout` says where each file belongs, and the `cut` divides that into chunks. A `reader`
//! takes chunks from the files or from a `draft`, and a draft takes them onto a disk. Each chunk is
//! hashed once at each site, and the `journal` keeps those hashes. A `pass` does this within a node.
//! Between nodes the engine does it, from an `outlet` to an `inlet`. What a shot sends before it is
//! complete waits in `ahead`.

pub mod ahead;
pub mod buffer;
pub mod chunk;
pub mod cut;
pub mod draft;
pub mod inlet;
pub mod journal;
pub mod layout;
pub mod outlet;
pub mod pass;
pub mod reader;
pub mod tree;
pub mod verify;
