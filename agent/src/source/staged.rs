//! The directory of staged files.
//!
//! They are never synced, because most are packed and removed before they reach the disk. After
//! a power cut they could have the right size and the wrong bytes, so a restart voids them.

use std::fs::{self, File};
use std::path::PathBuf;

use crate::disk;
use crate::error::{Context, Error, Result};
use crate::spool::Claim;
use crate::volume::manifest::{FileKind, Revision};

/// Makes the directory, or keeps the one that an earlier call left.
pub(super) fn make_staged(claim: &Claim) -> Result<()> {
    if restarted(claim) {
        disk::remove_tree(&claim.staged())?;
    }
    let stamp = stamp(claim);
    let (host, boot) = this_boot();
    disk::write_whole(
        &stamp.with_extension("part"),
        &stamp,
        &[host.as_bytes(), b"\n", &boot],
    )?;
    disk::make_private(&claim.staged())
}

/// Opens the directory to pack `files` from it.
pub fn open_staged(claim: &Claim, files: &[Revision]) -> Result<File> {
    let path = claim.staged();
    if files.iter().all(|file| file.kind == FileKind::Directory) {
        make_staged(claim)?;
    }
    match disk::if_found(File::open(&path)).at("open", &path)? {
        Some(directory) if !restarted(claim) => Ok(directory),
        _ => Err(Error::damaged(format!(
            "{} is missing, or was written before the node restarted; stage the volume again",
            path.display()
        ))),
    }
}

fn stamp(claim: &Claim) -> PathBuf {
    claim.directory().join("boot")
}

fn this_boot() -> (String, Vec<u8>) {
    let host = rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .into_owned();
    (
        host,
        fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default(),
    )
}

/// Whether this node staged the files in an earlier life. Another node that shares the spool
/// has a boot id of its own, which proves nothing.
fn restarted(claim: &Claim) -> bool {
    let (host, boot) = this_boot();
    let recorded = fs::read_to_string(stamp(claim)).unwrap_or_default();
    recorded
        .split_once('\n')
        .is_some_and(|then| then.0 == host && then.1.as_bytes() != boot)
}
