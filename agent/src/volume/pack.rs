//! `pack`: reads each file once, hashes it, and writes the image.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use blake3::Hash;
use blake3::hazmat::ChainingValue;
use fast_md5::Md5;
use rustix::fs::{FallocateFlags, fallocate};
use serde::{Deserialize, Serialize};

use super::erofs;
use super::input::{Cause, Input, LeftOut};
use super::manifest::{self, DATA_START, FORMAT, MAX_DATA, Manifest, Revision};
use super::pieces::{self, BATCH, Batch, Piece};
use crate::direct::{self, BLOCK, Buffer, round_up};
use crate::error::{Context, Error, Result};
use crate::key::Key;
use crate::paths::{Absolute, Name};
use crate::protocol::Call;
use crate::spool::{Claim, Slot};
use crate::{disk, parallel, source};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    slot: Slot,
    source: Name,
    source_url: String,
    campaign: Option<Key>,
    root: Option<Absolute>,
    files: Vec<Revision>,
}

#[derive(Serialize)]
pub struct Packed {
    manifest_hash: String,
    image_size: u64,
    hashes: Vec<(u64, String)>,
    left_out: Vec<LeftOut>,
}

pub fn pack(args: Args, call: &Call) -> Result<Packed> {
    let Args {
        slot,
        source,
        source_url,
        campaign,
        root,
        files,
    } = args;
    let volume = slot.volume.clone();
    let mut manifest = Manifest {
        format: FORMAT,
        volume,
        source,
        source_url,
        campaign,
        files,
    };
    check_limits(&mut manifest)?;

    let claim = slot.claim(call)?;
    let staged = root.is_none();
    let root = match root {
        Some(root) => source::open_root(&root)?,
        None => source::open_staged(&claim, &manifest.files)?,
    };
    let input = || Input::new(&root, staged);

    // What is known to be bad by now takes no room in the image.
    let checks = parallel::map_runs(&manifest.files, input, |input, file| {
        call.check()?;
        Ok(match file.flaw() {
            Some(flaw) => Err(LeftOut::new(file, Cause::Unreadable, flaw)),
            None => input.check(file),
        })
    })?;
    let mut left_out = Vec::new();
    for (file, check) in std::mem::take(&mut manifest.files).into_iter().zip(checks) {
        match check {
            Ok(()) => manifest.files.push(file),
            Err(reason) => left_out.push(reason),
        }
    }
    lay_out(&mut manifest.files)?;

    let part = claim.part();
    disk::remove_file(&claim.image())?;
    disk::remove_file(&part)?;
    let image = direct::create(&part).at("make", &part)?;
    disk::allocate(&image, manifest.data_end()).at("make room for", &part)?;
    let hashes = copy(&manifest.files, input, &image, &claim, call)?;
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
        left_out,
    })
}

/// Sorts the files, and refuses a volume that is too large before any work is done on it.
fn check_limits(manifest: &mut Manifest) -> Result<()> {
    manifest::check_count(manifest.files.len())?;
    manifest.files.sort_by(|a, b| a.key.cmp(&b.key));
    manifest::check_distinct(&manifest.files)
        .map_err(|flaw| Error::permanent(format!("bad arguments for pack: {flaw}")))?;
    lay_out(&mut manifest.files)?;
    manifest.to_bytes().map(drop)
}

fn lay_out(files: &mut [Revision]) -> Result<()> {
    let mut end = DATA_START;
    for file in files {
        if file.size > MAX_DATA - end {
            return Err(Error::permanent(format!(
                "{:?} takes the volume over the limit of {} TiB; plan smaller volumes",
                file.key,
                MAX_DATA >> 40
            )));
        }
        file.offset = if file.size == 0 { 0 } else { end };
        end += round_up(file.size);
    }
    Ok(())
}

/// Copies every file to its offset, and returns its hash or why it is left out.
fn copy<'root>(
    files: &[Revision],
    input: impl Fn() -> Input<'root> + Sync,
    image: &File,
    claim: &Claim,
    call: &Call,
) -> Result<Vec<Result<Hash, LeftOut>>> {
    let batches = pieces::batches(files);
    // MD5 needs its bytes in order, so one thread takes all the pieces of such a file.
    let continues = |piece: &Piece| piece.start > 0 && files[piece.file].md5.is_some();
    let jobs: Vec<&[Batch]> = batches
        .chunk_by(|_, next| continues(&next.pieces[0]))
        .collect();
    let (done, total) = (AtomicU64::new(0), files.iter().map(|file| file.size).sum());

    let start = || {
        (
            Reader {
                input: input(),
                md5: Md5::new(),
            },
            Buffer::new(BATCH),
        )
    };
    let shares = parallel::map(&jobs, start, |(reader, buffer), job| {
        let mut shares = Vec::new();
        for batch in *job {
            claim.check()?;
            for piece in &batch.pieces {
                shares.push(reader.read(&files[piece.file], piece, buffer));
                buffer[piece.bytes.end..piece.bytes.end.next_multiple_of(BLOCK)].fill(0);
            }
            direct::write_at(image, &buffer[..batch.len], batch.offset)
                .at("write", &claim.part())?;
            let bytes = batch.payload();
            call.progress(done.fetch_add(bytes, Ordering::Relaxed) + bytes, total);
        }
        Ok(shares)
    })?;
    Ok(pieces::hashes(files, shares.into_iter().flatten()))
}

struct Reader<'root> {
    input: Input<'root>,
    /// Of the file that is being read.
    md5: Md5,
}

impl Reader<'_> {
    fn read(
        &mut self,
        file: &Revision,
        piece: &Piece,
        batch: &mut [u8],
    ) -> Result<ChainingValue, LeftOut> {
        if piece.start == 0 {
            self.md5 = Md5::new();
        }
        let mut hasher = piece.hasher();
        self.input.read(
            file,
            piece.start,
            &mut batch[piece.bytes.clone()],
            |bytes| {
                hasher.update(bytes);
                if file.md5.is_some() {
                    self.md5.update(bytes);
                }
            },
        )?;
        if let Some(expected) = &file.md5
            && piece.start + piece.bytes.len() as u64 == file.size
        {
            let found = hex::encode(std::mem::replace(&mut self.md5, Md5::new()).finalize());
            if !found.eq_ignore_ascii_case(expected) {
                let reason = format!("its MD5 is {found}, but the source says {expected}");
                return Err(LeftOut::new(file, Cause::Checksum, reason));
            }
        }
        Ok(pieces::share(&hasher, file))
    }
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
        direct::write_at(image, &zeros[..count], file.offset + start)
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
            direct::write_at(image, &buffer[..chunk.len()], offset).at("write", part)?;
        }
    }
    let size = manifest.data_end() + frame.tail.len() as u64;
    image.set_len(size).at("write", part)?;
    Ok((blake3::hash(&text), size))
}
