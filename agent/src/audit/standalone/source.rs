//! One source's files, against its receipts and shot records.
//!
//! Which revision of a key the store should show takes every receipt to tell. So all that they and
//! the listing say is first sorted into partitions by key, and then judged a partition at a time.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use parking_lot::Mutex;

use super::b3sum;
use super::concurrent_publishes::{Changes, is_within};
use super::history::{History, Note, Recorded};
use super::partitions::Partitions;
use super::report::{Finding, Report, Reporter, Totals};
use crate::audit::files::{self, below};
use crate::audit::image::{self, Verdict};
use crate::audit::reader::Reader;
use crate::audit::receipt::{self, Intact};
use crate::audit::superseded;
use crate::error::Result;
use crate::os::stat::FileKind;
use crate::store::backend::Listed;
use crate::store::damage::{Damage, Flaw};
use crate::store::layout::{receipts_directory, shots_directory};
use crate::store::receipts::receipt::ReceiptName;
use crate::store::settings::Format;
use crate::store::shots::record::RecordName;
use crate::store::shots::records::Records;
use crate::volume::key::Key;
use crate::volume::revision::Revision;

const VOLUMES_AT_ONCE: usize = 8;

pub struct Source<'a> {
    reader: &'a Reader<'a>,
    name: &'a str,
    format: Format,
    b3sum: bool,
    /// With the key that each is about, if any. They wait until it is known what was published
    /// meanwhile.
    suspects: Partitions<(Finding, Option<Key>)>,
    /// The few keys that their paths don't give.
    hashed: HashMap<Vec<u8>, Key>,
    /// The same in `superseded/`: their paths and sizes.
    keyless: Vec<(Key, u64)>,
}

impl<'a> Source<'a> {
    pub fn new(reader: &'a Reader, name: &'a str, format: Format, b3sum: bool) -> Result<Self> {
        Ok(Self {
            reader,
            name,
            format,
            b3sum,
            suspects: Partitions::new(0)?,
            hashed: HashMap::new(),
            keyless: Vec::new(),
        })
    }

    pub fn check(mut self, totals: &mut Totals, report: Reporter) -> Result<()> {
        let (reader, source) = (self.reader, self.name);
        let mut bytes = 0;
        reader.list(&receipts_directory(source), false, &mut |receipt| {
            bytes += receipt.size;
            Ok(())
        })?;
        let mut notes = Partitions::new(bytes)?;
        let (records, folders) = self.note_records(&mut notes)?;
        let receipts = receipt::names(reader, source)?;
        let images = self.note_receipts(&receipts, &folders, &mut notes, report)?;
        self.note_listing(&images, &mut notes)?;
        let replaced_too = !self.b3sum && self.note_superseded(&mut notes)?;
        for partition in notes.into_partitions() {
            let mut histories = BTreeMap::<Key, History>::new();
            for note in partition? {
                match note? {
                    Note::Listed { key, path } => {
                        histories.entry(key).or_default().paths.push(path)
                    }
                    Note::Superseded { key, path, size } => {
                        histories
                            .entry(key)
                            .or_default()
                            .superseded
                            .push((path, size));
                    }
                    Note::Recorded(held) => {
                        let history = histories.entry(held.file.key.clone()).or_default();
                        history.held.push(held);
                    }
                }
            }
            self.judge(&histories, totals, report)?;
            if replaced_too {
                self.judge_replaced(&histories)?;
            }
        }

        let receipts = receipts.into_iter().map(|name| name.text).collect();
        let changes = Changes::since(reader, source, &receipts, &records)?;
        for partition in self.suspects.into_partitions() {
            for suspect in partition? {
                let (finding, key) = suspect?;
                if !changes.explain(&finding, key.as_ref()) {
                    report(Report::Finding(finding))?;
                }
            }
        }
        Ok(())
    }

    /// Returns the records' names, and the folders that they govern.
    fn note_records(
        &mut self,
        notes: &mut Partitions<Note>,
    ) -> Result<(Vec<RecordName>, HashSet<Key>)> {
        let (reader, notes) = (self.reader, Mutex::new(notes));
        let check = || reader.call.check();
        let records = Records::list(reader.store, self.name, &check)?
            .newest()
            .readable();
        let read = records.read(
            |_| true,
            |record| {
                for member in record.files {
                    let key = member.file.key.clone();
                    notes
                        .lock()
                        .add(&key, &Recorded::note(member.file, true, None))?;
                }
                Ok(record.folder)
            },
        )?;
        let mut folders = HashSet::new();
        for (name, folder) in records.names().zip(read) {
            if let Ok(folder) = folder {
                folders.insert(folder);
            } else {
                let path = shots_directory(self.name) + &name.text();
                let damage = Damage::new(Flaw::Receipt, "the shot record is damaged");
                self.suspect(path.into(), damage, None)?;
            }
        }
        Ok((records.names().cloned().collect(), folders))
    }

    /// Returns the paths of the volumes' images.
    fn note_receipts(
        &mut self,
        names: &[ReceiptName],
        folders: &HashSet<Key>,
        notes: &mut Partitions<Note>,
        report: Reporter,
    ) -> Result<HashSet<Vec<u8>>> {
        let mut by_volume = BTreeMap::<&str, Vec<&str>>::new();
        for name in names {
            by_volume.entry(&name.volume).or_default().push(&name.text);
        }
        let mut images = HashSet::new();
        for volumes in Vec::from_iter(by_volume.into_values()).chunks(VOLUMES_AT_ONCE) {
            let mut receipts = self.read_receipts(volumes)?;
            // An excerpt's image is closed.
            receipts.retain(|Intact { sealed, .. }| {
                let (campaign, volume) =
                    (sealed.manifest.campaign.as_ref(), &sealed.manifest.volume);
                self.format == Format::Files
                    || !self.is_closed(&image::path(self.name, campaign, volume))
            });
            let sealed = Vec::from_iter(receipts.iter().map(|receipt| &receipt.sealed));
            let mut verdicts = match self.format {
                Format::Volumes => image::check(self.reader, self.name, &sealed, &[], self.b3sum)?,
                Format::Files => Vec::new(),
            }
            .into_iter();
            for Intact { summary, sealed } in receipts {
                let (manifest, fates, verdict) = (sealed.manifest, summary.fates, verdicts.next());
                if let Some(verdict) = &verdict {
                    let path = image::path(self.name, manifest.campaign.as_ref(), &manifest.volume);
                    if self.b3sum {
                        report(image_line(path.clone(), verdict))?;
                    }
                    images.insert(path);
                }
                let among = |ids: &[u64], file: &Revision| ids.binary_search(&file.id).is_ok();
                let late = HashSet::<_>::from_iter(fates.late);
                for file in manifest.files {
                    if let Some(path) = self.reader.store.backend.hashed_path(self.name, &file.key)
                    {
                        self.hashed.insert(path, file.key.clone());
                    }
                    if !among(&fates.failed, &file) {
                        let counts = !among(&fates.hidden, &file)
                            && !late.contains(&file.id)
                            && !is_within(folders, &file.key);
                        let damage = verdict.as_ref().map(|verdict| verdict.on(&file.key));
                        let read = damage.map(|damage| damage.cloned().map_or(Ok(()), Err));
                        notes.add(&file.key.clone(), &Recorded::note(file, counts, read))?;
                    }
                }
            }
        }
        Ok(images)
    }

    /// Of a volume that was packed again, a store of volumes has only the last image.
    fn read_receipts(&mut self, volumes: &[Vec<&str>]) -> Result<Vec<Intact>> {
        let mut read = receipt::read(self.reader, self.name, &volumes.concat())?.into_iter();
        let mut receipts = Vec::new();
        for names in volumes {
            let mut own = Vec::new();
            for (name, receipt) in names.iter().zip(&mut read) {
                let path = format!("{}{name}", receipts_directory(self.name));
                match receipt {
                    Ok(receipt) => own.push(receipt),
                    Err(damage) => self.suspect(path.into(), damage, None)?,
                }
            }
            own.sort_by_key(|receipt| receipt.summary.published_at);
            match self.format {
                Format::Volumes => receipts.extend(own.pop()),
                Format::Files => receipts.append(&mut own),
            }
        }
        Ok(receipts)
    }

    fn note_listing(
        &mut self,
        images: &HashSet<Vec<u8>>,
        notes: &mut Partitions<Note>,
    ) -> Result<()> {
        let (reader, source) = (self.reader, self.name);
        reader.list(
            &format!("{source}/"),
            true,
            &mut |Listed { path, .. }| {
                let whole = below(source, path);
                let key = self.hashed.get(path).cloned();
                match (
                    self.format,
                    key.or_else(|| reader.store.backend.key_of(path)),
                ) {
                    (Format::Files, Some(key)) => {
                        let path = Key(whole);
                        notes.add(&key.clone(), &Note::Listed { key, path })
                    }
                    _ if images.contains(&whole) => Ok(()),
                    _ => self.unknown(Key(whole), None),
                }
            },
        )
    }

    /// Tells whether this user may read what was replaced.
    fn note_superseded(&mut self, notes: &mut Partitions<Note>) -> Result<bool> {
        let (reader, directory) = (self.reader, superseded::directory(self.name));
        if self.format == Format::Volumes {
            return Ok(true);
        }
        reader.list(&directory, true, &mut |Listed { path, size, .. }| {
            let (key, path) = (superseded::key_of(reader, path), Key(path.into()));
            match key {
                Some(key) => notes.add(&key.clone(), &Note::Superseded { key, path, size })?,
                None => self.keyless.push((path, size)),
            }
            Ok(())
        })?;
        Ok(!self.is_closed(directory.as_bytes()))
    }

    fn judge_replaced(&mut self, histories: &BTreeMap<Key, History>) -> Result<()> {
        let old = histories
            .values()
            .flat_map(|c| c.replaced().map(move |old| (c, old)));
        let old = Vec::from_iter(old);
        let damage = match self.format {
            Format::Volumes => {
                Vec::from_iter(old.iter().map(|(history, old)| history.loss_in_images(old)))
            }
            Format::Files => {
                let files = old.iter().map(|(history, Recorded { file, .. })| {
                    let paths = history.superseded.iter().chain(&self.keyless);
                    let alike = paths.filter(|(_, size)| *size == file.size);
                    (file.clone(), alike.map(|(path, _)| path.clone()).collect())
                });
                superseded::check(self.reader, self.name, &Vec::from_iter(files))?
            }
        };
        for ((_, Recorded { file, .. }), damage) in old.into_iter().zip(damage) {
            let damage = match damage {
                None => continue,
                Some(damage) if damage.flaw == Flaw::Unreadable => damage,
                Some(Damage { reason, .. }) => Damage::new(
                    Flaw::Superseded,
                    format!("an older revision is lost: {reason}"),
                ),
            };
            self.suspect(file.key.to_vec(), damage, Some(&file.key))?;
        }
        Ok(())
    }

    fn judge(
        &mut self,
        histories: &BTreeMap<Key, History>,
        totals: &mut Totals,
        report: Reporter,
    ) -> Result<()> {
        let mut shown = Vec::new();
        for (key, history) in histories {
            let path = below(
                self.name,
                &self.reader.store.backend.path_of(self.name, key),
            );
            if self.format == Format::Volumes || !self.is_closed(&path) {
                shown.extend(history.newest().map(|newest| (history, newest)));
            }
            for path in history.paths.iter().filter(|_| history.held.is_empty()) {
                self.unknown(path.clone(), Some(key))?;
            }
        }
        let files = Vec::from_iter(shown.iter().map(|(_, newest)| &newest.file));
        for file in files.iter().filter(|f| f.kind != FileKind::Directory) {
            totals.files += 1;
            totals.bytes += file.size;
        }
        let damage = match self.format {
            Format::Volumes => Vec::from_iter(
                shown
                    .iter()
                    .map(|(history, held)| history.damage_in_images(held)),
            ),
            Format::Files if self.b3sum => {
                let lines = shown
                    .iter()
                    .filter_map(|(history, held)| self.line(history, held));
                return lines.into_iter().try_for_each(report);
            }
            Format::Files => files::check(self.reader, self.name, &files)?,
        };
        for ((history, newest), damage) in shown.into_iter().zip(damage) {
            if let Some(damage) = damage.filter(|damage| !history.has_next(newest, damage)) {
                let key = &newest.file.key;
                self.suspect(key.to_vec(), damage, Some(key))?;
            }
        }
        Ok(())
    }

    fn line(&self, history: &History, Recorded { file, .. }: &Recorded) -> Option<Report> {
        // Only the listing tells whether a file has given way to a directory.
        let path = match &history.paths[..] {
            [path] => path.to_vec(),
            _ => below(
                self.name,
                &self.reader.store.backend.path_of(self.name, &file.key),
            ),
        };
        match file.kind {
            FileKind::Directory => None,
            FileKind::Symlink if !self.reader.store.in_s3() => {
                let why = "b3sum would follow the symlink".into();
                Some(Report::Unlisted(Key(path), why))
            }
            _ => Some(b3sum::line(path, &file.blake3)),
        }
    }

    fn is_closed(&self, path: &[u8]) -> bool {
        self.reader
            .store
            .backend
            .is_closed(OsStr::from_bytes(path).as_ref())
    }

    fn unknown(&mut self, path: Key, key: Option<&Key>) -> Result<()> {
        // Its receipt is closed too.
        if self.b3sum || self.is_closed(&path) {
            return Ok(());
        }
        let finding = Finding::unknown(Some(self.name), path);
        self.suspects.add(b"", &(finding, key.cloned()))
    }

    fn suspect(&mut self, name: Vec<u8>, damage: Damage, key: Option<&Key>) -> Result<()> {
        let finding = Finding {
            flaw: damage.flaw,
            source: Some(self.name.into()),
            name: Key(name),
            reason: damage.reason,
        };
        self.suspects.add(b"", &(finding, key.cloned()))
    }
}

/// No receipt has the hash of a whole image, so it is taken while the image is found to be right.
fn image_line(path: Vec<u8>, verdict: &Verdict) -> Report {
    match verdict.blake3 {
        Some(hash) if verdict.files.is_empty() && verdict.rest.is_none() => {
            b3sum::line(path, &hash)
        }
        _ => Report::Unlisted(Key(path), "the image is missing or damaged".into()),
    }
}
