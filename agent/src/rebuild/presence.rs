//! Whether what a receipt lists is still there.
//!
//! A receipt, or a shot's record, proves that the bytes were right when it was written. A copy
//! that has its size and has not been touched since is taken on that word. Any other is hashed.

use std::collections::{BTreeSet, HashMap};

use rustix::fs::Stat;

use crate::audit::files::{self, Expected, below};
use crate::audit::reader::Shelf;
use crate::audit::receipt::Sealed;
use crate::audit::{Damage, image};
use crate::error::Result;
use crate::os::beneath::Beneath;
use crate::os::{disk, parallel};
use crate::source::kind_of;
use crate::store::Place;
use crate::volume::key::Key;
use crate::volume::manifest::{FileKind, Revision};
use crate::volume::names;

/// A receipt whose file is later than it says by more seconds than this has been copied.
const SLOWEST_WRITE: i64 = 60;

/// Seconds since 1970, and nanoseconds.
type Time = (i64, i64);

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

/// What can be told of a file or an object without reading it.
struct Look {
    /// None in S3, where all are alike, and for a special file.
    kind: Option<FileKind>,
    size: u64,
    mtime: Time,
    /// When anything about it last changed.
    ctime: Time,
}

pub struct Presence<'a> {
    pub shelf: &'a Shelf<'a>,
    /// Its path below the store.
    pub receipt: &'a str,
    pub published_at: u64,
}

impl Presence<'_> {
    pub fn of_files(&self, source: &str, subjects: &[Subject]) -> Result<Vec<Seen>> {
        let in_s3 = self.shelf.in_s3();
        let mut paths =
            Vec::from_iter(subjects.iter().map(|Subject { file, .. }| match file.kind {
                _ if in_s3 => self.shelf.store.path_of(source, &file.key),
                FileKind::Directory => names::folder_path(&file.key),
                _ => names::path(&file.key),
            }));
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
            seen[at].damage = damage.as_ref().map(Damage::proven).transpose()?;
        }
        Ok(seen)
    }

    fn is_trusted(&self, subject: &Subject, look: &Look, written: &HashMap<&str, Time>) -> bool {
        let file = subject.file;
        let alike = look.kind == Some(file.kind)
            && (subject.record.is_none() || look.mtime == file.mtime());
        let vouched = written.get(subject.record.unwrap_or(self.receipt));
        (alike || self.shelf.in_s3())
            && look.size == file.size
            && Some(&look.ctime) < vouched
            && !subject.suspect
    }

    pub fn in_image(&self, sealed: &Sealed, size: u64, subjects: &[Subject]) -> Result<Vec<Seen>> {
        let manifest = &sealed.manifest;
        let source = &manifest.source;
        let path = image::path(source, manifest.campaign.as_ref(), &manifest.volume);
        let look = self.look([path])?.pop().flatten();
        let written = self.written(&[])?.get(self.receipt).copied();
        let trusted = look.is_some_and(|look| look.size == size && Some(look.ctime) < written)
            && !subjects.iter().any(|subject| subject.suspect);
        let verdict = match trusted {
            true => None,
            false => image::check(self.shelf, source, &[sealed], false)?.pop(),
        };
        let seen = subjects.iter().map(|Subject { file, .. }| {
            let damage = verdict.as_ref().and_then(|verdict| verdict.on(&file.key));
            let damage = damage.map(Damage::proven).transpose()?;
            Ok(Seen { path: None, damage })
        });
        seen.collect()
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
    fn look(&self, paths: impl IntoIterator<Item = Vec<u8>>) -> Result<Vec<Option<Look>>> {
        let (paths, check) = (Vec::from_iter(paths), || self.shelf.call.check());
        match &self.shelf.store.place {
            Place::Directory(top) => {
                let root = disk::open(top)?;
                let look = |stat: Stat| Look {
                    kind: kind_of(&stat),
                    size: stat.st_size as u64,
                    mtime: (stat.st_mtime, stat.st_mtime_nsec as i64),
                    ctime: (stat.st_ctime, stat.st_ctime_nsec as i64),
                };
                let stat = |root: &mut Beneath, path: &Vec<u8>| {
                    check().map(|()| root.stat(path).ok().flatten().map(look))
                };
                parallel::map_runs(&paths, || Beneath::new(&root), stat)
            }
            Place::S3(bucket) => {
                let texts = Vec::from_iter(paths.iter().map(|path| String::from_utf8_lossy(path)));
                let client = bucket.client(&check);
                let heads = client.heads(&Vec::from_iter(texts.iter().map(AsRef::as_ref)))?;
                let looks = heads.into_iter().map(|head| {
                    let head = head?;
                    let time = (seconds(&head.last_modified)?, 0);
                    Some(Look {
                        kind: None,
                        size: head.size,
                        mtime: time,
                        ctime: time,
                    })
                });
                Ok(looks.collect())
            }
        }
    }
}

/// Of `2031-03-31T09:00:00Z`.
fn seconds(utc: &str) -> Option<i64> {
    let parts = utc.strip_suffix('Z')?.split(['-', 'T', ':', '.']).take(6);
    let parts: Vec<i64> = parts.map(|part| part.parse().ok()).collect::<Option<_>>()?;
    let [year, month, day, hour, minute, second] = parts.try_into().ok()?;
    // In a year that starts in March, the leap day comes last.
    let (year, month) = (year - i64::from(month < 3), (month + 9) % 12);
    let leap_days = year / 4 - year / 100 + year / 400;
    let days = 365 * year + leap_days + (153 * month + 2) / 5 + day - 719_469;
    Some(((days * 24 + hour) * 60 + minute) * 60 + second)
}

#[cfg(test)]
mod tests {
    use super::seconds;

    #[test]
    fn an_objects_time_becomes_seconds() {
        assert_eq!(seconds("1970-01-01T00:00:01Z"), Some(1));
        assert_eq!(seconds("2028-02-29T12:34:56.7Z"), Some(1_835_440_496));
        assert_eq!(seconds("2028-02-29T12:34:56+09:00"), None);
    }
}
