//! The assembly, where a directory of files keeps hidden revisions until their shot is revealed.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::path::Path;

use rustix::fs::{AtFlags, unlinkat};

use super::record::Record;
use crate::error::Result;
use crate::os::beneath::{Beneath, list};
use crate::os::disk::names_in;
use crate::os::stat::{FileKind, kind_of};
use crate::protocol::Check;
use crate::store::layout::OWN;
use crate::store::stored::holds;
use crate::store::superseded::Superseded;
use crate::volume::names;
use crate::volume::revision::Revision;

/// Below the store.
pub fn directory(source: &str) -> String {
    format!("{OWN}/assembly/{source}")
}

/// Below the store. No directory has a clash path, so revisions can come in any order.
pub fn path(source: &str, file: &Revision) -> Vec<u8> {
    path_of(source, &file.key, file.sequence)
}

pub fn path_of(source: &str, key: &[u8], sequence: u64) -> Vec<u8> {
    let start = format!("{}/{sequence}/", directory(source));
    [start.as_bytes(), &names::clash_path(key)].concat()
}

/// Takes out of the assembly what revealed shots have made needless.
pub struct Clearing<'a> {
    store: Beneath<'a>,
    source: &'a str,
    sequences: Vec<u64>,
    check: Check<'a>,
    files: Vec<Vec<u8>>,
    directories: BTreeSet<Vec<u8>>,
}

impl<'a> Clearing<'a> {
    pub fn new(store: &'a File, top: &Path, source: &'a str, check: Check<'a>) -> Result<Self> {
        let names = names_in(&top.join(directory(source)))?;
        Ok(Self {
            store: Beneath::new(store),
            source,
            sequences: names.iter().flat_map(|name| name.parse()).collect(),
            check,
            files: Vec::new(),
            directories: BTreeSet::new(),
        })
    }

    /// Notes a shot's revisions for removal, and keeps the older ones that never appeared.
    pub fn add(&mut self, record: &Record, superseded: &mut Superseded) -> io::Result<()> {
        let (own, newest) = (directory(self.source), record.newest());
        for &sequence in self.sequences.iter().filter(|&&found| found <= newest) {
            let start = format!("{own}/{sequence}/");
            let folder = [start.as_bytes(), &record.path()].concat();
            // A kill may have left these, with nothing below them.
            let mut above = names::split(&folder).0;
            while above.len() > own.len() && self.directories.insert(above.to_vec()) {
                above = names::split(above).0;
            }
            for (path, stat) in list(&mut self.store, &folder, self.check)? {
                if kind_of(&stat) == Some(FileKind::Directory) {
                    self.directories.insert(path);
                    continue;
                }
                let Some(key) = names::key(&path[start.len()..]) else {
                    continue;
                };
                let shown = record.member(&key).map(|member| &member.file);
                let needless = match shown {
                    Some(file) if file.sequence == sequence => true,
                    _ if sequence == newest => continue,
                    Some(file) => holds(&mut self.store, &path, &stat, file, self.check)?,
                    None => false,
                };
                if !needless {
                    superseded.keep_as("late", &mut self.store, &path, &names::path(&key))?;
                }
                self.files.push(path);
            }
        }
        Ok(())
    }

    /// The caller has synced the store since the last `add`. Tells whether anything went.
    pub fn remove(mut self) -> io::Result<bool> {
        for path in &self.files {
            (self.check)().map_err(io::Error::other)?;
            let (parent, name) = self.store.parent(path)?;
            unlinkat(parent, name, AtFlags::empty())?;
        }
        for path in self.directories.iter().rev() {
            // Those that hold other revisions stay.
            let found = self.store.parent(path);
            let _ = found.and_then(|(parent, name)| unlinkat(parent, name, AtFlags::REMOVEDIR));
        }
        Ok(!self.files.is_empty())
    }
}
