//! The directory of staged files.
//!
//! They are never synced, because most are sent and removed before they reach the disk. After
//! a power cut they could have the right size and the wrong bytes, so they are discarded after a restart.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

use crate::error::{Code, Context, Error, Result};
use crate::os::disk;
use crate::protocol::Check;
use crate::spool::Claim;
use crate::spool::read_rate::Throttle;
use crate::spool::slot::STAGED;

/// Makes the directory, or keeps the one that an earlier call left.
pub fn make_staged(claim: &Claim) -> Result<()> {
    if restarted(claim.directory()) {
        disk::remove_tree(&claim.staged())?;
    }
    let stamp = stamp(claim.directory());
    let (host, boot) = this_boot();
    disk::write_whole(
        &stamp.with_extension("part"),
        &stamp,
        &[host.as_bytes(), b"\n", &boot],
    )?;
    disk::make_private(&claim.staged())
}

/// Opens the directory of a slot, to read from it.
pub fn open_staged(slot: &Path) -> Result<File> {
    let path = slot.join(STAGED);
    match disk::if_found(File::open(&path)).at("open", &path)? {
        Some(directory) if !restarted(slot) => Ok(directory),
        _ => Err(Error::damaged(format!(
            "{} is missing, or was written before the node restarted; stage the volume again",
            path.display()
        ))),
    }
}

/// Bytes of an object that the caller has fetched. Its pieces come in order.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Piece {
    start: u64,
    /// In base64.
    data: String,
}

impl Piece {
    /// The file appears at `path` once it has all of its `size` bytes.
    pub(super) fn add(
        &self,
        path: &Path,
        size: u64,
        throttle: &Throttle,
        check: Check,
    ) -> Result<()> {
        let data = BASE64_STANDARD.decode(&self.data).ok();
        let data = data.filter(|data| self.start.saturating_add(data.len() as u64) <= size);
        let data = data.ok_or_else(|| {
            Error::bad_request("bad arguments: a piece must be base64, and lie within its object")
        })?;
        throttle.take(data.len() as u64, check)?;

        let part = path.with_extension("part");
        if self.start == 0 {
            disk::remove_file(&part)?;
        }
        let opened = File::options().append(true).create(true).open(&part);
        let mut file = opened.at("open", &part)?;
        if file.metadata().at("examine", &part)?.len() != self.start {
            let message = format!("{} has lost a piece; stage it again", part.display());
            return Err(Error::temporary(Code::SpoolDamaged, message));
        }
        file.write_all(&data).at("write", &part)?;
        if self.start + data.len() as u64 == size {
            fs::rename(&part, path).at("rename", &part)?;
        }
        Ok(())
    }
}

fn stamp(slot: &Path) -> PathBuf {
    slot.join("boot")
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

/// Whether this node staged the files before its last restart. Another node that shares the spool
/// has a boot id of its own, which proves nothing.
fn restarted(slot: &Path) -> bool {
    let (host, boot) = this_boot();
    let recorded = fs::read_to_string(stamp(slot)).unwrap_or_default();
    recorded
        .split_once('\n')
        .is_some_and(|then| then.0 == host && then.1.as_bytes() != boot)
}
