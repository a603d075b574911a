//! Stores: permanent, verified copies. docs/internals/volume-format.md has their layout.

pub mod adopt;
pub mod identity;
pub mod own;
pub mod owner;
pub mod publish;
pub mod read;
pub mod receipts;
pub mod retire;
pub mod reveal;
pub mod settings;
pub mod shots;
pub mod superseded;

use std::io;
use std::path::Path;

use rustix::fs::{Timespec, Timestamps, UTIME_OMIT};
use rustix::io::Errno;

use crate::error::{Code, Context, Error, Result};
use crate::os::beneath::Beneath;
use crate::os::disk;
use crate::os::permissions::Access;
use crate::os::scratch::Scratch;
use crate::protocol::Call;
use crate::volume::manifest::Revision;

pub use self::identity::Identity;
pub use self::read::find::Held;
pub use self::settings::{Place, Store};
pub use self::shots::records::Records;
pub use self::superseded::{alike, hash_at, holds};

/// Everything in a store that is not a source's file lies in this directory.
pub(crate) const OWN: &str = ".shotrelay";

/// The name of the lock that every writer of a source's files and receipts holds.
pub(crate) fn publish_lock(source: &str) -> String {
    format!("publish-{source}")
}

/// Below the store, with a slash at its end.
pub(crate) fn receipts_directory(source: &str) -> String {
    format!("{OWN}/receipts/{source}/")
}

/// Below the store, with a slash at its end.
pub(crate) fn shots_directory(source: &str) -> String {
    format!("{OWN}/shots/{source}/")
}

/// Writes a file like `.shotrelay/receipts/<source>/...` durably. `readers` are those of its
/// folders, and its own.
pub(crate) fn write_own(
    top: &Path,
    path: &str,
    parts: &[&[u8]],
    readers: (Access, Access),
) -> Result<()> {
    let (store, whole) = (disk::open(top)?, top.join(path));
    let made = Beneath::own(&store, readers.0)
        .make_parent(path.as_bytes())
        .map(drop);
    made.at("make the directory of", &whole)?;
    let scratch = Scratch::new(&top.join(OWN), &Call::detached())?;
    disk::write_dressed(&scratch.path().join("draft"), &whole, parts, readers.1)?;
    // Its directories may be new.
    let mut above = whole
        .ancestors()
        .skip(2)
        .take_while(|&folder| folder != top);
    above.try_for_each(disk::sync)
}

pub(crate) const DAMAGED: &str = "the store's copy is damaged: its BLAKE3 hash isn't the receipt's";

/// How one file fared. Its error costs no other file.
pub type Outcome<T = ()> = Result<T>;

/// Tells an error that costs only this file from one that would hit any, such as a full disk.
fn for_one<T>(file: &Revision, attempt: io::Result<T>) -> Result<Outcome<T>> {
    let error = match attempt {
        Ok(value) => return Ok(Ok(value)),
        Err(error) => match error.downcast::<Error>() {
            // The call was cancelled or fenced in the middle of this file.
            Ok(stop) => return Err(stop),
            Err(error) => error,
        },
    };
    match Errno::from_io_error(&error) {
        Some(
            Errno::NAMETOOLONG
            | Errno::ILSEQ
            | Errno::INVAL
            | Errno::FBIG
            | Errno::ACCESS
            | Errno::PERM
            | Errno::OPNOTSUPP
            | Errno::EXIST
            | Errno::ISDIR,
        ) => Ok(Err(Error::io("put it into the store", &error))),
        Some(Errno::NOTDIR) => Ok(Err(obstructed())),
        _ => Err(Error::io(
            format!("put {:?} into the store", file.key),
            &error,
        )),
    }
}

fn obstructed() -> Error {
    Error::permanent(
        Code::Obstructed,
        "a link or file that shotrelay didn't make is in the place of one of its folders in the \
         store, and links are never followed there; put the folder back, or move the whole store",
    )
}

pub fn timestamps(file: &Revision) -> Timestamps {
    let (tv_sec, tv_nsec) = file.mtime();
    Timestamps {
        last_access: Timespec {
            tv_sec: 0,
            tv_nsec: UTIME_OMIT,
        },
        last_modification: Timespec { tv_sec, tv_nsec },
    }
}
