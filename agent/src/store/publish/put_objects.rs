//! Puts objects so that nothing is lost: what is in the way is first copied to `superseded/`.
//!
//! Each write is conditional on what was found at its path, so a node that was frozen and has
//! lost its lock can't overwrite what another has put there meanwhile.

use std::io::Read;

use blake3::{Hash, Hasher};

use super::turn::Turn;
use crate::error::{Code, Context, Error, Outcome, Result};
use crate::os::direct_io;
use crate::protocol::{Call, Check};
use crate::s3::body::Bytes;
use crate::s3::bucket::Client;
use crate::s3::download::Version;
use crate::s3::errors::outcome;
use crate::s3::objects::spread;
use crate::s3::paths::{LONGEST_KEY, long_name};
use crate::s3::upload::{Over, Source, Upload};
use crate::store::damage::DAMAGED;
use crate::store::layout::OWN;
use crate::volume::image::Image;

/// Bytes of the image that belong at a path.
pub struct Item {
    /// Below `<store>/<source>/`.
    pub path: String,
    pub content: Content,
    pub offset: u64,
    /// For a borrowed file, the path that should have its bytes.
    pub lender: Option<String>,
    /// Of its revision. None for a whole image.
    pub sequence: Option<u64>,
    /// The store has had a newer revision.
    pub late: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Content {
    pub size: u64,
    pub hash: Hash,
}

impl Content {
    pub fn of(bytes: &mut dyn Read) -> Result<Self> {
        let mut hasher = Hasher::new();
        hasher.update_reader(bytes).context(|| "hash an object")?;
        Ok(Self {
            size: hasher.count(),
            hash: hasher.finalize(),
        })
    }
}

type Found = Option<(Version, Content)>;

pub struct Putting<'a> {
    client: Client<'a>,
    image: &'a Image,
    advance: Box<dyn Fn(u64) + Sync + 'a>,
}

impl<'a> Putting<'a> {
    pub fn new(client: Client<'a>, image: &'a Image, call: &'a Call) -> Result<Self> {
        // Files are read from it in pieces that aren't whole blocks.
        direct_io::set(&image.file, false);
        let size = image.file.metadata().at("read", &image.path)?.len();
        Ok(Self {
            client,
            image,
            advance: Box::new(call.meter(size)),
        })
    }

    /// Afterwards each good item is at its path, or if it is late, in `superseded/`.
    ///
    /// Before anything is replaced, `mark_late` looks at the receipts again.
    pub fn place(
        &self,
        items: &mut [Item],
        turn: Option<&Turn>,
        mark_late: impl FnOnce(&mut [Item]) -> Result<()>,
    ) -> Result<Vec<Outcome>> {
        let sizes = Vec::from_iter(items.iter().map(|item| item.content.size));
        let found = spread(sizes.iter().copied(), |index, alone| {
            let path = self.shown(&items[index]);
            if turn.is_some() {
                // `doctor` reports it if they can't be listed.
                let _ = self.client.abort_uploads(&path)?;
            }
            self.examine(&path, alone)
        })?;
        let mut replaces = false;
        for (item, found) in items.iter_mut().zip(&found) {
            if let Ok(Some((version, content))) = found
                && *content != item.content
            {
                // The newer revision's receipt may still be on its way.
                item.late |= item.sequence.is_some() && version.sequence > item.sequence;
                replaces |= !item.late;
            }
        }
        if replaces {
            mark_late(items)?;
        }
        spread(sizes.into_iter(), |index, alone| {
            let confirm = turn.map(|turn| || turn.confirm());
            let confirm = confirm.as_ref().map(|confirm| confirm as Check);
            self.place_one(&items[index], &found[index], confirm, alone)
        })
    }

    fn place_one(
        &self,
        item: &Item,
        found: &Outcome<Found>,
        confirm: Option<Check>,
        alone: bool,
    ) -> Result<Outcome> {
        let path = &self.shown(item);
        let lender = item
            .lender
            .as_ref()
            .map(|lender| self.find_lender(item, lender, found, alone));
        let lender = match lender.transpose()?.transpose() {
            Ok(lender) => lender,
            Err(error) => return Ok(Err(error)),
        };
        let source = match &lender {
            Some((path, version)) => Source::Object(path, version),
            None => Source::Here(Bytes::File(&self.image.file, item.offset)),
        };
        let old = match found {
            Ok(Some((version, content))) if *content == item.content => {
                // Only the object's own sequence tells another node that it is late.
                if confirm.is_none() || item.late || version.sequence >= item.sequence {
                    return Ok(Ok(()));
                }
                Some(version)
            }
            _ if item.late => return self.keep("late", &item.path, source, item.content, alone),
            Err(error) => return Ok(Err(error.clone())),
            Ok(None) => None,
            Ok(Some((version, content))) => {
                let old = Source::Object(path, version);
                if let Err(error) = self.keep("replaced", &item.path, old, *content, alone)? {
                    return Ok(Err(error));
                }
                Some(version)
            }
        };
        let upload = Upload {
            path,
            source,
            size: item.content.size,
            over: old.into(),
            sequence: item.sequence,
            confirm: old.and(confirm),
        };
        self.put(&upload, item.content, alone)
    }

    /// The object that has a borrowed item's bytes, which may be the one `found` at its own path.
    fn find_lender(
        &self,
        item: &Item,
        lender: &str,
        found: &Outcome<Found>,
        alone: bool,
    ) -> Result<Outcome<(String, Version)>> {
        let is_there = matches!(found, Ok(Some((_, content))) if *content == item.content);
        let (path, found) = if is_there || lender == item.path {
            (self.shown(item), found.clone())
        } else {
            let path = format!("{}/{lender}", self.image.manifest.source);
            let found = self.examine(&path, alone)?;
            (path, found)
        };
        Ok(found.and_then(|found| match found {
            Some((version, content)) if content == item.content => Ok((path, version)),
            _ => Err(Error::permanent(Code::Checksum, DAMAGED)),
        }))
    }

    fn shown(&self, item: &Item) -> String {
        format!("{}/{}", self.image.manifest.source, item.path)
    }

    /// Puts it into `superseded/`, unless an earlier call has.
    fn keep(
        &self,
        why: &str,
        shown: &str,
        source: Source,
        content: Content,
        alone: bool,
    ) -> Result<Outcome> {
        let (manifest, bucket) = (&self.image.manifest, self.client.bucket);
        let top = format!("{OWN}/superseded/{}/{}", manifest.source, manifest.volume);
        let (mut folder, mut round) = (why.to_owned(), 1);
        let path = loop {
            let path = match format!("{top}/{folder}/{shown}") {
                path if bucket.fits(&path) => path,
                _ => format!("{top}/{folder}/{}", long_name(shown)),
            };
            match self.examine(&path, alone)? {
                Ok(None) => break path,
                Ok(Some((_, found))) if found == content => return Ok(Ok(())),
                // Any other error could be the same in every round.
                Err(error) if error.code != Code::Archived => return Ok(Err(error)),
                _ => round += 1,
            }
            folder = format!("{why}-{round}");
        };
        let upload = Upload {
            path: &path,
            source,
            size: content.size,
            over: Over::Nothing,
            sequence: None,
            confirm: None,
        };
        self.put(&upload, content, alone)
    }

    /// Reads what the path has now.
    fn examine(&self, path: &str, alone: bool) -> Result<Outcome<Found>> {
        if !self.client.bucket.fits(path) {
            let message = format!(
                "S3 takes no key of over {LONGEST_KEY} bytes; give the store a shorter prefix"
            );
            return Ok(Err(Error::too_large(message)));
        }
        let hash = |version: &Version, bytes: &mut dyn Read| {
            Content::of(bytes).map(|content| Some((version.clone(), content)))
        };
        Ok(
            match outcome(self.client.download(path, None, alone, hash))? {
                Err(error) if error.code == Code::Missing => Ok(None),
                found => found,
            },
        )
    }

    /// Reading back decides, since a write whose answer was lost is refused when it is repeated.
    fn put(&self, upload: &Upload, content: Content, alone: bool) -> Result<Outcome> {
        let written = outcome(self.client.upload(upload, &|bytes| {
            if matches!(upload.source, Source::Here(_)) {
                (self.advance)(bytes);
            }
        }))?;
        Ok(match (self.examine(upload.path, alone)?, written) {
            (Ok(Some((_, found))), _) if found == content => Ok(()),
            // Another node has the lock now, so this one must not write a receipt either.
            (_, Err(error)) if error.code == Code::Changed => return Err(error),
            (_, Err(error)) | (Err(error), _) => Err(error),
            _ => Err(Error::temporary(
                Code::S3Unavailable,
                format!(
                    "{} doesn't read back as it was written; check the server",
                    self.client.url(upload.path)
                ),
            )),
        })
    }
}
