//! `retire`: moves folders that have left the source to `superseded/`, so that the files or links
//! which took their places there can have their names here too.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;

use rustix::fs::syncfs;
use serde::Deserialize;

use super::layout::{OWN, receipts_directory, shots_directory};
use super::receipts::receipt::Summary;
use super::receipts::{Receipts, excerpts};
use super::settings::Store;
use super::shots::record::Record;
use super::shots::records::Records;
use super::superseded::Superseded;
use crate::error::{Context, Error, Result};
use crate::os::beneath::{self, Beneath};
use crate::os::scratch::Scratch;
use crate::os::stat::{FileKind, kind_of};
use crate::os::{disk, durable};
use crate::protocol::paths::Name;
use crate::protocol::{Call, Done};
use crate::volume::key::Key;
use crate::volume::names;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    store: Store,
    source: Name,
    /// The one that is about to take the names.
    volume: Name,
    /// Each ends in `/`.
    folders: Vec<Key>,
}

pub fn retire(args: Args, call: &Call) -> Result<Done> {
    let (store, source, check) = (&args.store, &*args.source, &|| call.check());
    let Some(top) = store.directory() else {
        let message = "bad arguments for retire: in S3 a file and a folder can share a name";
        return Err(Error::bad_request(message));
    };
    let receipts = Receipts::lock(store, source, check, call)?;
    let (opened, work) = (disk::open(top)?, Scratch::new(&top.join(OWN), call)?);
    // First, so that no reader of the receipts looks for what has moved.
    mark_as_failed(&args, &receipts, top, &work.path().join("receipt"))?;

    let shown = beneath::enter(&opened, source.as_bytes(), None);
    let shown = shown.at("open the directory", &top.join(source))?;
    let (scratch, by) = (
        disk::open(work.path())?,
        format!("{source}/{}", args.volume),
    );
    let mut superseded = Superseded::below(&opened, &scratch, &by, store.access(call)?, check);
    let records = Records::list(store, source, check)?;
    let is_below = |record: Record| Ok(args.folders.iter().any(|f| record.folder.starts_with(f)));
    for (name, below) in records.names().zip(records.read(|_| true, is_below)?) {
        let (name, mut from) = (name.text(), Beneath::new(&opened));
        let path = format!("{}{name}", shots_directory(source));
        if below == Ok(true) {
            let moved = superseded.take("records", &mut from, path.as_bytes(), name.as_bytes());
            moved.at("supersede", &top.join(path))?;
        }
    }
    for folder in &args.folders {
        let (mut shown, path) = (Beneath::new(&shown), names::folder_path(folder));
        let moved = shown
            .stat(&path)
            .map_err(io::Error::from)
            .and_then(|found| match found.as_ref().and_then(kind_of) {
                Some(FileKind::Directory) => superseded.take("replaced", &mut shown, &path, &path),
                _ => Ok(()),
            });
        let freed = moved.and_then(|()| give_name_back(&mut shown, folder, &path));
        freed.context(|| format!("supersede {folder:?}"))?;
    }
    syncfs(&opened).at("sync", top).map(|()| Done {})
}

/// An older file may have given way to the folder. At its own path, publish supersedes it.
fn give_name_back(shown: &mut Beneath, folder: &Key, path: &[u8]) -> io::Result<()> {
    let key = Key(folder.strip_suffix(b"/").unwrap_or(folder).into());
    let clash = names::clash_path(&key);
    match shown.stat(path)?.is_none() && shown.stat(&clash)?.is_some() {
        true => shown.rename(&clash, &mut shown.twin(), path),
        false => Ok(()),
    }
}

/// Lists all below the folders as failed, which is how a receipt says that the store lacks it.
fn mark_as_failed(args: &Args, receipts: &Receipts, top: &Path, draft: &Path) -> Result<()> {
    let retired = receipts.read(
        |_| true,
        |name, receipt| {
            let (first, last) = (&receipt.summary.first_key, &receipt.summary.last_key);
            let meets =
                |folder: &&Key| *folder <= last && (*folder >= first || first.starts_with(folder));
            let folders = Vec::from_iter(args.folders.iter().filter(meets));
            let mut files = match folders.is_empty() {
                true => Vec::new(),
                false => receipt.held()?.files,
            };
            files.retain(|file| folders.iter().any(|folder| file.key.starts_with(folder)));
            Ok((
                name.text.clone(),
                Vec::from_iter(files.iter().map(|file| file.id)),
            ))
        },
    )?;
    // A damaged receipt is written again from the catalog, which knows.
    for (name, ids) in retired
        .into_iter()
        .flatten()
        .filter(|(_, ids)| !ids.is_empty())
    {
        let whole = format!("{}{name}", receipts_directory(&args.source));
        for path in excerpts::paths(&args.source, &name).chain([whole]) {
            let path = top.join(path);
            disk::if_found(add_failed(&path, &ids, draft)).at("rewrite", &path)?;
        }
    }
    Ok(())
}

/// All else stays as it is, and so do the receipt's readers and its time.
fn add_failed(path: &Path, ids: &[u64], draft: &Path) -> io::Result<()> {
    let (old, text) = (fs::metadata(path)?, fs::read(path)?);
    let end = text.iter().position(|&byte| byte == b'\n').unwrap_or(0);
    let mut summary: Summary = serde_json::from_slice(&text[..end])?;
    let failed = &mut summary.fates.failed;
    failed.extend(ids);
    failed.sort_unstable();
    failed.dedup();
    let mut new = File::create(draft)?;
    new.write_all(&[&serde_json::to_vec(&summary)?, &text[end..]].concat())?;
    fchown(&new, None, Some(old.gid()))?;
    new.set_permissions(old.permissions())?;
    new.set_modified(old.modified()?)?;
    new.sync_all()?;
    durable::close(new)?;
    fs::rename(draft, path)?;
    File::open(path.parent().unwrap_or(path))?.sync_all()
}
