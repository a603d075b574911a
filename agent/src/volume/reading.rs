//! Reads files once, in parallel, and hashes them. `hash` does no more than that.

use blake3::Hash;
use blake3::hazmat::ChainingValue;
use fast_md5::Md5;
use serde::{Deserialize, Serialize};

use super::entry::Entry;
use super::input::{Input, LeftOut, Origin};
use super::manifest::{self, Revision};
use super::pieces::{self, BATCH, Batch, Piece};
use crate::direct::{BLOCK, Buffer};
use crate::error::{Code, Result};
use crate::paths::Absolute;
use crate::protocol::{Call, Check};
use crate::rate::{ReadRate, Throttle};
use crate::{parallel, source};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    root: Absolute,
    files: Vec<Entry>,
    read_rate: Option<ReadRate>,
}

#[derive(Serialize)]
pub struct Hashed {
    hashes: Vec<(u64, String)>,
    left_out: Vec<LeftOut>,
}

pub fn hash(args: Args, call: &Call) -> Result<Hashed> {
    manifest::check_count(args.files.len())?;
    let reading = Reading {
        origin: &Origin::Source(source::open_root(&args.root)?),
        throttle: Throttle::open(args.read_rate.as_ref())?,
        check: &|| call.check(),
        call,
    };
    let files = args.files.into_iter().map(|entry| entry.file).collect();
    let (mut files, mut left_out) = reading.sort_out(files)?;
    manifest::lay_out(&mut files)?;
    let mut hashes = Vec::new();
    for (file, hash) in files.iter().zip(reading.read(&files, |_, _| Ok(()))?) {
        match hash {
            Ok(hash) => hashes.push((file.id, hash.to_string())),
            Err(reason) => left_out.push(reason),
        }
    }
    Ok(Hashed { hashes, left_out })
}

pub struct Reading<'a> {
    pub origin: &'a Origin,
    pub throttle: Throttle,
    pub check: Check<'a>,
    pub call: &'a Call,
}

impl Reading<'_> {
    /// Parts the files that are worth reading from those that are known to be bad by now.
    pub fn sort_out(&self, files: Vec<Revision>) -> Result<(Vec<Revision>, Vec<LeftOut>)> {
        let start = || Input::new(self.origin);
        let checks = parallel::map_runs(&files, start, |input, file| {
            self.call.check()?;
            Ok(match file.flaw() {
                Some(flaw) => Err(LeftOut::new(file, Code::Unreadable, flaw)),
                None => input.check(file),
            })
        })?;
        let (mut good, mut left_out) = (Vec::new(), Vec::new());
        for (file, check) in files.into_iter().zip(checks) {
            match check {
                Ok(()) => good.push(file),
                Err(reason) => left_out.push(reason),
            }
        }
        Ok((good, left_out))
    }

    /// Gives `write` the blocks of the image with their offsets. Returns each file's hash, or why
    /// it is left out.
    pub fn read(
        &self,
        files: &[Revision],
        write: impl Fn(&[u8], u64) -> Result<()> + Sync,
    ) -> Result<Vec<Result<Hash, LeftOut>>> {
        let batches = pieces::batches(files);
        // MD5 needs its bytes in order, so one thread takes all the pieces of such a file.
        let continues = |piece: &Piece| piece.start > 0 && self.md5(&files[piece.file]).is_some();
        let jobs: Vec<&[Batch]> = batches
            .chunk_by(|_, next| continues(&next.pieces[0]))
            .collect();
        let advance = self.call.meter(files.iter().map(|file| file.size).sum());

        let start = || (Input::new(self.origin), Md5::new(), Buffer::new(BATCH));
        let shares = parallel::map(&jobs, start, |(input, md5, buffer), job| {
            let mut shares = Vec::new();
            for batch in *job {
                let bytes = batch.payload();
                self.throttle.take(bytes, self.check)?;
                (self.check)()?;
                for piece in &batch.pieces {
                    shares.push(self.piece(input, md5, &files[piece.file], piece, buffer));
                    buffer[piece.bytes.end..piece.bytes.end.next_multiple_of(BLOCK)].fill(0);
                }
                write(&buffer[..batch.len], batch.offset)?;
                advance(bytes);
            }
            Ok(shares)
        })?;
        let hashes = pieces::hashes(files, shares.into_iter().flatten());
        let judge = |(file, hash): (&Revision, _)| match hash {
            Ok(hash) if self.origin.is_store() && hash != file.blake3 => Err(LeftOut::new(
                file,
                Code::Checksum,
                format!(
                    "the store's copy has the BLAKE3 hash {hash}, not {}",
                    file.blake3
                ),
            )),
            hash => hash,
        };
        Ok(files.iter().zip(hashes).map(judge).collect())
    }

    /// A store's copy is judged by its BLAKE3 hash, which is faster.
    fn md5<'f>(&self, file: &'f Revision) -> Option<&'f str> {
        file.md5.as_deref().filter(|_| !self.origin.is_store())
    }

    /// `md5` is that of the file so far.
    fn piece(
        &self,
        input: &mut Input,
        md5: &mut Md5,
        file: &Revision,
        piece: &Piece,
        batch: &mut [u8],
    ) -> Result<ChainingValue, LeftOut> {
        if piece.start == 0 {
            *md5 = Md5::new();
        }
        let (mut hasher, expected) = (piece.hasher(), self.md5(file));
        let buffer = &mut batch[piece.bytes.clone()];
        input.read(file, piece.start, buffer, |bytes| {
            hasher.update(bytes);
            if expected.is_some() {
                md5.update(bytes);
            }
        })?;
        if let Some(expected) = expected
            && piece.start + piece.bytes.len() as u64 == file.size
        {
            let found = hex::encode(std::mem::replace(md5, Md5::new()).finalize());
            if !found.eq_ignore_ascii_case(expected) {
                let reason = format!("its MD5 is {found}, but the source says {expected}");
                return Err(LeftOut::new(file, Code::Checksum, reason));
            }
        }
        Ok(pieces::share(&hasher, file))
    }
}
