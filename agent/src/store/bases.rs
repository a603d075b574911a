//! A base is what a site has already of a file that is coming: an earlier copy, or a draft.
//!
//! `fingerprints` tells the origin what is in the bases, so that those pieces need not travel.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::drafts::Drafts;
use super::read::find::locate;
use super::read::sink::Sink;
use super::settings::Store;
use crate::error::{Error, Result};
use crate::os::{direct_io, parallel};
use crate::protocol::paths::Name;
use crate::protocol::{Call, Check};
use crate::transit::ahead::{self, Ahead};
use crate::transit::buffer::Buffer;
use crate::transit::cut::{self, CHUNK, Cut};
use crate::transit::journal::{Noted, PAGE};
use crate::transit::tree::{self, Fingerprint, fingerprint};
use crate::volume::entry::Entry;
use crate::volume::key::Key;
use crate::volume::revision::Revision;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Bases {
    /// Each has the id of the file that is coming, and is otherwise as the store has it.
    pub copies: Vec<Entry>,
    /// The ids of the files that may share their copy's inode, since it stands for no other file.
    pub linkable: HashSet<u64>,
    /// The id, the shot and the key of each file that has a draft.
    drafted: Vec<(u64, Key, Key)>,
    drafts: Option<Drafts>,
}

impl Bases {
    /// By id.
    pub fn drafts(&self) -> HashMap<u64, Ahead> {
        let drafts = self.drafted.iter().filter_map(|(id, shot, key)| {
            Some((*id, Ahead::new(&self.drafts.as_ref()?.folder(shot), key)))
        });
        drafts.collect()
    }

    /// Waits for the rounds that still add to the drafts, and keeps new ones out while the result
    /// is held. None if one doesn't end.
    pub fn hold_still(&self, call: &Call) -> Result<Option<Vec<File>>> {
        let folders = self
            .drafted
            .iter()
            .filter_map(|(_, shot, _)| Some(self.drafts.as_ref()?.folder(shot)));
        let mut folders: Vec<PathBuf> = folders.collect();
        folders.sort();
        folders.dedup();
        folders.retain(|folder| folder.exists());
        folders
            .iter()
            .map(|folder| ahead::hold_still(folder, call))
            .collect()
    }
}

/// Gives `sink` the bytes of these copies, right or wrong. One that can't be read gives none.
pub fn read_copies(
    store: &Store,
    source: &str,
    copies: &[Entry],
    sink: Sink,
    check: Check,
    call: &Call,
) -> Result<()> {
    if copies.is_empty() {
        return Ok(());
    }
    let format = store.existing(call)?.store_format;
    let held = locate(store, format, source, copies, check)?;
    store
        .give(source, format, (&held, false), sink, check)
        .map(drop)
}

/// For each piece of a file. It is zero where the base lacks the piece.
#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Fingerprints(pub Vec<Fingerprint>);

impl From<Fingerprints> for String {
    fn from(all: Fingerprints) -> Self {
        BASE64_STANDARD.encode(all.0.as_flattened())
    }
}

impl TryFrom<String> for Fingerprints {
    type Error = base64::DecodeError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Ok(Self(BASE64_STANDARD.decode(text)?.as_chunks().0.to_vec()))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    store: Store,
    source: Name,
    bases: Bases,
    /// By id, the size of each file that is coming.
    sizes: Vec<(u64, u64)>,
}

#[derive(Serialize)]
pub struct Found {
    fingerprints: Vec<(u64, Fingerprints)>,
}

/// One file that is coming.
struct Coming {
    cut: Cut,
    found: Mutex<Vec<Fingerprint>>,
}

impl Coming {
    /// `bytes` start where the piece does.
    fn note(&self, number: u32, bytes: &[u8]) {
        let piece = self.cut.piece(number);
        if bytes.len() >= piece.bytes.len() {
            let found = fingerprint(&tree::share(&piece, bytes));
            self.found.lock()[number as usize] = found;
        }
    }

    fn count(&self) -> u32 {
        self.cut.numbers_of_file(0).end
    }

    fn read_draft(&self, draft: &Ahead, check: Check) -> Result<()> {
        let (Ok(file), hashes) = (direct_io::open(&draft.0), draft.hashes()?) else {
            return Ok(());
        };
        let mut buffer = Buffer::take();
        for run in cut::runs(0..self.count(), PAGE) {
            check()?;
            let noted = hashes
                .as_ref()
                .map(|hashes| hashes.read(run.clone()))
                .transpose()?;
            for (at, number) in run.enumerate() {
                if let Some(Noted::Hashed(share)) = noted.as_ref().map(|noted| noted[at]) {
                    self.found.lock()[number as usize] = fingerprint(&share);
                } else {
                    let read = direct_io::read_at(&file, &mut buffer, self.cut.piece(number).start);
                    self.note(number, &buffer[..read.unwrap_or(0)]);
                }
            }
        }
        Ok(())
    }
}

pub fn fingerprints(args: Args, call: &Call) -> Result<Found> {
    let check = &|| call.check();
    let files = HashMap::<_, _>::from_iter(args.sizes.iter().map(|&(id, size)| {
        let (cut, count) = (Cut::plain(0, size), size.div_ceil(CHUNK as u64) as usize);
        let found = vec![Fingerprint::default(); count].into();
        (id, Coming { cut, found })
    }));
    let coming = |id| {
        let unknown =
            || Error::bad_request(format!("bad arguments for fingerprints: {id} has no size"));
        files.get(&id).ok_or_else(unknown)
    };
    let advance = call.meter(args.bases.copies.iter().map(|copy| copy.file.size).sum());
    let note = &|copy: &Revision, start: u64, bytes: &[u8]| {
        let file = coming(copy.id)?;
        let numbers = (start / CHUNK as u64) as u32..file.count();
        numbers
            .zip(bytes.chunks(CHUNK))
            .for_each(|(number, bytes)| file.note(number, bytes));
        advance(bytes.len() as u64);
        Ok(())
    };
    read_copies(
        &args.store,
        &args.source,
        &args.bases.copies,
        note,
        check,
        call,
    )?;
    // What is on its way counts too.
    drop(args.bases.hold_still(call)?);
    let drafts = Vec::from_iter(args.bases.drafts());
    parallel::map(
        &drafts,
        || (),
        |(), (id, draft)| coming(*id)?.read_draft(draft, check),
    )?;
    let found = files
        .into_iter()
        .map(|(id, file)| (id, Fingerprints(file.found.into_inner())));
    Ok(Found {
        fingerprints: found.collect(),
    })
}
