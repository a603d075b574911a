//! Takes revisions out of any kind of store, for `pack` and for `read`. Neither changes the store.

pub mod as_of;
pub mod find;
pub mod from_s3;
pub mod get;
pub mod selection;
pub mod sink;
pub mod verify;

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use self::find::locate;
use self::sink::{PORTION, Sink, writer};
use super::backend::Storage;
use super::identity;
use super::settings::{Format, Store};
use super::shots::assembly;
use super::stored::{Held, alike, stored_path};
use super::superseded::Search;
use crate::error::{Context, Result};
use crate::os::beneath::{self, Beneath};
use crate::os::stat::{FileKind, mtime_ns};
use crate::os::{disk, parallel};
use crate::protocol::paths::{Absolute, Name};
use crate::protocol::{Call, Check, Failed};
use crate::transit::layout::Whereabouts;
use crate::volume::entry::Entry;
use crate::volume::input::{Input, Location, ReadFrom};
use crate::volume::key::Key;
use crate::volume::names;
use crate::volume::revision::Revision;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    store: Store,
    source: Name,
    files: Vec<Held>,
    into: Option<Absolute>,
    /// Some of them may have left their paths.
    #[serde(default)]
    superseded: bool,
}

#[derive(Serialize)]
pub struct Read {
    left_out: Vec<Failed>,
}

pub fn read(args: Args, call: &Call) -> Result<Read> {
    let (store, check) = (&args.store, &|| call.check());
    let format = store.existing(call)?.store_format;
    let send = |file: &Revision, start: u64, bytes: &[u8]| {
        #[derive(Serialize)]
        struct Chunk {
            id: u64,
            start: u64,
            data: String,
        }
        let (id, data) = (file.id, BASE64_STANDARD.encode(bytes));
        call.event(&Chunk { id, start, data });
        Ok(())
    };
    let write = args
        .into
        .as_ref()
        .map(|into| writer(into, &args.files, call));
    let sink: Sink = match &write {
        Some(write) => write,
        None => &send,
    };
    let left_out = store.give(
        &args.source,
        format,
        (&args.files, args.superseded),
        sink,
        check,
    )?;
    Ok(Read { left_out })
}

impl Store {
    /// Gives `sink` the revisions' bytes, and returns those that it could not.
    pub fn give(
        &self,
        source: &str,
        format: Format,
        (held, older): (&[Held], bool),
        sink: Sink,
        check: Check,
    ) -> Result<Vec<Failed>> {
        let top = match self.backend.storage() {
            Storage::Directory(top) => top,
            Storage::S3(bucket) => {
                return from_s3::fetch((self, bucket), source, format, held, sink, check);
            }
        };
        let (store, mut locations) = in_place(top, source, format, held)?;
        if format == Format::Files && older {
            let mut root = Beneath::new(&store);
            let mut is_shown = |file: &Revision| {
                let place = locations
                    .get(&file.id)
                    .and_then(|place| place.as_ref().ok());
                let found = place.and_then(|place| root.stat(&place.path).ok()?);
                found.is_some_and(|stat| alike(&stat, file) && mtime_ns(&stat) == file.mtime_ns)
            };
            let files = held.iter().filter(|held| !is_shown(&held.file));
            let files = Vec::from_iter(files.map(|held| (held.file.clone(), None)));
            if !files.is_empty() {
                let search = Search::new(&store, top, source)?;
                locations.extend(superseded(search, files.into_iter(), check));
            }
        }
        let from = ReadFrom::Store(store, locations);
        let start = || (Input::new(&from), vec![0; PORTION]);
        let outcomes = parallel::map(held, start, |(input, buffer), held| {
            copy_to_sink(input, buffer, &held.file, sink, check)
        })?;
        Ok(outcomes.into_iter().flatten().collect())
    }

    /// Where `pack` reads `entries` from. What S3 holds is first fetched into `room`.
    pub fn read_from(
        &self,
        source: &str,
        entries: &[Entry],
        room: &Path,
        check: Check,
        call: &Call,
    ) -> Result<Whereabouts> {
        let format = self.existing(call)?.store_format;
        let held = locate(self, format, source, entries, check)?;
        let bucket = match self.backend.storage() {
            Storage::Directory(top) => {
                let (_, locations) = find_in(top, source, format, (entries, &held), check)?;
                return Ok(Whereabouts::Store {
                    top: top.into(),
                    witness: top.join(identity::PATH),
                    locations,
                });
            }
            Storage::S3(bucket) => bucket,
        };
        disk::remove_tree(room)?;
        disk::make_private(room)?;
        let write = writer(room, &held, call);
        let left_out = from_s3::fetch((self, bucket), source, format, &held, &write, check)?;
        // They are hashed by a later call, which would blame the store for a power cut here.
        rustix::fs::syncfs(disk::open(room)?).at("sync", room)?;
        let fetched = held.iter().map(|Held { file, .. }| {
            let (path, offset) = (file.id.to_string().into(), Some(0));
            (
                file.id,
                Ok(Location {
                    path,
                    offset,
                    hidden: None,
                }),
            )
        });
        let left_out = left_out.into_iter().map(|file| (file.id, Err(file)));
        Ok(Whereabouts::Store {
            top: room.into(),
            witness: room.into(),
            locations: fetched.chain(left_out).collect(),
        })
    }
}

pub type Locations = HashMap<u64, Result<Location, Failed>>;

/// Where a directory has these entries, which are `held` unless they say that they are superseded.
pub fn find_in(
    top: &Path,
    source: &str,
    format: Format,
    (entries, held): (&[Entry], &[Held]),
    check: Check,
) -> Result<(File, Locations)> {
    let (store, mut locations) = in_place(top, source, format, held)?;
    if format == Format::Files && entries.iter().any(|entry| entry.superseded) {
        let older = entries.iter().filter(|entry| entry.superseded);
        let files = older.filter_map(|entry| {
            let (file, blake3) = (entry.file.clone(), entry.blake3?);
            Some((Revision { blake3, ..file }, entry.path.as_ref()))
        });
        locations.extend(superseded(Search::new(&store, top, source)?, files, check));
        check()?;
    }
    Ok((store, locations))
}

/// Each file comes with the path that it had, if that isn't its key's.
fn superseded<'a>(
    mut search: Search,
    files: impl Iterator<Item = (Revision, Option<&'a Key>)>,
    check: Check,
) -> Locations {
    let locations = files.filter_map(|(file, had)| {
        let paths = [had.map(|path| path.to_vec()), Some(names::path(&file.key))];
        let location = Location {
            path: (paths.iter().flatten()).find_map(|path| search.find(&file, path, check))?,
            offset: None,
            hidden: None,
        };
        Some((file.id, Ok(location)))
    });
    locations.collect()
}

fn in_place(top: &Path, source: &str, format: Format, held: &[Held]) -> Result<(File, Locations)> {
    let store = disk::open(top)?;
    let shown = disk::if_found(beneath::enter(&store, source.as_bytes(), None));
    let Some(shown) = shown.at("open the directory", &top.join(source))? else {
        return Ok((store, Locations::new()));
    };
    let locations = parallel::map_runs(
        held,
        || (Beneath::new(&store), Beneath::new(&shown)),
        |(store, shown), Held { file, path }| {
            let is_image = format == Format::Volumes;
            let path = match path {
                // A new version of a shot may have given the file its plain name back.
                Some(path) if is_image || !matches!(shown.stat(path), Ok(None)) => path.to_vec(),
                // Reading it will meet the same error, and report it.
                _ => stored_path(shown, file).unwrap_or_else(|_| names::path(&file.key)),
            };
            let hidden = (!is_image).then(|| assembly::path(source, file));
            let location = Location {
                path: [source.as_bytes(), b"/", &path].concat(),
                offset: is_image.then_some(file.offset),
                hidden: hidden.filter(|path| matches!(store.stat(path), Ok(Some(_)))),
            };
            Ok((file.id, Ok(location)))
        },
    )?;
    Ok((store, locations.into_iter().collect()))
}

fn copy_to_sink(
    input: &mut Input,
    buffer: &mut [u8],
    file: &Revision,
    sink: Sink,
    check: Check,
) -> Result<Option<Failed>> {
    if file.kind == FileKind::Directory {
        return Ok(None);
    }
    for start in (0..file.size.max(1)).step_by(PORTION) {
        check()?;
        let chunk = &mut buffer[..(file.size - start).min(PORTION as u64) as usize];
        match input.read(file, start, chunk) {
            Ok(()) => sink(file, start, chunk)?,
            Err(left_out) => return Ok(Some(left_out)),
        }
    }
    Ok(None)
}
