//! Receipts: the store's own record of what it holds.
//!
//! A receipt has two lines of JSON: a summary, and the volume's manifest byte for byte. Its name
//! starts with the highest sequence in it, so most receipts can be ruled out unopened.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use blake3::Hash;
use serde::{Deserialize, Serialize};

use super::OWN;
use crate::disk;
use crate::error::{Context, Error, Result};
use crate::key::Key;
use crate::protocol::Call;
use crate::volume::image::Image;
use crate::volume::manifest::{FORMAT, Manifest, Revision, check_format, hex_hash};

#[derive(Serialize, Deserialize)]
struct Summary {
    format: u32,
    store_format: String,
    #[serde(with = "hex_hash")]
    manifest_hash: Hash,
    /// Seconds since 1970.
    published_at: u64,
    first_key: Key,
    last_key: Key,
    /// The ids in the manifest that the store did not get, in rising order.
    failed: Vec<u64>,
    /// The ids that came after a newer revision of their key.
    late: Vec<u64>,
}

/// The receipts of one source. Use them under that source's lock.
pub struct Receipts(PathBuf);

impl Receipts {
    pub fn open(store: &Path, source: &str) -> Result<Self> {
        let directory = store.join(OWN).join("receipts").join(source);
        fs::create_dir_all(&directory).at("make", &directory)?;
        Ok(Self(directory))
    }

    /// For each of `files`, whether the store has had a newer revision of its key.
    pub fn late(&self, files: &[Revision], call: &Call) -> Result<Vec<bool>> {
        let mut late = vec![false; files.len()];
        let Some(lowest) = files.iter().map(|file| file.sequence).min() else {
            return Ok(late);
        };
        for entry in fs::read_dir(&self.0).at("list", &self.0)? {
            call.check()?;
            let name = entry.at("list", &self.0)?.file_name();
            let highest = name
                .to_str()
                .and_then(|name| name.split('.').next()?.parse().ok());
            if highest.is_none_or(|highest: u64| highest <= lowest) {
                continue;
            }
            let receipt = Receipt::open(self.0.join(name))?;
            let Summary {
                first_key,
                last_key,
                ..
            } = &receipt.summary;
            let next = files.get(files.partition_point(|file| file.key < *first_key));
            if next.is_none_or(|file| file.key > *last_key) {
                continue;
            }
            for held in receipt.held()? {
                if let Ok(index) = files.binary_search_by(|file| file.key.cmp(&held.key)) {
                    late[index] |= held.sequence > files[index].sequence;
                }
            }
        }
        Ok(late)
    }

    /// Writes the volume's receipt durably, by way of the temporary file `draft`.
    pub fn write(
        &self,
        image: &Image,
        mut failed: Vec<u64>,
        late: Vec<u64>,
        draft: &Path,
    ) -> Result<()> {
        let Manifest { volume, files, .. } = &image.manifest;
        let manifest_hash = blake3::hash(&image.text);
        let highest = files.iter().map(|file| file.sequence).max().unwrap_or(0);
        // With the hash in the name, a volume that was packed anew keeps both its receipts.
        let path = self.0.join(format!(
            "{highest:020}.{volume}.{}.jsonl",
            &manifest_hash.to_hex()[..16]
        ));
        // What an earlier call delivered is still there, whatever has become of the image.
        if let Ok(earlier) = Receipt::open(path.clone()) {
            failed.retain(|id| earlier.summary.failed.binary_search(id).is_ok());
        }
        failed.sort_unstable();
        let key = |file: Option<&Revision>| file.map(|file| file.key.clone()).unwrap_or_default();
        let summary = Summary {
            format: FORMAT,
            store_format: "files".into(),
            manifest_hash,
            published_at: SystemTime::now()
                .duration_since(UNIX_EPOCH)
                .unwrap_or_default()
                .as_secs(),
            first_key: key(files.first()),
            last_key: key(files.last()),
            failed,
            late,
        };
        let line = serde_json::to_vec(&summary).at("write", &path)?;
        disk::write_whole(draft, &path, &[&line, b"\n", &image.text])
    }
}

/// A receipt of which only the summary has been read.
struct Receipt {
    path: PathBuf,
    summary: Summary,
    rest: BufReader<File>,
}

impl Receipt {
    fn open(path: PathBuf) -> Result<Self> {
        let mut rest = BufReader::new(File::open(&path).at("open", &path)?);
        let mut line = Vec::new();
        rest.read_until(b'\n', &mut line).at("read", &path)?;
        let summary: Summary = serde_json::from_slice(&line).map_err(|_| broken(&path))?;
        check_format(summary.format)?;
        Ok(Self {
            path,
            summary,
            rest,
        })
    }

    /// The revisions that the store got.
    fn held(mut self) -> Result<Vec<Revision>> {
        let mut text = Vec::new();
        self.rest.read_to_end(&mut text).at("read", &self.path)?;
        if blake3::hash(&text) != self.summary.manifest_hash {
            return Err(broken(&self.path));
        }
        let mut files = Manifest::parse(&text)
            .map_err(|_| broken(&self.path))?
            .files;
        files.retain(|file| self.summary.failed.binary_search(&file.id).is_err());
        Ok(files)
    }
}

/// Going on without the receipt could put an old revision in the place of a new one.
fn broken(path: &Path) -> Error {
    Error::permanent(format!(
        "the receipt {} is damaged; restore it, or move it out of the store",
        path.display()
    ))
}
