//! The volume that a slot has for `publish`, and how its data gets onto the store's disk.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use blake3::Hash;

use super::fill::Gaps;
use crate::error::{Error, Outcome, Result};
use crate::protocol::{Call, Check};
use crate::spool::{Claim, IMAGE, PART};
use crate::store::damage::for_one;
use crate::transit::chunk::Chunk;
use crate::transit::cut::Cut;
use crate::transit::draft::Draft;
use crate::transit::inlet::take_as_landed;
use crate::transit::journal::Journal;
use crate::transit::layout::{self, FILLED, Note, Omitted, Origin, Place};
use crate::transit::pass::Pass;
use crate::transit::reader::Reader;
use crate::transit::tree::Share;
use crate::volume::image::Image;
use crate::volume::manifest::Manifest;
use crate::volume::revision::Revision;
use crate::volume::seal::seal;

pub struct Arrived {
    pub manifest: Manifest,
    /// The manifest as it is stored.
    pub text: Vec<u8>,
    /// The files that the data has room for: the manifest's, and those left out on the way.
    pub layout: Vec<Revision>,
    /// It has the image, or the numbered files.
    directory: PathBuf,
    is_image: bool,
    cut: Arc<Cut>,
    omitted: Omitted,
    /// None for a finished image.
    journal: Option<Journal>,
    /// It is a draft in a landing area.
    landed: bool,
    /// Its journal can be trusted, so what that has need not be read.
    fresh: bool,
}

/// The data on the store's disk.
pub struct OnDisk {
    pub directory: PathBuf,
    /// For each of the manifest's files, its index in the layout, if it has the right hash or is
    /// borrowed.
    pub files: Vec<Outcome<usize>>,
    /// It lies in a landing area, where it must stay as well.
    pub landed: bool,
}

impl Arrived {
    /// `sealed` gives the manifest's version of a file in a layout, unless it was left out.
    pub fn open(
        claim: &Claim,
        layout_hash: Option<&str>,
        manifest_hash: &Hash,
        sealed: impl Fn(&Revision) -> Option<Revision>,
    ) -> Result<Self> {
        let slot = claim.directory();
        let place = Place::load(slot)?;
        let directory = place.as_ref().map_or(slot, |place| place.directory(slot));
        let Some(place) = place.as_ref().filter(|_| !directory.join(IMAGE).exists()) else {
            let Image { manifest, text, .. } = Image::open(&directory.join(IMAGE), manifest_hash)?;
            return Ok(Self {
                layout: manifest.files.clone(),
                cut: Cut::of(&manifest.files).into(),
                omitted: Omitted::default(),
                manifest,
                text,
                directory: directory.into(),
                is_image: true,
                journal: None,
                landed: false,
                fresh: false,
            });
        };
        let name = layout_hash.map_or(manifest_hash.to_string(), Into::into);
        let whole = layout::insist(slot, &name)?;
        let (cut, mut manifest) = (whole.cut().into(), whole.manifest);
        let layout = manifest.files.clone();
        if layout_hash.is_some() {
            manifest.files = layout.iter().filter_map(sealed).collect();
        }
        Ok(Self {
            text: manifest.to_bytes()?,
            manifest,
            layout,
            directory: directory.into(),
            is_image: place.is_image(),
            cut,
            omitted: whole.omitted,
            journal: Some(Journal::open(slot, &name)?),
            landed: *place != Place::Spool,
            fresh: false,
        })
    }

    /// Sees whether the draft is as it landed, and returns what it still lacks.
    pub fn gaps(&mut self, slot: &Path) -> Result<Option<Gaps<'_>>> {
        let Some(journal) = &self.journal else {
            return Ok(None);
        };
        let draft = Draft::open(self.cut.clone(), &self.directory, self.is_image)?;
        self.fresh = self.landed && take_as_landed(&self.directory, &draft)?;
        // The first site has read it all. And once the files have names, nothing may write to them.
        let filled = slot.join(FILLED);
        let is_whole =
            self.cut.omitted.is_empty() || filled.exists() || Origin::load(slot)?.is_some();
        Ok((!is_whole).then(|| Gaps {
            files: &self.layout,
            cut: self.cut.clone(),
            omitted: &self.omitted,
            directory: &self.directory,
            is_image: self.is_image,
            journal,
            filled,
        }))
    }

    /// The folder in the store at `top` where an earlier call may have sealed the image.
    pub fn sealed_in(&self, top: &Path) -> Option<&Path> {
        let is_there = self.directory.starts_with(top) && self.directory.join(IMAGE).exists();
        is_there.then_some(&self.directory)
    }

    /// A finished image, which a store in S3 reads from.
    pub fn image(&self, check: Check) -> Result<Image> {
        let (part, path) = (self.directory.join(PART), self.directory.join(IMAGE));
        if part.exists() && !path.exists() {
            seal(
                &self.layout,
                (&self.manifest, &self.text),
                (&part, &path),
                check,
            )?;
        }
        Image::open(&path, &blake3::hash(&self.text))
    }

    /// Data that has not landed in the store at `top` is copied into `scratch`. The caller syncs.
    pub fn bring(
        &self,
        (top, scratch): (&Path, &Path),
        as_image: bool,
        check: Check,
        call: &Call,
    ) -> Result<OnDisk> {
        let cut = self.cut.clone();
        let draft = Arc::new(Draft::open(cut.clone(), &self.directory, self.is_image)?);
        let reader = &Reader::Draft(draft, true);
        let pass = Pass::new(reader, check, call);
        let in_place = self.directory.starts_with(top) && self.is_image == as_image;
        let landed = self.journal.as_ref().filter(|_| self.landed && in_place);
        let passed = if landed.is_some() {
            Pass {
                earlier: landed.filter(|_| self.fresh),
                ..pass
            }
            .run()?
        } else {
            let end = self
                .layout
                .iter()
                .map(|file| file.offset + file.room())
                .max();
            let copy = match as_image {
                true => Draft::make_image(cut, scratch, end.unwrap_or(0).max(1))?,
                false => Draft::make_files(cut, scratch)?,
            };
            let refusal = |index: usize, error| for_one(&self.layout[index], Err(error));
            let write = |chunks: &mut [Chunk], _: &[Share]| copy.write(chunks, &refusal);
            let passed = Pass {
                writer: Some(&write),
                ..pass
            }
            .run()?;
            // Only the file that was open meanwhile is sure to hear of a failed write.
            if as_image {
                copy.sync()?;
            }
            passed
        };
        let places = HashMap::<_, _>::from_iter(self.layout.iter().map(|file| file.id).zip(0..));
        let judge = |file: &Revision| match passed.hashes[places[&file.id]].clone()? {
            hash if hash == file.blake3 || file.is_borrowed() => Ok(places[&file.id]),
            hash => Err(Error::damaged(format!(
                "it arrived with the BLAKE3 hash {hash}, but the manifest says {}",
                file.blake3
            ))),
        };
        Ok(OnDisk {
            directory: landed.map_or(scratch, |_| &self.directory).into(),
            files: self.manifest.files.iter().map(judge).collect(),
            landed: landed.is_some(),
        })
    }
}
