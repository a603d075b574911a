//! `pack`: finds the hash of each file in a layout, and so seals the volume.
//!
//! What the engine has read and sent is not read again. The site may also keep the data.

mod expected;
pub mod hash;
pub mod lay_out;
mod omit;

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};

use self::expected::Expected;
use crate::error::{Code, Result};
use crate::os::disk;
use crate::protocol::paths::Name;
use crate::protocol::{Call, Failed};
use crate::spool::read_rate::Throttle;
use crate::spool::{Claim, Slot};
use crate::store::landing::{self, Landing};
use crate::transit::chunk::Chunk;
use crate::transit::inlet::Subject;
use crate::transit::journal::Journal;
use crate::transit::layout::{self, Layout, Origin, Whereabouts};
use crate::transit::pass::{self, Pass, Passed};
use crate::transit::reader::Reader;
use crate::transit::tree::Share;
use crate::volume::checksum::Evidence;
use crate::volume::entry::Entry;
use crate::volume::erofs;
use crate::volume::input::Input;
use crate::volume::manifest::Manifest;
use crate::volume::revision::{Revision, hash_of_nothing};
use crate::volume::seal::seal;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    slot: Slot,
    layout_hash: String,
    keep: Keep,
    landing: Option<Landing>,
    /// What each file must match. A file of the layout that is not among them is dropped.
    files: Vec<Entry>,
}

/// What the site keeps of the data.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Keep {
    Nothing,
    /// Only the hashes of the pieces, for the next `lay_out` to compare.
    Hashes,
    /// In the landing area or the spool, for `publish` and for the engine.
    Draft,
    /// A finished image in the spool, which any tool can copy.
    Image,
}

impl Keep {
    fn has_data(self) -> bool {
        matches!(self, Self::Draft | Self::Image)
    }
}

#[derive(Serialize)]
pub struct Packed {
    manifest_hash: String,
    image_size: u64,
    hashes: Vec<(u64, String)>,
    /// The source's checksums that were matched.
    proofs: Vec<(u64, Evidence)>,
    /// Each borrowed file, with the volumes that it lies in.
    borrowed: Vec<(u64, Vec<Name>)>,
    left_out: Vec<Failed>,
}

pub fn pack(args: Args, call: &Call) -> Result<Packed> {
    let claim = args.slot.claim(call)?;
    let (slot, expected) = (claim.directory(), Expected::of(&args.files));
    let layout = layout::insist(slot, &args.layout_hash)?;
    let origin = Origin::insist(slot)?;
    let Passed {
        hashes,
        proofs,
        failed_earlier,
    } = read(&args, &claim, &layout, &origin, call)?;
    let layout = layout.manifest;

    let from_store = matches!(origin.files, Whereabouts::Store { .. });
    let (mut files, mut bad) = expected.judge(&layout.files, hashes, from_store);
    excuse_changed(&mut bad, &layout.files, &origin, &claim)?;
    // These are sound, but the next site has not got them.
    let unsent = HashSet::<_>::from_iter(failed_earlier.iter().map(|&at| layout.files[at].id));
    let reason = "it could not be read while it was sent, but can be now; sync again, and check \
                  its disk if this repeats";
    let unsent = files.extract_if(.., |file| unsent.contains(&file.id));
    bad.extend(unsent.map(|file| Failed::new(file.id, Code::IoError, reason)));
    let mut left_out = origin.left_out;
    left_out.retain(|failed| expected.has(failed.id));
    left_out.extend(bad);
    let mut proofs = Vec::from_iter(proofs.into_iter().map(|(at, p)| (layout.files[at].id, p)));
    proofs.sort_by_key(|(id, _)| *id);
    let (manifest, laid_out) = (Manifest { files, ..layout }, layout.files);
    let text = manifest.to_bytes()?;
    if args.keep == Keep::Image {
        let paths = (&*claim.part(), &*claim.image());
        seal(&laid_out, (&manifest, &text), paths, &|| claim.check())?;
    }
    if args.keep.has_data() {
        disk::remove_tree(&slot.join(lay_out::FETCHED))?;
    }
    let borrowed = manifest.files.iter().filter(|file| file.is_borrowed());
    Ok(Packed {
        manifest_hash: blake3::hash(&text).to_string(),
        image_size: manifest.data_end() + erofs::frame(&manifest, &text).tail.len() as u64,
        hashes: expected::hashes(&manifest.files),
        proofs,
        borrowed: borrowed
            .map(|file| (file.id, file.lies_in.clone()))
            .collect(),
        left_out,
    })
}

/// A file that was read as a prefix, and has another hash, was rewritten and is not damaged.
fn excuse_changed(
    bad: &mut [Failed],
    files: &[Revision],
    origin: &Origin,
    claim: &Claim,
) -> Result<()> {
    let damaged = bad
        .iter_mut()
        .filter(|failed| failed.code == Code::SourceDamaged);
    let mut damaged = HashMap::<_, _>::from_iter(damaged.map(|failed| (failed.id, failed)));
    if damaged.is_empty() {
        return Ok(());
    }
    let from = origin.files.open(claim.directory())?;
    let mut input = Input::new(&from);
    for file in files {
        let listed = || Revision {
            blake3: hash_of_nothing(),
            ..file.clone()
        };
        if let Some(failed) = damaged.remove(&file.id)
            && let Err(changed) = input.check(&listed())
        {
            *failed = changed;
        }
    }
    Ok(())
}

fn read(
    args: &Args,
    claim: &Claim,
    layout: &Layout,
    origin: &Origin,
    call: &Call,
) -> Result<Passed> {
    let (slot, check) = (claim.directory(), &|| claim.check());
    let reader = &Reader::of_layout(origin.files.open(slot)?, layout);
    let throttle = Throttle::open(origin.read_rate.as_ref())?;
    let expected = Expected::of(&args.files);
    let pass = || Pass {
        checksums: expected.checksums(&layout.manifest.files),
        throttle: Some(&throttle),
        ..Pass::new(reader, check, call)
    };
    if args.keep.has_data() {
        let subject = Subject {
            slot,
            name: &args.layout_hash,
            cut: reader.cut().clone(),
            size: layout.manifest.data_end(),
        };
        let landing = args.landing.as_ref().filter(|_| args.keep == Keep::Draft);
        return subject.take_in(&landing::wish(landing, &args.slot.volume), |inlet| {
            // The first report tells the caller that the next site can begin.
            call.progress(0, reader.cut().size());
            let write = |chunks: &mut [Chunk], shares: &[Share]| inlet.write(chunks, shares);
            let passed = Pass {
                writer: Some(&write),
                ..pass()
            }
            .run()?;
            inlet.finish().map(|()| passed)
        });
    }
    let journal = Journal::open(slot, &args.layout_hash)?;
    let note =
        |chunks: &mut [Chunk], shares: &[Share]| pass::note(&journal, reader.cut(), chunks, shares);
    // A checksum must see the very bytes that are hashed.
    if args.keep == Keep::Hashes || matches!(origin.files, Whereabouts::Staged) {
        let passed = Pass {
            writer: Some(&note),
            ..pass()
        }
        .run()?;
        return journal.close().map(|()| passed);
    }
    Pass {
        earlier: Some(&journal),
        ..pass()
    }
    .run()
}
