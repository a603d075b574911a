//! `children`: the directories in one folder of a source, for the live watcher.

use std::os::fd::AsFd;

use rustix::fs::FileType;
use serde::{Deserialize, Serialize};

use super::links::{Target, Trail};
use super::lookup::{Found, examine, is_dots, open_directory, reach};
use super::open_root;
use crate::error::{Context, Result};
use crate::os::stat::{FileKind, ctime_ns, kind_of};
use crate::protocol::Call;
use crate::protocol::paths::Absolute;
use crate::volume::key::Key;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ChildrenArgs {
    root: Absolute,
    /// Empty, or ending in `/`.
    folder: Key,
    #[serde(default)]
    follow: bool,
}

#[derive(Serialize)]
pub struct Children {
    directories: Vec<(Key, i64)>,
}

/// `children`: the directories in one, each with its ctime. What can't be read has none.
pub fn children(args: ChildrenArgs, call: &Call) -> Result<Children> {
    let root = open_root(&args.root)?;
    let mut directories = Vec::new();
    let trail = Trail::at_root(&args.root).at("examine", &args.root)?;
    let opened = reach(root.as_fd(), trail, &args.folder, args.follow)
        .and_then(|(folder, trail)| Ok((open_directory(folder.as_fd(), b".")?, folder, trail)));
    let Ok((entries, folder, trail)) = opened else {
        return Ok(Children { directories });
    };
    for entry in entries {
        call.check()?;
        let entry = entry.at("list", &args.root)?;
        let name = entry.file_name().to_bytes();
        let possible = match entry.file_type() {
            FileType::Symlink => args.follow,
            kind => matches!(kind, FileType::Directory | FileType::Unknown),
        };
        if possible
            && !is_dots(name)
            && let Ok(found) = examine(folder.as_fd(), &trail, name, args.follow)
            && let Found::Own(stat) | Found::Followed(Target { stat, .. }) = found
            && kind_of(&stat) == Some(FileKind::Directory)
        {
            directories.push((Key(name.into()), ctime_ns(&stat)));
        }
    }
    Ok(Children { directories })
}
