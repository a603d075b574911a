//! `list`: streams the files below a directory, in no order. Memory grows only with the depth.

use std::os::fd::{AsFd, BorrowedFd};

use parking_lot::Mutex;
use rustix::fs::{AtFlags, Dir, FileType, statat};
use rustix::io::Errno;
use serde::Serialize;

use super::links::Trail;
use super::lookup::{Args, behind, has_dots, is_dots, is_link};
use super::open_root;
use super::readers::Reach;
use super::walk::{Batch, Walk, flush};
use super::walkers::Walkers;
use crate::error::{Context, Error, Result};
use crate::os::stat::{FileKind, kind_of};
use crate::protocol::Call;
use crate::protocol::paths::Absolute;
use crate::volume::key::Key;

#[derive(Serialize)]
pub struct Listed {
    #[serde(skip_serializing_if = "Option::is_none")]
    directories: Option<Vec<Key>>,
}

pub fn list(args: Args, call: &Call) -> Result<Listed> {
    let root = open_root(&args.root).inspect_err(|_| report_closed(&args.root, call))?;
    let (batch, follow, shallow) = (&Mutex::default(), args.follow, args.shallow);
    let directories = Walkers::run(
        |walkers| {
            list_top(
                &args,
                root.as_fd(),
                &Walk {
                    call,
                    walkers,
                    batch,
                    follow,
                    shallow,
                },
            )
        },
        |walkers, level| {
            Walk {
                call,
                walkers,
                batch,
                follow,
                shallow,
            }
            .descend(Some(level))
        },
    )?;
    flush(batch, 1, call);
    Ok(Listed {
        directories: args.top_only.then_some(directories),
    })
}

/// The copies of a source that can't be listed must still close with it.
fn report_closed(root: &Absolute, call: &Call) {
    let reach = Reach::of_root(root).unwrap_or_else(|error| behind(&error));
    let mut batch = Batch::default();
    batch.close(&Key(Vec::new()), reach);
    if !batch.closed.is_empty() {
        call.event(&batch);
    }
}

fn list_top(args: &Args, root: BorrowedFd, walk: &Walk) -> Result<Vec<Key>> {
    let mut directories = Vec::new();
    let trail = Trail::at_root(&args.root).at("examine", &args.root)?;
    let trail = trail.avoiding(&args.own);
    let mut visit = |name: &[u8]| {
        if args.shallow && args.prefixes.is_none() {
            walk.visit(root, &trail, b"", name, FileType::Unknown);
            return walk.descend(None);
        }
        if !args.top_only {
            return walk.tree(root, &trail, name);
        }
        match statat(root, name, AtFlags::SYMLINK_NOFOLLOW) {
            // Such a link may stand for a folder, so it is listed like one.
            Ok(stat) if is_link(&stat) && trail.leads_out(root, name).unwrap_or(true) => {
                directories.push(Key(name.into()))
            }
            Ok(stat) if kind_of(&stat) != Some(FileKind::Directory) => {}
            Err(Errno::NOENT) => {}
            // What can't be examined is named, so that listing it reports why.
            _ => directories.push(Key(name.into())),
        }
        walk.call.check()
    };
    if let Some(mut names) = args.prefixes.clone() {
        names.sort();
        names.dedup();
        if let Some(name) = names.iter().find(|name| has_dots(name)) {
            return Err(Error::bad_request(format!(
                "the prefix {name:?} is not a path below the source"
            )));
        }
        names.iter().try_for_each(|name| visit(name))?;
    } else {
        for entry in Dir::read_from(root).at("list", &args.root)? {
            let entry = entry.at("list", &args.root)?;
            if !is_dots(entry.file_name().to_bytes()) {
                visit(entry.file_name().to_bytes())?;
            }
        }
    }
    directories.sort();
    Ok(directories)
}
