//! `adopt`: writes a receipt for copies that came into a store by other means.

use std::fs::File;
use std::io;
use std::path::Path;

use blake3::{Hash, Hasher};
use rustix::fs::{OFlags, Stat, fstat, readlinkat, syncfs};
use serde::{Deserialize, Serialize};

use super::publish::context::Escaped;
use super::receipts::Receipts;
use super::receipts::receipt::Fates;
use super::settings::{Format, Store};
use super::stored::stored_path;
use crate::error::{Code, Context, Error, Result};
use crate::os::beneath::{self, Beneath};
use crate::os::direct_io::BATCH;
use crate::os::direct_io::{self, Buffer};
use crate::os::permissions::Access;
use crate::os::stat::{FileKind, kind_of, token};
use crate::os::{disk, durable, parallel};
use crate::protocol::paths::Name;
use crate::protocol::{Call, Failed};
use crate::volume::checksum::{Checking, Evidence};
use crate::volume::entry::Entry;
use crate::volume::format::FORMAT;
use crate::volume::key::Key;
use crate::volume::manifest::{self, Manifest};
use crate::volume::revision::Revision;

const CHANGED: &str = "it changed while it was read; adopt it again when nothing writes to it";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    store: Store,
    source: Name,
    source_url: String,
    campaign: Option<Key>,
    volume: Name,
    dry_run: bool,
    files: Vec<Entry>,
}

#[derive(Default, Serialize)]
pub struct Adopted {
    manifest_hash: String,
    adopted: Vec<(u64, String, Evidence)>,
    mismatched: Vec<Failed>,
    missing: Vec<u64>,
    escaped: Vec<Escaped>,
}

/// A copy that matches.
struct Match {
    hash: Hash,
    evidence: Evidence,
    path: Vec<u8>,
    /// Of the copy, as it was read.
    token: String,
}

/// Takes a copy's bytes in order, and compares them with the best that is known of the source's.
struct Verifier<'a> {
    expected: Option<Hash>,
    hasher: Hasher,
    checking: Option<Checking<'a>>,
}

impl<'a> Verifier<'a> {
    fn new(entry: &'a Entry) -> Self {
        let checksum = entry.checksum.as_ref().filter(|_| entry.blake3.is_none());
        Self {
            expected: entry.blake3,
            hasher: Hasher::new(),
            checking: checksum.map(Checking::new),
        }
    }

    fn update(&mut self, bytes: &[u8]) {
        self.hasher.update(bytes);
        self.checking.iter_mut().for_each(|sum| sum.update(bytes));
    }

    /// The copy's size has been compared already.
    fn verdict(self) -> Result<(Hash, Evidence), String> {
        let hash = self.hasher.finalize();
        let evidence = match (self.expected, self.checking) {
            (Some(expected), _) if hash != expected => {
                return Err(format!(
                    "its BLAKE3 hash is {hash}, but the source's is {expected}"
                ));
            }
            (Some(_), _) => Some(Evidence::Blake3),
            // There is only one way to have no bytes.
            _ if self.hasher.count() == 0 => Some(Evidence::Blake3),
            (None, checking) => checking.map(Checking::verdict).transpose()?.flatten(),
        };
        Ok((hash, evidence.unwrap_or(Evidence::Size)))
    }
}

pub fn adopt(mut args: Args, call: &Call) -> Result<Adopted> {
    let (store, check) = (&args.store, &|| call.check());
    let top = check_store(store, args.dry_run, call)?;
    let access = store.access(call)?;
    args.files.sort_by(|a, b| a.file.key.cmp(&b.file.key));
    let mut manifest = Manifest {
        format: FORMAT,
        volume: args.volume,
        source: args.source,
        source_url: args.source_url,
        campaign: args.campaign,
        files: args.files.iter().map(|entry| entry.file.clone()).collect(),
    };
    manifest.check_limits()?;

    let shown =
        File::open(top).and_then(|top| Ok(beneath::enter(top, manifest.source.as_bytes(), None)?));
    let shown = disk::if_found(shown).at("open the directory", &top.join(&manifest.source))?;
    let mut findings: Vec<_> = args.files.iter().map(|_| None).collect();
    let mut receipts = None;
    if let Some(shown) = shown.map(File::from) {
        findings = examine_all(&shown, &args.files, call)?;
        if !args.dry_run {
            syncfs(disk::open(top)?).at("sync", top)?;
            let highest = manifest.files.iter().map(|file| file.sequence).max();
            store.reach(&manifest.source, highest, call)?;
            receipts = Some(Receipts::lock(store, &manifest.source, check, call)?);
            recheck(&shown, &mut findings, call)?;
            close_mismatched(&shown, &args.files, &findings, access);
        }
    }

    let (mut result, mut fates) = (Adopted::default(), Fates::default());
    for (file, finding) in std::mem::take(&mut manifest.files)
        .into_iter()
        .zip(findings)
    {
        let id = file.id;
        match finding {
            None => result.missing.push(id),
            Some(Err(reason)) => result
                .mismatched
                .push(Failed::new(id, Code::Corrupt, reason)),
            Some(Ok(found)) => {
                result
                    .adopted
                    .push((id, found.hash.to_string(), found.evidence));
                fates.adopted.push((id, found.evidence));
                if file.kind != FileKind::Directory && *file.key != found.path {
                    let (key, path) = (file.key.clone(), Key(found.path));
                    result.escaped.push(Escaped { key, path });
                }
                let blake3 = found.hash;
                manifest.files.push(Revision { blake3, ..file });
            }
        }
    }
    manifest::lay_out(&mut manifest.files)?;
    let text = manifest.to_bytes()?;
    result.manifest_hash = blake3::hash(&text).to_string();
    if let Some(receipts) = receipts.filter(|_| !manifest.files.is_empty()) {
        receipts.write((&manifest, &text), Format::Files, fates, access)?;
    }
    Ok(result)
}

/// They get no receipt, so nothing else would close them before their folder is opened.
fn close_mismatched(shown: &File, entries: &[Entry], findings: &Findings, access: Access) {
    let mut shown = Beneath::new(shown);
    for (Entry { file, .. }, finding) in entries.iter().zip(findings) {
        if file.kind == FileKind::File
            && matches!(finding, Some(Err(_)))
            && let Ok(path) = stored_path(&mut shown, file)
            && let Some(opened) = shown.open_plain(&path)
        {
            // It is reported as a mismatch in any case.
            let _ = access.of(file.mode).close(&opened);
        }
    }
}

fn check_store<'s>(store: &'s Store, dry_run: bool, call: &Call) -> Result<&'s Path> {
    let identity = match dry_run {
        true => store.identity(call)?,
        false => Some(store.known(call)?),
    };
    let format = identity.map(|found| found.store_format).or(store.format);
    match (store.directory(), format.unwrap_or_default()) {
        (Some(top), Format::Files) => Ok(top),
        _ => Err(Error::bad_request(format!(
            "only a directory of plain files can be adopted, and {store} is not one; use a backfill"
        ))),
    }
}

/// For each entry, None if the store has nothing at its path.
type Findings = Vec<Option<Result<Match, String>>>;

fn examine_all(shown: &File, entries: &[Entry], call: &Call) -> Result<Findings> {
    let meter = call.meter(entries.iter().map(|entry| entry.file.size).sum());
    let advance = |bytes| {
        meter(bytes);
        call.check()
    };
    let start = || (Beneath::new(shown), Buffer::new(BATCH));
    parallel::map(entries, start, |(shown, buffer), entry| {
        let mut left = entry.file.size;
        let finding = examine(shown, entry, buffer, |bytes| {
            left = left.saturating_sub(bytes);
            advance(bytes).map_err(io::Error::other)
        });
        advance(left)?;
        Ok(finding.unwrap_or_else(|error| Some(Err(Error::io("read it", &error).message))))
    })
}

fn examine(
    shown: &mut Beneath,
    entry: &Entry,
    buffer: &mut [u8],
    mut advance: impl FnMut(u64) -> io::Result<()>,
) -> io::Result<Option<Result<Match, String>>> {
    let (file, mut verifier) = (&entry.file, Verifier::new(entry));
    if let Some(flaw) = file.flaw() {
        return Ok(Some(Err(flaw)));
    }
    let path = stored_path(shown, file)?;
    let Some(stat) = stat(shown, &path)? else {
        return Ok(None);
    };
    if let Some(difference) = difference(file, &stat) {
        return Ok(Some(Err(difference)));
    }
    match file.kind {
        FileKind::Directory => {}
        FileKind::Symlink => {
            let (parent, name) = shown.parent(&path)?;
            verifier.update(readlinkat(parent, name, [])?.as_bytes());
        }
        FileKind::File => {
            let opened = shown.open(&path, OFlags::RDONLY)?;
            direct_io::set(&opened, true);
            for start in (0..file.size).step_by(BATCH) {
                let len = direct_io::round_up(file.size - start).min(BATCH as u64) as usize;
                let count = direct_io::read_at(&opened, &mut buffer[..len], start)?;
                verifier.update(&buffer[..count]);
                advance(count as u64)?;
            }
            if token(&fstat(&opened)?) != token(&stat) {
                return Ok(Some(Err(CHANGED.into())));
            }
            durable::finish(opened)?;
        }
    }
    Ok(Some(verifier.verdict().map(|(hash, evidence)| Match {
        hash,
        evidence,
        path,
        token: token(&stat),
    })))
}

/// The empty path is the source's own directory.
fn stat(shown: &mut Beneath, path: &[u8]) -> rustix::io::Result<Option<Stat>> {
    match path {
        [] => fstat(shown.root()).map(Some),
        _ => shown.stat(path),
    }
}

fn difference(file: &Revision, stat: &Stat) -> Option<String> {
    let (size, expected) = (stat.st_size as u64, file.size);
    if kind_of(stat) != Some(file.kind) {
        let kind = format!("{:?}", file.kind).to_lowercase();
        return Some(format!(
            "it is a {kind} at the source, but not in the store"
        ));
    }
    (file.kind != FileKind::Directory && size != expected)
        .then(|| format!("it has {size} bytes, but the source's has {expected}"))
}

/// Under the source's lock: a volume may have been published over a copy since it was read.
fn recheck(shown: &File, findings: &mut Findings, call: &Call) -> Result<()> {
    let unchanged = parallel::map_runs(
        findings,
        || Beneath::new(shown),
        |shown, finding| {
            call.check()?;
            let Some(Ok(found)) = finding else {
                return Ok(true);
            };
            Ok(matches!(stat(shown, &found.path), Ok(Some(now)) if token(&now) == found.token))
        },
    )?;
    for (finding, _) in findings.iter_mut().zip(unchanged).filter(|(_, same)| !same) {
        *finding = Some(Err(CHANGED.into()));
    }
    Ok(())
}
