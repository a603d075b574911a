//! The shot records of one source, in any kind of store.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use rustix::fs::{CWD, syncfs};

use super::record::{Record, RecordName, shot_directory};
use crate::error::{Context, Result};
use crate::os::beneath::Beneath;
use crate::os::permissions::{Access, readers_of_any};
use crate::os::scratch::Scratch;
use crate::os::{disk, durable};
use crate::protocol::{Call, Check};
use crate::s3::Object;
use crate::store::settings::{Place, Store};
use crate::store::{OWN, shots_directory};

/// The records that were there when it was made.
pub struct Records<'a> {
    store: &'a Store,
    /// Below the store, with a slash at its end.
    directory: String,
    /// With their sizes, which only S3 needs.
    names: BTreeMap<RecordName, u64>,
    check: Check<'a>,
}

impl<'a> Records<'a> {
    /// Every version of every shot.
    pub fn list(store: &'a Store, source: &str, check: Check<'a>) -> Result<Self> {
        Self::list_in(store, source, None, check)
    }

    /// Every version of these shots. It lists no others.
    pub fn of_shots(
        store: &'a Store,
        source: &str,
        shots: impl IntoIterator<Item = Option<i64>>,
        check: Check<'a>,
    ) -> Result<Self> {
        let shots = BTreeSet::from_iter(shots).into_iter().map(shot_directory);
        Self::list_in(store, source, Some(shots.collect()), check)
    }

    fn list_in(
        store: &'a Store,
        source: &str,
        shots: Option<Vec<String>>,
        check: Check<'a>,
    ) -> Result<Self> {
        let directory = shots_directory(source);
        let mut names = BTreeMap::new();
        let mut add = |name: &str, size| names.extend(RecordName::parse(name).zip(Some(size)));
        match &store.place {
            Place::Directory(top) => {
                let path = top.join(&directory);
                let names_in = |path: &Path| match store.is_closed(path) {
                    true => Ok(Vec::new()),
                    false => names_in(path),
                };
                for shot in shots.map_or_else(|| names_in(&path), Ok)? {
                    check()?;
                    for name in names_in(&path.join(&shot))? {
                        add(&format!("{shot}/{name}"), 0);
                    }
                }
            }
            Place::S3(bucket) => {
                let shots = shots.map(|shots| shots.into_iter().map(|shot| shot + "/").collect());
                let patterns: Vec<_> = shots.unwrap_or_else(|| vec!["*".into()]);
                bucket
                    .client(check)
                    .list_below(&directory, &patterns, add)?;
            }
        }
        Ok(Self {
            store,
            directory,
            names,
            check,
        })
    }

    /// Forgets all but the newest version of each folder, which is the one that the store shows.
    pub fn newest(mut self) -> Self {
        let mut newest = BTreeMap::new();
        for name in self.names.keys() {
            let highest = newest.entry(name.folder_hash.clone()).or_insert(0);
            *highest = name.sequence.max(*highest);
        }
        self.names
            .retain(|name, _| newest[&name.folder_hash] == name.sequence);
        self
    }

    /// Forgets those that are closed to this user. It must come after `newest`.
    pub fn readable(mut self) -> Self {
        let (store, directory) = (self.store, &self.directory);
        self.names
            .retain(|name, _| !store.is_closed(format!("{directory}{}", name.text())));
        self
    }

    /// In order: by shot, then a folder's versions from the oldest to the newest.
    pub fn names(&self) -> impl Iterator<Item = &RecordName> {
        self.names.keys()
    }

    /// Reads the records whose names are `wanted`, in the order of `names`. A damaged one gives
    /// an error of its own.
    pub fn read<R: Send>(
        &self,
        wanted: impl Fn(&RecordName) -> bool,
        read: impl Fn(Record) -> Result<R> + Sync,
    ) -> Result<Vec<Result<R>>> {
        let chosen: Vec<_> = self.names().filter(|name| wanted(name)).collect();
        let objects = Vec::from_iter(chosen.iter().map(|&name| Object {
            path: self.path(name),
            size: self.names[name],
        }));
        self.store.read_own(&objects, self.check, |index, content| {
            let place = format!("{}/{}", self.store, objects[index].path);
            read(Record::read(&place, chosen[index], content)?)
        })
    }

    /// Each record appears whole, and only when all that the store was given before is durable.
    pub fn write(&self, records: &[&Record], access: Access) -> Result<()> {
        let texts = records
            .iter()
            .map(|record| Ok((record.name().text(), record.to_bytes()?)));
        let top = match &self.store.place {
            Place::Directory(top) => top,
            Place::S3(bucket) => {
                let texts = texts.collect::<Result<Vec<_>>>()?;
                let client = bucket.client(self.check);
                return client.write_many(&self.directory, &texts);
            }
        };
        let store = disk::open(top)?;
        let scratch = Scratch::new(&top.join(OWN), &Call::detached())?;
        let mut drafts = Vec::new();
        for (index, (text, record)) in texts.zip(records).enumerate() {
            let ((name, text), draft) = (text?, scratch.path().join(index.to_string()));
            let written = File::create(&draft).and_then(|mut file| {
                access.of_all(record.modes()).dress(&file)?;
                file.write_all(&text)?;
                durable::finish(file)
            });
            written.at("write", &draft)?;
            drafts.push((draft, format!("{}{name}", self.directory)));
        }
        syncfs(&store).at("sync", top)?;
        if drafts.is_empty() {
            return Ok(());
        }
        let mut beneath = Beneath::own(&store, access);
        for ((draft, path), record) in drafts.into_iter().zip(records) {
            beneath
                .for_mode(readers_of_any(record.modes()))
                .make_parent(path.as_bytes())
                .and_then(|(parent, name)| durable::rename(CWD, &draft, parent, name))
                .at("make", &top.join(&path))?;
        }
        syncfs(&store).at("sync", top)
    }

    pub fn path(&self, name: &RecordName) -> String {
        format!("{}{}", self.directory, name.text())
    }
}

/// None if `path` is missing or no directory.
pub fn names_in(path: &Path) -> Result<Vec<String>> {
    let entries = match fs::read_dir(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotADirectory => None,
        entries => disk::if_found(entries).at("list", path)?,
    };
    let names = entries.into_iter().flatten().map(|entry| {
        let name = entry.at("list", path)?.file_name();
        Ok(name.to_string_lossy().into_owned())
    });
    names.collect()
}
