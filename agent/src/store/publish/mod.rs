//! `publish`: puts a volume into a store of any kind. The order is data, names, receipt.

pub mod arrange;
pub mod arrived;
pub mod borrow;
pub mod context;
pub mod files;
pub mod fill;
pub mod hide;
pub mod image;
pub mod order;
pub mod place;
pub mod put_objects;
pub mod to_s3;
pub mod turn;

use std::collections::HashSet;

use blake3::Hash;
use serde::Deserialize;

use self::context::{Published, Publishing};
use self::order::{Order, Ordered};
use super::backend::Storage;
use super::bases::Bases;
use super::settings::{Format, Store};
use crate::error::Result;
use crate::protocol::Call;
use crate::protocol::paths::Name;
use crate::spool::Slot;
use crate::volume::hex_hash;
use crate::volume::key::Key;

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
    /// The files are only to be kept, and never shown.
    #[serde(default)]
    superseded: bool,
}

pub fn publish(args: Args, call: &Call) -> Result<Published> {
    let store = &args.store;
    let (format, access) = (store.known(call)?.store_format, store.access(call)?);
    let claim = args.slot.claim(call)?;
    let order = Order {
        manifest_hash: &args.manifest_hash,
        layout_hash: args.layout_hash.as_deref(),
        volume: (&args.slot.volume, &args.source, &args.campaign),
        files: &args.files,
    };
    let arrived = &mut order.open(&claim)?;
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
        superseded: args.superseded,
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
