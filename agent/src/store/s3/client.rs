//! Lists and reads objects. Small ones go in batches through the spool, and large ones stream.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::time::{Duration, Instant};

use serde::Deserialize;

use super::Bucket;
use super::process::{Download, Process, Upload};
use crate::error::{Code, Context, Error, Kind, Result};
use crate::protocol::{Call, Check};
use crate::s5cmd::{self, Refusal};
use crate::scratch::Scratch;
use crate::store::{OWN, Outcome};
use crate::{disk, parallel};

/// A larger object gets an s5cmd of its own, and never touches the spool.
pub const SMALL: u64 = 32 << 20;
/// The most that a call has in the spool at once.
const BATCH_BYTES: u64 = 256 << 20;
const BATCH_OBJECTS: usize = 10_000;
const LISTED_WITHIN: Duration = Duration::from_secs(60);

pub struct Object {
    /// Below the store.
    pub path: String,
    pub size: u64,
}

#[derive(Clone, Copy)]
pub struct Client<'a> {
    pub(super) bucket: &'a Bucket,
    pub(super) check: Check<'a>,
}

/// A line of `ls` or `head`.
#[derive(Clone, Deserialize)]
pub struct Listed {
    key: String,
    #[serde(default)]
    pub size: u64,
    /// RFC 3339. From `head` it is whole seconds in UTC, and so sorts as text.
    #[serde(default)]
    pub last_modified: String,
}

impl Client<'_> {
    pub(super) fn url(self, path: &str) -> String {
        format!("{}/{path}", self.bucket)
    }

    pub(super) fn scratch(self) -> Result<Scratch> {
        Scratch::new(self.bucket.spool()?, &Call::detached())
    }

    /// Has one s5cmd run all the commands, in `directory`.
    pub(super) fn run(
        self,
        directory: &Path,
        commands: impl IntoIterator<Item = Vec<String>>,
        report: impl FnMut(&str),
    ) -> Result<Vec<Refusal>> {
        // No path here has a line break, so each command makes a line.
        let lines = commands.into_iter().filter_map(|words| s5cmd::line(&words));
        let (lines, path) = (lines.collect::<String>(), directory.join("commands"));
        if lines.is_empty() {
            return Ok(Vec::new());
        }
        let input = fs::write(&path, lines).and_then(|()| File::open(&path));
        let mut command = Process::command(self, &["run"])?;
        command
            .current_dir(directory)
            .stdin(input.at("write", &path)?);
        Process::start(self, command, None)?.finish(report)
    }

    /// The last names and the sizes of the objects whose paths start with `prefix`.
    pub fn list(self, prefix: &str) -> Result<Vec<(String, u64)>> {
        let command = Process::command(self, &["ls", &self.url(prefix)])?;
        let mut found = Vec::new();
        let refusals = Process::start(self, command, None)?.finish(|line| {
            if let Ok(Listed { key, size, .. }) = serde_json::from_str(line) {
                found.push((key.rsplit('/').next().unwrap_or_default().into(), size));
            }
        })?;
        self.only_missing(&refusals).map(|()| found)
    }

    /// Gives `found` the path below `directory` and the size of all that matches a pattern there.
    /// One that ends in `/` matches a directory's entries, and `*` matches at any depth.
    pub fn list_below(
        self,
        directory: &str,
        patterns: &[String],
        mut found: impl FnMut(&str, u64),
    ) -> Result<()> {
        let top = self.url(directory);
        let ls = |pattern| vec!["ls".into(), format!("{top}{pattern}")];
        let refusals = self.run(self.scratch()?.path(), patterns.iter().map(ls), |line| {
            if let Ok(Listed { key, size, .. }) = serde_json::from_str(line)
                && let Some(path) = key.strip_prefix(&top)
            {
                found(path, size);
            }
        })?;
        self.only_missing(&refusals)
    }

    /// s5cmd lists no object that is newer than this node's clock, and the next holder of the
    /// lock must see this one.
    pub fn await_listing(self, path: &str) -> Result<()> {
        self.await_listed(|| Ok(self.list(path)?.is_empty().then(|| path.into())))
    }

    /// `unlisted` gives a path that is still to be waited for.
    fn await_listed(self, mut unlisted: impl FnMut() -> Result<Option<String>>) -> Result<()> {
        let start = Instant::now();
        while let Some(path) = unlisted()? {
            if start.elapsed() > LISTED_WITHIN {
                return Err(Error::passing(
                    Code::S3Unavailable,
                    format!(
                        "{} is not listed after {LISTED_WITHIN:?}; set this node's clock",
                        self.url(&path)
                    ),
                ));
            }
            std::thread::sleep(Duration::from_millis(200));
        }
        Ok(())
    }

    /// The size of each object, or None where there is none.
    pub fn sizes(self, paths: &[&str]) -> Result<Vec<Option<u64>>> {
        let heads = self.heads(paths)?.into_iter();
        Ok(heads.map(|head| head.map(|head| head.size)).collect())
    }

    /// None where there is no object.
    pub fn heads(self, paths: &[&str]) -> Result<Vec<Option<Listed>>> {
        let head = |path: &&str| vec!["head".into(), "--raw".into(), self.url(path)];
        let mut heads = HashMap::new();
        let refusals = self.run(self.scratch()?.path(), paths.iter().map(head), |line| {
            if let Ok(head) = serde_json::from_str::<Listed>(line) {
                heads.insert(head.key.clone(), head);
            }
        })?;
        self.only_missing(&refusals)?;
        let heads: Vec<_> = paths
            .iter()
            .map(|path| heads.get(&self.url(path)).cloned())
            .collect();
        // Taking silence for absence could overwrite an object.
        if heads.iter().flatten().count() + refusals.len() != paths.len() {
            return Err(Error::passing(
                Code::S3Unavailable,
                format!(
                    "s5cmd did not tell of every object in {}; try again, and use s5cmd 2.3",
                    self.bucket
                ),
            ));
        }
        Ok(heads)
    }

    fn only_missing(self, refusals: &[Refusal]) -> Result<()> {
        match refusals.iter().find(|refusal| !refusal.missing) {
            Some(refusal) => Err(self.refused(refusal)),
            None => Ok(()),
        }
    }

    fn refused(self, refusal: &Refusal) -> Error {
        Error::permanent(
            Code::S3Refused,
            format!(
                "{}: {}; check store_endpoint_url and store_region",
                self.bucket, refusal.reason
            ),
        )
    }

    /// Gives `read` the index and the bytes of each object. An outcome's error is why S3 refused.
    pub fn read<R: Send>(
        self,
        objects: &[Object],
        read: impl Fn(usize, &mut dyn Read) -> Result<R> + Sync,
    ) -> Result<Vec<Outcome<R>>> {
        let (batches, large) = batches(objects.iter().map(|object| object.size));
        let mut outcomes = parallel::map(
            &large,
            || (),
            |(), &index| {
                Ok((
                    index,
                    match Download::open(self, &objects[index].path)? {
                        Ok(mut content) => Ok(read(index, &mut content)?),
                        Err(refusal) => Err(refusal.error()),
                    },
                ))
            },
        )?;
        for batch in batches {
            let scratch = self.scratch()?;
            let with_data = batch.iter().filter(|&&index| objects[index].size > 0);
            let commands = with_data.map(|&index| {
                let (url, name) = (self.url(&objects[index].path), s5cmd::whole(index as u64));
                vec!["cp".into(), "--raw".into(), url, name]
            });
            let refusals = self.run(scratch.path(), commands, |_| {})?;
            let reasons: HashMap<_, _> = refusals.iter().map(|r| (r.id(), r)).collect();
            outcomes.extend(parallel::map_runs(
                &batch,
                || (),
                |(), &index| {
                    (self.check)()?;
                    let path = scratch.path().join(s5cmd::whole(index as u64));
                    Ok((
                        index,
                        match reasons.get(&Some(index as u64)) {
                            Some(refusal) => Err(refusal.error()),
                            None if objects[index].size == 0 => Ok(read(index, &mut io::empty())?),
                            None => Ok(read(index, &mut disk::open(&path)?)?),
                        },
                    ))
                },
            )?);
        }
        outcomes.sort_by_key(|(index, _)| *index);
        Ok(outcomes.into_iter().map(|(_, outcome)| outcome).collect())
    }

    /// None if the bucket is there and the object isn't.
    pub fn read_small(self, path: &str) -> Result<Option<Vec<u8>>> {
        let mut bytes = Vec::new();
        match Download::open(self, path) {
            Ok(Ok(mut content)) => {
                let read = content.read_to_end(&mut bytes);
                read.context(|| format!("read {}", self.url(path)))?;
                Ok(Some(bytes))
            }
            // An answer to HEAD has no body, so only a listing tells what is wrong.
            Ok(Err(refusal)) => self
                .list(path)
                .and(self.only_missing(&[refusal]))
                .map(|()| None),
            Err(error) if error.kind == Kind::Permanent => self.list(path).and(Err(error)),
            Err(error) => Err(error),
        }
    }

    /// Writes one of the store's own objects, and reads it back.
    pub fn write_small(self, path: &str, bytes: &[u8]) -> Result<()> {
        let size = bytes.len() as u64;
        if let Some(refusal) = Upload::open(self, path, size)?.finish(&mut &*bytes, size)? {
            return Err(self.refused(&refusal));
        }
        if self.read_small(path)?.as_deref() == Some(bytes) {
            return Ok(());
        }
        Err(self.garbled(path))
    }

    /// As `write_small` and `await_listing`, for many objects with their paths below `directory`.
    pub fn write_many(self, directory: &str, texts: &[(String, Vec<u8>)]) -> Result<()> {
        let objects = Vec::from_iter(texts.iter().map(|(name, text)| Object {
            path: format!("{directory}{name}"),
            size: text.len() as u64,
        }));
        let (scratch, mut commands) = (self.scratch()?, Vec::new());
        for (index, ((_, text), object)) in (0..).zip(texts.iter().zip(&objects)) {
            let (name, url) = (s5cmd::whole(index), self.url(&object.path));
            let draft = scratch.path().join(&name);
            fs::write(&draft, text).at("write", &draft)?;
            commands.push(vec!["cp".into(), "--raw".into(), name, url]);
        }
        if let Some(refusal) = self.run(scratch.path(), commands, |_| {})?.first() {
            return Err(self.refused(refusal));
        }
        drop(scratch);
        let same = self.read(&objects, |index, content| {
            let mut bytes = Vec::new();
            let read = content.read_to_end(&mut bytes);
            read.context(|| format!("read {}", self.url(&objects[index].path)))?;
            Ok(bytes == texts[index].1)
        })?;
        if let Some(index) = same.iter().position(|same| *same != Ok(true)) {
            return Err(self.garbled(&objects[index].path));
        }
        let mut unlisted = BTreeSet::from_iter(texts.iter().map(|(name, _)| name.clone()));
        self.await_listed(|| {
            let names = Vec::from_iter(unlisted.iter().cloned());
            self.list_below(directory, &names, |name, _| drop(unlisted.take(name)))?;
            Ok(unlisted.first().map(|name| format!("{directory}{name}")))
        })
    }

    fn garbled(self, path: &str) -> Error {
        Error::passing(
            Code::S3Unavailable,
            format!(
                "{} reads back as other bytes than were written; check the server",
                self.url(path)
            ),
        )
    }

    /// Shows that objects can be put. Publishing removes none, so that need not be allowed.
    pub fn try_writing(self) -> Result<()> {
        let path = format!("{OWN}/write-test");
        self.write_small(&path, b"shotrelay doctor wrote this. It may be removed.\n")?;
        let command = Process::command(self, &["rm", "--raw", &self.url(&path)])?;
        let _ = Process::start(self, command, None)?.finish(|_| {});
        Ok(())
    }
}

/// The indexes of the small objects in batches, and those of the large ones.
pub fn batches(sizes: impl Iterator<Item = u64>) -> (Vec<Vec<usize>>, Vec<usize>) {
    let (mut batches, mut large, mut bytes) = (Vec::<Vec<_>>::new(), Vec::new(), 0);
    for (index, size) in sizes.enumerate() {
        match batches.last_mut() {
            _ if size > SMALL => large.push(index),
            Some(batch) if bytes + size <= BATCH_BYTES && batch.len() < BATCH_OBJECTS => {
                batch.push(index);
                bytes += size;
            }
            _ => {
                batches.push(vec![index]);
                bytes = size;
            }
        }
    }
    (batches, large)
}
