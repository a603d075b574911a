//! Takes revisions out of a store in S3.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{self, Read};
use std::ops::Range;

use blake3::Hasher;

use super::sink::{PORTION, Sink};
use crate::error::{Code, Context, Result};
use crate::os::stat::FileKind;
use crate::protocol::{Check, Failed};
use crate::s3::bucket::{Bucket, Client};
use crate::s3::errors::outcome;
use crate::s3::objects::spread;
use crate::s3::paths::long_name;
use crate::store::damage::DAMAGED;
use crate::store::layout::OWN;
use crate::store::receipts::Receipts;
use crate::store::settings::{Format, Store};
use crate::store::stored::Held;
use crate::volume::input::{not_stored, other_size};
use crate::volume::revision::Revision;

/// Reading through a shorter gap in an image costs less than another request.
const LONGEST_GAP: u64 = 256 << 10;
/// A longer range takes no more files, so that several are read at once.
const LONG_RANGE: u64 = 32 << 20;

/// Objects by their paths below the store, each with the revisions in it and their offsets.
type Wanted<'a> = BTreeMap<String, Vec<(u64, &'a Revision)>>;

/// Of the image or object that has a revision, below the store.
pub fn path_of(store: &Store, source: &str, held: &Held, format: Format) -> String {
    let path = match (format, &held.path) {
        (Format::Volumes, Some(image)) => image.to_vec(),
        _ => store.backend.path_of(source, &held.file.key),
    };
    format!("{source}/{}", String::from_utf8_lossy(&path))
}

/// Gives `sink` the revisions' bytes, and returns those that it could not. Where an object turns
/// out to be another revision, `sink` gets the right bytes afterwards, for the same places.
pub fn fetch(
    (store, bucket): (&Store, &Bucket),
    source: &str,
    format: Format,
    held: &[Held],
    sink: Sink,
    check: Check,
) -> Result<Vec<Failed>> {
    let (client, mut wanted) = (bucket.client(check), Wanted::new());
    let with_data = || {
        held.iter()
            .filter(|held| held.file.kind != FileKind::Directory)
    };
    for held @ Held { file, .. } in with_data() {
        let offset = if format == Format::Volumes {
            file.offset
        } else {
            0
        };
        let path = path_of(store, source, held, format);
        wanted.entry(path).or_default().push((offset, file));
    }
    let left_out = take(client, format, wanted, sink)?;
    if format == Format::Volumes || left_out.is_empty() {
        return Ok(left_out);
    }

    // A shot's newer version takes the paths before its record is written.
    let mut left_out = BTreeMap::from_iter(left_out.into_iter().map(|file| (file.id, file)));
    let receipts = Receipts::list(store, source, check)?;
    // The volume that replaced a file has its shot, unless that was numbered later.
    for by_shot in [true, false] {
        let files = with_data().map(|held| &held.file);
        let files = Vec::from_iter(files.filter(|file| left_out.contains_key(&file.id)));
        if files.is_empty() {
            break;
        }
        let mut places = superseded(client, (&receipts, by_shot), source, &files)?;
        loop {
            let open = files.iter().zip(&mut places);
            let open = open.filter(|(file, _)| left_out.contains_key(&file.id));
            let next = open.filter_map(|(&file, places)| Some((places.pop()?, vec![(0, file)])));
            let next = Wanted::from_iter(next);
            if next.is_empty() {
                break;
            }
            let mut found = BTreeSet::from_iter(next.values().map(|files| files[0].1.id));
            for wrong in take(client, format, next, sink)? {
                found.remove(&wrong.id);
            }
            left_out.retain(|id, _| !found.contains(id));
        }
    }
    Ok(left_out.into_values().collect())
}

/// For each file, the objects in `superseded/` that have had its path and have its size.
/// `by_shot` chooses the volumes that may have the files' shots, and otherwise the rest.
fn superseded(
    client: Client,
    (receipts, by_shot): (&Receipts, bool),
    source: &str,
    files: &[&Revision],
) -> Result<Vec<Vec<String>>> {
    let top = format!("{OWN}/superseded/{source}/");
    // A volume whose publish was killed has no receipt, so receipts can only rule volumes out.
    let shots: Option<BTreeSet<_>> = files.iter().map(|file| file.shot).collect();
    let unrelated = shots
        .map(|shots| receipts.without(&shots))
        .unwrap_or_default();
    let mut patterns = Vec::new();
    client.list_below(&top, &[String::new()], |name, _| {
        let volume = name
            .strip_suffix('/')
            .filter(|v| unrelated.contains(v) != by_shot);
        patterns.extend(volume.map(|volume| format!("{volume}/*")));
    })?;

    let mut indexes = HashMap::new();
    for (index, file) in files.iter().enumerate() {
        let path = client.bucket.path_of(source, &file.key);
        indexes.extend([(long_name(&path), index), (path, index)]);
    }
    let mut places = vec![Vec::new(); files.len()];
    client.list_below(&top, &patterns, |kept, size| {
        if let Some(&index) = kept
            .splitn(3, '/')
            .nth(2)
            .and_then(|path| indexes.get(path))
            && size == files[index].size
        {
            places[index].push(format!("{top}{kept}"));
        }
    })?;
    Ok(places)
}

/// What one request reads.
struct Span<'a> {
    path: &'a str,
    range: Range<u64>,
    files: Vec<(u64, &'a Revision)>,
}

fn spans<'a>(wanted: &'a Wanted) -> Vec<Span<'a>> {
    let mut spans = Vec::<Span>::new();
    for (path, files) in wanted {
        let mut files = files.clone();
        files.sort_by_key(|(offset, file)| (*offset, file.size));
        for (offset, file) in files {
            // No range is empty, and an empty file's image must be there too.
            let end = offset.saturating_add(file.size.max(1));
            match spans.last_mut() {
                Some(last)
                    if last.path == path
                        && offset <= last.range.end.saturating_add(LONGEST_GAP)
                        && end - last.range.start <= LONG_RANGE =>
                {
                    last.range.end = last.range.end.max(end);
                    last.files.push((offset, file));
                }
                _ => spans.push(Span {
                    path,
                    range: offset..end,
                    files: vec![(offset, file)],
                }),
            }
        }
    }
    spans
}

fn take(client: Client, format: Format, wanted: Wanted, sink: Sink) -> Result<Vec<Failed>> {
    let spans = spans(&wanted);
    let sizes = spans.iter().map(|span| span.range.end - span.range.start);
    let left_out = spread(sizes, |index, alone| {
        let Span { path, range, files } = &spans[index];
        let part = (format == Format::Volumes).then(|| range.clone());
        let read = client.download(path, part, alone, |version, bytes| {
            if format == Format::Files && version.size != files[0].1.size {
                return Ok(vec![other_size(files[0].1)]);
            }
            copy_to_sink(bytes, range.start, files, sink)
        });
        Ok(outcome(read)?.unwrap_or_else(|error| {
            Vec::from_iter(files.iter().map(|(_, file)| match error.code {
                Code::Missing => not_stored(file),
                Code::Corrupt => other_size(file),
                code => Failed::new(file.id, code, &error.message),
            }))
        }))
    })?;
    Ok(left_out.into_iter().flatten().collect())
}

/// `object` gives its bytes from `position` on.
fn copy_to_sink(
    object: &mut dyn Read,
    mut position: u64,
    files: &[(u64, &Revision)],
    sink: Sink,
) -> Result<Vec<Failed>> {
    let (mut chunk, mut left_out) = (Vec::new(), Vec::new());
    for &(offset, file) in files {
        let reading = || format!("read {:?} from the store", file.key);
        let mut before = object.take(offset.saturating_sub(position));
        position += io::copy(&mut before, &mut io::sink()).context(reading)?;
        let mut hasher = Hasher::new();
        for start in (0..file.size.max(1)).step_by(PORTION) {
            let len = (file.size - start).min(PORTION as u64);
            chunk.clear();
            position += object.take(len).read_to_end(&mut chunk).context(reading)? as u64;
            if (chunk.len() as u64) < len {
                break;
            }
            hasher.update(&chunk);
            sink(file, start, &chunk)?;
        }
        if hasher.count() < file.size {
            left_out.push(other_size(file));
        } else if hasher.finalize() != file.blake3 {
            left_out.push(Failed::new(file.id, Code::Checksum, DAMAGED));
        }
    }
    Ok(left_out)
}
