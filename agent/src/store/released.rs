//! Removes a landing area without making its published files look touched.
//!
//! A file's ctime moves when its second name goes, and a rebuild would then read it. A small note
//! in the store says which ctimes come from that. If the note is lost, the files are read.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::backend::Time;
use super::layout::OWN;
use crate::error::{Context, Result};
use crate::os::disk;

const FOLDER: &str = "released";

#[derive(Serialize, Deserialize)]
pub struct Released {
    /// The latest ctime of a published file before the removal.
    before: Time,
    from: Time,
    to: Time,
}

impl Released {
    pub fn of(store: &Path, volume: &str) -> Option<Self> {
        let text = disk::read(&store.join(OWN).join(FOLDER).join(volume)).ok()??;
        serde_json::from_slice(&text).ok()
    }

    /// When a file with this ctime was last touched by anybody else, at the latest.
    pub fn touched(&self, ctime: Time) -> Time {
        match (self.from..=self.to).contains(&ctime) {
            true => self.before,
            false => ctime,
        }
    }
}

pub fn remove_area(area: &Path, volume: &str) -> Result<()> {
    let (Some(before), Some(own)) = (last_change(area), area.parent()) else {
        return disk::remove_tree(area);
    };
    // Both times are by the file system's own clock.
    let changed = |path: &Path| {
        path.metadata()
            .map(|found| ctime(&found))
            .at("examine", path)
    };
    let (folder, mark) = (own.join(FOLDER), area.join("releasing"));
    let from = fs::write(&mark, "").at("write", &mark);
    let from = from.and_then(|()| changed(&mark));
    disk::remove_tree(area)?;
    let (from, to, path) = (from?, changed(own)?, folder.join(volume));
    let text = serde_json::to_vec(&Released { before, from, to }).at("write", &path)?;
    disk::make_private(&folder)?;
    fs::write(&path, text).at("write", &path)
}

/// Of the files below `folder` that have another name too.
fn last_change(folder: &Path) -> Option<Time> {
    let entries = fs::read_dir(folder).ok()?.flatten();
    let times = entries.filter_map(|entry| match entry.metadata().ok()? {
        found if found.is_dir() => last_change(&entry.path()),
        found => (found.nlink() > 1).then(|| ctime(&found)),
    });
    times.max()
}

fn ctime(found: &Metadata) -> Time {
    (found.ctime(), found.ctime_nsec())
}
