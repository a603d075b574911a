//! A shot record: the exact set of files that one version of a shot has in a store.
//!
//! It has two lines of JSON: a summary, and the files.

use std::io::{BufRead, BufReader, Read};
use std::time::{SystemTime, UNIX_EPOCH};

use blake3::Hash;
use serde::{Deserialize, Serialize};

use crate::error::{Code, Context, Error, Result};
use crate::protocol::paths::Name;
use crate::volume::format::{FORMAT, check_format};
use crate::volume::key::Key;
use crate::volume::revision::Revision;
use crate::volume::{hex_hash, names};

const NO_SHOT: &str = "none";

#[derive(PartialEq)]
pub struct Record {
    /// A key prefix that ends in `/`.
    pub folder: Key,
    /// Of this version. The higher one is the newer.
    pub sequence: u64,
    pub shot: Option<i64>,
    /// In the order of their keys.
    pub files: Vec<Member>,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub struct Member {
    /// Its offset is 0. The volume's receipt has the real one.
    pub file: Revision,
    /// What brought it to this store.
    pub volume: Option<Name>,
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
        let index = self.files.binary_search_by(|m| m.file.key[..].cmp(key));
        index.ok().map(|index| &self.files[index])
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let writing = || "write a shot record";
        let mut files = serde_json::to_vec(&self.files).context(writing)?;
        files.push(b'\n');
        let now = SystemTime::now().duration_since(UNIX_EPOCH);
        let summary = Summary {
            format: FORMAT,
            folder: self.folder.clone(),
            sequence: self.sequence,
            shot: self.shot,
            revealed_at: now.unwrap_or_default().as_secs(),
            files_hash: blake3::hash(&files),
        };
        let summary = serde_json::to_vec(&summary).context(writing)?;
        files.splice(..0, summary.into_iter().chain(*b"\n"));
        Ok(files)
    }

    /// `place` names it in messages.
    pub fn read(place: &str, name: &RecordName, content: &mut dyn Read) -> Result<Self> {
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
        check_format(&line, format_args!("the shot record {place}"))?;
        let summary: Summary = serde_json::from_slice(&line).map_err(|_| broken())?;
        let record = Self {
            folder: summary.folder,
            sequence: summary.sequence,
            shot: summary.shot,
            files: serde_json::from_slice(&files).map_err(|_| broken())?,
        };
        let whole = blake3::hash(&files) == summary.files_hash && record.name() == *name;
        let whole = whole && summary.format == FORMAT;
        whole.then_some(record).ok_or_else(broken)
    }
}
