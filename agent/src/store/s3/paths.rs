//! How keys become the paths of objects.

use std::fmt::Write;

use crate::key::Key;
use crate::volume::names;

/// No key's path has this, because a component that starts with the marker is escaped.
const CODE: &str = "%shotrelay%code-";

/// The path that a directory would have. A name in it that isn't UTF-8, or has a control
/// character, can't pass s5cmd and S3's listings, and is percent-encoded.
pub fn object_path(key: &[u8]) -> String {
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

/// Reverses `object_path`. None for a path that no key has.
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
