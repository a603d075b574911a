//! How keys become paths, in images and in stores alike, and back.
//!
//! A component that can be a name stays as it is. Any other is written after a marker, with `%`
//! and NUL percent-encoded, and what doesn't fit into one name goes into directories before it.

use std::collections::BTreeSet;

use super::key::Key;
use super::revision::Revision;
use crate::os::stat::FileKind;

const MARKER: &[u8] = b"%shotrelay%";
/// An escaped component, or the end of one.
const NAME: &[u8] = b"%shotrelay%name-";
/// The same, for a file whose own name a directory has.
const CLASH: &[u8] = b"%shotrelay%file-";
/// A directory that holds the start of a long component.
const MORE: &[u8] = b"%shotrelay%more-";
/// No key gets this name, because a component that starts with the marker is escaped.
pub const MANIFEST: &[u8] = b"%shotrelay%manifest.json";
const NAME_MAX: usize = 255;

/// The path of a file with this key, or of the directory that keys starting with `key/` lie in.
pub fn path(key: &[u8]) -> Vec<u8> {
    encode(key, false)
}

/// The path of the directory whose key, with its `/`, this is. The source's own has the empty one.
pub fn folder_path(key: &[u8]) -> Vec<u8> {
    key.strip_suffix(b"/").map(path).unwrap_or_default()
}

/// The path of a file when a directory has `path(key)`.
pub fn clash_path(key: &[u8]) -> Vec<u8> {
    encode(key, true)
}

/// Reverses `path` and `clash_path`. None for a path that no key has.
pub fn key(encoded: &[u8]) -> Option<Key> {
    let mut key = Vec::with_capacity(encoded.len());
    for name in encoded.split(|&byte| byte == b'/') {
        if let Some(start) = name.strip_prefix(MORE) {
            unescape(start, &mut key);
            continue;
        }
        match name.strip_prefix(NAME).or(name.strip_prefix(CLASH)) {
            Some(end) => unescape(end, &mut key),
            None => key.extend_from_slice(name),
        }
        key.push(b'/');
    }
    key.pop();
    (path(&key) == encoded || clash_path(&key) == encoded).then_some(Key(key))
}

fn encode(key: &[u8], clash: bool) -> Vec<u8> {
    let mut path = Vec::with_capacity(key.len() + 1);
    let mut components = key.split(|&byte| byte == b'/').peekable();
    while let Some(component) = components.next() {
        if clash && components.peek().is_none() {
            escape(component, CLASH, &mut path);
        } else if is_name(component) {
            path.extend_from_slice(component);
        } else {
            escape(component, NAME, &mut path);
        }
        path.push(b'/');
    }
    path.pop();
    path
}

fn is_name(component: &[u8]) -> bool {
    !matches!(component, b"" | b"." | b"..")
        && component.len() <= NAME_MAX
        && !component.contains(&0)
        && !component.starts_with(MARKER)
}

fn escape(component: &[u8], tag: &[u8], path: &mut Vec<u8>) {
    let mut text = Vec::new();
    for (index, byte) in component.iter().enumerate() {
        // Cut before a character that doesn't fit, since some file systems take only UTF-8.
        let width = match byte {
            b'%' | 0 => 3,
            0xc0..=0xf7 => (byte.leading_ones() as usize).min(component.len() - index),
            _ => 1,
        };
        if tag.len() + text.len() + width > NAME_MAX {
            path.extend([MORE, &text, b"/"].concat());
            text.clear();
        }
        match byte {
            b'%' => text.extend(b"%25"),
            0 => text.extend(b"%00"),
            _ => text.push(*byte),
        }
    }
    path.extend([tag, &text].concat());
}

fn unescape(mut text: &[u8], key: &mut Vec<u8>) {
    loop {
        let (byte, rest) = match text {
            [b'%', b'2', b'5', rest @ ..] => (b'%', rest),
            [b'%', b'0', b'0', rest @ ..] => (0, rest),
            [byte, rest @ ..] => (*byte, rest),
            [] => return,
        };
        key.push(byte);
        text = rest;
    }
}

/// The directory that holds `path`, which is empty at the top, and the name in it.
pub fn split(path: &[u8]) -> (&[u8], &[u8]) {
    match path.iter().rposition(|&byte| byte == b'/') {
        Some(slash) => (&path[..slash], &path[slash + 1..]),
        None => (b"", path),
    }
}

/// The revisions of one volume, arranged as files and directories.
pub struct Tree {
    /// A path for each revision. The marker of the source's own folder has the empty one.
    pub paths: Vec<Vec<u8>>,
    /// Every directory but the top one. Each sorts before what it holds.
    pub directories: BTreeSet<Vec<u8>>,
}

impl Tree {
    pub fn of<'a>(files: impl IntoIterator<Item = &'a Revision> + Clone) -> Self {
        let mut tree = Self {
            paths: Vec::new(),
            directories: [].into(),
        };
        for file in files.clone() {
            let path = match file.kind {
                FileKind::Directory => folder_path(&file.key),
                _ => path(&file.key),
            };
            tree.add(if file.kind == FileKind::Directory {
                &path
            } else {
                split(&path).0
            });
            tree.paths.push(path);
        }
        for (index, file) in files.into_iter().enumerate() {
            if file.kind != FileKind::Directory && tree.directories.contains(&tree.paths[index]) {
                let path = clash_path(&file.key);
                tree.add(split(&path).0);
                tree.paths[index] = path;
            }
        }
        tree
    }

    fn add(&mut self, mut directory: &[u8]) {
        while !directory.is_empty() && !self.directories.contains(directory) {
            self.directories.insert(directory.to_vec());
            directory = split(directory).0;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::{btree_set, vec};
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::super::manifest::tests::{revision, seeded};
    use super::*;

    /// Keys made of the fragments that the escape cares about, so that near misses are common.
    fn keys() -> impl Strategy<Value = Vec<u8>> {
        let fixed: [&[u8]; 14] = [
            b"/", b"/", b"/", b"a", b".", b"\0", b"%", b"%25", b"%00", MARKER, NAME, CLASH, MORE,
            MANIFEST,
        ];
        let fragment = prop_oneof![
            8 => select(fixed.to_vec()).prop_map(<[u8]>::to_vec),
            1 => (230..260usize).prop_map(|count| vec![b'a'; count]),
            1 => (75..90usize).prop_map(|count| "核".repeat(count).into_bytes()),
            1 => vec(any::<u8>(), 1..4),
        ];
        vec(fragment, 0..6).prop_map(|fragments| fragments.concat())
    }

    #[test]
    fn ordinary_keys_are_their_own_paths() {
        for key in ["a/b.zip", "100%/ -x\r\n", ".shotrelay/..x", "核融合/%00"] {
            assert_eq!(path(key.as_bytes()), key.as_bytes());
        }
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn every_key_comes_back_from_a_valid_path(original in keys()) {
            for path in [path(&original), clash_path(&original)] {
                for name in path.split(|&byte| byte == b'/') {
                    prop_assert!((1..=NAME_MAX).contains(&name.len()) && !name.contains(&0));
                    prop_assert!(name != b"." && name != b".." && name != MANIFEST);
                }
                prop_assert!(str::from_utf8(&original).is_err() || str::from_utf8(&path).is_ok());
                prop_assert_eq!(key(&path), Some(Key(original.clone())));
            }
        }

        #[test]
        fn no_file_shares_its_path_with_a_file_or_directory(keys in btree_set(keys(), 0..20)) {
            let files: Vec<_> = keys.iter().map(|key| revision(key, 0)).collect();
            let tree = Tree::of(&files);
            let mut taken = tree.directories.clone();
            for path in tree.paths {
                let parent = split(&path).0;
                prop_assert!(parent.is_empty() || tree.directories.contains(parent));
                prop_assert!(taken.insert(path));
            }
        }
    }
}
