//! Small file operations that spools and stores share.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{FallocateFlags, fallocate, statvfs};
use rustix::io::Errno;
use rustix::rand::{GetRandomFlags, getrandom};

use super::durable;
use super::permissions::{Access, OWNER};
use crate::error::{Context, Result};

const LINGERING: Duration = Duration::from_secs(3);
const TRIES_TO_READ: usize = 4;

/// Makes a directory that only the agent's user can enter, and ordinary parents for it.
pub fn make_private(path: &Path) -> Result<()> {
    if let Some(parent) = path.parent() {
        fs::create_dir_all(parent).at("make", parent)?;
    }
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .at("make", path)
}

pub fn open(path: &Path) -> Result<File> {
    despite_renames(path, || File::open(path)).at("open", path)
}

/// None if there is no such file.
pub fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    if_found(despite_renames(path, || fs::read(path))).at("read", path)
}

/// On NFS and FUSE, a file that a rename replaces during the call seems to be missing or stale.
fn despite_renames<T>(path: &Path, read: impl Fn() -> io::Result<T>) -> io::Result<T> {
    for _ in 1..TRIES_TO_READ {
        match read() {
            Err(e) if matches!(Errno::from_io_error(&e), Some(Errno::NOENT | Errno::STALE)) => {}
            outcome => return outcome,
        }
        // The kernel looks up an unknown name only when no rename is under way in its folder.
        let _ = path.with_file_name(".unknown").symlink_metadata();
    }
    read()
}

pub fn sync(path: &Path) -> Result<()> {
    File::open(path)
        .and_then(|file| file.sync_all())
        .at("sync", path)
}

/// Turns "not found" into None.
pub fn if_found<T, E: Into<io::Error>>(outcome: Result<T, E>) -> io::Result<Option<T>> {
    match outcome.map_err(Into::into) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

pub fn remove_file(path: &Path) -> Result<()> {
    if_found(fs::remove_file(path)).map(drop).at("remove", path)
}

pub fn remove_tree(path: &Path) -> Result<()> {
    remove_patiently(path, || fs::remove_dir_all(path))
}

pub fn remove_empty(path: &Path) -> Result<()> {
    remove_patiently(path, || fs::remove_dir(path))
}

/// NFS and FUSE keep a removed file under a hidden name, until a moment after it was closed.
fn remove_patiently(path: &Path, remove: impl Fn() -> io::Result<()>) -> Result<()> {
    let deadline = Instant::now() + LINGERING;
    let is_in_use = |kind| {
        matches!(
            kind,
            io::ErrorKind::DirectoryNotEmpty | io::ErrorKind::ResourceBusy
        )
    };
    loop {
        match if_found(remove()) {
            Err(error) if is_in_use(error.kind()) && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(20));
            }
            outcome => return outcome.map(drop).at("remove", path),
        }
    }
}

/// Writes `parts` at `draft`, and renames that to `path` durably.
pub fn write_whole(draft: &Path, path: &Path, parts: &[&[u8]]) -> Result<()> {
    write_with_access(draft, path, parts, Access::default().of(OWNER))
}

/// As `write_whole`, for a file in a store.
pub fn write_with_access(draft: &Path, path: &Path, parts: &[&[u8]], access: Access) -> Result<()> {
    // A full disk must not be left with the draft.
    write_draft(draft, parts, access).inspect_err(|_| _ = fs::remove_file(draft))?;
    fs::rename(draft, path).at("make", path)?;
    path.parent().map_or(Ok(()), sync)
}

fn write_draft(draft: &Path, parts: &[&[u8]], access: Access) -> Result<()> {
    let mut file = File::create(draft).at("make", draft)?;
    access.apply(&file).at("set the group and mode of", draft)?;
    parts
        .iter()
        .try_for_each(|part| file.write_all(part))
        .at("write", draft)?;
    file.sync_all().at("sync", draft)?;
    durable::close(file).at("write", draft)
}

/// Reserves the space, so that a full disk shows at once and direct writes don't queue to
/// extend the file.
pub fn allocate(file: &File, size: u64) -> io::Result<()> {
    match fallocate(file, FallocateFlags::empty(), 0, size) {
        Err(Errno::OPNOTSUPP | Errno::INVAL | Errno::NOSYS) => file.set_len(size),
        outcome => Ok(outcome?),
    }
}

/// `path` if it exists, or else its nearest parent that does.
pub fn nearest_existing(path: &Path) -> &Path {
    path.ancestors()
        .find(|ancestor| ancestor.exists())
        .unwrap_or(path)
}

/// Resolves the symlinks in as much of `path` as exists.
pub fn resolve(path: &Path) -> PathBuf {
    let existing = nearest_existing(path);
    match (existing.canonicalize(), path.strip_prefix(existing)) {
        (Ok(start), Ok(rest)) => start.components().chain(rest.components()).collect(),
        _ => path.into(),
    }
}

/// The bytes that may still be written at `path`, once it exists.
pub fn free_space(path: &Path) -> Result<u64> {
    let usage = statvfs(nearest_existing(path)).at("measure the free space of", path)?;
    Ok(usage.f_bavail.saturating_mul(usage.f_frsize))
}

/// 32 hexadecimal digits.
pub fn random_id() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom(&mut bytes, GetRandomFlags::empty()).context(|| "get random bytes")?;
    Ok(hex::encode(bytes))
}

/// None if `path` is missing or no directory.
pub fn names_in(path: &Path) -> Result<Vec<String>> {
    let entries = match fs::read_dir(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotADirectory => None,
        entries => if_found(entries).at("list", path)?,
    };
    let names = entries.into_iter().flatten().map(|entry| {
        let name = entry.at("list", path)?.file_name();
        Ok(name.to_string_lossy().into_owned())
    });
    names.collect()
}
