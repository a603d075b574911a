//! `pack`: reads each file once, hashes it, and writes the image.

pub mod read_and_hash;

use std::fs::File;
use std::io;
use std::path::Path;

use blake3::Hash;
use rustix::fs::{FallocateFlags, fallocate};
use serde::{Deserialize, Serialize};

use self::read_and_hash::{Expected, Reading};
use crate::error::{Context, Error, Result};
use crate::os::direct_io::{self, Buffer, round_up};
use crate::os::disk;
use crate::protocol::paths::{Absolute, Name};
use crate::protocol::{Call, Failed};
use crate::source;
use crate::spool::read_rate::{ReadRate, Throttle};
use crate::spool::{Claim, Slot};
use crate::store::settings::Store;
use crate::volume::checksum::Evidence;
use crate::volume::entry::Entry;
use crate::volume::erofs;
use crate::volume::format::FORMAT;
use crate::volume::input::ReadFrom;
use crate::volume::key::Key;
use crate::volume::manifest::{self, Manifest};
use crate::volume::pieces::BATCH;
use crate::volume::revision::Revision;

/// In the volume's directory, while it is packed from a store in S3.
const FETCHED: &str = "fetched";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    slot: Slot,
    source: Name,
    source_url: String,
    campaign: Option<Key>,
    root: Option<Absolute>,
    #[serde(default)]
    follow: bool,
    store: Option<Store>,
    read_rate: Option<ReadRate>,
    files: Vec<Entry>,
}

#[derive(Serialize)]
pub struct Packed {
    manifest_hash: String,
    image_size: u64,
    hashes: Vec<(u64, String)>,
    /// The source's checksums that were matched.
    proofs: Vec<(u64, Evidence)>,
    left_out: Vec<Failed>,
}

pub fn pack(mut args: Args, call: &Call) -> Result<Packed> {
    for entry in &mut args.files {
        entry.file.blake3 = entry.blake3.unwrap_or(entry.file.blake3);
    }
    let mut manifest = Manifest {
        format: FORMAT,
        volume: args.slot.volume.clone(),
        source: args.source,
        source_url: args.source_url,
        campaign: args.campaign,
        files: args.files.iter().map(|entry| entry.file.clone()).collect(),
    };
    manifest.check_limits()?;

    let claim = args.slot.claim(call)?;
    let (check, fetched) = (&|| claim.check(), claim.directory().join(FETCHED));
    // `read_rate` protects the source, so it applies only when that is read.
    let throttle = Throttle::open(args.root.as_ref().and(args.read_rate.as_ref()))?;
    let from = match (&args.root, &args.store) {
        (Some(root), None) => {
            source::open_root(root).map(|root| ReadFrom::Source(root, args.follow))
        }
        (None, None) => source::open_staged(&claim, &manifest.files).map(ReadFrom::Staged),
        (None, Some(store)) => {
            store.read_from(&manifest.source, &args.files, &fetched, check, call)
        }
        (Some(_), Some(_)) => Err(Error::bad_request(
            "bad arguments for pack: both root and store",
        )),
    };
    let expected = Expected::of(&args.files);
    drop(args.files);
    let packed = from.and_then(|from| {
        let from = &from;
        write(
            manifest,
            &Reading {
                from,
                expected,
                throttle,
                check,
                call,
            },
            &claim,
        )
    });
    let tidied = disk::remove_tree(&fetched);
    packed.and_then(|packed| tidied.map(|()| packed))
}

fn write(mut manifest: Manifest, reading: &Reading, claim: &Claim) -> Result<Packed> {
    // What is known to be bad by now takes no room in the image.
    let (files, mut left_out) = reading.sort_out(manifest.files)?;
    manifest.files = files;
    manifest::lay_out(&mut manifest.files)?;

    let part = claim.part();
    disk::remove_file(&claim.image())?;
    disk::remove_file(&part)?;
    let image = direct_io::create(&part).at("make", &part)?;
    disk::allocate(&image, manifest.data_end()).at("make room for", &part)?;
    let hashes = reading.read(&manifest.files, |blocks, offset| {
        direct_io::write_at(&image, blocks, offset).at("write", &part)
    })?;
    for (file, hash) in std::mem::take(&mut manifest.files).into_iter().zip(hashes) {
        match hash {
            Ok(blake3) => manifest.files.push(Revision { blake3, ..file }),
            Err(reason) => {
                erase(&image, &file).at("write", &part)?;
                left_out.push(reason);
            }
        }
    }
    let (manifest_hash, image_size) = seal(&manifest, &image, &part)?;
    claim.finish()?;
    Ok(Packed {
        manifest_hash: manifest_hash.to_string(),
        image_size,
        hashes: manifest
            .files
            .iter()
            .map(|file| (file.id, file.blake3.to_string()))
            .collect(),
        proofs: std::mem::take(&mut reading.expected.proofs.lock()),
        left_out,
    })
}

/// Zeroes the room of a file that was left out, since the manifest alone decides the image.
fn erase(image: &File, file: &Revision) -> io::Result<()> {
    let len = round_up(file.size);
    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    if len == 0 || fallocate(image, punch, file.offset, len).is_ok() {
        return Ok(());
    }
    let zeros = Buffer::new(BATCH);
    (0..len).step_by(BATCH).try_for_each(|start| {
        let count = (len - start).min(BATCH as u64) as usize;
        direct_io::write_at(image, &zeros[..count], file.offset + start)
    })
}

/// Writes all that isn't file data, and returns the manifest's hash and the image's size.
fn seal(manifest: &Manifest, image: &File, part: &Path) -> Result<(Hash, u64)> {
    let text = manifest.to_bytes()?;
    let frame = erofs::frame(manifest, &text);
    let mut buffer = Buffer::new(BATCH);
    for (bytes, start) in [(&frame.head, 0), (&frame.tail, manifest.data_end())] {
        for (chunk, offset) in bytes.chunks(BATCH).zip((start..).step_by(BATCH)) {
            buffer[..chunk.len()].copy_from_slice(chunk);
            direct_io::write_at(image, &buffer[..chunk.len()], offset).at("write", part)?;
        }
    }
    let size = manifest.data_end() + frame.tail.len() as u64;
    image.set_len(size).at("write", part)?;
    Ok((blake3::hash(&text), size))
}
