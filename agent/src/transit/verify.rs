//! Checks an image against its manifest, without unpacking it.

use std::os::unix::fs::FileExt;

use super::cut::Cut;
use super::draft::Draft;
use super::pass::Pass;
use super::reader::Reader;
use crate::error::{Context, Error, Result};
use crate::protocol::{Call, Check};
use crate::volume::erofs;
use crate::volume::image::Image;

impl Image {
    pub fn reader(&self) -> Result<Reader> {
        let draft = Draft::of_file(Cut::of(&self.manifest.files).into(), &self.path)?;
        Ok(Reader::Draft(draft.into(), true))
    }

    /// Whether each file has its hash. A borrowed one has no bytes here that could be wrong.
    pub fn check_files(&self, check: Check, call: &Call) -> Result<Vec<bool>> {
        let hashes = Pass::new(&self.reader()?, check, call).run()?.hashes;
        let right = self.manifest.files.iter().zip(hashes);
        Ok(right
            .map(|(file, hash)| file.is_borrowed() || hash == Ok(file.blake3))
            .collect())
    }

    /// Fails as `damaged` unless every file is right, and so is all that a mount would read.
    /// Returns the size of the image.
    pub fn verify(&self, check: Check, call: &Call) -> Result<u64> {
        let right = self.check_files(check, call)?;
        if let Some(index) = right.iter().position(|right| !right) {
            return Err(self.damaged(&format!("{:?}", self.manifest.files[index].key)));
        }
        let (frame, end) = (
            erofs::frame(&self.manifest, &self.text),
            self.manifest.data_end(),
        );
        let size = end + frame.tail.len() as u64;
        if self.file.metadata().at("examine", &self.path)?.len() != size {
            return Err(self.damaged("the number of bytes"));
        }
        for (expected, offset) in [(&frame.head, 0), (&frame.tail, end)] {
            let mut found = vec![0; expected.len()];
            self.file
                .read_exact_at(&mut found, offset)
                .at("read", &self.path)?;
            if found != *expected {
                return Err(self.damaged("the file system"));
            }
        }
        Ok(size)
    }

    fn damaged(&self, part: &str) -> Error {
        Error::damaged(format!(
            "{part} in {} doesn't match the manifest; pack or transfer the volume again",
            self.path.display()
        ))
    }
}
