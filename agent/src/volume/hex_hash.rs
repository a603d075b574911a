//! A hash in JSON, as 64 hexadecimal digits.

use blake3::Hash;
use serde::{Deserialize, Deserializer, Serializer};

pub fn serialize<S: Serializer>(hash: &Hash, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&hash.to_hex())
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Hash, D::Error> {
    Hash::from_hex(String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
}

pub fn optional<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Hash>, D::Error> {
    let hash = Option::<String>::deserialize(deserializer)?.map(Hash::from_hex);
    hash.transpose().map_err(serde::de::Error::custom)
}
