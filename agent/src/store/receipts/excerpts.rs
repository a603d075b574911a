//! Excerpts: the open part of a receipt that is closed because it also names closed files.
//!
//! An excerpt has a receipt's format, and is read in its place by whoever may not read that.

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::Access as Wish;

use super::receipt::Summary;
use crate::error::{Context, Result};
use crate::os::disk;
use crate::os::permissions::{Access, EVERYBODY, GROUP};
use crate::protocol::Check;
use crate::store::backend::OwnFile;
use crate::store::layout::{OWN, receipts_directory};
use crate::store::settings::Store;
use crate::volume::manifest::Manifest;

/// The fuller one first.
const AUDIENCES: [(&str, u32); 2] = [("group", GROUP), ("everybody", EVERYBODY)];

pub struct Excerpt {
    /// Below the store.
    pub path: String,
    pub access: Access,
    readers: u32,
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
            readers,
            text: None,
        };
        let repeats = readers == GROUP && files.len() == files_for(EVERYBODY).len();
        let (Some(first), Some(last)) = (files.first(), files.last()) else {
            return Ok(excerpt);
        };
        if files.len() < modes.len() && !repeats {
            let mut summary = summary.clone();
            (summary.first_key, summary.last_key) = (first.key.clone(), last.key.clone());
            let ids = HashSet::<_>::from_iter(files.iter().map(|file| file.id));
            summary.fates.moved.retain(|(id, _)| ids.contains(id));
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
    pub fn write(self, store: &Store, top: &Path, check: Check) -> Result<()> {
        let Self {
            path,
            access,
            readers,
            text,
        } = self;
        let Some(text) = text else {
            return disk::remove_file(&top.join(path));
        };
        let modes = vec![readers];
        store
            .backend
            .write_own(&OwnFile { path, text, modes }, access, check)
    }
}

/// For each file of the receipt at `receipt`, the bits of its mode that it has lost since.
///
/// A manifest has the modes of its time. Once the source has lost a file, only the receipt's
/// own mode and its excerpts tell that the file was closed there later.
pub fn closed_since(
    top: &Path,
    receipt: &str,
    manifest: &Manifest,
    access: Access,
) -> Result<Vec<u32>> {
    let (whole, name) = (
        top.join(receipt),
        receipt.rsplit('/').next().unwrap_or(receipt),
    );
    let of_all = whole.metadata().at("read", &whole)?.mode();
    let mut readers = HashMap::<u64, u32>::new();
    for (audience, mode) in AUDIENCES {
        let path = top.join(path(&manifest.source, audience, name));
        let text = disk::read(&path)?;
        let listed = text
            .as_ref()
            .and_then(|text| text.splitn(2, |&byte| byte == b'\n').nth(1));
        // A damaged excerpt opens nothing.
        let part = listed.and_then(|listed| Manifest::parse(listed).ok());
        for file in part.into_iter().flat_map(|part| part.files) {
            *readers.entry(file.id).or_default() |= mode;
        }
    }
    let lost = manifest.files.iter().map(|file| {
        let now = of_all | readers.get(&file.id).unwrap_or(&0);
        (access.of(file.mode).file_mode() & !now & 0o044) / 4 * 7
    });
    Ok(lost.collect())
}

/// The path of the receipt with this name, or of as much of it as this user may read.
pub fn readable(store: &Store, source: &str, name: &str) -> Option<String> {
    let whole = format!("{}{name}", receipts_directory(source));
    let (Some(top), true) = (store.directory(), store.backend.is_closed(whole.as_ref())) else {
        return Some(whole);
    };
    paths(source, name).find(|path| rustix::fs::access(top.join(path), Wish::READ_OK).is_ok())
}
