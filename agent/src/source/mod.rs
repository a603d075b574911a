//! Where data enters: directories are listed, and objects in S3 are staged.

pub mod children;
pub mod links;
pub mod list;
pub mod lookup;
pub mod readers;
pub mod s5cmd;
pub mod s5cmd_login;
pub mod stage;
pub mod staged;
pub mod walk;
pub mod walkers;

use std::fs::File;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::error::{Code, Context, Error, Result};

pub use self::children::children;
pub use self::list::list;
pub use self::stage::stage;
pub use self::staged::{make_staged, open_staged};

/// The root itself may be a symlink. Nothing below it is followed unless a call says `follow`.
pub fn open_root(root: &Path) -> Result<File> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    match rustix::fs::open(root, flags, Mode::empty()) {
        Err(Errno::NOENT) => Err(Error::permanent(
            Code::SourceMissing,
            format!(
                "{} does not exist; mount it, or correct the source's url",
                root.display()
            ),
        )),
        outcome => outcome.map(File::from).at("open", root),
    }
}
