//! The receipts of one source, in any kind of store.

pub mod excerpts;
pub mod receipt;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::{SystemTime, UNIX_EPOCH};

use blake3::Hash;

use self::receipt::{Fates, Receipt, ReceiptName, Summary};
use super::backend::OwnFile;
use super::layout::{image_path, publish_lock, receipts_directory};
use super::settings::{Format, Store};
use super::stored::Held;
use crate::error::{Context, Result};
use crate::os::lock::Transient;
use crate::os::permissions::Access;
use crate::protocol::{Call, Check};
use crate::s3::objects::Object;
use crate::volume::key::Key;
use crate::volume::manifest::Manifest;
use crate::volume::revision::Revision;

/// A revision as its volume's receipt has it.
pub struct ReceiptEntry(Held);

impl ReceiptEntry {
    pub fn blake3(&self) -> Hash {
        self.0.file.blake3
    }

    pub fn held(self, file: Revision, format: Format) -> Held {
        let offset = self.0.file.offset;
        Held {
            file: Revision { offset, ..file },
            path: self.0.path.filter(|_| format == Format::Volumes),
        }
    }
}

/// The receipts that were there when it was made.
pub struct Receipts<'a> {
    store: &'a Store,
    source: String,
    /// Below the store.
    directory: String,
    /// With their sizes, which only S3 needs.
    names: Vec<(ReceiptName, u64)>,
    check: Check<'a>,
    _lock: Option<Transient>,
}

impl<'a> Receipts<'a> {
    /// For reading only.
    pub fn list(store: &'a Store, source: &str, check: Check<'a>) -> Result<Self> {
        let directory = receipts_directory(source);
        let mut names = Vec::new();
        let mut add = |name: &str, size| names.extend(ReceiptName::parse(name).zip(Some(size)));
        store
            .backend
            .list_own(&directory, &[String::new()], check, &mut add)?;
        Ok(Self {
            store,
            source: source.into(),
            directory,
            names,
            check,
            _lock: None,
        })
    }

    /// Takes the source's lock, which every writer of its files and receipts holds.
    pub fn lock(store: &'a Store, source: &str, check: Check<'a>, call: &Call) -> Result<Self> {
        let lock = store.lock(&publish_lock(source), check)?;
        store.known(call)?;
        Ok(Self {
            _lock: Some(lock),
            ..Self::list(store, source, check)?
        })
    }

    pub fn names(&self) -> impl Iterator<Item = &ReceiptName> {
        self.names.iter().map(|(name, _)| name)
    }

    /// Opens the receipts whose names are `wanted`. A damaged one gives an error of its own.
    pub fn read<R: Send>(
        &self,
        wanted: impl Fn(&ReceiptName) -> bool,
        read: impl Fn(&ReceiptName, Receipt) -> Result<R> + Sync,
    ) -> Result<Vec<Result<R>>> {
        let named = self.names.iter().filter(|(name, _)| wanted(name));
        let readable = named.filter_map(|&(ref name, size)| {
            let path = excerpts::readable(self.store, &self.source, &name.text)?;
            Some((name, Object { path, size }))
        });
        let (chosen, objects): (Vec<_>, Vec<_>) = readable.unzip();
        self.store.read_own(&objects, self.check, |index, content| {
            let place = format!("{}/{}", self.store, objects[index].path);
            read(chosen[index], Receipt::open(place, content)?)
        })
    }

    /// Whether the store was ever given this key.
    pub fn has(&self, key: &Key) -> Result<bool> {
        let found = self.read(
            |_| true,
            |_, receipt| {
                let within =
                    (&receipt.summary.first_key..=&receipt.summary.last_key).contains(&key);
                Ok(within && receipt.held()?.files.iter().any(|file| file.key == *key))
            },
        )?;
        Ok(found.contains(&Ok(true)))
    }

    pub fn highest(&self) -> u64 {
        let sequences = self.names.iter().map(|(name, _)| name.highest);
        sequences.max().unwrap_or(0)
    }

    /// For each of `files`, whether the store has had a newer revision of its key.
    pub fn late(&self, files: &[&Revision]) -> Result<Vec<bool>> {
        let mut late = vec![false; files.len()];
        let lowest = files.iter().map(|file| file.sequence).min();
        let newer = |name: &ReceiptName| lowest.is_some_and(|lowest| name.highest > lowest);
        let overtaken = self.read(newer, |_, receipt| {
            let summary = &receipt.summary;
            let next = files.get(files.partition_point(|file| file.key < summary.first_key));
            if next.is_none_or(|file| file.key > summary.last_key) {
                return Ok(Vec::new());
            }
            let held = receipt.held()?.files.into_iter().filter_map(|held| {
                let index = files
                    .binary_search_by(|file| file.key.cmp(&held.key))
                    .ok()?;
                (held.sequence > files[index].sequence).then_some(index)
            });
            Ok(held.collect())
        })?;
        for indexes in overtaken {
            indexes?.into_iter().for_each(|index| late[index] = true);
        }
        Ok(late)
    }

    /// For each revision, what the receipt of the volume beside it says of its key. A damaged
    /// receipt affects only its files.
    pub fn entries<'f>(
        &self,
        files: impl Iterator<Item = (&'f Revision, Option<&'f str>)>,
    ) -> Result<Vec<Option<ReceiptEntry>>> {
        let (mut by_volume, mut brought) = (HashMap::<_, Vec<_>>::new(), Vec::new());
        for (index, (file, volume)) in files.enumerate() {
            by_volume
                .entry(volume)
                .or_default()
                .push((index, &file.key));
            brought.push(None);
        }
        let wanted = |name: &ReceiptName| by_volume.contains_key(&Some(&*name.volume));
        let found = self.read(wanted, |name, receipt| {
            let Summary {
                published_at,
                store_format,
                ..
            } = receipt.summary;
            let manifest = receipt.held()?;
            let image = Key(image_path(manifest.campaign.as_ref(), &manifest.volume).into());
            let asked = by_volume.get(&Some(&*name.volume)).into_iter().flatten();
            let found = asked.filter_map(|&(index, key)| {
                let at = manifest.files.binary_search_by(|file| file.key.cmp(key));
                let file = manifest.files[at.ok()?].clone();
                let path = (store_format == Format::Volumes).then(|| image.clone());
                Some((index, Held { file, path }))
            });
            Ok((published_at, found.collect::<Vec<_>>()))
        })?;
        // Of a volume that was packed again, the last counts.
        let mut found: Vec<_> = found.into_iter().flatten().collect();
        found.sort_by_key(|(published_at, _)| *published_at);
        for (index, found) in found.into_iter().flat_map(|(_, found)| found) {
            brought[index] = Some(found);
        }
        let in_images = brought
            .iter_mut()
            .flatten()
            .filter(|held| held.path.is_some());
        self.find_lenders(in_images)?;
        Ok(brought
            .into_iter()
            .map(|held| held.map(ReceiptEntry))
            .collect())
    }

    /// In a store of volumes, gives each borrowed file the image and the offset that have its
    /// bytes, or else no path.
    pub fn find_lenders<'h>(&self, held: impl Iterator<Item = &'h mut Held>) -> Result<()> {
        let borrowed = Vec::from_iter(held.filter(|held| held.file.is_borrowed()));
        let hashes = HashSet::<_>::from_iter(borrowed.iter().map(|held| held.file.blake3));
        let volumes = borrowed.iter().flat_map(|held| &held.file.lies_in);
        let volumes = HashSet::<&str>::from_iter(volumes.map(|volume| &**volume));
        let read = self.read(
            |name| volumes.contains(&*name.volume),
            |_, receipt| {
                let (published_at, manifest) = (receipt.summary.published_at, receipt.held()?);
                let image = Key(image_path(manifest.campaign.as_ref(), &manifest.volume).into());
                let own = manifest
                    .files
                    .iter()
                    .filter(|f| f.room() > 0 && hashes.contains(&f.blake3));
                let offsets =
                    HashMap::<_, _>::from_iter(own.map(|file| (file.blake3, file.offset)));
                Ok((published_at, manifest.volume, (image, offsets)))
            },
        )?;
        let mut read = Vec::from_iter(read.into_iter().flatten());
        read.sort_by(|a, b| (a.0, &a.1).cmp(&(b.0, &b.1)));
        let read = read.into_iter().enumerate();
        let lenders =
            HashMap::<_, _>::from_iter(read.map(|(age, (_, volume, has))| (volume, (age, has))));
        for Held { file, path } in borrowed {
            let known = file.lies_in.iter().filter_map(|volume| lenders.get(volume));
            let found = known.filter_map(|(age, (image, offsets))| {
                Some((age, image, *offsets.get(&file.blake3)?))
            });
            // Of two copies, the later was sent to fix the earlier.
            (*path, file.offset) = found.max().map_or((None, 0), |(_, image, offset)| {
                (Some(image.clone()), offset)
            });
        }
        Ok(())
    }

    /// The ids that the store did not get when it was last given exactly this manifest, if it was.
    pub fn failed_before(&self, volume: &str, text: &[u8]) -> Result<Option<Vec<u64>>> {
        let summaries = self.read(
            |name| name.volume == volume,
            |_, receipt| Ok(receipt.summary),
        )?;
        let (mut summaries, hash) = (summaries.into_iter().flatten(), blake3::hash(text));
        let same = summaries.find(|summary| summary.manifest_hash == hash);
        Ok(same.map(|summary| summary.fates.failed))
    }

    /// The volumes whose receipts rule out all of these shots.
    pub fn without(&self, shots: &BTreeSet<i64>) -> HashSet<&str> {
        let mut volumes = HashSet::from_iter(self.names().map(|name| &*name.volume));
        for name in self
            .names()
            .filter(|name| shots.iter().any(|&shot| name.may_have(shot)))
        {
            volumes.remove(&*name.volume);
        }
        volumes
    }

    /// Writes a volume's receipt durably. `text` is its manifest as it is stored.
    pub fn write(
        &self,
        (manifest, text): (&Manifest, &[u8]),
        store_format: Format,
        mut fates: Fates,
        access: Access,
    ) -> Result<()> {
        let manifest_hash = blake3::hash(text);
        let now = SystemTime::now().duration_since(UNIX_EPOCH);
        let mut published_at = now.unwrap_or_default().as_secs();
        let same_volume = |name: &ReceiptName| name.volume == *manifest.volume;
        let earlier = self.read(same_volume, |_, receipt| Ok(receipt.summary))?;
        for earlier in earlier.into_iter().flatten() {
            if earlier.manifest_hash == manifest_hash {
                // What an earlier call delivered is still there, whatever has become of the image.
                let before = &earlier.fates.failed;
                fates.failed.retain(|id| before.binary_search(id).is_ok());
            } else {
                published_at = published_at.max(earlier.published_at + 1);
            }
        }
        fates.failed.extend(&fates.evicted);
        fates.failed.sort_unstable();
        fates.failed.dedup();
        let key = |file: Option<&Revision>| file.map(|file| file.key.clone()).unwrap_or_default();
        let summary = Summary {
            format: manifest.format,
            store_format,
            manifest_hash,
            published_at,
            first_key: key(manifest.files.first()),
            last_key: key(manifest.files.last()),
            fates,
        };
        let name = ReceiptName::text(manifest, &manifest_hash);
        let modes = Vec::from_iter(manifest.files.iter().map(|file| file.mode));
        self.put(&name, &summary, (manifest, text), modes, access)
    }

    /// Writes a receipt and its excerpts as they are given. `modes` are those of its files.
    pub fn put(
        &self,
        name: &str,
        summary: &Summary,
        (manifest, text): (&Manifest, &[u8]),
        modes: Vec<u32>,
        access: Access,
    ) -> Result<()> {
        let line = serde_json::to_vec(summary).context(|| "write a receipt")?;
        // In S3, the bucket's policy gives all receipts the same readers.
        if let Some(top) = self.store.directory() {
            for excerpt in excerpts::of(name, (summary, manifest), &modes, access)? {
                excerpt.write(self.store, top, self.check)?;
            }
        }
        let file = OwnFile {
            path: format!("{}{name}", self.directory),
            text: [&line, &b"\n"[..], text].concat(),
            modes,
        };
        self.store.backend.write_own(&file, access, self.check)
    }
}
