//! Where things are in a store. docs/internals/volume-format.md describes this layout.

use crate::volume::key::Key;

/// Everything in a store that is not a source's file lies in this directory.
pub const OWN: &str = ".shotrelay";

/// The name of the lock that every writer of a source's files and receipts holds.
pub fn publish_lock(source: &str) -> String {
    format!("publish-{source}")
}

/// Below the store, with a slash at its end.
pub fn receipts_directory(source: &str) -> String {
    format!("{OWN}/receipts/{source}/")
}

/// Below the store, with a slash at its end.
pub fn shots_directory(source: &str) -> String {
    format!("{OWN}/shots/{source}/")
}

/// It has an empty file for each volume that was removed whole. Below the store, with a slash.
pub fn evicted_directory(source: &str) -> String {
    format!("{OWN}/evicted/{source}/")
}

const LONGEST_CAMPAIGN: usize = 200;

/// Below `<store>/<source>/`. `stores.location` in the core gives the same path.
pub fn image_path(campaign: Option<&Key>, volume: &str) -> String {
    let mut folder = String::new();
    for (index, &byte) in campaign.map_or(&[][..], |key| key).iter().enumerate() {
        match byte {
            b'0'..=b'9' | b'A'..=b'Z' | b'a'..=b'z' | b'-' | b'~' => folder.push(byte.into()),
            b'.' | b'_' if index > 0 => folder.push(byte.into()),
            _ => folder.push_str(&format!("%{byte:02X}")),
        }
    }
    // Volumes have names of their own, so two campaigns may well share a folder.
    folder.truncate(LONGEST_CAMPAIGN);
    let folder = if folder.is_empty() { "_" } else { &folder };
    format!("{folder}/{volume}.erofs")
}
