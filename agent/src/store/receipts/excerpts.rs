//! Excerpts: the open part of a receipt that is closed because it also names closed files.
//!
//! An excerpt has a receipt's format, and is read in its place by whoever may not read that.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::Access as Wish;
use rustix::io::Errno;
use rustix::process::geteuid;

use super::receipt::Summary;
use crate::error::{Context, Result};
use crate::os::disk;
use crate::os::permissions::{Access, EVERYBODY, GROUP};
use crate::store::settings::{Place, Store};
use crate::store::{OWN, receipts_directory, write_own};
use crate::volume::manifest::Manifest;

/// The fuller one first.
const AUDIENCES: [(&str, u32); 2] = [("group", GROUP), ("everybody", EVERYBODY)];

pub struct Excerpt {
    /// Below the store.
    pub path: String,
    pub access: Access,
    /// None if these readers need none.
    pub text: Option<Vec<u8>>,
}

fn path(source: &str, audience: &str, receipt: &str) -> String {
    format!("{OWN}/excerpts/{source}/{audience}/{receipt}")
}

/// Of those that a receipt may have.
pub fn paths(source: &str, receipt: &str) -> impl Iterator<Item = String> {
    AUDIENCES
        .iter()
        .map(move |(who, _)| path(source, who, receipt))
}

/// `modes` has the mode at the source of each of the manifest's files.
pub fn of(
    name: &str,
    (summary, manifest): (&Summary, &Manifest),
    modes: &[u32],
    access: Access,
) -> Result<Vec<Excerpt>> {
    let files_for = |readers: u32| {
        let open = |&(_, &mode): &(_, &u32)| readers & 0o044 & !access.of(mode).file_mode() == 0;
        Vec::from_iter(
            manifest
                .files
                .iter()
                .zip(modes)
                .filter(open)
                .map(|(file, _)| file),
        )
    };
    let excerpts = AUDIENCES.iter().map(|&(audience, readers)| {
        let files = files_for(readers);
        let mut excerpt = Excerpt {
            path: path(&manifest.source, audience, name),
            access: access.of(readers),
            text: None,
        };
        let repeats = readers == GROUP && files.len() == files_for(EVERYBODY).len();
        let (Some(first), Some(last)) = (files.first(), files.last()) else {
            return Ok(excerpt);
        };
        if files.len() < modes.len() && !repeats {
            let mut summary = summary.clone();
            (summary.first_key, summary.last_key) = (first.key.clone(), last.key.clone());
            let mut part = manifest.clone();
            part.files = files.into_iter().cloned().collect();
            let text = part.to_bytes()?;
            summary.manifest_hash = blake3::hash(&text);
            let line = serde_json::to_vec(&summary).context(|| "write an excerpt")?;
            excerpt.text = Some([&line, &b"\n"[..], &text].concat());
        }
        Ok(excerpt)
    });
    excerpts.collect()
}

impl Excerpt {
    pub fn write(&self, top: &Path) -> Result<()> {
        match &self.text {
            Some(text) => write_own(top, &self.path, &[text], (self.access, self.access)),
            None => disk::remove_file(&top.join(&self.path)),
        }
    }
}

/// The path of the receipt with this name, or of as much of it as this user may read.
pub fn readable(store: &Store, source: &str, name: &str) -> Option<String> {
    let whole = format!("{}{name}", receipts_directory(source));
    let (Place::Directory(top), true) = (&store.place, store.is_closed(&whole)) else {
        return Some(whole);
    };
    paths(source, name).find(|path| rustix::fs::access(top.join(path), Wish::READ_OK).is_ok())
}

impl Store {
    /// Whether this user only reads the store, and may not read this path in it. For its owner,
    /// and in the catalog's work, what can't be read is a fault.
    pub fn is_closed(&self, path: impl AsRef<Path>) -> bool {
        let Place::Directory(top) = &self.place else {
            return false;
        };
        let anothers = |own: std::fs::Metadata| own.uid() != geteuid().as_raw();
        self.id.is_none()
            && rustix::fs::access(top.join(path), Wish::READ_OK) == Err(Errno::ACCESS)
            && top.join(OWN).metadata().is_ok_and(anothers)
    }
}
