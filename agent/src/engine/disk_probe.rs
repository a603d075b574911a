//! `disk_probe`: how fast a spool writes and reads an image.

use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::error::{Context, Result};
use crate::os::direct_io::{self, BLOCK, Buffer};
use crate::os::{disk, parallel};
use crate::protocol::Call;
use crate::spool::{Claim, Slot};

const STEP: usize = 4 << 20;
/// As many requests as the engine keeps before the disk.
const THREADS: u64 = 4;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    slot: Slot,
    size: u64,
    #[serde(default)]
    keep: bool,
}

#[derive(Serialize)]
pub struct Speeds {
    write_bps: u64,
    read_bps: u64,
}

pub fn disk_probe(args: Args, call: &Call) -> Result<Speeds> {
    let claim = args.slot.claim(call)?;
    let speeds = measure(&claim, args.size);
    if speeds.is_err() || !args.keep {
        disk::remove_file(&claim.part())?;
        disk::remove_file(&claim.image())?;
    }
    speeds
}

fn measure(claim: &Claim, size: u64) -> Result<Speeds> {
    let bps = |began: Instant| (size as f64 * 8.0 / began.elapsed().as_secs_f64()) as u64;
    let (part, image) = (claim.part(), claim.image());
    disk::remove_file(&part)?;
    let file = direct_io::create(&part).at("create", &part)?;

    let began = Instant::now();
    disk::allocate(&file, direct_io::round_up(size)).at("reserve space for", &part)?;
    each_step(claim, size, |buffer, offset| {
        // No two blocks are alike, so that storage which compresses or dedupes gains nothing.
        for (block, place) in buffer.chunks_mut(BLOCK).zip(offset..) {
            block[..8].copy_from_slice(&place.to_le_bytes());
        }
        direct_io::write_at(&file, buffer, offset).at("write", &part)
    })?;
    file.set_len(size).at("truncate", &part)?;
    claim.finish()?;
    let write_bps = bps(began);

    let began = Instant::now();
    each_step(claim, size, |buffer, offset| {
        direct_io::read_at(&file, buffer, offset)
            .map(drop)
            .at("read", &image)
    })?;
    Ok(Speeds {
        write_bps,
        read_bps: bps(began),
    })
}

fn each_step(
    claim: &Claim,
    size: u64,
    work: impl Fn(&mut [u8], u64) -> Result<()> + Sync,
) -> Result<()> {
    let share = |thread: u64| {
        let mut buffer = Buffer::new(STEP);
        let mut noise = blake3::Hasher::new()
            .update(&thread.to_le_bytes())
            .finalize_xof();
        noise.fill(&mut buffer);
        for offset in (thread * STEP as u64..size).step_by(STEP * THREADS as usize) {
            claim.check()?;
            let len = direct_io::round_up((size - offset).min(STEP as u64));
            work(&mut buffer[..len as usize], offset)?;
        }
        Ok(())
    };
    parallel::map(&Vec::from_iter(0..THREADS), || (), |(), &n| share(n)).map(drop)
}
