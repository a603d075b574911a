//! A receipt: the store's own record of one volume.
//!
//! It has two lines of JSON: a summary, and the volume's manifest byte for byte. Its name tells
//! enough for most receipts to be ruled out unopened.

use std::io::{BufRead, BufReader, Read};
use std::ops::RangeInclusive;

use blake3::Hash;
use serde::{Deserialize, Serialize};

use crate::error::{Code, Context, Error, Result};
use crate::store::settings::Format;
use crate::volume::checksum::Evidence;
use crate::volume::format::{BORROWING, FORMAT, check_format_up_to, format_of};
use crate::volume::hex_hash;
use crate::volume::key::Key;
use crate::volume::manifest::Manifest;

const NAME_MAX: usize = 255;
const NO_SHOTS: &str = "none";

#[derive(Clone, Serialize, Deserialize)]
pub struct Summary {
    pub format: u32,
    pub store_format: Format,
    #[serde(with = "hex_hash")]
    pub manifest_hash: Hash,
    /// Seconds since 1970. It rises among the receipts of one volume.
    pub published_at: u64,
    pub first_key: Key,
    pub last_key: Key,
    #[serde(flatten)]
    pub fates: Fates,
}

/// What became of a volume's revisions, by id.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Fates {
    /// Those that the store did not get, in rising order.
    pub failed: Vec<u64>,
    /// Those of `failed` that a person has removed, in rising order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub evicted: Vec<u64>,
    /// Those that came after a newer revision of their key, or were sent as superseded.
    pub late: Vec<u64>,
    /// Those that count only once a shot record names them, in rising order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hidden: Vec<u64>,
    /// Those that were there already, and what showed them to be the source's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub adopted: Vec<(u64, Evidence)>,
    /// Those that the source has under another key now, with that key.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub moved: Vec<(u64, Key)>,
}

/// `<highest sequence>.<volume>.<hash>.<first shot>_<last shot>.jsonl`
pub struct ReceiptName {
    pub text: String,
    pub highest: u64,
    pub volume: String,
    shots: RangeInclusive<i64>,
}

impl ReceiptName {
    /// With the hash in the name, a volume that was packed again keeps both its receipts.
    pub fn text(manifest: &Manifest, hash: &Hash) -> String {
        let files = || manifest.files.iter();
        let highest = files().map(|file| file.sequence).max().unwrap_or(0);
        let stem = format!("{highest:020}.{}.{}", manifest.volume, &hash.to_hex()[..16]);
        let shots = || files().filter_map(|file| file.shot);
        let name = match shots().min().zip(shots().max()) {
            Some((first, last)) => format!("{stem}.{first}_{last}.jsonl"),
            None => format!("{stem}.{NO_SHOTS}.jsonl"),
        };
        if name.len() > NAME_MAX {
            return format!("{stem}.jsonl");
        }
        name
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (highest, rest) = text.strip_suffix(".jsonl")?.split_once('.')?;
        let (before, last) = rest.rsplit_once('.')?;
        let (rest, shots) = match last.split_once('_') {
            Some((first, last)) => (before, first.parse().ok()?..=last.parse().ok()?),
            None if last == NO_SHOTS => (before, RangeInclusive::new(0, -1)),
            None => (rest, i64::MIN..=i64::MAX),
        };
        Some(Self {
            text: text.into(),
            highest: highest.parse().ok()?,
            volume: rest.rsplit_once('.')?.0.into(),
            shots,
        })
    }

    /// The first and the last shot that it may have.
    pub fn shots(&self) -> (i64, i64) {
        (*self.shots.start(), *self.shots.end())
    }

    pub fn may_have(&self, shot: i64) -> bool {
        self.shots.contains(&shot)
    }
}

/// A receipt of which only the summary has been read.
pub struct Receipt<'a> {
    pub summary: Summary,
    place: String,
    rest: BufReader<&'a mut dyn Read>,
}

impl<'a> Receipt<'a> {
    /// `place` names it in messages.
    pub fn open(place: String, content: &'a mut dyn Read) -> Result<Self> {
        let (mut rest, mut line) = (BufReader::new(content), Vec::new());
        rest.read_until(b'\n', &mut line)
            .context(|| format!("read {place}"))?;
        if !matches!(format_of(&line), Some(FORMAT | BORROWING)) {
            let mut manifest = Vec::new();
            rest.read_to_end(&mut manifest)
                .context(|| format!("read {place}"))?;
            refuse_later(&line, &manifest, &place)?;
            return Err(broken(&place));
        }
        let summary: Summary = serde_json::from_slice(&line).map_err(|_| broken(&place))?;
        Ok(Self {
            summary,
            place,
            rest,
        })
    }

    /// The manifest, with only the revisions that the store got.
    pub fn held(self) -> Result<Manifest> {
        let (summary, mut manifest) = self.whole()?;
        let failed = &summary.fates.failed;
        manifest
            .files
            .retain(|file| failed.binary_search(&file.id).is_err());
        Ok(manifest)
    }

    pub fn whole(mut self) -> Result<(Summary, Manifest)> {
        let mut text = Vec::new();
        self.rest
            .read_to_end(&mut text)
            .context(|| format!("read {}", self.place))?;
        if blake3::hash(&text) != self.summary.manifest_hash {
            return Err(broken(&self.place));
        }
        let manifest = Manifest::parse(&text).map_err(|_| broken(&self.place))?;
        Ok((self.summary, manifest))
    }
}

/// No hash covers the summary, so above a manifest of a known format a higher number is damage.
pub fn refuse_later(summary: &[u8], manifest: &[u8], place: &str) -> Result<()> {
    let later = check_format_up_to(BORROWING, summary, format_args!("the receipt {place}"));
    if later.is_err() && matches!(format_of(manifest), Some(FORMAT | BORROWING)) {
        return Ok(());
    }
    later
}

/// Going on without the receipt could put an old revision in the place of a new one.
fn broken(place: &str) -> Error {
    Error::permanent(
        Code::Receipt,
        format!("the receipt {place} is damaged; restore it, or move it out of the store"),
    )
}
