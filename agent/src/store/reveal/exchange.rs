//! Puts a new folder in the place of a shot's old one, so that no reader sees a mix.

use std::fs::File;
use std::io;

use rustix::fs::{RenameFlags, renameat_with, syncfs};
use rustix::io::Errno;

use crate::os::beneath::Beneath;
use crate::os::permissions::Access;
use crate::os::{disk, durable};
use crate::store::shots::assembly;
use crate::store::shots::record::{Record, folder_hash};

pub struct Exchange<'a> {
    pub store: &'a File,
    /// `<store>/<source>`.
    pub shown: &'a File,
    /// Has the new folders, and takes the old ones.
    pub scratch: &'a File,
    pub source: &'a str,
    pub access: Access,
}

/// Where both folders wait while two renames stand in for an exchange, below the store. It is
/// no scratch directory, since meanwhile it has the only copies of the unchanged files.
struct Parked {
    both: Vec<u8>,
    old: Vec<u8>,
    new: Vec<u8>,
}

impl Exchange<'_> {
    /// Shows the folder that has this name in the scratch directory.
    pub fn show(&self, name: &str, record: &Record, replacing: bool) -> io::Result<()> {
        let (folder, mut scratch) = (record.path(), Beneath::new(self.scratch));
        let mut shown = Beneath::with_access(self.shown, self.access.of_any(record.modes()));
        if !replacing {
            return scratch.rename(name.as_bytes(), &mut shown, &folder);
        }
        let (parent, last) = shown.parent(&folder)?;
        match renameat_with(self.scratch, name, parent, last, RenameFlags::EXCHANGE) {
            Err(Errno::INVAL | Errno::NOSYS | Errno::OPNOTSUPP) => {}
            outcome => return Ok(outcome.and_then(|()| durable::named(parent))?),
        }
        // NFS has no exchange. For a moment a reader finds no folder, but never a mix.
        let Parked { old, new, .. } = self.parked(record);
        let mut store = Beneath::own(self.store, self.access);
        let replaced = scratch
            .rename(name.as_bytes(), &mut store, &new)
            .and_then(|()| shown.rename(&folder, &mut store, &old))
            .and_then(|()| store.rename(&new, &mut shown, &folder));
        replaced.and(self.recover(record))
    }

    /// Clears away what is parked. If the new folder never appeared, the old one comes back.
    pub fn recover(&self, record: &Record) -> io::Result<()> {
        let Parked { both, old, new } = self.parked(record);
        let mut store = Beneath::new(self.store);
        if store.stat(&both)?.is_none() {
            return Ok(());
        }
        if store.stat(&old)?.is_some() && store.stat(&new)?.is_some() {
            let mut shown = Beneath::with_access(self.shown, self.access);
            store.rename(&old, &mut shown, &record.path())?;
            syncfs(self.store)?;
        }
        let name = disk::random_id().map_err(io::Error::other)?;
        store.rename(&both, &mut Beneath::new(self.scratch), name.as_bytes())
    }

    fn parked(&self, record: &Record) -> Parked {
        let (own, hash) = (
            assembly::directory(self.source),
            folder_hash(&record.folder),
        );
        let both = format!("{own}/parked-{hash}");
        Parked {
            old: format!("{both}/old").into(),
            new: format!("{both}/new").into(),
            both: both.into(),
        }
    }
}
