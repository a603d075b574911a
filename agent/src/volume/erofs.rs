//! The EROFS structures around a volume's data, as a pure function of its manifest.
//!
//! An image is: one block with the locator and the superblock, the files' data, the manifest,
//! the inodes, the directories. Only the oldest features are used (64-byte inodes, plain data),
//! so every kernel that has EROFS mounts it.

use std::collections::HashMap;

use super::image::Locator;
use super::manifest::Manifest;
use super::names::{self, Tree};
use crate::os::direct_io::{BLOCK, round_up};
use crate::os::stat::FileKind;

const SUPERBLOCK_AT: usize = 1024;
const MAGIC: u32 = 0xe0f5_e1e2;
const INODE: usize = 64;
/// A nid counts slots of this size from the start of the inodes.
const SLOT: usize = 32;
const DIRENT: usize = 12;

/// What goes before the data, and what goes at `Manifest::data_end`. Both are whole blocks.
pub struct Frame {
    pub head: Vec<u8>,
    pub tail: Vec<u8>,
}

struct Inode<'a> {
    kind: FileKind,
    permissions: u32,
    mtime: (i64, i64),
    offset: u64,
    size: u64,
    /// Names and inode indexes, for a directory.
    entries: Vec<(&'a [u8], usize)>,
}

/// `text` is the manifest as it is stored.
pub fn frame(manifest: &Manifest, text: &[u8]) -> Frame {
    let start = manifest.data_end();
    let locator = Locator {
        offset: start,
        len: text.len() as u64,
    };
    let tree = Tree::of(&manifest.files);
    let mut inodes = inodes(manifest, &tree, &locator);

    let mut tail = text.to_vec();
    pad(&mut tail);
    let table = tail.len();
    tail.resize(table + nid(inodes.len()) as usize * SLOT, 0);
    pad(&mut tail);
    for index in 0..inodes.len() {
        let mut links = 1;
        if inodes[index].kind == FileKind::Directory {
            let mut entries = std::mem::take(&mut inodes[index].entries);
            entries.sort_unstable();
            links = entries
                .iter()
                .filter(|(_, i)| inodes[*i].kind == FileKind::Directory)
                .count();
            let before = tail.len();
            write_directory(&entries, &inodes, &mut tail);
            inodes[index].offset = start + before as u64;
            inodes[index].size = (tail.len() - before) as u64;
            pad(&mut tail);
        }
        let slot = &mut tail[table + nid(index) as usize * SLOT..][..INODE];
        write_inode(&inodes[index], index, links, slot);
    }

    let mut head = vec![0; BLOCK];
    put(&mut head, 0, &locator.to_bytes(manifest.format));
    let superblock = &mut head[SUPERBLOCK_AT..];
    put(superblock, 0, &MAGIC.to_le_bytes());
    superblock[12] = BLOCK.ilog2() as u8;
    put(superblock, 14, &(nid(0) as u16).to_le_bytes());
    put(superblock, 16, &(inodes.len() as u64).to_le_bytes());
    put(superblock, 36, &block(start + tail.len() as u64));
    put(superblock, 40, &block(start + table as u64));
    put(superblock, 48, &blake3::hash(text).as_bytes()[..16]); // the UUID
    Frame { head, tail }
}

/// The top directory first, then the others, the manifest and the files.
fn inodes<'a>(manifest: &Manifest, tree: &'a Tree, locator: &Locator) -> Vec<Inode<'a>> {
    let newest = manifest
        .files
        .iter()
        .map(|file| file.mtime())
        .max()
        .unwrap_or_default();
    let made_up = |kind, permissions, offset, size, entries| Inode {
        kind,
        permissions,
        mtime: newest,
        offset,
        size,
        entries,
    };
    let mut inodes: Vec<Inode> = Vec::new();
    let mut directories: HashMap<&[u8], usize> = HashMap::new();
    for path in [&[][..]]
        .into_iter()
        .chain(tree.directories.iter().map(Vec::as_slice))
    {
        let (index, (parent, name)) = (inodes.len(), names::split(path));
        directories.insert(path, index);
        let parent = directories[parent];
        let entries = vec![(&b"."[..], index), (b"..", parent)];
        inodes.push(made_up(FileKind::Directory, 0o755, 0, 0, entries));
        if index != parent {
            inodes[parent].entries.push((name, index));
        }
    }
    let index = inodes.len();
    inodes[0].entries.push((names::MANIFEST, index));
    inodes.push(made_up(
        FileKind::File,
        0o444,
        locator.offset,
        locator.len,
        vec![],
    ));

    for (file, path) in manifest.files.iter().zip(&tree.paths) {
        let mut index = inodes.len();
        if file.kind == FileKind::Directory {
            index = directories[path.as_slice()];
        } else if file.is_borrowed() {
            continue;
        } else {
            let (parent, name) = names::split(path);
            inodes[directories[parent]].entries.push((name, index));
            inodes.push(made_up(file.kind, 0, file.offset, file.size, vec![]));
        }
        inodes[index].permissions = file.permissions();
        inodes[index].mtime = file.mtime();
    }
    inodes
}

/// The first slot stays empty: a nid is also the inode number, and libc hides number 0.
fn nid(index: usize) -> u64 {
    ((index + 1) * INODE / SLOT) as u64
}

/// Each block has its entries and then their names. Lookups bisect, so they must be sorted.
fn write_directory(mut entries: &[(&[u8], usize)], inodes: &[Inode], out: &mut Vec<u8>) {
    while !entries.is_empty() {
        pad(out);
        let mut used = 0;
        let fits = |(name, _): &&(&[u8], usize)| {
            used += DIRENT + name.len();
            used <= BLOCK
        };
        let (these, rest) = entries.split_at(entries.iter().take_while(fits).count());
        let mut name_at = these.len() * DIRENT;
        for (name, index) in these {
            let file_type = match inodes[*index].kind {
                FileKind::File => 1,
                FileKind::Directory => 2,
                FileKind::Symlink => 7,
            };
            out.extend(nid(*index).to_le_bytes());
            out.extend((name_at as u16).to_le_bytes());
            out.extend([file_type, 0]);
            name_at += name.len();
        }
        these
            .iter()
            .for_each(|(name, _)| out.extend_from_slice(name));
        entries = rest;
    }
}

fn write_inode(inode: &Inode, index: usize, links: usize, slot: &mut [u8]) {
    const EXTENDED_AND_PLAIN: u16 = 1;
    let file_type = match inode.kind {
        FileKind::File => 0o100000,
        FileKind::Directory => 0o040000,
        FileKind::Symlink => 0o120000,
    };
    put(slot, 0, &EXTENDED_AND_PLAIN.to_le_bytes());
    put(
        slot,
        4,
        &(file_type | inode.permissions as u16).to_le_bytes(),
    );
    put(slot, 8, &inode.size.to_le_bytes());
    put(slot, 16, &block(inode.offset));
    put(slot, 20, &(index as u32 + 1).to_le_bytes());
    put(slot, 32, &inode.mtime.0.to_le_bytes());
    put(slot, 40, &(inode.mtime.1 as u32).to_le_bytes());
    put(slot, 44, &(links as u32).to_le_bytes());
}

fn block(offset: u64) -> [u8; 4] {
    ((offset / BLOCK as u64) as u32).to_le_bytes()
}

fn put(structure: &mut [u8], at: usize, field: &[u8]) {
    structure[at..][..field.len()].copy_from_slice(field);
}

fn pad(bytes: &mut Vec<u8>) {
    bytes.resize(round_up(bytes.len() as u64) as usize, 0);
}
