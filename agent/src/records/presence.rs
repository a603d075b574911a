//! Whether what a receipt lists is still there.
//!
//! A receipt proves that the bytes were right when it was written. A copy that has its size and
//! has not been touched since is taken on that word. Any other is hashed.

use rustix::fs::Stat;

use crate::audit::files::{self, Expected, below};
use crate::audit::image;
use crate::audit::receipt::Sealed;
use crate::audit::shelf::Shelf;
use crate::beneath::Beneath;
use crate::error::{Error, Result};
use crate::key::Key;
use crate::source::kind_of;
use crate::store::Place;
use crate::store::s3::object_path;
use crate::volume::manifest::{FileKind, Revision};
use crate::volume::names;
use crate::{disk, parallel};

pub struct Subject<'a> {
    pub file: &'a Revision,
    /// It is hashed however it looks.
    pub suspect: bool,
    /// It took its place with its shot, after the receipt was written.
    pub moved: bool,
}

#[derive(Default)]
pub struct Seen {
    /// Below the source's folder, where that isn't its key.
    pub path: Option<Key>,
    pub damage: Option<String>,
}

/// What can be told of a file or an object without reading it.
struct Look {
    /// None in S3, where all are alike, and for a special file.
    kind: Option<FileKind>,
    size: u64,
    mtime: Option<(i64, i64)>,
    touched: bool,
}

pub struct Presence<'a> {
    pub shelf: &'a Shelf<'a>,
    /// Its path below the store.
    pub receipt: &'a str,
}

impl Presence<'_> {
    pub fn of_files(&self, source: &str, subjects: &[Subject]) -> Result<Vec<Seen>> {
        let in_s3 = self.shelf.in_s3();
        let mut paths = Vec::from_iter(subjects.iter().map(|Subject { file, .. }| {
            match file.key.strip_suffix(b"/") {
                _ if in_s3 => object_path(&file.key).into(),
                key if file.kind == FileKind::Directory => key.map(names::path).unwrap_or_default(),
                _ => names::path(&file.key),
            }
        }));
        // In S3 an empty directory is only in its receipt.
        let stored = |&at: &usize| !(in_s3 && subjects[at].file.kind == FileKind::Directory);
        let stored = Vec::from_iter((0..subjects.len()).filter(stored));
        let looks = self.look(stored.iter().map(|&at| below(source, &paths[at])))?;
        let mut doubtful = Vec::new();
        for (at, look) in stored.into_iter().zip(looks) {
            let Subject { file, .. } = subjects[at];
            let taken = look.as_ref().and_then(|look| look.kind) == Some(FileKind::Directory);
            if taken && file.kind != FileKind::Directory {
                paths[at] = names::clash_path(&file.key);
            }
            if !look.is_some_and(|look| self.is_trusted(&subjects[at], &look)) {
                doubtful.push(at);
            }
        }

        let mut seen = Vec::from_iter(subjects.iter().zip(paths).map(|(subject, path)| {
            let plain = subject.file.kind == FileKind::Directory || *subject.file.key == *path;
            let path = (!plain).then_some(Key(path));
            Seen { path, damage: None }
        }));
        let expected = Vec::from_iter(doubtful.iter().map(|&at| {
            let file = subjects[at].file;
            Expected {
                key: file.key.clone(),
                kind: file.kind,
                size: file.size,
                blake3: file.blake3,
            }
        }));
        let damage = files::check(self.shelf, source, &Vec::from_iter(&expected))?;
        for (at, damage) in doubtful.into_iter().zip(damage) {
            seen[at].damage = damage.map(|damage| damage.reason);
        }
        Ok(seen)
    }

    fn is_trusted(&self, subject: &Subject, look: &Look) -> bool {
        let (file, in_s3) = (subject.file, self.shelf.in_s3());
        let untouched = match look.mtime {
            Some(mtime) if subject.moved => mtime == file.mtime(),
            _ => !look.touched,
        };
        (in_s3 || look.kind == Some(file.kind))
            && look.size == file.size
            && untouched
            && !subject.suspect
    }

    pub fn in_image(&self, sealed: &Sealed, size: u64, subjects: &[Subject]) -> Result<Vec<Seen>> {
        let manifest = &sealed.manifest;
        let source = &manifest.source;
        let path = image::path(source, manifest.campaign.as_ref(), &manifest.volume);
        let look = self.look([path])?.pop().flatten();
        let trusted = look.is_some_and(|look| look.size == size && !look.touched)
            && !subjects.iter().any(|subject| subject.suspect);
        let verdict = match trusted {
            true => None,
            false => image::check(self.shelf, source, &[sealed], false)?.pop(),
        };
        let seen = subjects.iter().map(|Subject { file, .. }| {
            let damage = verdict.as_ref().and_then(|verdict| verdict.on(&file.key));
            let damage = damage.map(|damage| damage.reason.clone());
            Seen { path: None, damage }
        });
        Ok(seen.collect())
    }

    /// Times are compared with the receipt's own, which come from the same clock. A tie counts as
    /// touched.
    fn look(&self, paths: impl IntoIterator<Item = Vec<u8>>) -> Result<Vec<Option<Look>>> {
        let paths = Vec::from_iter(paths.into_iter().chain([self.receipt.into()]));
        let (store, check) = (self.shelf.store, || self.shelf.call.check());
        let gone = || Error::passing(format!("{store}/{} has gone; try again", self.receipt));
        match &store.place {
            Place::Directory(top) => {
                let root = disk::open(top)?;
                // Whatever hides a file from this will be met again when it is hashed.
                let stat = |root: &mut Beneath, path: &Vec<u8>| {
                    check().map(|()| root.stat(path).ok().flatten())
                };
                let mut stats = parallel::map_runs(&paths, || Beneath::new(&root), stat)?;
                let written = mtime(&stats.pop().flatten().ok_or_else(gone)?);
                let look = |stat: Stat| Look {
                    kind: kind_of(&stat),
                    size: stat.st_size as u64,
                    mtime: Some(mtime(&stat)),
                    touched: (stat.st_ctime, stat.st_ctime_nsec as i64) >= written,
                };
                Ok(stats.into_iter().map(|stat| stat.map(look)).collect())
            }
            Place::S3(bucket) => {
                let texts = Vec::from_iter(paths.iter().map(|path| String::from_utf8_lossy(path)));
                let client = bucket.client(&check);
                let mut heads = client.heads(&Vec::from_iter(texts.iter().map(AsRef::as_ref)))?;
                let written = heads.pop().flatten().ok_or_else(gone)?.last_modified;
                let looks = heads.into_iter().map(|head| {
                    head.map(|head| Look {
                        kind: None,
                        size: head.size,
                        mtime: None,
                        touched: head.last_modified >= written,
                    })
                });
                Ok(looks.collect())
            }
        }
    }
}

fn mtime(stat: &Stat) -> (i64, i64) {
    (stat.st_mtime, stat.st_mtime_nsec as i64)
}
