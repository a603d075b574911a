//! Checks every byte of an image in one pass, which is all that S3 allows.

use std::collections::HashMap;
use std::io;

use blake3::{Hash, Hasher};
use serde::Serialize;

use super::files::{Expected, against_source};
use super::reader::{Content, Reader};
use super::receipt::Sealed;
use crate::error::{Code, Error, Result};
use crate::store::damage::{Damage, Flaw};
use crate::store::layout::image_path;
use crate::store::read::verify::lacking_borrowed;
use crate::volume::checksum::Checking;
use crate::volume::erofs;
use crate::volume::image::Locator;
use crate::volume::key::Key;
use crate::volume::manifest::{MAX_MANIFEST, Manifest};

#[derive(Default, Serialize)]
pub struct Verdict {
    /// Files whose own bytes are wrong, in the order of their keys.
    pub files: Vec<(Key, Damage)>,
    /// What is wrong with all the others.
    pub rest: Option<Damage>,
    /// Of the whole image, if that was asked for.
    #[serde(skip)]
    pub blake3: Option<Hash>,
}

impl Verdict {
    pub fn of_all(damage: Damage) -> Self {
        let reason = match damage.flaw {
            Flaw::Missing => "its image is missing from the store".into(),
            Flaw::Unreadable => format!("its image can't be read: {}", damage.reason),
            _ => format!("its image is damaged: {}", damage.reason),
        };
        Self {
            rest: Some(Damage { reason, ..damage }),
            ..Self::default()
        }
    }

    pub fn on(&self, key: &Key) -> Option<&Damage> {
        let own = self.files.binary_search_by(|(other, _)| other.cmp(key));
        own.ok().map(|at| &self.files[at].1).or(self.rest.as_ref())
    }
}

/// Below the store.
pub fn path(source: &str, campaign: Option<&Key>, volume: &str) -> Vec<u8> {
    format!("{source}/{}", image_path(campaign, volume)).into()
}

/// `doubted` has, by the index of their image, files for which its manifest is not enough.
pub fn check(
    reader: &Reader,
    source: &str,
    images: &[&Sealed],
    doubted: &[&[Expected]],
    hash: bool,
) -> Result<Vec<Verdict>> {
    let paths = images
        .iter()
        .map(|Sealed { manifest, .. }| path(source, manifest.campaign.as_ref(), &manifest.volume));
    let verdicts = reader.read(&Vec::from_iter(paths), |index, content| {
        let whole = hash.then(Hasher::new);
        Pass { content, whole }.over(images[index], doubted.get(index).unwrap_or(&&[][..]))
    })?;
    let verdicts = verdicts.into_iter().zip(images).map(|(verdict, sealed)| {
        let mut verdict = verdict.unwrap_or_else(Verdict::of_all);
        verdict
            .files
            .extend(check_borrowed(reader, &sealed.manifest)?);
        verdict.files.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(verdict)
    });
    verdicts.collect()
}

/// Reads the borrowed files in the images that have them.
fn check_borrowed(reader: &Reader, manifest: &Manifest) -> Result<Vec<(Key, Damage)>> {
    let (pay, check) = (&|bytes| reader.pay(bytes), &|| reader.call.check());
    let lacking = lacking_borrowed(reader.store, manifest, pay, check)?;
    let damaged = manifest.files.iter().filter_map(|file| {
        let failed = &lacking[lacking
            .binary_search_by_key(&file.id, |failed| failed.id)
            .ok()?];
        let damage = match failed.code {
            Code::Gone => Damage::new(
                Flaw::Missing,
                "the earlier image that has its bytes is missing, or that image's receipt is",
            ),
            Code::Checksum => {
                Damage::corrupt("its bytes in an earlier image aren't those that were verified")
            }
            code => Damage::unreadable(Error::permanent(code, &failed.reason)),
        };
        Some((file.key.clone(), damage))
    });
    Ok(damaged.collect())
}

/// The manifest inside an image, for a volume that has lost its receipt.
pub fn manifest_in(reader: &Reader, path: Vec<u8>, hash: &Hash) -> Result<Result<Sealed, Damage>> {
    let mut found = reader.read(&[path], |_, content| {
        let (mut start, mut text) = (Vec::new(), Vec::new());
        let read = content.read_up_to(Locator::SIZE as u64, |bytes| start.extend(bytes))?;
        if let Some(locator) = start.first_chunk().and_then(Locator::parse) {
            content.read_up_to(locator.offset.saturating_sub(read), |_| {})?;
            content.read_up_to(locator.len.min(MAX_MANIFEST), |bytes| text.extend(bytes))?;
        }
        Ok(text)
    })?;
    Ok(match found.remove(0) {
        Ok(text) => Sealed::of(text, hash)?
            .ok_or_else(|| Damage::corrupt("the manifest is in neither the image nor a receipt")),
        Err(damage) => Err(damage),
    })
}

struct Pass<'a, 'b> {
    content: &'a mut Content<'b>,
    whole: Option<Hasher>,
}

impl Pass<'_, '_> {
    fn over(
        mut self,
        Sealed { manifest, text }: &Sealed,
        doubted: &[Expected],
    ) -> io::Result<Verdict> {
        let doubted = HashMap::<_, _>::from_iter(doubted.iter().map(|file| (&file.key, file)));
        let frame = erofs::frame(manifest, text);
        let (mut sound, mut at) = (self.has(&frame.head)?, frame.head.len() as u64);
        let mut files = Vec::new();
        for file in manifest.files.iter().filter(|file| file.room() > 0) {
            sound &= self.has_zeros(file.offset - at)?;
            let mut hasher = Hasher::new();
            let expected = doubted.get(&file.key);
            let mut checking = expected.and_then(|e| e.checksum.as_ref().map(Checking::new));
            let whole = self.take(file.size, |bytes| {
                hasher.update(bytes);
                checking.iter_mut().for_each(|sum| sum.update(bytes));
            })?;
            at = file.offset + file.size;
            let reason = match hasher.finalize() == expected.map_or(file.blake3, |e| e.blake3) {
                true => {
                    files.extend(against_source(checking).map(|wrong| (file.key.clone(), wrong)));
                    continue;
                }
                false if whole => "its bytes in the image aren't those that were verified",
                false => "its image is too short",
            };
            files.push((file.key.clone(), Damage::corrupt(reason)));
        }
        sound &= self.has_zeros(manifest.data_end() - at)?;
        sound &= self.has(&frame.tail)? && !self.take(1, |_| {})?;
        let rest = (!sound).then(|| Damage {
            intact: true,
            ..Damage::corrupt("its image is damaged outside the file's own data")
        });
        let blake3 = self.whole.map(|hasher| hasher.finalize());
        Ok(Verdict {
            files,
            rest,
            blake3,
        })
    }

    /// Whether that many bytes were left.
    fn take(&mut self, count: u64, mut take: impl FnMut(&[u8])) -> io::Result<bool> {
        let taken = self.content.read_up_to(count, |bytes| {
            if let Some(whole) = &mut self.whole {
                whole.update(bytes);
            }
            take(bytes);
        })?;
        Ok(taken == count)
    }

    fn has(&mut self, mut expected: &[u8]) -> io::Result<bool> {
        let mut same = true;
        let whole = self.take(expected.len() as u64, |bytes| {
            same &= expected.split_off(..bytes.len()) == Some(bytes);
        })?;
        Ok(whole && same)
    }

    fn has_zeros(&mut self, count: u64) -> io::Result<bool> {
        let mut zero = true;
        let whole = self.take(count, |bytes| zero &= bytes.iter().all(|&byte| byte == 0))?;
        Ok(whole && zero)
    }
}
