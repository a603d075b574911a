//! `publish`: puts a volume's files into a store. The order is data, names, receipt.

use std::fs::{self, File};
use std::path::Path;

use blake3::Hash;
use rustix::fs::syncfs;
use serde::{Deserialize, Serialize};

use super::place::Placing;
use super::receipt::Receipts;
use super::unpack::unpack;
use super::{Identity, OWN};
use crate::beneath;
use crate::error::{Context, Error, Result};
use crate::key::Key;
use crate::lock::Transient;
use crate::paths::Absolute;
use crate::protocol::{Call, Failed};
use crate::scratch::Scratch;
use crate::spool::Slot;
use crate::volume::image::Image;
use crate::volume::manifest::hex_hash;
use crate::volume::names::Tree;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    slot: Slot,
    #[serde(with = "hex_hash")]
    manifest_hash: Hash,
    store: Store,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Store {
    path: Absolute,
    site: String,
    id: String,
}

#[derive(Serialize)]
pub struct Published {
    failed: Vec<Failed>,
    escaped: Vec<Escaped>,
}

#[derive(Serialize)]
struct Escaped {
    key: Key,
    path: Key,
}

pub fn publish(args: Args, call: &Call) -> Result<Published> {
    let Store { path, site, id } = &args.store;
    Identity::check(path, site, id)?;
    // An open directory keeps its disk mounted, and is told of any write error from now on.
    let store = open(path)?;
    let claim = args.slot.claim(call)?;
    let image = Image::open(&claim.image(), &args.manifest_hash)?;
    let (manifest, tree) = (&image.manifest, Tree::of(&image.manifest.files));
    if manifest.volume != args.slot.volume {
        let (image, volume) = (claim.image(), &manifest.volume);
        return Err(Error::damaged(format!(
            "{} is another volume, {volume}",
            image.display()
        )));
    }

    let scratch = Scratch::new(&path.join(OWN), call)?;
    let hidden = scratch.path().join("files");
    let hidden = fs::create_dir(&hidden)
        .at("make", &hidden)
        .and_then(|()| open(&hidden))?;
    let mut outcomes = unpack(&image, &tree, &hidden, &claim, call)?;
    syncfs(&store).at("sync", path)?;

    let lock = path
        .join(OWN)
        .join(format!("publish-{}.lock", manifest.source));
    let _turn = call.wait_for(|| claim.check().and_then(|()| Transient::attempt(&lock)))?;
    Identity::check(path, site, id)?;
    let receipts = Receipts::open(path, &manifest.source)?;
    let late = receipts.late(&manifest.files, call)?;
    let shown = beneath::enter(&store, manifest.source.as_bytes(), true);
    let placing = Placing {
        manifest,
        tree: &tree,
        store: &store,
        shown: &shown
            .at("open the directory", &path.join(&manifest.source))?
            .into(),
        hidden: &hidden,
        scratch: &open(scratch.path())?,
        check: &|| claim.check(),
    };
    let escaped = placing.place(&late, &mut outcomes)?;
    syncfs(&store).at("sync", path)?;

    let (mut failed, mut late_ids) = (Vec::new(), Vec::new());
    for ((file, outcome), late) in manifest.files.iter().zip(outcomes).zip(late) {
        match outcome {
            Err(reason) => failed.push(Failed {
                id: file.id,
                reason,
            }),
            Ok(()) => late_ids.extend(late.then_some(file.id)),
        }
    }
    let failed_ids = failed.iter().map(|failed| failed.id).collect();
    receipts.write(
        &image,
        failed_ids,
        late_ids,
        &scratch.path().join("receipt"),
    )?;
    let escaped = escaped
        .into_iter()
        .map(|(key, path)| Escaped { key, path })
        .collect();
    Ok(Published { failed, escaped })
}

fn open(directory: &Path) -> Result<File> {
    File::open(directory).at("open", directory)
}
