//! The shot records of one source, in any kind of store.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::record::{Record, RecordName, shot_directory};
use crate::error::Result;
use crate::os::permissions::Access;
use crate::os::stat::FileKind;
use crate::protocol::Check;
use crate::s3::objects::Object;
use crate::store::backend::OwnFile;
use crate::store::layout::shots_directory;
use crate::store::settings::Store;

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
        Self::list_in(store, source, &["*".into()], check)
    }

    /// Every version of these shots. It lists no others.
    pub fn of_shots(
        store: &'a Store,
        source: &str,
        shots: impl IntoIterator<Item = Option<i64>>,
        check: Check<'a>,
    ) -> Result<Self> {
        let shots = BTreeSet::from_iter(shots).into_iter().map(shot_directory);
        let folders = Vec::from_iter(shots.map(|shot| shot + "/"));
        Self::list_in(store, source, &folders, check)
    }

    fn list_in(
        store: &'a Store,
        source: &str,
        folders: &[String],
        check: Check<'a>,
    ) -> Result<Self> {
        let directory = shots_directory(source);
        let mut names = BTreeMap::new();
        let mut add = |name: &str, size| names.extend(RecordName::parse(name).zip(Some(size)));
        store
            .backend
            .list_own(&directory, folders, check, &mut add)?;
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
        self.names.retain(|name, _| {
            !store
                .backend
                .is_closed(&Path::new(directory).join(name.text()))
        });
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
            let name = chosen[index];
            let base = |sequence| {
                self.base(RecordName {
                    sequence,
                    ..name.clone()
                })
            };
            read(Record::read(&self.place(name), name, content, &base)?)
        })
    }

    /// None if it is missing. A base has no base of its own.
    fn base(&self, name: RecordName) -> Result<Option<Record>> {
        let text = self
            .store
            .backend
            .read_small(&self.path(&name), self.check)?;
        let place = self.place(&name);
        let read = |text: Vec<u8>| Record::read(&place, &name, &mut &text[..], &|_| Ok(None));
        text.map(read).transpose()
    }

    fn place(&self, name: &RecordName) -> String {
        format!("{}/{}", self.store, self.path(name))
    }

    /// Each record appears whole, and only when all that the store was given before is durable.
    /// Each comes with the record that it follows.
    pub fn write(&self, records: &[(&Record, Option<&Record>)], access: Access) -> Result<()> {
        let mut files = records.iter().map(|&(record, previous)| {
            let readers = access.of_all(record.modes());
            let previous = previous.filter(|previous| self.has_readers(previous, readers));
            Ok(OwnFile {
                path: self.path(&record.name()),
                text: record.to_bytes(previous)?,
                modes: record.modes().collect(),
            })
        });
        self.store
            .backend
            .write_many(&mut files, access, self.check)
    }

    /// Whether the record and its base have exactly this access now. A record that builds on them
    /// needs its base, and names files of both.
    fn has_readers(&self, record: &Record, access: Access) -> bool {
        let base = record.lineage.as_ref().map(|lineage| RecordName {
            sequence: lineage.base.sequence,
            ..record.name()
        });
        self.store.directory().is_none_or(|top| {
            base.into_iter().chain([record.name()]).all(|name| {
                let found = rustix::fs::lstat(top.join(self.path(&name)));
                found.is_ok_and(|found| access.fits(FileKind::File, &found))
            })
        })
    }

    pub fn path(&self, name: &RecordName) -> String {
        format!("{}{}", self.directory, name.text())
    }
}
