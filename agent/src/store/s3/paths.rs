//! How keys become the paths of objects.

use std::fmt::Write;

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
