//! What the catalog ordered, which a volume that has arrived must match.

use std::collections::HashMap;

use blake3::Hash;
use serde::Deserialize;

use super::arrived::Arrived;
use crate::error::{Code, Error, Kind, Result};
use crate::os::stat::FileKind;
use crate::protocol::paths::Name;
use crate::spool::Claim;
use crate::volume::hex_hash;
use crate::volume::key::Key;
use crate::volume::manifest::Manifest;
use crate::volume::revision::Revision;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Ordered {
    id: u64,
    key: Key,
    pub sequence: u64,
    kind: FileKind,
    size: u64,
    #[serde(with = "hex_hash")]
    blake3: Hash,
    /// As the manifest has it.
    md5: Option<String>,
}

pub struct Order<'a> {
    pub manifest_hash: &'a Hash,
    /// If the volume travelled before it was sealed.
    pub layout_hash: Option<&'a str>,
    /// Its name, source and campaign.
    pub volume: (&'a Name, &'a Name, &'a Option<Key>),
    pub files: &'a [Ordered],
}

impl Order<'_> {
    /// Fails unless the slot has exactly this volume.
    pub fn open(&self, claim: &Claim) -> Result<Arrived> {
        let ordered = HashMap::<_, _>::from_iter(self.files.iter().map(|file| (file.id, file)));
        let sealed = |file: &Revision| {
            ordered.get(&file.id).map(|ordered| Revision {
                blake3: ordered.blake3,
                md5: ordered.md5.clone(),
                ..file.clone()
            })
        };
        let arrived = Arrived::open(claim, self.layout_hash, self.manifest_hash, sealed)?;
        let other_hash = blake3::hash(&arrived.text) != *self.manifest_hash;
        let flaw = self.difference(&arrived.manifest);
        if let Some(flaw) = flaw.or(other_hash.then(|| "its manifest has another hash".into())) {
            let message = format!(
                "{} is not what was ordered: {flaw}; pack it again",
                claim.directory().display()
            );
            return Err(Error::new(Kind::Damaged, Code::WrongVolume, message));
        }
        Ok(arrived)
    }

    /// The origin writes the manifest, and its hash only shows that nobody has changed it since.
    fn difference(&self, manifest: &Manifest) -> Option<String> {
        let Manifest {
            volume,
            source,
            campaign,
            files,
            ..
        } = manifest;
        if (volume, source, campaign) != self.volume {
            return Some(format!("it is another volume, {volume} of {source}"));
        }
        if files.len() != self.files.len() {
            return Some(format!(
                "it has {} files, not {}",
                files.len(),
                self.files.len()
            ));
        }
        let mut ordered = Vec::from_iter(self.files);
        ordered.sort_by(|a, b| a.key.cmp(&b.key));
        let (_, ordered) = files.iter().zip(ordered).find(|(a, b)| {
            (a.id, &a.key, a.sequence, a.kind, a.size, a.blake3)
                != (b.id, &b.key, b.sequence, b.kind, b.size, b.blake3)
        })?;
        Some(format!("it lacks that revision of {:?}", ordered.key))
    }
}
