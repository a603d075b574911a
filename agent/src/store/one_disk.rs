//! Finds the folders of a store that its own folder can't rename a file into.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::layout::OWN;
use crate::os::scratch;

/// `FS_IOC_FSGETXATTR`, which fills seven words: flags, two about extents, the project, and more.
const GET_ATTRIBUTES: u32 = 0x801C_581F;
const PROJECT_IS_INHERITED: u32 = 0x200;

/// Whether `<store>/<name>` is another mount, subvolume or quota project. It writes nothing, unless
/// `try_writing` is set: only that finds the likes of a GPFS fileset.
pub fn is_apart(store: &Path, name: &str, try_writing: bool) -> bool {
    let (own, folder) = (store.join(OWN), store.join(name));
    let home = if own.is_dir() { &own } else { store };
    let (Ok(here), Ok(there)) = (File::open(home), File::open(&folder)) else {
        return false;
    };
    let device = |directory: &File| directory.metadata().map(|found| found.dev()).ok();
    let Ok(from) = scratch::new_path(home) else {
        return false;
    };
    let to = folder.join(from.file_name().unwrap_or_default());
    let written = try_writing && fs::write(&from, "").is_ok();
    // The kernel compares the mounts before it looks for the file.
    let moved = fs::rename(&from, &to);
    if written {
        let _ = fs::remove_file(if moved.is_ok() { &to } else { &from });
    }
    moved.is_err_and(|error| error.kind() == ErrorKind::CrossesDevices)
        || device(&here) != device(&there)
        || project(&there).is_some_and(|its| Some(its) != project(&here))
}

/// The quota project that a directory gives to what is in it.
fn project(directory: &File) -> Option<u32> {
    let mut words = [0u32; 7];
    // SAFETY: this request writes 28 bytes.
    let status = unsafe { libc::ioctl(directory.as_raw_fd(), GET_ATTRIBUTES as _, &mut words) };
    (status == 0 && words[0] & PROJECT_IS_INHERITED != 0 && words[3] != 0).then_some(words[3])
}
