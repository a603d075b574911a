//! A shot record: the exact set of files that one version of a shot has in a store.
//!
//! It has two lines of JSON: a summary, and either the files or a [`Difference`].

use std::io::{BufRead, BufReader, Read};
use std::time::{SystemTime, UNIX_EPOCH};

use blake3::Hash;
use serde::{Deserialize, Serialize};

use super::difference::{Base, Difference, Lineage};
use super::member::{self, Member};
use crate::error::{Code, Context, Error, Result};
use crate::volume::format::{FORMAT, check_format_up_to};
use crate::volume::key::Key;
use crate::volume::{hex_hash, names};

const NO_SHOT: &str = "none";
/// The format of a record that has a base.
const WITH_BASE: u32 = 2;

pub struct Record {
    /// A key prefix that ends in `/`.
    pub folder: Key,
    /// Of this version. The higher one is the newer.
    pub sequence: u64,
    pub shot: Option<i64>,
    /// In the order of their keys.
    pub files: Vec<Member>,
    /// Set if it was read from a store.
    pub lineage: Option<Lineage>,
}

impl PartialEq for Record {
    fn eq(&self, other: &Self) -> bool {
        self.name() == other.name() && self.files == other.files
    }
}

#[derive(Serialize, Deserialize)]
struct Summary {
    format: u32,
    folder: Key,
    sequence: u64,
    shot: Option<i64>,
    /// Seconds since 1970.
    revealed_at: u64,
    /// Of the second line.
    #[serde(with = "hex_hash")]
    files_hash: Hash,
    #[serde(skip_serializing_if = "Option::is_none")]
    base: Option<Base>,
}

/// `<shot>/<hash of the folder>.<sequence>.jsonl`
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct RecordName {
    pub shot: Option<i64>,
    pub folder_hash: String,
    pub sequence: u64,
}

pub fn folder_hash(folder: &[u8]) -> String {
    blake3::hash(folder).to_hex()[..32].into()
}

/// The directory of a shot's records.
pub fn shot_directory(shot: Option<i64>) -> String {
    shot.map_or(NO_SHOT.into(), |shot| shot.to_string())
}

impl RecordName {
    pub fn text(&self) -> String {
        let directory = shot_directory(self.shot);
        format!(
            "{directory}/{}.{:020}.jsonl",
            self.folder_hash, self.sequence
        )
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (shot, rest) = text.strip_suffix(".jsonl")?.split_once('/')?;
        let (folder_hash, sequence) = rest.split_once('.')?;
        let name = Self {
            shot: shot.parse().ok(),
            folder_hash: folder_hash.into(),
            sequence: sequence.parse().ok()?,
        };
        (name.text() == text).then_some(name)
    }
}

impl Record {
    pub fn name(&self) -> RecordName {
        RecordName {
            shot: self.shot,
            folder_hash: folder_hash(&self.folder),
            sequence: self.sequence,
        }
    }

    /// Of the folder, below `<store>/<source>/`.
    pub fn path(&self) -> Vec<u8> {
        names::folder_path(&self.folder)
    }

    /// A revision with a lower sequence that this version lacks belongs to an older one.
    pub fn newest(&self) -> u64 {
        let sequences = self.files.iter().map(|member| member.file.sequence);
        sequences.fold(self.sequence, u64::max)
    }

    pub fn modes(&self) -> impl Iterator<Item = u32> {
        self.files.iter().map(|member| member.file.mode)
    }

    pub fn member(&self, key: &[u8]) -> Option<&Member> {
        member::find(&self.files, key)
    }

    /// `previous` is the folder's newest record in the store, if this one may build on it.
    pub fn to_bytes(&self, previous: Option<&Record>) -> Result<Vec<u8>> {
        let writing = || "write a shot record";
        let (base, files) = match previous.and_then(|previous| self.after(previous)) {
            Some((base, difference)) => (Some(base), serde_json::to_vec(&difference)),
            None => (None, serde_json::to_vec(&self.files)),
        };
        let mut files = files.context(writing)?;
        files.push(b'\n');
        let now = SystemTime::now().duration_since(UNIX_EPOCH);
        let summary = Summary {
            format: base.map_or(FORMAT, |_| WITH_BASE),
            folder: self.folder.clone(),
            sequence: self.sequence,
            shot: self.shot,
            revealed_at: now.unwrap_or_default().as_secs(),
            files_hash: blake3::hash(&files),
            base,
        };
        let summary = serde_json::to_vec(&summary).context(writing)?;
        files.splice(..0, summary.into_iter().chain(*b"\n"));
        Ok(files)
    }

    fn after(&self, previous: &Self) -> Option<(Base, Difference)> {
        let Lineage { base, touched } = previous.lineage.as_ref()?;
        let builds_on = base.sequence < self.sequence && previous.shot == self.shot;
        let difference = builds_on.then(|| Difference::of(&previous.files, &self.files, touched));
        Some((*base, difference??))
    }

    /// `place` names it in messages. `earlier` gives the folder's record with another sequence.
    pub fn read(
        place: &str,
        name: &RecordName,
        content: &mut dyn Read,
        earlier: &dyn Fn(u64) -> Result<Option<Self>>,
    ) -> Result<Self> {
        let broken = || {
            Error::permanent(
                Code::Receipt,
                format!(
                    "the shot record {place} is damaged; restore it, or get the shot from another site"
                ),
            )
        };
        let (mut content, mut line, mut files) = (BufReader::new(content), Vec::new(), Vec::new());
        let read = content.read_until(b'\n', &mut line);
        read.and_then(|_| content.read_to_end(&mut files))
            .context(|| format!("read {place}"))?;
        check_format_up_to(WITH_BASE, &line, format_args!("the shot record {place}"))?;
        let summary: Summary = serde_json::from_slice(&line).map_err(|_| broken())?;
        let format = summary.base.map_or(FORMAT, |_| WITH_BASE);
        if blake3::hash(&files) != summary.files_hash || summary.format != format {
            return Err(broken());
        }
        let (files, lineage) = match summary.base {
            None => {
                let (sequence, files_hash) = (summary.sequence, summary.files_hash);
                let base = Base {
                    sequence,
                    files_hash,
                };
                let touched = Default::default();
                let files = serde_json::from_slice(&files).map_err(|_| broken())?;
                (files, Lineage { base, touched })
            }
            Some(base) => {
                let changes: Difference = serde_json::from_slice(&files).map_err(|_| broken())?;
                let is_it = |found: &Self| found.lineage.as_ref().is_some_and(|l| l.base == base);
                let found = earlier(base.sequence)?.filter(is_it);
                let lacking = || {
                    let message = format!(
                        "the shot record {place} is damaged, because its base, the folder's record \
                         {:020}, is gone; restore that, or get the shot from another site",
                        base.sequence
                    );
                    Error::permanent(Code::Receipt, message)
                };
                let mut files = found.ok_or_else(lacking)?.files;
                let lineage = changes.apply(base, &mut files);
                (files, lineage)
            }
        };
        let record = Self {
            folder: summary.folder,
            sequence: summary.sequence,
            shot: summary.shot,
            files,
            lineage: Some(lineage),
        };
        (record.name() == *name)
            .then_some(record)
            .ok_or_else(broken)
    }
}
