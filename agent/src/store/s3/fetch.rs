//! Takes revisions out of a store in S3.

use std::collections::BTreeMap;
use std::io::{self, Read};

use super::client::{Client, Object};
use super::paths::object_path;
use crate::error::{Context, Result};
use crate::store::Held;
use crate::store::read::{CHUNK, Sink};
use crate::store::settings::Format;
use crate::volume::input::{Cause, LeftOut};
use crate::volume::manifest::{FileKind, Revision};

/// Gives `sink` the revisions' bytes, unchecked. Returns those that it could not.
pub fn fetch(
    client: Client,
    source: &str,
    format: Format,
    held: &[Held],
    sink: Sink,
) -> Result<Vec<LeftOut>> {
    // Each object, with the revisions in it and their offsets.
    let mut wanted = BTreeMap::<String, Vec<(u64, &Revision)>>::new();
    for Held { file, path } in held
        .iter()
        .filter(|held| held.file.kind != FileKind::Directory)
    {
        let (path, offset) = match (format, path) {
            (Format::Volumes, Some(image)) => (String::from_utf8_lossy(image).into(), file.offset),
            _ => (object_path(&file.key), 0),
        };
        wanted
            .entry(format!("{source}/{path}"))
            .or_default()
            .push((offset, file));
    }

    let sizes = client.sizes(&Vec::from_iter(wanted.keys().map(String::as_str)))?;
    let (mut objects, mut contents, mut left_out) = (Vec::new(), Vec::new(), Vec::new());
    for ((path, mut files), size) in wanted.into_iter().zip(sizes) {
        files.sort_by_key(|(offset, _)| *offset);
        match size {
            None => left_out.extend(files.iter().map(|(_, file)| LeftOut::not_stored(file))),
            Some(size) if format == Format::Files && size != files[0].1.size => {
                left_out.push(LeftOut::other_size(files[0].1));
            }
            Some(size) => {
                objects.push(Object { path, size });
                contents.push(files);
            }
        }
    }
    let outcomes = client.read(&objects, |index, bytes| pour(bytes, &contents[index], sink))?;
    for (outcome, files) in outcomes.into_iter().zip(contents) {
        left_out.extend(outcome.unwrap_or_else(|reason| {
            let refused = |(_, file)| LeftOut::new(file, Cause::Unreadable, &reason);
            files.into_iter().map(refused).collect()
        }));
    }
    Ok(left_out)
}

/// s5cmd can't ask for a range, so an image is read from its start to the last file wanted.
fn pour(object: &mut dyn Read, files: &[(u64, &Revision)], sink: Sink) -> Result<Vec<LeftOut>> {
    let (mut position, mut chunk, mut left_out) = (0, Vec::new(), Vec::new());
    for &(offset, file) in files {
        let reading = || format!("read {:?} from the store", file.key);
        let mut before = object.take(offset.saturating_sub(position));
        position += io::copy(&mut before, &mut io::sink()).context(reading)?;
        for start in (0..file.size.max(1)).step_by(CHUNK) {
            let len = (file.size - start).min(CHUNK as u64);
            chunk.clear();
            position += object.take(len).read_to_end(&mut chunk).context(reading)? as u64;
            if (chunk.len() as u64) < len {
                left_out.push(LeftOut::other_size(file));
                break;
            }
            sink(file, start, &chunk)?;
        }
    }
    Ok(left_out)
}
