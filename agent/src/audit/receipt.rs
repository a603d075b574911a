//! Checks receipts, and keeps the manifest's exact bytes, which an image is compared with.

use std::collections::HashMap;

use blake3::Hash;
use serde::Deserialize;

use super::reader::Reader;
use crate::error::{Kind, Result};
use crate::store::damage::{Damage, Flaw};
use crate::store::layout::receipts_directory;
use crate::store::receipts::excerpts;
use crate::store::receipts::receipt::{ReceiptName, Summary, refuse_later};
use crate::volume::checksum::Evidence;
use crate::volume::hex_hash;
use crate::volume::key::Key;
use crate::volume::manifest::{MAX_MANIFEST, Manifest};
use crate::volume::revision::Revision;

pub struct Sealed {
    pub manifest: Manifest,
    pub text: Vec<u8>,
}

impl Sealed {
    /// None unless `text` is a manifest with this hash.
    pub fn of(text: Vec<u8>, hash: &Hash) -> Result<Option<Self>> {
        if blake3::hash(&text) != *hash {
            return Ok(None);
        }
        match Manifest::parse(&text) {
            Ok(manifest) => Ok(Some(Self { manifest, text })),
            Err(error) if error.kind == Kind::Damaged => Ok(None),
            Err(error) => Err(error),
        }
    }
}

pub struct Intact {
    pub summary: Summary,
    pub sealed: Sealed,
}

/// Without those that are wholly closed to this user.
pub fn names(reader: &Reader, source: &str) -> Result<Vec<ReceiptName>> {
    let names = reader
        .store
        .names(&receipts_directory(source), reader.call)?;
    let parse = |name: &[u8]| ReceiptName::parse(str::from_utf8(name).ok()?);
    let readable =
        |name: &ReceiptName| excerpts::readable(reader.store, source, &name.text).is_some();
    Ok(names
        .iter()
        .filter_map(|name| parse(name))
        .filter(readable)
        .collect())
}

pub fn read(reader: &Reader, source: &str, names: &[&str]) -> Result<Vec<Result<Intact, Damage>>> {
    let path = |name: &&str| {
        let whole = || format!("{}{name}", receipts_directory(source));
        excerpts::readable(reader.store, source, name)
            .unwrap_or_else(whole)
            .into()
    };
    let paths = Vec::from_iter(names.iter().map(path));
    let outcomes = reader.read(&paths, |index, content| {
        let mut text = Vec::new();
        content.read_up_to(2 * MAX_MANIFEST, |bytes| text.extend(bytes))?;
        Ok(parse(names[index], text))
    })?;
    let judge = |outcome: Result<Result<Option<Intact>>, Damage>| {
        let reason = match outcome {
            Ok(parsed) => match parsed? {
                Some(intact) => return Ok(Ok(intact)),
                None => "the receipt is damaged",
            },
            Err(damage) if damage.flaw == Flaw::Missing => "the receipt is missing",
            Err(damage) if damage.flaw == Flaw::Unreadable => return Ok(Err(damage)),
            Err(_) => "the receipt can't be read",
        };
        Ok(Err(Damage::new(Flaw::Receipt, reason)))
    };
    outcomes.into_iter().map(judge).collect()
}

fn parse(name: &str, mut text: Vec<u8>) -> Result<Option<Intact>> {
    let Some(end) = text.iter().position(|&byte| byte == b'\n') else {
        return Ok(None);
    };
    refuse_later(&text[..end], &text[end..], name)?;
    let Ok(summary) = serde_json::from_slice::<Summary>(&text[..end]) else {
        return Ok(None);
    };
    text.drain(..=end);
    let Some(sealed) = Sealed::of(text, &summary.manifest_hash)? else {
        return Ok(None);
    };
    // No hash covers the summary, so it is compared with the manifest.
    let (manifest, files) = (&sealed.manifest, &sealed.manifest.files);
    let agrees = summary.format == manifest.format
        && files.first().is_none_or(|f| f.key == summary.first_key)
        && files.last().is_none_or(|f| f.key == summary.last_key)
        && ReceiptName::parse(name).is_some_and(|name| name.volume == *manifest.volume);
    Ok(agrees.then_some(Intact { summary, sealed }))
}

/// What the catalog has for a file. It goes by the key, since a rebuilt catalog has other ids.
#[derive(Deserialize)]
pub struct Claim(
    pub Key,
    #[serde(with = "hex_hash")] pub Hash,
    pub Option<Evidence>,
);

/// A receipt's evidence for this manifest. A hash that is not the catalog's proves nothing.
pub fn evidence_for(manifest: &Manifest, claims: &[Claim]) -> Vec<(u64, Evidence)> {
    let claims = HashMap::<_, _>::from_iter(claims.iter().map(|claim| (&claim.0, claim)));
    let of = |file: &Revision| match claims.get(&file.key)? {
        Claim(_, hash, evidence) if *hash == file.blake3 => Some((file.id, (*evidence)?)),
        _ => Some((file.id, Evidence::Size)),
    };
    manifest.files.iter().filter_map(of).collect()
}
