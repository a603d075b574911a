//! Whether what a receipt lists is still there.
//!
//! A receipt, or a shot's record, proves that the bytes were right when it was written. A copy
//! that has its size and has not been touched since is trusted. Any other is hashed.

use std::collections::{BTreeSet, HashMap};

use crate::audit::files::{self, Expected, below};
use crate::audit::image;
use crate::audit::reader::Reader;
use crate::audit::receipt::Sealed;
use crate::error::Result;
use crate::os::stat::FileKind;
use crate::store::backend::{Metadata, Time};
use crate::store::damage::Damage;
use crate::store::released::Released;
use crate::volume::key::Key;
use crate::volume::names;
use crate::volume::revision::Revision;

/// A receipt whose file is later than it says by more seconds than this has been copied.
const SLOWEST_WRITE: i64 = 60;

pub struct Subject<'a> {
    pub file: &'a Revision,
    /// It is hashed however it looks.
    pub suspect: bool,
    /// The path of the record with which it took its place, after the receipt was written.
    pub record: Option<&'a str>,
}

#[derive(Default)]
pub struct Seen {
    /// Below the source's folder, where that isn't its key.
    pub path: Option<Key>,
    pub damage: Option<String>,
}

pub struct Presence<'a> {
    pub reader: &'a Reader<'a>,
    /// Its path below the store.
    pub receipt: &'a str,
    pub published_at: u64,
    pub released: Option<Released>,
}

impl Presence<'_> {
    pub fn of_files(&self, source: &str, subjects: &[Subject]) -> Result<Vec<Seen>> {
        let in_s3 = self.reader.store.in_s3();
        let usual = |Subject { file, .. }: &Subject| {
            files::usual_path(self.reader, source, &file.key, file.kind)
        };
        let mut paths = Vec::from_iter(subjects.iter().map(usual));
        // In S3 an empty directory is only in its receipt.
        let stored = |&at: &usize| !(in_s3 && subjects[at].file.kind == FileKind::Directory);
        let stored = Vec::from_iter((0..subjects.len()).filter(stored));
        let looks = self.look(stored.iter().map(|&at| below(source, &paths[at])))?;
        let written = self.written(subjects)?;
        let mut doubtful = Vec::new();
        for (at, look) in stored.into_iter().zip(looks) {
            let Subject { file, .. } = subjects[at];
            let taken = look.as_ref().and_then(|look| look.kind) == Some(FileKind::Directory);
            if taken && file.kind != FileKind::Directory {
                paths[at] = names::clash_path(&file.key);
            }
            if !look.is_some_and(|look| self.is_trusted(&subjects[at], &look, &written)) {
                doubtful.push(at);
            }
        }

        let mut seen = Vec::from_iter(subjects.iter().zip(paths).map(|(subject, path)| {
            let plain = subject.file.kind == FileKind::Directory || *subject.file.key == *path;
            let path = (!plain).then_some(Key(path));
            Seen { path, damage: None }
        }));
        let expected = Vec::from_iter(doubtful.iter().map(|&at| Expected::from(subjects[at].file)));
        let damage = files::check(self.reader, source, &Vec::from_iter(&expected))?;
        for (at, damage) in doubtful.into_iter().zip(damage) {
            seen[at].damage = damage.as_ref().map(Damage::proven).transpose()?;
        }
        Ok(seen)
    }

    fn is_trusted(
        &self,
        subject: &Subject,
        look: &Metadata,
        written: &HashMap<&str, Time>,
    ) -> bool {
        let file = subject.file;
        let alike = look.kind == Some(file.kind)
            && (subject.record.is_none() || look.mtime == file.mtime());
        let vouched = written.get(subject.record.unwrap_or(self.receipt));
        (alike || self.reader.store.in_s3())
            && look.size == file.size
            && Some(&self.touched(look)) < vouched
            && !subject.suspect
    }

    pub fn in_image(&self, sealed: &Sealed, size: u64, subjects: &[Subject]) -> Result<Vec<Seen>> {
        let manifest = &sealed.manifest;
        let source = &manifest.source;
        let path = image::path(source, manifest.campaign.as_ref(), &manifest.volume);
        let look = self.look([path])?.pop().flatten();
        let written = self.written(&[])?.get(self.receipt).copied();
        let trusted = look
            .is_some_and(|look| look.size == size && Some(self.touched(&look)) < written)
            && !subjects
                .iter()
                .any(|subject| subject.suspect || subject.file.is_borrowed());
        let verdict = match trusted {
            true => None,
            false => image::check(self.reader, source, &[sealed], &[], false)?.pop(),
        };
        let seen = subjects.iter().map(|Subject { file, .. }| {
            let damage = verdict.as_ref().and_then(|verdict| verdict.on(&file.key));
            let damage = damage.map(Damage::proven).transpose()?;
            Ok(Seen { path: None, damage })
        });
        seen.collect()
    }

    fn touched(&self, look: &Metadata) -> Time {
        let released = self.released.as_ref();
        released.map_or(look.ctime, |released| released.touched(look.ctime))
    }

    /// When the receipt and these files' records were written, by the clock that stamps the files.
    /// Empty if the store has been copied since.
    fn written<'s>(&'s self, subjects: &[Subject<'s>]) -> Result<HashMap<&'s str, Time>> {
        let records = subjects.iter().filter_map(|subject| subject.record);
        let paths = BTreeSet::from_iter(records.chain([self.receipt]));
        let looks = self.look(paths.iter().map(|&path| path.into()))?;
        let times = paths.into_iter().zip(looks);
        let times = HashMap::from_iter(times.filter_map(|(path, look)| Some((path, look?.mtime))));
        let latest = (self.published_at as i64).saturating_add(SLOWEST_WRITE);
        let original = times.get(self.receipt).is_some_and(|time| time.0 <= latest);
        Ok(if original { times } else { HashMap::new() })
    }

    /// Whatever hides a file from this is met again when it is hashed.
    fn look(&self, paths: impl IntoIterator<Item = Vec<u8>>) -> Result<Vec<Option<Metadata>>> {
        let (paths, check) = (Vec::from_iter(paths), || self.reader.call.check());
        let found = self.reader.store.backend.stat(&paths, &check)?.into_iter();
        Ok(found.map(|outcome| outcome.ok().flatten()).collect())
    }
}
