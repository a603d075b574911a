//! Completes an image that has its files' data.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::path::Path;

use super::erofs;
use super::manifest::Manifest;
use super::revision::Revision;
use crate::error::{Context, Result};
use crate::os::direct_io::{self, BATCH, Buffer, round_up};
use crate::os::{disk, durable, holes};
use crate::protocol::Check;

/// Makes `part`, which was filled by `layout`, the image of `manifest` at `path`, durably.
pub fn seal(
    layout: &[Revision],
    (manifest, text): (&Manifest, &[u8]),
    (part, path): (&Path, &Path),
    check: Check,
) -> Result<()> {
    let image = direct_io::create(part).at("open", part)?;
    let kept = HashSet::<_>::from_iter(manifest.files.iter().map(|file| file.id));
    for file in layout.iter().filter(|file| !kept.contains(&file.id)) {
        erase(&image, file).at("write", part)?;
    }
    let (frame, mut buffer) = (erofs::frame(manifest, text), Buffer::new(BATCH));
    for (bytes, start) in [(&frame.head, 0), (&frame.tail, manifest.data_end())] {
        for (blocks, offset) in bytes.chunks(BATCH).zip((start..).step_by(BATCH)) {
            buffer[..blocks.len()].copy_from_slice(blocks);
            direct_io::write_at(&image, &buffer[..blocks.len()], offset).at("write", part)?;
        }
    }
    let size = manifest.data_end() + frame.tail.len() as u64;
    let synced = image.set_len(size).and_then(|()| image.sync_all());
    synced
        .and_then(|()| durable::close(image))
        .at("write", part)?;
    check()?;
    fs::rename(part, path).at("rename", part)?;
    path.ancestors().skip(1).take(2).try_for_each(disk::sync)
}

/// Zeroes the room of a file that was left out, since the manifest alone decides the image.
fn erase(image: &File, file: &Revision) -> io::Result<()> {
    let len = round_up(file.room());
    if len == 0 || holes::punch(image, file.offset, len) {
        return Ok(());
    }
    let zeros = Buffer::new(BATCH);
    (0..len).step_by(BATCH).try_for_each(|start| {
        let count = (len - start).min(BATCH as u64) as usize;
        direct_io::write_at(image, &zeros[..count], file.offset + start)
    })
}
