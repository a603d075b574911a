//! `audit_read`: reads the files, images and receipts that the catalog names.

use blake3::Hash;
use serde::{Deserialize, Serialize};

use super::files::{self, Expected};
use super::image::{self, Verdict};
use super::reader::Reader;
use super::receipt::{self, Sealed};
use super::superseded;
use crate::error::Result;
use crate::protocol::Call;
use crate::protocol::paths::Name;
use crate::spool::read_rate::ReadRate;
use crate::store::damage::Damage;
use crate::store::layout::receipts_directory;
use crate::store::publish::context::Escaped;
use crate::store::settings::{Format, Store};
use crate::volume::hex_hash;
use crate::volume::key::Key;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    store: Store,
    source: Name,
    files: Vec<Expected>,
    /// Replaced revisions, with the paths in `superseded/` that may have them.
    kept: Vec<(Expected, Vec<Key>)>,
    volumes: Vec<Volume>,
    read_rate: Option<ReadRate>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Volume {
    name: Name,
    campaign: Option<Key>,
    #[serde(with = "hex_hash")]
    manifest_hash: Hash,
    /// As `audit_list` named them.
    receipts: Vec<String>,
    /// Whether its image is read too.
    image: bool,
    #[serde(default)]
    doubted: Vec<Expected>,
}

#[derive(Serialize)]
pub struct Found {
    /// By their index among the arguments.
    files: Vec<(usize, Damage)>,
    escaped: Vec<Escaped>,
    kept: Vec<Option<Damage>>,
    volumes: Vec<OfVolume>,
}

#[derive(Default, Serialize)]
struct OfVolume {
    has_receipt: bool,
    /// The damaged ones, with their paths below the store.
    receipts: Vec<(String, Damage)>,
    image: Verdict,
}

pub fn read(args: Args, call: &Call) -> Result<Found> {
    let format = args.store.existing(call)?.store_format;
    let reader = Reader::new(&args.store, args.read_rate.as_ref(), call)?;
    let located = files::locate(&reader, &args.source, &Vec::from_iter(&args.files))?;
    let damage = located.damage.into_iter().enumerate();
    let found = Found {
        files: damage.filter_map(|(at, one)| Some((at, one?))).collect(),
        escaped: located.escaped,
        kept: superseded::check(&reader, &args.source, &args.kept)?,
        volumes: volumes(&reader, &args.source, format, &args.volumes)?,
    };
    // A disk that was unmounted meanwhile must not be mistaken for an empty one.
    args.store.existing(call).map(|_| found)
}

fn volumes(
    reader: &Reader,
    source: &str,
    format: Format,
    volumes: &[Volume],
) -> Result<Vec<OfVolume>> {
    let names = volumes.iter().flat_map(|volume| &volume.receipts);
    let names = Vec::from_iter(names.map(String::as_str));
    let mut receipts = receipt::read(reader, source, &names)?.into_iter();
    let directory = receipts_directory(source);
    let (mut found, mut images) = (Vec::new(), Vec::<(usize, Sealed)>::new());
    for (index, volume) in volumes.iter().enumerate() {
        let (mut of, mut sealed) = (OfVolume::default(), None);
        for (name, receipt) in volume.receipts.iter().zip(&mut receipts) {
            match receipt {
                // Only offsets into an image need exactly the manifest that the catalog knows.
                Ok(receipt)
                    if format == Format::Volumes
                        && receipt.summary.manifest_hash != volume.manifest_hash => {}
                Ok(receipt) => sealed = Some(receipt.sealed),
                Err(damage) => of.receipts.push((format!("{directory}{name}"), damage)),
            }
        }
        of.has_receipt = sealed.is_some();
        if volume.image {
            let path = image::path(source, volume.campaign.as_ref(), &volume.name);
            let from_image = || image::manifest_in(reader, path, &volume.manifest_hash);
            match sealed.map_or_else(from_image, |sealed| Ok(Ok(sealed)))? {
                Ok(sealed) => images.push((index, sealed)),
                Err(damage) => of.image = Verdict::of_all(damage),
            }
        }
        found.push(of);
    }
    let sealed = Vec::from_iter(images.iter().map(|(_, sealed)| sealed));
    let doubted = Vec::from_iter(images.iter().map(|&(index, _)| &volumes[index].doubted[..]));
    for ((index, _), verdict) in images
        .iter()
        .zip(image::check(reader, source, &sealed, &doubted, false)?)
    {
        found[*index].image = verdict;
    }
    Ok(found)
}
