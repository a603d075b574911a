//! Puts objects so that nothing is lost: what is in the way is first copied to `superseded/`.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::sync::atomic::{AtomicU64, Ordering};

use blake3::{Hash, Hasher};

use super::client::{Client, Object, batches};
use super::paths::{LONGEST_KEY, long_name};
use super::process::{Download, Upload};
use crate::error::{Code, Context, Error, Result};
use crate::protocol::Call;
use crate::store::{OWN, Outcome};
use crate::volume::image::Image;
use crate::{direct, parallel, s5cmd};

/// S3 copies up to 5 GB by itself, and gives no sign of life meanwhile.
const LARGEST_COPY: u64 = 1 << 30;

/// Bytes that belong at a path.
#[derive(Clone)]
pub struct Item {
    /// Below `<store>/<source>/`.
    pub path: String,
    pub content: Content,
    pub from: From,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Content {
    pub size: u64,
    pub hash: Hash,
}

#[derive(Clone, Copy, PartialEq)]
pub enum From {
    /// At this offset.
    Image(u64),
    /// The object that has the item's path now.
    Shown,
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

pub struct Putting<'a> {
    client: Client<'a>,
    image: &'a Image,
    call: &'a Call,
    done: AtomicU64,
}

impl<'a> Putting<'a> {
    pub fn new(client: Client<'a>, image: &'a Image, call: &'a Call) -> Self {
        // Files are read from it in pieces that aren't whole blocks.
        direct::set(&image.file, false);
        Self {
            client,
            image,
            call,
            done: 0.into(),
        }
    }

    /// Afterwards each good item is at its path, or if it is late, in `superseded/`.
    pub fn place(&self, items: &[(Item, bool)]) -> Result<Vec<Outcome>> {
        let paths: Vec<_> = items.iter().map(|(item, _)| self.shown(item)).collect();
        let mut outcomes = vec![Ok(()); items.len()];
        let (mut late, mut replaced, mut new) = (Vec::new(), Vec::new(), Vec::new());
        for (index, found) in self.survey(&paths)?.into_iter().enumerate() {
            let (item, is_late) = items[index].clone();
            match found {
                Ok(found) if found == Some(item.content) => {}
                _ if is_late => late.push((index, item)),
                Ok(found) => {
                    replaced.extend(found.map(|content| {
                        let (path, from) = (item.path.clone(), From::Shown);
                        (
                            index,
                            Item {
                                path,
                                content,
                                from,
                            },
                        )
                    }));
                    new.push((index, item));
                }
                Err(reason) => outcomes[index] = Err(reason),
            }
        }
        self.keep("late", late, &mut outcomes)?;
        self.keep("replaced", replaced, &mut outcomes)?;
        new.retain(|(index, _)| outcomes[*index].is_ok());
        let targets: Vec<_> = new
            .iter()
            .map(|(i, item)| (item, paths[*i].clone()))
            .collect();
        for ((index, _), outcome) in new.iter().zip(self.put(&targets)?) {
            outcomes[*index] = outcome;
        }
        Ok(outcomes)
    }

    fn shown(&self, item: &Item) -> String {
        format!("{}/{}", self.image.manifest.source, item.path)
    }

    fn fits(&self, path: &str) -> bool {
        self.client.bucket.fits(path)
    }

    /// Puts each item into `superseded/`, unless an earlier call has.
    fn keep(
        &self,
        why: &str,
        mut items: Vec<(usize, Item)>,
        outcomes: &mut [Outcome],
    ) -> Result<()> {
        let manifest = &self.image.manifest;
        let top = format!("{OWN}/superseded/{}/{}", manifest.source, manifest.volume);
        let mut folder = why.to_owned();
        for round in 2.. {
            if items.is_empty() {
                break;
            }
            let path = |(_, item): &(usize, Item)| match format!("{top}/{folder}/{}", item.path) {
                path if self.fits(&path) => path,
                _ => format!("{top}/{folder}/{}", long_name(&item.path)),
            };
            let paths: Vec<_> = items.iter().map(path).collect();
            let (mut indexes, mut targets, mut taken) = (Vec::new(), Vec::new(), Vec::new());
            let surveyed = self.survey(&paths)?.into_iter().zip(paths);
            for ((index, item), (found, path)) in items.iter().zip(surveyed) {
                match found {
                    Ok(Some(content)) if content == item.content => {}
                    Ok(None) => {
                        indexes.push(*index);
                        targets.push((item, path));
                    }
                    Err(reason) if !self.fits(&path) => outcomes[*index] = Err(reason),
                    _ => taken.push((*index, item.clone())),
                }
            }
            for (index, outcome) in indexes.into_iter().zip(self.put(&targets)?) {
                outcomes[index] = outcome;
            }
            (items, folder) = (taken, format!("{why}-{round}"));
        }
        Ok(())
    }

    /// Reads what each path has now.
    fn survey(&self, paths: &[String]) -> Result<Vec<Outcome<Option<Content>>>> {
        let too_long = || {
            Error::permanent(
                Code::TooLarge,
                format!(
                    "S3 takes no key of over {LONGEST_KEY} bytes; give the store a shorter prefix"
                ),
            )
        };
        let possible = |path: &String| self.fits(path).then_some(None).ok_or_else(too_long);
        let mut found: Vec<_> = paths.iter().map(possible).collect();
        let asked: Vec<_> = (0..paths.len()).filter(|&i| found[i].is_ok()).collect();
        let sizes = self
            .client
            .sizes(&Vec::from_iter(asked.iter().map(|&i| &*paths[i])))?;
        let there = asked.into_iter().zip(sizes).filter_map(|(index, size)| {
            let (path, size) = (paths[index].clone(), size?);
            Some((index, Object { path, size }))
        });
        let (indexes, objects): (Vec<_>, Vec<_>) = there.unzip();
        let read = self.client.read(&objects, |_, bytes| Content::of(bytes))?;
        for (index, content) in indexes.into_iter().zip(read) {
            found[index] = content.map(Some).map_err(|why| {
                Error::permanent(why.code, format!("cannot read the store's copy: {why}"))
            });
        }
        Ok(found)
    }

    /// Uploads each item to the path beside it, and reads it back.
    fn put(&self, targets: &[(&Item, String)]) -> Result<Vec<Outcome>> {
        // s5cmd escapes the other characters of a copy's source in a way that some servers misread.
        let plain = |c: char| c.is_ascii_alphanumeric() || "/._-".contains(c);
        let (batches, streamed) = batches(targets.iter().map(|(item, _)| match item.from {
            From::Image(_) => item.content.size,
            From::Shown if item.content.size > LARGEST_COPY => u64::MAX,
            From::Shown if self.client.url(&self.shown(item))[5..].chars().all(plain) => 0,
            From::Shown => u64::MAX,
        }));
        let refused = parallel::map(
            &streamed,
            || (),
            |(), &index| {
                let (item, path) = &targets[index];
                Ok(self
                    .stream(item, path)?
                    .map(|reason| (index as u64, reason)))
            },
        )?;
        let mut reasons: HashMap<_, _> = refused.into_iter().flatten().collect();
        for batch in batches {
            reasons.extend(self.send(&batch, targets)?);
        }

        let paths: Vec<_> = targets.iter().map(|(_, path)| path.clone()).collect();
        let surveyed = targets.iter().zip(self.survey(&paths)?);
        let judge = |(index, ((item, path), found)): (u64, (&(&Item, String), Outcome<_>))| match (
            found,
            reasons.remove(&index),
        ) {
            (Ok(found), _) if found == Some(item.content) => Ok(()),
            (_, Some(reason)) => Err(Error::permanent(
                Code::S3Refused,
                format!("S3 refused it: {reason}"),
            )),
            (Err(reason), _) => Err(reason),
            (Ok(_), _) => Err(Error::passing(
                Code::S3Unavailable,
                format!(
                    "{} doesn't read back as it was written; check the server",
                    self.client.url(path)
                ),
            )),
        };
        Ok((0..).zip(surveyed).map(judge).collect())
    }

    /// Returns why S3 refused, if it did.
    fn stream(&self, item: &Item, path: &str) -> Result<Option<String>> {
        let size = item.content.size;
        let mut content: Box<dyn Read> = match item.from {
            From::Image(offset) => Box::new(self.slice(offset, size)),
            From::Shown => match Download::open(self.client, &self.shown(item))? {
                Ok(download) => Box::new(download),
                Err(refusal) => return Ok(Some(refusal.reason)),
            },
        };
        let refusal = Upload::open(self.client, path, size)?.finish(&mut content, size)?;
        Ok(refusal.map(|refusal| refusal.reason))
    }

    /// Returns the indexes that S3 refused, with its reasons.
    fn send(&self, batch: &[usize], targets: &[(&Item, String)]) -> Result<Vec<(u64, String)>> {
        let scratch = self.client.scratch()?;
        let commands = parallel::map_runs(
            batch,
            || (),
            |(), &index| {
                let (item, path) = &targets[index];
                let from = match item.from {
                    From::Shown => self.client.url(&self.shown(item)),
                    From::Image(offset) => {
                        let name = s5cmd::whole(index as u64);
                        let draft = scratch.path().join(&name);
                        let mut slice = io::BufReader::with_capacity(
                            256 << 10,
                            self.slice(offset, item.content.size),
                        );
                        let copied = File::create(&draft)
                            .and_then(|mut file| io::copy(&mut slice, &mut file));
                        copied.at("write", &draft).map(|_| name)?
                    }
                };
                Ok(vec![
                    "cp".into(),
                    "--raw".into(),
                    from,
                    self.client.url(path),
                ])
            },
        )?;
        let refusals = self.client.run(scratch.path(), commands, |_| {})?;
        Ok(refusals
            .into_iter()
            .filter_map(|r| Some((r.id()?, r.reason)))
            .collect())
    }

    pub fn slice(&self, offset: u64, size: u64) -> impl Read + use<'_, 'a> {
        Slice {
            putting: self,
            offset,
        }
        .take(size)
    }
}

/// The image from an offset on. Reading it is what progress counts.
struct Slice<'p, 'a> {
    putting: &'p Putting<'a>,
    offset: u64,
}

impl Read for Slice<'_, '_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Putting {
            client,
            image,
            call,
            done,
        } = self.putting;
        (client.check)().map_err(io::Error::other)?;
        let count = direct::read_at(&image.file, buffer, self.offset)?;
        self.offset += count as u64;
        let total = image.file.metadata()?.len();
        let done = done.fetch_add(count as u64, Ordering::Relaxed) + count as u64;
        call.progress(done.min(total), total);
        Ok(count)
    }
}
