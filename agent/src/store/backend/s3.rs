//! A store in S3. Nothing counts as stored until it has been read back.

use std::io::BufReader;
use std::path::{Path, PathBuf};

use aws_smithy_types::DateTime;
use aws_smithy_types::date_time::Format;

use super::{Backend, Change, Listed, Metadata, OwnFile, ReadCopy, ReadOwn, Storage};
use crate::error::{Code, Context, Outcome, Result};
use crate::os::parallel;
use crate::os::permissions::Access;
use crate::os::stat::FileKind;
use crate::protocol::Check;
use crate::s3::bucket::Bucket;
use crate::s3::objects::{Object, REQUESTS_AT_ONCE};
use crate::s3::paths::object_key;
use crate::spool;
use crate::store::damage::Damage;
use crate::volume::key::Key;

const OBJECT_BUFFER: usize = 256 << 10;

impl Backend for Bucket {
    fn storage(&self) -> Storage<'_> {
        Storage::S3(self)
    }

    fn path_of(&self, source: &str, key: &[u8]) -> Vec<u8> {
        Bucket::path_of(self, source, key).into()
    }

    fn hashed_path(&self, source: &str, key: &[u8]) -> Option<Vec<u8>> {
        Bucket::hashed_path(self, source, key).map(Vec::from)
    }

    fn key_of(&self, path: &[u8]) -> Option<Key> {
        object_key(str::from_utf8(path).ok()?)
    }

    /// S3 has no locks, so they are in the site's spool.
    fn lock_path(&self, name: &str) -> Result<PathBuf> {
        spool::make(&self.spool)?;
        Ok(self.spool.join(format!(".{name}.lock")))
    }

    fn is_closed(&self, _: &Path) -> bool {
        false
    }

    fn create(&self, _: Access) -> Result<()> {
        Ok(())
    }

    fn list(
        &self,
        directory: &str,
        deep: bool,
        check: Check,
        found: &mut dyn FnMut(Listed) -> Result<()>,
    ) -> Result<()> {
        let pattern = if deep { "*" } else { "" };
        let each = |path: &str, size| {
            let is_folder = path.is_empty() || path.ends_with('/');
            if is_folder && (deep || path.is_empty()) {
                return Ok(());
            }
            let (path, kind) = (path.as_bytes(), Some(FileKind::File));
            found(Listed { path, kind, size })
        };
        let client = self.client(check);
        client.try_list_below(directory, &[pattern.into()], each)
    }

    fn stat(&self, paths: &[Vec<u8>], check: Check) -> Result<Vec<Outcome<Option<Metadata>>>> {
        let paths = Vec::from_iter(paths.iter().map(|path| String::from_utf8_lossy(path)));
        let paths = Vec::from_iter(paths.iter().map(AsRef::as_ref));
        let heads = self.client(check).heads(&paths)?.into_iter();
        Ok(Vec::from_iter(heads.map(|head| {
            Ok(head.map(|head| {
                // With an unknown time, it counts as changed just now.
                let time = (seconds(&head.last_modified).unwrap_or(i64::MAX), 0);
                Metadata {
                    kind: Some(FileKind::File),
                    size: head.size,
                    mtime: time,
                    ctime: time,
                }
            }))
        })))
    }

    fn read(
        &self,
        paths: &[Vec<u8>],
        check: Check,
        read: ReadCopy,
    ) -> Result<Vec<Result<(), Damage>>> {
        let objects = Vec::from_iter(paths.iter().map(|path| Object {
            path: String::from_utf8_lossy(path).into(),
            size: 0,
        }));
        let outcomes = self.client(check).read(&objects, |index, bytes| {
            let bytes = &mut BufReader::with_capacity(OBJECT_BUFFER, bytes);
            read(index, None, bytes).context(|| format!("read {self}/{}", objects[index].path))
        })?;
        let judge = |outcome: Outcome| match outcome {
            Err(error) if error.code == Code::Missing => Err(Damage::missing()),
            // An object that S3 won't give, such as an archived one, is not known to be damaged.
            outcome => outcome.map_err(Damage::unreadable),
        };
        Ok(outcomes.into_iter().map(judge).collect())
    }

    fn list_own(
        &self,
        directory: &str,
        folders: &[String],
        check: Check,
        found: &mut dyn FnMut(&str, u64),
    ) -> Result<()> {
        self.client(check).list_below(directory, folders, found)
    }

    fn read_own(&self, files: &[Object], check: Check, read: ReadOwn) -> Result<Vec<Outcome>> {
        let outcomes = self.client(check).read(files, read)?.into_iter();
        let judged = outcomes.map(|outcome| match outcome {
            Err(error) if !matches!(error.code, Code::Missing | Code::Archived) => Err(error),
            outcome => Ok(outcome),
        });
        judged.collect()
    }

    fn read_small(&self, path: &str, check: Check) -> Result<Option<Vec<u8>>> {
        self.client(check).read_small(path)
    }

    fn write_own(&self, file: &OwnFile, _: Access, check: Check) -> Result<()> {
        self.client(check).write_small(&file.path, &file.text)?;
        self.client(check).await_listing(&file.path)
    }

    fn write_many(
        &self,
        files: &mut dyn Iterator<Item = Result<OwnFile>>,
        access: Access,
        check: Check,
    ) -> Result<()> {
        let write = |file: &OwnFile| self.write_own(file, access, check);
        parallel::map_on(REQUESTS_AT_ONCE, &files.collect::<Result<Vec<_>>>()?, write).map(drop)
    }

    fn update(&self, path: &str, _: Access, check: Check, change: Change) -> Result<()> {
        self.client(check).update_small(path, change)
    }

    /// The store's credentials need not allow deleting, so the object also stays where it is.
    fn set_aside(&self, path: &str, kept: &str, _: Access, check: Check) -> Result<bool> {
        let text = self.read_small(path, check)?.unwrap_or_default();
        self.client(check).write_small(kept, &text).map(|()| false)
    }

    fn remove(&self, paths: &[Vec<u8>], check: Check) -> Result<()> {
        let remove = |path: &Vec<u8>| self.client(check).remove(&String::from_utf8_lossy(path));
        parallel::map_on(REQUESTS_AT_ONCE, paths, remove).map(drop)
    }
}

/// Seconds since 1970 of a time like `2031-03-31T09:00:00Z`.
fn seconds(utc: &str) -> Option<i64> {
    Some(DateTime::from_str(utc, Format::DateTime).ok()?.secs())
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
