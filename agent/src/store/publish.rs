//! `publish`: puts a volume into a store of any kind. The order is data, names, receipt.

use std::collections::{BTreeMap, HashSet};

use blake3::Hash;
use serde::{Deserialize, Serialize};

use super::receipt::Fates;
use super::receipts::Receipts;
use super::settings::{Format, Place, Store};
use super::{Outcome, files, s3, volumes};
use crate::access::Access;
use crate::error::{Error, Result};
use crate::key::Key;
use crate::protocol::{Call, Check, Failed};
use crate::spool::Slot;
use crate::volume::image::Image;
use crate::volume::manifest::hex_hash;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    slot: Slot,
    #[serde(with = "hex_hash")]
    manifest_hash: Hash,
    store: Store,
    /// The ids of the revisions that count only once their shot is revealed.
    #[serde(default)]
    hidden: HashSet<u64>,
}

#[derive(Default, Serialize)]
pub struct Published {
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

pub fn publish(args: Args, call: &Call) -> Result<Published> {
    let store = &args.store;
    let (format, access) = (store.known(call)?.store_format, store.access(call)?);
    let claim = args.slot.claim(call)?;
    let image = Image::open(&claim.image(), &args.manifest_hash)?;
    if image.manifest.volume != args.slot.volume {
        let (image, volume) = (image.path.display(), &image.manifest.volume);
        return Err(Error::damaged(format!(
            "{image} is another volume, {volume}"
        )));
    }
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
        (Place::Directory(path), Format::Volumes) => volumes::publish(&publishing, path),
        (Place::S3(bucket), Format::Files) => s3::publish_files(&publishing, bucket),
        (Place::S3(bucket), Format::Volumes) => s3::publish_volume(&publishing, bucket),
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
        Ok(Published::default())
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
        let (mut failed, mut fates) = (Vec::new(), self.fates());
        for ((file, outcome), late) in manifest.files.iter().zip(outcomes).zip(late) {
            let id = file.id;
            match outcome {
                Err(error) => failed.push(Failed::of(id, error)),
                Ok(()) => fates.late.extend(late.then_some(id)),
            }
        }
        fates.failed = failed.iter().map(|failed| failed.id).collect();
        receipts.write((manifest, text), Format::Files, fates, self.access)?;
        let escaped = Escaped::list(escaped);
        Ok(Published { failed, escaped })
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
