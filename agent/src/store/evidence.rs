//! How a copy that came by other means is shown to be the source's file.

use blake3::{Hash, Hasher};
use fast_md5::Md5;
use serde::{Deserialize, Serialize};

use crate::volume::entry::Entry;

const MIB: u64 = 1 << 20;
/// The defaults of the AWS tools, s3cmd, rclone, MinIO's client and s5cmd, and round settings.
const USUAL_MIB: [u64; 14] = [5, 8, 10, 15, 16, 25, 32, 50, 64, 100, 128, 256, 512, 1024];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Evidence {
    Blake3,
    Md5,
    Etag,
    Size,
}

/// Takes a file's bytes in order, and compares them with the best that is known of the source's.
pub struct Witness<'a> {
    blake3: Hasher,
    claim: Claim<'a>,
}

enum Claim<'a> {
    Blake3(Hash),
    Md5(&'a str, Md5),
    /// With one guess for each size that the parts may have had.
    Etag(&'a str, Vec<Parts>),
}

impl<'a> Witness<'a> {
    pub fn new(entry: &'a Entry) -> Self {
        let etag = entry.etag.as_deref().unwrap_or_default().trim_matches('"');
        let (digest, count) = etag.split_once('-').unwrap_or_default();
        let claim = match (entry.blake3, &entry.file.md5) {
            (Some(hash), _) => Claim::Blake3(hash),
            (None, Some(md5)) => Claim::Md5(md5, Md5::new()),
            (None, None) => {
                let sizes = part_sizes(entry.file.size, count.parse().unwrap_or(0));
                Claim::Etag(digest, sizes.into_iter().map(Parts::new).collect())
            }
        };
        Self {
            blake3: Hasher::new(),
            claim,
        }
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.blake3.update(bytes);
        match &mut self.claim {
            Claim::Blake3(_) => {}
            Claim::Md5(_, md5) => {
                md5.update(bytes);
            }
            Claim::Etag(_, guesses) => guesses.iter_mut().for_each(|parts| parts.update(bytes)),
        }
    }

    /// The file's size has been compared already.
    pub fn verdict(self) -> Result<(Hash, Evidence), String> {
        let hash = self.blake3.finalize();
        let evidence = match self.claim {
            Claim::Blake3(expected) if hash == expected => Evidence::Blake3,
            Claim::Blake3(expected) => {
                return Err(format!(
                    "its BLAKE3 hash is {hash}, but the source's is {expected}"
                ));
            }
            Claim::Md5(expected, md5) => {
                let found = hex::encode(md5.finalize());
                if !found.eq_ignore_ascii_case(expected) {
                    return Err(format!(
                        "its MD5 is {found}, but the source says {expected}"
                    ));
                }
                Evidence::Md5
            }
            // The parts may have had any size, so no match proves nothing.
            Claim::Etag(expected, guesses) => {
                let mut found = guesses.into_iter().map(Parts::digest);
                match found.any(|found| found.eq_ignore_ascii_case(expected)) {
                    true => Evidence::Etag,
                    false => Evidence::Size,
                }
            }
        };
        Ok((hash, evidence))
    }
}

/// The likely sizes of part that cut `size` bytes into `count` parts.
fn part_sizes(size: u64, count: u64) -> Vec<u64> {
    if count <= 1 {
        return Vec::from_iter((count == 1).then_some(size.max(1)));
    }
    // For a huge file, tools grow the parts to the least that keeps their number in bounds.
    let least = size.div_ceil(count).max(1).next_multiple_of(MIB);
    let usual = USUAL_MIB.iter().flat_map(|n| [n * MIB, n * 1_000_000]);
    let mut sizes: Vec<_> = usual.chain([least]).collect();
    sizes.retain(|&part| size.div_ceil(part) == count);
    sizes.sort_unstable();
    sizes.dedup();
    sizes
}

/// The ETag of an upload in parts: the MD5 of the parts' MD5s.
struct Parts {
    size: u64,
    filled: u64,
    part: Md5,
    whole: Md5,
}

impl Parts {
    fn new(size: u64) -> Self {
        Self {
            size,
            filled: 0,
            part: Md5::new(),
            whole: Md5::new(),
        }
    }

    fn update(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            if self.filled == self.size {
                let part = std::mem::replace(&mut self.part, Md5::new());
                self.whole.update(&part.finalize());
                self.filled = 0;
            }
            let room = (self.size - self.filled).min(bytes.len() as u64);
            let (now, later) = bytes.split_at(room as usize);
            self.part.update(now);
            self.filled += room;
            bytes = later;
        }
    }

    fn digest(mut self) -> String {
        self.whole.update(&self.part.finalize());
        hex::encode(self.whole.finalize())
    }
}
