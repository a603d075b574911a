//! Checks an image against its manifest, without unpacking it.

use std::convert::Infallible;

use super::erofs;
use super::image::Image;
use super::pieces::{self, BATCH};
use crate::error::{Context, Error, Result};
use crate::os::direct_io::{self, Buffer};
use crate::os::parallel;
use crate::protocol::{Call, Check};

/// Takes blocks of the image, with their offset.
pub type Copy<'a> = &'a (dyn Fn(&[u8], u64) -> Result<()> + Sync);

impl Image {
    /// Whether each file has its hash.
    pub fn check_files(&self, copy: Copy, check: Check, call: &Call) -> Result<Vec<bool>> {
        let files = &self.manifest.files;
        let advance = call.meter(files.iter().map(|file| file.size).sum());
        direct_io::set(&self.file, true);
        let start = || Buffer::new(BATCH);
        let shares = parallel::map(&pieces::batches(files), start, |buffer, batch| {
            check()?;
            let blocks = self.read(&mut buffer[..batch.len], batch.offset)?;
            copy(blocks, batch.offset)?;
            advance(batch.payload());
            let shares = batch.pieces.iter().map(|piece| {
                let bytes = &blocks[piece.bytes.clone()];
                Ok::<_, Infallible>(pieces::share(
                    piece.hasher().update(bytes),
                    &files[piece.file],
                ))
            });
            Ok(shares.collect::<Vec<_>>())
        })?;
        let hashes = pieces::hashes(files, shares.into_iter().flatten());
        let right = files.iter().zip(hashes);
        Ok(right.map(|(file, hash)| hash == Ok(file.blake3)).collect())
    }

    /// Fails as `damaged` unless every file is right, and so is all that a mount would read.
    /// Returns the size of the image.
    pub fn verify(&self, copy: Copy, check: Check, call: &Call) -> Result<u64> {
        let damaged = |part: &str| {
            Error::damaged(format!(
                "{part} in {} doesn't match the manifest; pack or transfer the volume again",
                self.path.display()
            ))
        };
        let right = self.check_files(copy, check, call)?;
        if let Some(index) = right.iter().position(|right| !right) {
            return Err(damaged(&format!("{:?}", self.manifest.files[index].key)));
        }
        let (frame, end) = (
            erofs::frame(&self.manifest, &self.text),
            self.manifest.data_end(),
        );
        let mut buffer = Buffer::new(BATCH);
        for (bytes, start) in [(&frame.head, 0), (&frame.tail, end)] {
            for (expected, offset) in bytes.chunks(BATCH).zip((start..).step_by(BATCH)) {
                let found = self.read(&mut buffer[..expected.len()], offset)?;
                if found != expected {
                    return Err(damaged("the file system"));
                }
                copy(found, offset)?;
            }
        }
        let size = end + frame.tail.len() as u64;
        if self.file.metadata().at("examine", &self.path)?.len() != size {
            return Err(damaged("the number of bytes"));
        }
        Ok(size)
    }

    fn read<'b>(&self, buffer: &'b mut [u8], offset: u64) -> Result<&'b [u8]> {
        let count = direct_io::read_at(&self.file, buffer, offset).at("read", &self.path)?;
        buffer[count..].fill(0);
        Ok(buffer)
    }
}
