//! A revision as the arguments of `pack`, `hash`, `adopt` and `reveal` give it.

use blake3::Hash;
use serde::Deserialize;

use super::checksum::Checksum;
use super::hex_hash;
use super::key::Key;
use super::revision::Revision;
use crate::protocol::paths::Name;

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    #[serde(flatten)]
    pub file: Revision,
    /// What the content must hash to, where that is known.
    #[serde(default, deserialize_with = "hex_hash::optional")]
    pub blake3: Option<Hash>,
    /// What it is compared with otherwise.
    pub checksum: Option<Checksum>,
    /// The volume that brought it to a store.
    pub volume: Option<Name>,
    /// Below `<store>/<source>/`, if it isn't the key.
    pub path: Option<Key>,
    /// The key that the store has these bytes under, if the file has moved.
    pub stored_as: Option<Key>,
    /// It has left that path for `superseded/`.
    #[serde(default)]
    pub superseded: bool,
}
