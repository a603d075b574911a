//! `publish`: puts a volume into a store of any kind. The order is data, names, receipt.

pub mod arrange;
pub mod arrived;
pub mod borrow;
pub mod context;
pub mod files;
pub mod fill;
pub mod hide;
pub mod image;
pub mod place;
pub mod put_objects;
pub mod to_s3;
pub mod turn;

use std::collections::{HashMap, HashSet};

use blake3::Hash;
use serde::Deserialize;

use self::arrived::Arrived;
use self::context::{Published, Publishing};
use super::backend::Storage;
use super::bases::Bases;
use super::settings::{Format, Store};
use crate::error::{Code, Error, Kind, Result};
use crate::os::stat::FileKind;
use crate::protocol::Call;
use crate::protocol::paths::Name;
use crate::spool::Slot;
use crate::volume::hex_hash;
use crate::volume::key::Key;
use crate::volume::manifest::Manifest;
use crate::volume::revision::Revision;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    slot: Slot,
    #[serde(with = "hex_hash")]
    manifest_hash: Hash,
    /// If the volume travelled before it was sealed.
    layout_hash: Option<String>,
    store: Store,
    source: Name,
    campaign: Option<Key>,
    /// What the catalog ordered. The volume must hold exactly these.
    files: Vec<Ordered>,
    /// The ids of the revisions that count only once their shot is revealed.
    #[serde(default)]
    hidden: HashSet<u64>,
    /// For the files that are borrowed, or have omitted pieces.
    #[serde(default)]
    bases: Bases,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Ordered {
    id: u64,
    key: Key,
    sequence: u64,
    kind: FileKind,
    size: u64,
    #[serde(with = "hex_hash")]
    blake3: Hash,
    /// As the manifest has it.
    md5: Option<String>,
}

pub fn publish(mut args: Args, call: &Call) -> Result<Published> {
    args.files.sort_by(|a, b| a.key.cmp(&b.key));
    let store = &args.store;
    let (format, access) = (store.known(call)?.store_format, store.access(call)?);
    let claim = args.slot.claim(call)?;
    let ordered = HashMap::<_, _>::from_iter(args.files.iter().map(|file| (file.id, file)));
    let sealed = |file: &Revision| {
        ordered.get(&file.id).map(|ordered| Revision {
            blake3: ordered.blake3,
            md5: ordered.md5.clone(),
            ..file.clone()
        })
    };
    let arrived = &mut Arrived::open(
        &claim,
        args.layout_hash.as_deref(),
        &args.manifest_hash,
        sealed,
    )?;
    let other_hash = blake3::hash(&arrived.text) != args.manifest_hash;
    let flaw = args.difference(&arrived.manifest);
    if let Some(flaw) = flaw.or(other_hash.then(|| "its manifest has another hash".into())) {
        let message = format!(
            "{} is not what was ordered: {flaw}; pack it again",
            claim.directory().display()
        );
        return Err(Error::new(Kind::Damaged, Code::WrongVolume, message));
    }
    let highest = args.files.iter().map(|file| file.sequence).max();
    store.reach(&args.source, highest, call)?;
    let check = &|| claim.check();
    if let Some(gaps) = arrived.gaps(claim.directory())? {
        gaps.fill(store, &args.source, &args.bases, check, call)?;
    }
    let files = arrived.manifest.files.iter();
    let publishing = Publishing {
        hidden: &Vec::from_iter(files.map(|file| args.hidden.contains(&file.id))),
        store,
        arrived,
        manifest: &arrived.manifest,
        text: &arrived.text,
        access,
        bases: &args.bases,
        check,
        call,
    };
    let published = match (store.backend.storage(), format) {
        (Storage::Directory(path), Format::Files) => files::publish(&publishing, path),
        (Storage::Directory(path), Format::Volumes) => image::publish(&publishing, path),
        (Storage::S3(bucket), Format::Files) => to_s3::publish_files(&publishing, bucket),
        (Storage::S3(bucket), Format::Volumes) => to_s3::publish_volume(&publishing, bucket),
    }?;
    // `keep_drafts` removes what this leaves.
    args.bases
        .drafts()
        .values()
        .for_each(|draft| _ = draft.remove());
    Ok(published)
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
        let (_, ordered) = pairs.find(|(a, b)| {
            (a.id, &a.key, a.sequence, a.kind, a.size, a.blake3)
                != (b.id, &b.key, b.sequence, b.kind, b.size, b.blake3)
        })?;
        Some(format!("it lacks that revision of {:?}", ordered.key))
    }
}
