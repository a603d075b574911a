//! Where the bytes go that are read from a store.

use std::fs::OpenOptions;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use crate::error::{Context, Result};
use crate::os::holes;
use crate::protocol::Call;
use crate::store::stored::Held;
use crate::volume::revision::Revision;

/// The most bytes that a sink is given at once.
pub const PORTION: usize = 1 << 20;

/// Takes bytes of a revision, with their place in it. An empty file comes as one empty chunk.
pub type Sink<'a> = &'a (dyn Fn(&Revision, u64, &[u8]) -> Result<()> + Sync);

/// A sink that writes each revision to `<into>/<id>`, and reports progress.
pub fn writer<'a>(
    into: &'a Path,
    held: &[Held],
    call: &'a Call,
) -> impl Fn(&Revision, u64, &[u8]) -> Result<()> + Sync + use<'a> {
    let advance = call.meter(held.iter().map(|held| held.file.size).sum());
    move |file, start, bytes| {
        let path = into.join(file.id.to_string());
        let mut options = OpenOptions::new();
        let opened = options.write(true).create(true).mode(0o600).open(&path);
        let written = opened.and_then(|opened| {
            // Zeros beyond the end stay a hole.
            match start >= opened.metadata()?.len() && holes::is_zero(bytes) {
                true => opened.set_len(start + bytes.len() as u64),
                false => opened.write_all_at(bytes, start),
            }
        });
        advance(bytes.len() as u64);
        written.at("write", &path)
    }
}
