//! The source's own checksum of a file, which its bytes must match before they are first hashed.

use crc_fast::CrcAlgorithm;
use fast_md5::Md5;
use ring::digest;
use serde::{Deserialize, Serialize};

/// What a file's bytes were compared with.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Evidence {
    Blake3,
    Md5,
    /// Of an upload in parts: the MD5 of the parts' MD5s.
    Etag,
    Crc32,
    Crc32c,
    Crc64nvme,
    Sha1,
    Sha256,
    Size,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Checksum {
    kind: Evidence,
    /// In hexadecimal digits.
    digest: String,
    /// For a checksum of the parts' checksums, the ways in which the file may have been cut.
    /// Each has the parts' sizes, of which the last is repeated as often as needed.
    #[serde(default)]
    cuts: Vec<Vec<u64>>,
    /// The true cut may be none of these, so a mismatch proves nothing.
    #[serde(default)]
    guessed: bool,
}

/// Takes a file's bytes in order.
pub struct Checking<'a> {
    expected: &'a Checksum,
    whole: Option<Sum>,
    cuts: Vec<Parts<'a>>,
}

impl<'a> Checking<'a> {
    pub fn new(expected: &'a Checksum) -> Self {
        let (kind, cuts) = (expected.kind, expected.cuts.iter());
        Self {
            expected,
            whole: expected.cuts.is_empty().then(|| Sum::new(kind)),
            cuts: cuts.map(|sizes| Parts::new(kind, sizes)).collect(),
        }
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.whole.iter_mut().for_each(|sum| sum.update(bytes));
        self.cuts.iter_mut().for_each(|parts| parts.update(bytes));
    }

    /// None if it proves nothing. The error says how the bytes differ.
    pub fn verdict(self) -> Result<Option<Evidence>, String> {
        let Checksum { kind, digest, .. } = self.expected;
        let sums = self.whole.into_iter();
        let sums = sums.chain(self.cuts.into_iter().map(Parts::finish));
        let found = Vec::from_iter(sums.map(|sum| hex::encode(sum.finish())));
        if found.iter().any(|found| found.eq_ignore_ascii_case(digest)) {
            return Ok(Some(*kind));
        }
        if self.expected.guessed {
            return Ok(None);
        }
        let (name, found) = (format!("{kind:?}").to_uppercase(), found.join(" or "));
        Err(format!(
            "its {name} is {found}, but the source says {digest}"
        ))
    }
}

enum Sum {
    Md5(Md5),
    /// With its width in bytes.
    Crc(Box<crc_fast::Digest>, usize),
    Sha(Box<digest::Context>),
}

impl Sum {
    fn new(kind: Evidence) -> Self {
        let crc = |algorithm, width| Self::Crc(crc_fast::Digest::new(algorithm).into(), width);
        let sha = |algorithm| Self::Sha(digest::Context::new(algorithm).into());
        match kind {
            Evidence::Crc32 => crc(CrcAlgorithm::Crc32IsoHdlc, 4),
            Evidence::Crc32c => crc(CrcAlgorithm::Crc32Iscsi, 4),
            Evidence::Crc64nvme => crc(CrcAlgorithm::Crc64Nvme, 8),
            Evidence::Sha1 => sha(&digest::SHA1_FOR_LEGACY_USE_ONLY),
            Evidence::Sha256 => sha(&digest::SHA256),
            _ => Self::Md5(Md5::new()),
        }
    }

    fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Md5(md5) => md5.update(bytes),
            Self::Crc(crc, _) => crc.update(bytes),
            Self::Sha(sha) => sha.update(bytes),
        }
    }

    fn finish(self) -> Vec<u8> {
        match self {
            Self::Md5(md5) => md5.finalize().into(),
            Self::Crc(crc, width) => crc.finalize().to_be_bytes()[8 - width..].into(),
            Self::Sha(sha) => sha.finish().as_ref().into(),
        }
    }
}

struct Parts<'a> {
    kind: Evidence,
    /// From this part's on.
    sizes: &'a [u64],
    filled: u64,
    part: Sum,
    whole: Sum,
}

impl<'a> Parts<'a> {
    fn new(kind: Evidence, sizes: &'a [u64]) -> Self {
        Self {
            kind,
            sizes,
            filled: 0,
            part: Sum::new(kind),
            whole: Sum::new(kind),
        }
    }

    fn update(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let size = match *self.sizes {
                [] | [0] => u64::MAX,
                [size, ..] => size,
            };
            if self.filled == size {
                self.end_part();
                continue;
            }
            let (now, later) =
                bytes.split_at((size - self.filled).min(bytes.len() as u64) as usize);
            self.part.update(now);
            self.filled += now.len() as u64;
            bytes = later;
        }
    }

    fn end_part(&mut self) {
        let part = std::mem::replace(&mut self.part, Sum::new(self.kind));
        self.whole.update(&part.finish());
        self.filled = 0;
        self.sizes = &self.sizes[usize::from(self.sizes.len() > 1)..];
    }

    /// An upload may end with an empty part.
    fn finish(mut self) -> Sum {
        while self.sizes.len() > 1 {
            self.end_part();
        }
        self.end_part();
        self.whole
    }
}
