//! A volume's data on a disk before it is published: one image, or a folder of numbered files.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::{Advice, Mode, OFlags, fadvise, openat, syncfs};

use super::buffer::Buffer;
use super::chunk::Chunk;
use super::cut::{CHUNK, Cut, Piece};
use crate::error::{Context, Error, Outcome, Result};
use crate::os::{direct_io, disk, durable, holes, parallel};
use crate::spool::{IMAGE, PART};

/// Smaller files go through the page cache, where the kernel merges their writes.
const DIRECT_FROM: u64 = 256 << 10;
/// After this many such bytes one thread has them written out, so the disk works meanwhile.
const FLUSH_EVERY: u64 = 128 << 20;
const FILES_IN_A_FOLDER: usize = 256;

pub struct Draft {
    pub cut: Arc<Cut>,
    /// The image, or the folder. While it is open its disk stays mounted, and it is told of any
    /// write error.
    opened: File,
    path: PathBuf,
    pub is_image: bool,
    /// In place of the files' numbers.
    names: Option<Vec<String>>,
    cached: AtomicU64,
}

/// A piece with its blocks in memory, and its outcome.
type Part<'a> = (Piece, &'a mut [u8], &'a mut Outcome);

/// Decides what the error of one file means, by the file's index. An error stops all the work.
pub type Refusal<'a> = &'a (dyn Fn(usize, io::Error) -> Result<Outcome> + Sync);

/// The path of a file in a folder of numbered files.
pub fn numbered(index: usize) -> String {
    format!("{}/{index}", index / FILES_IN_A_FOLDER)
}

impl Draft {
    fn new(cut: Arc<Cut>, opened: File, path: PathBuf, is_image: bool) -> Self {
        Self {
            cut,
            opened,
            path,
            is_image,
            names: None,
            cached: 0.into(),
        }
    }

    /// An image of `size` bytes in `directory`. What is there is kept.
    pub fn make_image(cut: Arc<Cut>, directory: &Path, size: u64) -> Result<Self> {
        let path = directory.join(PART);
        let file = direct_io::create(&path).at("make", &path)?;
        if let Err(error) = make_room(&cut, &file, size) {
            // A failed reservation keeps what it got, which may be all the free space.
            let error = Err(error).at("make room for", &path);
            return disk::remove_file(&path).and(error);
        }
        Ok(Self::new(cut, file, path, true))
    }

    /// Numbered files in `directory`. What is there is kept.
    pub fn make_files(cut: Arc<Cut>, directory: &Path) -> Result<Self> {
        let draft = Self::open(cut, directory, false)?;
        for folder in 0..draft.cut.files().div_ceil(FILES_IN_A_FOLDER) {
            disk::make_private(&directory.join(folder.to_string()))?;
        }
        Ok(draft)
    }

    /// For reading. An image may have been sealed, even just now.
    pub fn open(cut: Arc<Cut>, directory: &Path, is_image: bool) -> Result<Self> {
        let names: &[_] = if is_image { &[PART, IMAGE] } else { &["."] };
        for path in names.iter().map(|name| directory.join(name)) {
            if let Some(opened) = disk::if_found(File::open(&path)).at("open", &path)? {
                direct_io::set(&opened, is_image);
                return Ok(Self::new(
                    cut,
                    opened,
                    path.components().collect(),
                    is_image,
                ));
            }
        }
        Err(lost(directory, "has lost the volume's data"))
    }

    pub fn named(self, names: Vec<String>) -> Self {
        let names = Some(names);
        Self { names, ..self }
    }

    pub fn path_of(&self, file: usize) -> PathBuf {
        self.path.join(self.name_of(file))
    }

    fn name_of(&self, file: usize) -> String {
        let named = self.names.as_ref().map(|names| names[file].clone());
        named.unwrap_or_else(|| numbered(file))
    }

    pub fn of_file(cut: Arc<Cut>, path: &Path) -> Result<Self> {
        let file = disk::if_found(direct_io::open(path)).at("open", path)?;
        let file = file.ok_or_else(|| lost(path, "is missing"))?;
        Ok(Self::new(cut, file, path.into(), true))
    }

    /// Writes the pieces whose outcome is good. It zeroes their padding, which no hash covers.
    pub fn write(&self, chunks: &mut [Chunk], refusal: Refusal) -> Result<()> {
        self.write_parts(self.parts(chunks), refusal)
    }

    /// As `write_all`, for pieces that each have a buffer of their own.
    pub fn write_pieces(&self, pieces: &mut [(u32, Buffer)]) -> Result<()> {
        let mut outcomes = vec![Ok(()); pieces.len()];
        let parts = pieces
            .iter_mut()
            .zip(&mut outcomes)
            .map(|((number, buffer), outcome)| {
                let piece = self.cut.piece(*number);
                let blocks = &mut buffer[..piece.padded_len()];
                (piece, blocks, outcome)
            });
        self.write_parts(parts.collect(), &|file, error| {
            Err(error).at("write", &self.path_of(file))
        })
    }

    fn write_parts(&self, mut parts: Vec<Part>, refusal: Refusal) -> Result<()> {
        parts.retain(|(.., outcome)| outcome.is_ok());
        let mut cached = 0;
        for span in parts.chunk_by_mut(|a, b| self.follows(&a.0, &b.0)) {
            for (piece, blocks, _) in &mut *span {
                blocks[piece.bytes.len()..].fill(0);
            }
            let first = &span[0].0;
            if self.is_image {
                let blocks = span.iter().map(|(_, blocks, _)| &**blocks);
                write_sparse(&self.opened, blocks, first.offset).at("write", &self.path)?;
            } else if let Err(error) = self.write_file(span) {
                let outcome = refusal(first.file, error).map_err(|e| e.on_disk(&self.path))?;
                span.iter_mut().for_each(|part| *part.2 = outcome.clone());
            } else if first.file_size < DIRECT_FROM {
                cached += span.iter().map(|part| part.1.len() as u64).sum::<u64>();
            }
        }
        if self.cached.fetch_add(cached, Ordering::Relaxed) % FLUSH_EVERY + cached >= FLUSH_EVERY {
            syncfs(&self.opened).at("sync", &self.path)?;
        }
        Ok(())
    }

    /// As `write`, where no file may fail.
    pub fn write_all(&self, chunks: &mut [Chunk]) -> Result<()> {
        self.write(chunks, &|file, error| {
            Err(error).at("write", &self.path_of(file))
        })
    }

    fn write_file(&self, span: &[Part]) -> io::Result<()> {
        let (first, size) = (&span[0].0, span[0].0.file_size);
        let file = self.open_file(first.file, OFlags::WRONLY | OFlags::CREATE)?;
        if size < DIRECT_FROM {
            let bytes = span
                .iter()
                .map(|(piece, blocks, _)| &blocks[..piece.bytes.len()]);
            write_all(&file, bytes, first.start)?;
        } else {
            if file.metadata()?.len() < size {
                make_room(&self.cut, &file, size)?;
            }
            direct_io::set(&file, true);
            write_sparse(
                &file,
                span.iter().map(|(_, blocks, _)| &**blocks),
                first.start,
            )?;
            if span.iter().any(|(piece, ..)| piece.is_last()) {
                file.set_len(size)?;
            }
        }
        durable::close(file)
    }

    /// `uncached` reads even small files from the disk, where the page cache could hide damage.
    pub fn read(&self, run: Range<u32>, uncached: bool) -> Vec<Chunk> {
        let blank = |index| Chunk {
            index,
            buffer: Buffer::take(),
            outcomes: vec![Ok(()); self.cut.numbers(&super::cut::one(index)).len()],
        };
        let mut chunks = Vec::from_iter(run.map(blank));
        let mut parts = self.parts(&mut chunks);
        for span in parts.chunk_by_mut(|a, b| self.follows(&a.0, &b.0)) {
            let Piece {
                file,
                file_size,
                start,
                offset,
                ..
            } = span[0].0;
            if self.is_image {
                read_all(&self.opened, &self.path, span, offset);
            } else {
                let path = self.path_of(file);
                match self.open_file(file, OFlags::RDONLY).at("open", &path) {
                    Ok(opened) => {
                        if uncached {
                            let _ = fadvise(&opened, 0, None, Advice::DontNeed);
                        }
                        direct_io::set(&opened, uncached || file_size >= DIRECT_FROM);
                        read_all(&opened, &path, span, start);
                    }
                    Err(error) => span
                        .iter_mut()
                        .for_each(|part| *part.2 = Err(error.clone())),
                }
            }
            for (piece, blocks, outcome) in span {
                blocks[outcome.as_ref().map_or(0, |()| piece.bytes.len())..].fill(0);
            }
        }
        chunks
    }

    /// Makes all that was written durable.
    pub fn sync(&self) -> Result<()> {
        if self.is_image {
            let synced = self
                .opened
                .sync_data()
                .and_then(|()| self.opened.try_clone());
            return synced.and_then(durable::close).at("sync", &self.path);
        }
        if !durable::syncfs_suffices(&self.opened) {
            let sync = |(): &mut (), &index: &usize| {
                let synced = self.open_file(index, OFlags::WRONLY);
                let synced = disk::if_found(synced.and_then(durable::finish));
                synced.at("sync", &self.path_of(index))
            };
            parallel::map_runs(&Vec::from_iter(0..self.cut.files()), || (), sync)?;
        }
        syncfs(&self.opened).at("sync", &self.path)
    }

    /// Whether nobody has touched it after `moment`, by the clock of its file system.
    pub fn is_untouched_since(&self, moment: (i64, i64)) -> bool {
        let untouched = |path: &Path| {
            let found = path.symlink_metadata();
            found.map(|found| (found.ctime(), found.ctime_nsec()) <= moment)
        };
        if self.is_image {
            return untouched(&self.path).unwrap_or(false);
        }
        let chunks = self.cut.travelling().into_iter().flatten();
        let pieces = chunks.flat_map(|chunk| self.cut.pieces(chunk));
        let written = HashSet::<_>::from_iter(pieces.map(|piece| piece.file));
        let mut files =
            (0..self.cut.files()).filter(|&file| !self.cut.numbers_of_file(file).is_empty());
        files.all(|file| untouched(&self.path_of(file)).unwrap_or(!written.contains(&file)))
    }

    fn open_file(&self, index: usize, flags: OFlags) -> io::Result<File> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        Ok(openat(
            &self.opened,
            self.name_of(index),
            flags,
            Mode::RUSR | Mode::WUSR,
        )?
        .into())
    }

    /// Whether one request can move both pieces.
    fn follows(&self, a: &Piece, b: &Piece) -> bool {
        a.offset + a.padded_len() as u64 == b.offset && (self.is_image || a.file == b.file)
    }

    fn parts<'a>(&self, chunks: &'a mut [Chunk]) -> Vec<Part<'a>> {
        let mut parts = Vec::new();
        for chunk in chunks {
            let mut rest = &mut chunk.buffer[..];
            for (piece, outcome) in self.cut.pieces(chunk.index).zip(&mut chunk.outcomes) {
                let blocks = rest.split_off_mut(..piece.padded_len()).unwrap_or_default();
                parts.push((piece, blocks, outcome));
            }
        }
        parts
    }
}

/// What is omitted may be a hole, or never come to this site, so then nothing is reserved.
fn make_room(cut: &Cut, file: &File, size: u64) -> io::Result<()> {
    if cut.omitted.is_empty() {
        disk::allocate(file, size)
    } else {
        file.set_len(size.max(file.metadata()?.len()))
    }
}

/// Leaves a hole for each full piece of zeros. The file must reach over them already.
fn write_sparse<'a>(
    file: &File,
    parts: impl Iterator<Item = &'a [u8]>,
    mut at: u64,
) -> io::Result<()> {
    let parts =
        Vec::from_iter(parts.map(|part| (part, part.len() == CHUNK && holes::is_zero(part))));
    for run in parts.chunk_by(|a, b| a.1 == b.1) {
        let len = run.iter().map(|(part, _)| part.len() as u64).sum();
        if !(run[0].1 && holes::punch(file, at, len)) {
            write_all(file, run.iter().map(|(part, _)| *part), at)?;
        }
        at += len;
    }
    Ok(())
}

/// Whatever one request doesn't take is written the careful way, which also finds the error.
fn write_all<'a>(file: &File, parts: impl Iterator<Item = &'a [u8]>, at: u64) -> io::Result<()> {
    let parts = Vec::from_iter(parts.map(IoSlice::new));
    let (written, mut done) = (rustix::io::pwritev(file, &parts, at).unwrap_or(0), 0);
    for part in parts {
        if done + part.len() > written {
            direct_io::write_at(file, &part, at + done as u64)?;
        }
        done += part.len();
    }
    Ok(())
}

/// As `write_all`, but each piece gets its own error.
fn read_all(file: &File, path: &Path, span: &mut [Part], at: u64) {
    let mut parts = Vec::from_iter(span.iter_mut().map(|part| IoSliceMut::new(part.1)));
    let (read, mut done) = (rustix::io::preadv(file, &mut parts, at).unwrap_or(0), 0);
    for (piece, blocks, outcome) in span {
        if done + piece.bytes.len() > read {
            **outcome = match direct_io::read_at(file, blocks, at + done as u64).at("read", path) {
                Ok(count) if count < piece.bytes.len() => Err(lost(path, "is too short")),
                count => count.map(drop),
            };
        }
        done += blocks.len();
    }
}

pub fn lost(path: &Path, fault: &str) -> Error {
    let path = path.display();
    Error::damaged(format!(
        "{path} {fault}; the volume must be brought to this site again"
    ))
}
