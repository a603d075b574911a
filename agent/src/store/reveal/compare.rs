//! Compares a version of a shot with what a directory of files has, and changes nothing.

use std::collections::HashSet;
use std::fs::File;
use std::io;

use rustix::fs::Stat;

use super::context::Revealing;
use crate::error::Code;
use crate::os::beneath::{Beneath, Listing, list};
use crate::os::parallel;
use crate::os::stat::{FileKind, kind_of, mtime_ns};
use crate::protocol::Failed;
use crate::store::shots::assembly;
use crate::store::shots::record::Record;
use crate::store::stored::{alike, holds};
use crate::volume::key::Key;
use crate::volume::names::{self, Tree};
use crate::volume::revision::Revision;

/// A shot with fewer files and bytes than these is not worth threads of its own.
const MANY_FILES: usize = 256;
const MANY_BYTES: u64 = 64 << 20;

/// Where the new folder takes a file from.
pub enum Take {
    /// It is a directory.
    Nothing,
    Assembled,
    /// From this path in the visible folder.
    Shown(Vec<u8>),
}

pub struct Comparison {
    pub tree: Tree,
    /// For each file, unless any is lacking.
    pub takes: Vec<Take>,
    pub lacking: Vec<Failed>,
    /// Whether a directory has the folder's path.
    pub visible: bool,
    /// Whether that is this version already.
    pub exact: bool,
    /// What the visible folder has, and the new one lacks or has otherwise.
    pub outdated: Vec<Vec<u8>>,
    pub outdated_directories: Vec<Vec<u8>>,
}

pub struct Comparing<'a> {
    pub revealing: &'a Revealing<'a>,
    pub store: &'a File,
    /// `<store>/<source>`.
    pub shown: &'a File,
    /// The keys whose receipts have the hashes that were given.
    pub receipted: HashSet<Key>,
    /// Told of each file's size.
    pub advance: &'a (dyn Fn(u64) + Sync),
}

/// What the store has of one file.
struct Finding {
    take: Result<Take, &'static str>,
    /// The path in the visible folder that has its bytes.
    twin: Option<Vec<u8>>,
}

impl Comparing<'_> {
    pub fn compare(&self, record: &Record, previous: Option<&Record>) -> io::Result<Comparison> {
        let folder = record.path();
        let mut listing = list(&mut Beneath::new(self.shown), &folder, self.revealing.check)?;
        let files = || record.files.iter().map(|member| &member.file);
        let tree = Tree::of(files());

        let start = || (Beneath::new(self.store), Beneath::new(self.shown));
        let find = |(store, shown): &mut (Beneath, Beneath), file: &&Revision| {
            let finding = self.find(store, shown, file, &listing, previous);
            (self.advance)(file.size);
            finding
        };
        let all = Vec::from_iter(files());
        let findings: io::Result<Vec<_>> =
            if all.len() < MANY_FILES && files().map(|file| file.size).sum::<u64>() < MANY_BYTES {
                let mut roots = start();
                all.iter().map(|file| find(&mut roots, file)).collect()
            } else {
                let found = parallel::map_runs(&all, start, |roots, file| Ok(find(roots, file)));
                found.map_err(io::Error::other)?.into_iter().collect()
            };

        let (visible, mut takes, mut lacking) = (!listing.is_empty(), Vec::new(), Vec::new());
        let inside = || tree.directories.range(folder.clone()..);
        let mut exact = inside().all(|path| listing.contains_key(path));
        for ((file, path), finding) in files().zip(&tree.paths).zip(findings?) {
            if let Some(twin) = &finding.twin {
                listing.remove(twin);
            }
            match finding.take {
                Ok(take) => {
                    exact &= match &take {
                        Take::Nothing => true,
                        Take::Assembled => false,
                        Take::Shown(from) => from == path,
                    };
                    takes.push(take);
                }
                Err(reason) => lacking.push(Failed::new(file.id, Code::Missing, reason)),
            }
        }
        let (mut outdated, mut outdated_directories) = (Vec::new(), Vec::new());
        let filled = HashSet::<_>::from_iter(listing.keys().map(|path| names::split(path).0));
        for (path, stat) in &listing {
            if kind_of(stat) != Some(FileKind::Directory) {
                outdated.push(path.clone());
            } else if !tree.directories.contains(path) && !filled.contains(&path[..]) {
                outdated_directories.push(path.clone());
            }
        }
        Ok(Comparison {
            exact: exact && outdated.is_empty() && outdated_directories.is_empty(),
            tree,
            takes,
            lacking,
            visible,
            outdated,
            outdated_directories,
        })
    }

    fn find(
        &self,
        store: &mut Beneath,
        shown: &mut Beneath,
        file: &Revision,
        listing: &Listing,
        previous: Option<&Record>,
    ) -> io::Result<Finding> {
        let &Revealing {
            source,
            access,
            check,
            ..
        } = self.revealing;
        if file.kind == FileKind::Directory {
            let (take, twin) = (Ok(Take::Nothing), None);
            return Ok(Finding { take, twin });
        }
        let place = assembly::path(source, file);
        let in_assembly = store.stat(&place)?;
        let waited = self.revealing.waited.contains(&file.id);
        let just_hashed = !waited && self.receipted.contains(&file.key);
        let assembled = match &in_assembly {
            Some(stat) if just_hashed && untouched(stat, file) => true,
            Some(stat) => holds(store, &place, stat, file, check)?,
            None => false,
        };

        // A directory of the same name may come or go with this version.
        let mut paths = [names::path, names::clash_path].into_iter();
        let visible = paths.find_map(|path| {
            let found = listing.get_key_value(&path(&file.key));
            found.filter(|(_, stat)| kind_of(stat) != Some(FileKind::Directory))
        });
        let recorded = previous.and_then(|previous| previous.member(&file.key));
        let recorded = recorded.filter(|member| member.file.blake3 == file.blake3);
        let mut twin = None;
        if let Some((path, stat)) = visible {
            let trusted = match in_assembly.filter(|_| assembled) {
                // It may be a repair, so only the same inode is trusted.
                Some(assembled) => assembled.st_ino == stat.st_ino,
                None if waited => false,
                // A second link may be from a version whose record a kill has prevented.
                None => stat.st_nlink == 1 && recorded.is_some_and(|m| untouched(stat, &m.file)),
            };
            if trusted || holds(shown, path, stat, file, check)? {
                twin = Some((path, stat));
            }
        }
        let has_attributes =
            |stat| untouched(stat, file) && access.of(file.mode).fits(file.kind, stat);
        let take = match twin {
            Some((path, stat)) if !assembled || has_attributes(stat) => {
                Ok(Take::Shown(path.clone()))
            }
            _ if assembled => Ok(Take::Assembled),
            _ if in_assembly.is_some() => Err("its copy in .shotrelay/assembly is damaged"),
            _ if visible.is_some() => Err("the store's copy is damaged, or another revision"),
            _ => Err("it is missing from the store"),
        };
        let twin = twin.map(|(path, _)| path.clone());
        Ok(Finding { take, twin })
    }
}

fn untouched(stat: &Stat, file: &Revision) -> bool {
    alike(stat, file) && mtime_ns(stat) == file.mtime_ns
}
