//! `publish`: puts a volume into a store of any kind. The order is data, names, receipt.

pub mod files;
pub mod hide;
pub mod image;
pub mod place;
pub mod put_objects;
pub mod to_s3;
pub mod unpack;

use std::collections::{BTreeMap, HashSet};

use blake3::Hash;
use serde::{Deserialize, Serialize};

use super::Outcome;
use super::receipts::Receipts;
use super::receipts::receipt::Fates;
use super::settings::{Format, Place, Store};
use crate::error::{Code, Error, Kind, Result};
use crate::os::permissions::Access;
use crate::protocol::paths::Name;
use crate::protocol::{Call, Check, Failed};
use crate::spool::Slot;
use crate::volume::image::Image;
use crate::volume::key::Key;
use crate::volume::manifest::{FileKind, Manifest, Revision, hex_hash};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    slot: Slot,
    #[serde(with = "hex_hash")]
    manifest_hash: Hash,
    store: Store,
    source: Name,
    campaign: Option<Key>,
    /// What the catalog ordered. The volume must hold exactly these.
    files: Vec<Ordered>,
    /// The ids of the revisions that count only once their shot is revealed.
    #[serde(default)]
    hidden: HashSet<u64>,
}

#[derive(Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
struct Ordered {
    id: u64,
    key: Key,
    sequence: u64,
    kind: FileKind,
    size: u64,
    #[serde(with = "hex_hash")]
    blake3: Hash,
}

/// Each revision that was ordered is in one of the three lists.
#[derive(Default, Serialize)]
pub struct Published {
    stored: Vec<u64>,
    /// The store has had a newer revision, and doesn't show these.
    late: Vec<u64>,
    failed: Vec<Failed>,
    escaped: Vec<Escaped>,
}

#[derive(Serialize)]
pub struct Escaped {
    pub key: Key,
    pub path: Key,
}

impl Escaped {
    pub fn list(paths: BTreeMap<Key, Key>) -> Vec<Self> {
        Vec::from_iter(paths.into_iter().map(|(key, path)| Self { key, path }))
    }
}

pub fn publish(mut args: Args, call: &Call) -> Result<Published> {
    args.files.sort_by(|a, b| a.key.cmp(&b.key));
    let store = &args.store;
    let (format, access) = (store.known(call)?.store_format, store.access(call)?);
    let claim = args.slot.claim(call)?;
    let image = Image::open(&claim.image(), &args.manifest_hash)?;
    if let Some(flaw) = args.difference(&image.manifest) {
        let message = format!("{} is not what was ordered: {flaw}", image.path.display());
        return Err(Error::new(Kind::Damaged, Code::WrongVolume, message));
    }
    let highest = args.files.iter().map(|file| file.sequence).max();
    store.reach(&args.source, highest, call)?;
    let files = image.manifest.files.iter();
    let publishing = Publishing {
        hidden: &Vec::from_iter(files.map(|file| args.hidden.contains(&file.id))),
        store,
        image: &image,
        access,
        check: &|| claim.check(),
        call,
    };
    match (&store.place, format) {
        (Place::Directory(path), Format::Files) => files::publish(&publishing, path),
        (Place::Directory(path), Format::Volumes) => image::publish(&publishing, path),
        (Place::S3(bucket), Format::Files) => to_s3::publish_files(&publishing, bucket),
        (Place::S3(bucket), Format::Volumes) => to_s3::publish_volume(&publishing, bucket),
    }
}

impl Args {
    /// The origin writes the manifest, and its hash only shows that nobody has changed it since.
    fn difference(&self, manifest: &Manifest) -> Option<String> {
        let Manifest {
            volume,
            source,
            campaign,
            files,
            ..
        } = manifest;
        if (volume, source, campaign) != (&self.slot.volume, &self.source, &self.campaign) {
            return Some(format!("it is another volume, {volume} of {source}"));
        }
        if files.len() != self.files.len() {
            return Some(format!(
                "it has {} files, not {}",
                files.len(),
                self.files.len()
            ));
        }
        let mut pairs = files.iter().zip(&self.files);
        let (_, ordered) = pairs.find(|&(file, ordered)| {
            let &Revision {
                id,
                ref key,
                sequence,
                kind,
                size,
                blake3,
                ..
            } = file;
            let key = key.clone();
            *ordered
                != Ordered {
                    id,
                    key,
                    sequence,
                    kind,
                    size,
                    blake3,
                }
        })?;
        Some(format!("it lacks that revision of {:?}", ordered.key))
    }
}

/// What every kind of store needs to take a volume.
pub struct Publishing<'a> {
    pub store: &'a Store,
    pub image: &'a Image,
    /// For each of the manifest's revisions.
    pub hidden: &'a [bool],
    pub access: Access,
    pub check: Check<'a>,
    pub call: &'a Call,
}

impl Publishing<'_> {
    pub fn lock(&self) -> Result<Receipts<'_>> {
        Receipts::lock(
            self.store,
            &self.image.manifest.source,
            self.check,
            self.call,
        )
    }

    /// Writes the receipt of a volume that is kept whole.
    pub fn record_volume(&self) -> Result<Published> {
        let manifest = (&self.image.manifest, &self.image.text[..]);
        self.lock()?
            .write(manifest, Format::Volumes, self.fates(), self.access)?;
        Ok(Published {
            stored: manifest.0.files.iter().map(|file| file.id).collect(),
            ..Published::default()
        })
    }

    /// Writes the receipt of a volume whose files are kept one by one.
    pub fn record_files(
        &self,
        receipts: &Receipts,
        outcomes: Vec<Outcome>,
        late: &[bool],
        escaped: BTreeMap<Key, Key>,
    ) -> Result<Published> {
        let Image { manifest, text, .. } = self.image;
        let (mut stored, mut failed, mut fates) = (Vec::new(), Vec::new(), self.fates());
        for ((file, outcome), late) in manifest.files.iter().zip(outcomes).zip(late) {
            let id = file.id;
            match outcome {
                Err(error) => failed.push(Failed::of(id, error)),
                Ok(()) if *late => fates.late.push(id),
                Ok(()) => stored.push(id),
            }
        }
        let late = fates.late.clone();
        fates.failed = failed.iter().map(|failed| failed.id).collect();
        receipts.write((manifest, text), Format::Files, fates, self.access)?;
        let escaped = Escaped::list(escaped);
        Ok(Published {
            stored,
            late,
            failed,
            escaped,
        })
    }

    fn fates(&self) -> Fates {
        let files = self.image.manifest.files.iter().zip(self.hidden);
        let mut hidden =
            Vec::from_iter(files.filter_map(|(file, hidden)| hidden.then_some(file.id)));
        hidden.sort_unstable();
        Fates {
            hidden,
            ..Fates::default()
        }
    }
}
