//! One pass over a volume within a node: it reads each chunk, hashes it, and may write it.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use blake3::Hash;
use parking_lot::Mutex;

use super::chunk::Chunk;
use super::cut::{self, Cut, Piece};
use super::journal::{Journal, Noted};
use super::reader::Reader;
use super::tree::{Joiner, Share};
use crate::error::{Code, Error, Outcome, Result};
use crate::os::parallel;
use crate::protocol::{Call, Check};
use crate::spool::read_rate::Throttle;
use crate::volume::checksum::{Checking, Checksum, Evidence};
use crate::volume::revision::hash_of_nothing;

/// Chunks that a thread moves at a time.
pub const RUN: u32 = 16;

/// Takes neighbouring chunks with the hashes of their pieces, and may fail pieces of them.
pub type Writer<'a> = &'a (dyn Fn(&mut [Chunk], &[Share]) -> Result<()> + Sync);

pub struct Pass<'a> {
    pub reader: &'a Reader,
    pub writer: Option<Writer<'a>>,
    /// The hashes of an earlier read. Chunks that have them are not read again.
    pub earlier: Option<&'a Journal>,
    /// By the file's index.
    pub checksums: HashMap<usize, &'a Checksum>,
    pub throttle: Option<&'a Throttle>,
    pub check: Check<'a>,
    pub call: &'a Call,
}

pub struct Passed {
    /// For each file, its hash or its first error.
    pub hashes: Vec<Outcome<Hash>>,
    /// The checksums that were matched, by the file's index.
    pub proofs: HashMap<usize, Evidence>,
    /// The indexes of the files whose earlier read had failed, whatever this one found.
    pub failed_earlier: HashSet<usize>,
}

impl<'a> Pass<'a> {
    pub fn new(reader: &'a Reader, check: Check<'a>, call: &'a Call) -> Self {
        Self {
            reader,
            writer: None,
            earlier: None,
            checksums: HashMap::new(),
            throttle: None,
            check,
            call,
        }
    }

    pub fn run(&self) -> Result<Passed> {
        let cut = self.reader.cut();
        let passed = Passed {
            hashes: vec![Ok(hash_of_nothing()); cut.files()],
            proofs: HashMap::new(),
            failed_earlier: HashSet::new(),
        };
        let state = Mutex::new((Joiner::default(), passed));
        let advance = self.call.meter(cut.size());
        parallel::map(
            &self.jobs(cut),
            || None,
            |checking, job| {
                for run in cut::runs(job.clone(), RUN) {
                    (self.check)()?;
                    let mut proofs = Vec::new();
                    let earlier = self.earlier.map(|journal| journal.read(cut.numbers(&run)));
                    let earlier = earlier.transpose()?.unwrap_or_default();
                    let shares = self.shares(&run, &earlier, checking, &mut proofs)?;
                    advance(cut.bytes([&run]));
                    let (joiner, passed) = &mut *state.lock();
                    passed.proofs.extend(proofs);
                    let pieces = run.flat_map(|chunk| cut.pieces(chunk));
                    for (at, (piece, share)) in pieces.zip(shares).enumerate() {
                        if earlier.get(at) == Some(&Noted::Failed) {
                            passed.failed_earlier.insert(piece.file);
                        }
                        let hash = &mut passed.hashes[piece.file];
                        if hash.is_ok()
                            && let Some(whole) = share.map(|s| joiner.add(&piece, s)).transpose()
                        {
                            *hash = whole;
                        }
                    }
                }
                Ok(())
            },
        )?;
        Ok(state.into_inner().1)
    }

    /// A checksum needs the bytes in order, so one job has all the chunks of such a file.
    fn jobs(&self, cut: &Cut) -> Vec<Range<u32>> {
        let continues = |piece: Piece| piece.start > 0 && self.checksums.contains_key(&piece.file);
        let (mut jobs, mut start) = (Vec::new(), 0);
        while start < cut.count() {
            let mut end = cut.count().min(start + RUN);
            while cut.pieces(end).next().is_some_and(continues) {
                end += 1;
            }
            jobs.push(start..end);
            start = end;
        }
        jobs
    }

    /// For each piece of the run. `checking` has had the earlier pieces of the first file.
    fn shares(
        &self,
        run: &Range<u32>,
        earlier: &[Noted],
        checking: &mut Option<Checking<'a>>,
        proofs: &mut Vec<(usize, Evidence)>,
    ) -> Result<Vec<Outcome<Share>>> {
        let cut = self.reader.cut();
        let known = earlier.iter().map(|noted| match noted {
            Noted::Hashed(share) => Some(Ok(*share)),
            _ => None,
        });
        if let Some(known) = known.collect::<Option<_>>().filter(|_| !earlier.is_empty()) {
            return Ok(known);
        }

        if let Some(throttle) = self.throttle {
            throttle.take(self.reader.cost([run]), self.check)?;
        }
        let (mut shares, mut mismatches) = (Vec::new(), Vec::new());
        let mut chunks = self.reader.read(run.clone(), |chunk| {
            for (piece, share) in cut.pieces(chunk.index).zip(chunk.shares(cut)) {
                match self.verdict(&piece, &chunk.buffer, checking) {
                    Ok(proof) => proofs.extend(proof.map(|kind| (piece.file, kind))),
                    Err(reason) => mismatches.push((shares.len(), reason)),
                }
                shares.push(share);
            }
            chunk
        });
        if let Some(write) = self.writer {
            write(&mut chunks, &shares)?;
        }
        let mut outcomes = Vec::from_iter(chunks.into_iter().flat_map(|chunk| chunk.outcomes));
        let mut fail = |at: usize, code, reason: &str| {
            outcomes[at] = outcomes[at]
                .clone()
                .and(Err(Error::permanent(code, reason)));
        };
        for (at, reason) in mismatches {
            fail(at, Code::Checksum, &reason);
        }
        for (at, (noted, share)) in earlier.iter().zip(&shares).enumerate() {
            if matches!(noted, Noted::Hashed(first) if first != share) {
                let reason = "two reads of it gave different bytes; check the disks on its way";
                fail(at, Code::Unreadable, reason);
            }
        }
        let both = outcomes.into_iter().zip(shares);
        Ok(both
            .map(|(outcome, share)| outcome.map(|()| share))
            .collect())
    }

    /// After a file's last piece, what its checksum has shown.
    fn verdict(
        &self,
        piece: &Piece,
        chunk: &[u8],
        checking: &mut Option<Checking<'a>>,
    ) -> Result<Option<Evidence>, String> {
        if piece.start == 0 {
            *checking = self.checksums.get(&piece.file).copied().map(Checking::new);
        }
        if let Some(sum) = checking {
            sum.update(&chunk[piece.bytes.clone()]);
        }
        let whole = checking.take_if(|_| piece.is_last());
        whole.map_or(Ok(None), Checking::verdict)
    }
}

/// What the journal gets for these chunks, whose pieces have these hashes.
pub fn noted<'a>(chunks: &'a [Chunk], shares: &'a [Share]) -> impl Iterator<Item = Noted> + 'a {
    let outcomes = chunks.iter().flat_map(|chunk| &chunk.outcomes);
    outcomes.zip(shares).map(|(outcome, share)| match outcome {
        Ok(()) => Noted::Hashed(*share),
        Err(_) => Noted::Failed,
    })
}

/// For neighbouring chunks.
pub fn note(journal: &Journal, cut: &Cut, chunks: &[Chunk], shares: &[Share]) -> Result<()> {
    let first = cut.numbers(&cut::one(chunks[0].index)).start;
    journal.write(first, noted(chunks, shares))
}
