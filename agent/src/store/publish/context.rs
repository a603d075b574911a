//! What all ways of publishing share: their inputs, the receipt and the result.

use std::collections::BTreeMap;

use serde::Serialize;

use super::arrived::Arrived;
use crate::error::{Outcome, Result};
use crate::os::permissions::Access;
use crate::protocol::{Call, Check, Failed};
use crate::store::bases::Bases;
use crate::store::read::verify::lacking_borrowed;
use crate::store::receipts::Receipts;
use crate::store::receipts::receipt::Fates;
use crate::store::settings::{Format, Store};
use crate::volume::key::Key;
use crate::volume::manifest::Manifest;
use crate::volume::revision::Revision;

/// What every kind of store needs to take a volume.
pub struct Publishing<'a> {
    pub store: &'a Store,
    pub arrived: &'a Arrived,
    pub manifest: &'a Manifest,
    pub text: &'a [u8],
    /// For each of the manifest's revisions.
    pub hidden: &'a [bool],
    pub bases: &'a Bases,
    /// Its files are only to be kept, and never shown.
    pub superseded: bool,
    pub access: Access,
    pub check: Check<'a>,
    pub call: &'a Call,
}

impl Publishing<'_> {
    pub fn lock(&self) -> Result<Receipts<'_>> {
        Receipts::lock(self.store, &self.manifest.source, self.check, self.call)
    }

    /// For each of `files`, whether it must not be shown.
    pub fn late(&self, receipts: &Receipts, files: &[&Revision]) -> Result<Vec<bool>> {
        match self.superseded {
            true => Ok(vec![true; files.len()]),
            false => receipts.late(files),
        }
    }

    /// Writes the receipt of a volume that is kept whole.
    pub fn record_volume(&self) -> Result<Published> {
        let &Self { manifest, text, .. } = self;
        let advance = self
            .call
            .meter(manifest.files.iter().map(|f| f.size - f.room()).sum());
        let pay = &|bytes| {
            advance(bytes);
            Ok(())
        };
        let failed = lacking_borrowed(self.store, manifest, pay, self.check)?;
        let lost = Vec::from_iter(failed.iter().map(|failed| failed.id));
        let ids = manifest.files.iter().map(|file| file.id);
        let kept = ids.filter(|id| lost.binary_search(id).is_err());
        let (late, stored): (Vec<_>, _) = kept.partition(|_| self.superseded);
        let fates = Fates {
            failed: lost,
            late: late.clone(),
            ..self.fates()
        };
        self.lock()?
            .write((manifest, text), Format::Volumes, fates, self.access)?;
        Ok(Published {
            stored,
            late,
            failed,
            ..Published::default()
        })
    }

    /// Writes the receipt of a volume whose files are kept one by one.
    pub fn record_files(
        &self,
        receipts: &Receipts,
        outcomes: Vec<Outcome>,
        late: &[bool],
        escaped: BTreeMap<Key, Key>,
    ) -> Result<Published> {
        let &Self { manifest, text, .. } = self;
        let (mut stored, mut failed, mut fates) = (Vec::new(), Vec::new(), self.fates());
        for ((file, outcome), late) in manifest.files.iter().zip(outcomes).zip(late) {
            let id = file.id;
            match outcome {
                Err(error) => failed.push(Failed::of(id, error)),
                Ok(()) if *late => fates.late.push(id),
                Ok(()) => stored.push(id),
            }
        }
        let late = fates.late.clone();
        fates.failed = failed.iter().map(|failed| failed.id).collect();
        receipts.write((manifest, text), Format::Files, fates, self.access)?;
        let escaped = Escaped::list(escaped);
        Ok(Published {
            stored,
            late,
            failed,
            escaped,
        })
    }

    fn fates(&self) -> Fates {
        let files = self.manifest.files.iter().zip(self.hidden);
        let mut hidden =
            Vec::from_iter(files.filter_map(|(file, hidden)| hidden.then_some(file.id)));
        hidden.sort_unstable();
        Fates {
            hidden,
            ..Fates::default()
        }
    }
}

/// Each revision that was ordered is in one of the three lists.
#[derive(Default, Serialize)]
pub struct Published {
    stored: Vec<u64>,
    /// The store has had a newer revision, and doesn't show these.
    late: Vec<u64>,
    failed: Vec<Failed>,
    escaped: Vec<Escaped>,
}

#[derive(Serialize)]
pub struct Escaped {
    pub key: Key,
    pub path: Key,
}

impl Escaped {
    pub fn list(paths: BTreeMap<Key, Key>) -> Vec<Self> {
        Vec::from_iter(paths.into_iter().map(|(key, path)| Self { key, path }))
    }
}
