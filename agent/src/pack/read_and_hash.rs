//! Reads files once, in parallel, and hashes them. `hash` does no more than that.

use std::collections::HashMap;

use blake3::Hash;
use blake3::hazmat::ChainingValue;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::error::{Code, Result};
use crate::os::direct_io::{BLOCK, Buffer};
use crate::os::parallel;
use crate::protocol::paths::Absolute;
use crate::protocol::{Call, Check, Failed};
use crate::source;
use crate::spool::read_rate::{ReadRate, Throttle};
use crate::volume::checksum::{Checking, Checksum, Evidence};
use crate::volume::entry::Entry;
use crate::volume::input::{Input, ReadFrom};
use crate::volume::manifest;
use crate::volume::pieces::{self, BATCH, Batch, Piece};
use crate::volume::revision::Revision;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    root: Absolute,
    #[serde(default)]
    follow: bool,
    files: Vec<Entry>,
    read_rate: Option<ReadRate>,
}

#[derive(Serialize)]
pub struct Hashed {
    hashes: Vec<(u64, String)>,
    left_out: Vec<Failed>,
}

pub fn hash(args: Args, call: &Call) -> Result<Hashed> {
    manifest::check_count(args.files.len())?;
    let reading = Reading {
        from: &ReadFrom::Source(source::open_root(&args.root)?, args.follow),
        expected: Expected::of(&args.files),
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

/// What each file's bytes must match, by its id.
pub struct Expected {
    hashes: HashMap<u64, Hash>,
    /// Only for the files that have no hash yet.
    checksums: HashMap<u64, Checksum>,
    /// The checksums that were matched.
    pub proofs: Mutex<Vec<(u64, Evidence)>>,
}

impl Expected {
    pub fn of(entries: &[Entry]) -> Self {
        let unhashed = entries.iter().filter(|entry| entry.blake3.is_none());
        let hashes = entries.iter().filter_map(|e| Some((e.file.id, e.blake3?)));
        let checksums = unhashed.filter_map(|e| Some((e.file.id, e.checksum.clone()?)));
        Self {
            hashes: hashes.collect(),
            checksums: checksums.collect(),
            proofs: Mutex::default(),
        }
    }
}

pub struct Reading<'a> {
    pub from: &'a ReadFrom,
    pub expected: Expected,
    pub throttle: Throttle,
    pub check: Check<'a>,
    pub call: &'a Call,
}

impl Reading<'_> {
    /// Separates the files that are worth reading from those that are known to be bad by now.
    pub fn sort_out(&self, files: Vec<Revision>) -> Result<(Vec<Revision>, Vec<Failed>)> {
        let start = || Input::new(self.from);
        let checks = parallel::map_runs(&files, start, |input, file| {
            self.call.check()?;
            Ok(match file.flaw() {
                Some(flaw) => Err(Failed::new(file.id, Code::Unreadable, flaw)),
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
    ) -> Result<Vec<Result<Hash, Failed>>> {
        let batches = pieces::batches(files);
        // A checksum needs the bytes in order, so one thread takes all the pieces of such a file.
        let checksums = &self.expected.checksums;
        let continues =
            |piece: &Piece| piece.start > 0 && checksums.contains_key(&files[piece.file].id);
        let jobs: Vec<&[Batch]> = batches
            .chunk_by(|_, next| continues(&next.pieces[0]))
            .collect();
        let advance = self.call.meter(files.iter().map(|file| file.size).sum());

        let start = || (Input::new(self.from), None, Buffer::new(BATCH));
        let shares = parallel::map(&jobs, start, |(input, checking, buffer), job| {
            let mut shares = Vec::new();
            for batch in *job {
                let bytes = batch.payload();
                self.throttle.take(bytes, self.check)?;
                (self.check)()?;
                for piece in &batch.pieces {
                    shares.push(self.piece(input, checking, &files[piece.file], piece, buffer));
                    buffer[piece.bytes.end..piece.bytes.end.next_multiple_of(BLOCK)].fill(0);
                }
                write(&buffer[..batch.len], batch.offset)?;
                advance(bytes);
            }
            Ok(shares)
        })?;
        let hashes = pieces::hashes(files, shares.into_iter().flatten());
        let judge = |(file, hash): (&Revision, Result<Hash, Failed>)| {
            let hash = hash?;
            let Some(known) = self
                .expected
                .hashes
                .get(&file.id)
                .filter(|&known| *known != hash)
            else {
                return Ok(hash);
            };
            let (code, whose) = match self.from.is_store() {
                true => (Code::Checksum, "the store's copy"),
                false => (Code::SourceDamaged, "the source's file"),
            };
            let reason = format!("{whose} has the BLAKE3 hash {hash}, not {known}");
            Err(Failed::new(file.id, code, reason))
        };
        Ok(files.iter().zip(hashes).map(judge).collect())
    }

    /// `checking` has had the file's earlier pieces.
    fn piece<'s>(
        &'s self,
        input: &mut Input,
        checking: &mut Option<Checking<'s>>,
        file: &Revision,
        piece: &Piece,
        batch: &mut [u8],
    ) -> Result<ChainingValue, Failed> {
        let checksum = self.expected.checksums.get(&file.id);
        if piece.start == 0 || checksum.is_none() {
            *checking = checksum.map(Checking::new);
        }
        let (mut hasher, buffer) = (piece.hasher(), &mut batch[piece.bytes.clone()]);
        input.read(file, piece.start, buffer, |bytes| {
            hasher.update(bytes);
            checking.iter_mut().for_each(|sum| sum.update(bytes));
        })?;
        let is_last = piece.start + piece.bytes.len() as u64 == file.size;
        if let Some(checking) = checking.take_if(|_| is_last) {
            let proof = checking.verdict();
            let proof = proof.map_err(|reason| Failed::new(file.id, Code::Checksum, reason))?;
            self.expected
                .proofs
                .lock()
                .extend(proof.map(|kind| (file.id, kind)));
        }
        Ok(pieces::share(&hasher, file))
    }
}
