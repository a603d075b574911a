//! How keys become the paths of objects.

use std::fmt::Write;

use ring::digest::{SHA256, digest};

use super::bucket::Bucket;
use crate::volume::key::Key;
use crate::volume::names;

/// No key's path has this, because a component that starts with the marker is escaped.
const CODE: &str = "%shotrelay%code-";
/// Nor this. The hash after it is SHA-256, which the catalog's SQL can compute too.
const HASHED: &str = "%shotrelay%key-";
/// S3's limit.
pub const LONGEST_KEY: usize = 1024;

impl Bucket {
    /// Where a store of files has the key, below its source's folder.
    pub fn path_of(&self, source: &str, key: &[u8]) -> String {
        self.hashed_path(source, key)
            .unwrap_or_else(|| object_path(key))
    }

    /// Only for a key whose own path has no room. Receipts and the catalog lead back to the key.
    pub fn hashed_path(&self, source: &str, key: &[u8]) -> Option<String> {
        let fits = self.fits(&format!("{source}/{}", object_path(key)));
        (!fits).then(|| format!("{HASHED}{}", hex::encode(digest(&SHA256, key))))
    }

    /// Whether S3 takes this path below the store.
    pub fn fits(&self, path: &str) -> bool {
        self.prefix.len() + path.len() <= LONGEST_KEY
    }
}

/// The path that a directory would have. A name in it that isn't UTF-8, or has a control
/// character, can't pass S3's listings, and is percent-encoded.
fn object_path(key: &[u8]) -> String {
    let path = names::path(key);
    let names = path
        .split(|&byte| byte == b'/')
        .map(|name| match str::from_utf8(name) {
            Ok(name) if !name.contains(char::is_control) => name.to_owned(),
            _ => name.iter().fold(CODE.to_owned(), |mut text, &byte| {
                match byte {
                    b' '..=b'~' if byte != b'%' => text.push(byte.into()),
                    _ => drop(write!(text, "%{byte:02X}")),
                }
                text
            }),
        });
    names.collect::<Vec<_>>().join("/")
}

/// What stands for a path in `superseded/` where S3 has no room for it.
pub fn long_name(path: &str) -> String {
    format!("%shotrelay%long-{}", blake3::hash(path.as_bytes()))
}

/// Reverses `object_path`. None for a path that no key has, and for a hashed one.
pub fn object_key(path: &str) -> Option<Key> {
    let decode = |name: &str| {
        let Some(code) = name.strip_prefix(CODE) else {
            return Some(Vec::from(name));
        };
        let mut parts = code.split('%');
        let mut bytes = Vec::from(parts.next()?);
        for part in parts {
            let (digits, rest) = part.split_at_checked(2)?;
            bytes.push(u8::from_str_radix(digits, 16).ok()?);
            bytes.extend(rest.bytes());
        }
        Some(bytes)
    };
    let names = path.split('/').map(decode).collect::<Option<Vec<_>>>()?;
    names::key(&names.join(&b'/')).filter(|key| object_path(key) == path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_hashed_only_where_its_path_has_no_room() {
        let login = serde_json::json!({
            "endpoint": "", "region": "", "spool": "/",
            "credentials": {"value": {"key": "", "secret": ""}},
        });
        for (url, room) in [("s3://bucket", 1020), ("s3://bucket/a/b", 1016)] {
            let login = serde_json::from_value(login.clone()).unwrap();
            let bucket = Bucket::new(url.into(), login).unwrap();
            let longest = "k/".repeat(room / 2 - 1) + "kk";
            assert_eq!(bucket.path_of("src", longest.as_bytes()), longest);

            let hashed = bucket.path_of("src", (longest + "k").as_bytes());
            assert!(hashed.starts_with(HASHED) && object_key(&hashed).is_none());
            assert_ne!(bucket.path_of("src", hashed.as_bytes()), hashed);
        }
    }
}
